"""Accumulates into half-precision outputs in float32, and narrows once at the end."""

from __future__ import annotations

from dataclasses import replace

from ovl_tf.ir.nodes import Buffer, Kernel, Load, Program, Role, Store, Value, walk
from ovl_tf.ir.types import float32, int64
from ovl_tf.passes.rewriter import KernelRewriter


def widen_sums(program: Program) -> Program:
    kernels: list[Kernel] = []
    scratch = list(program.scratch)
    for kernel in program.kernels:
        wide = {
            s.buffer: Buffer(s.buffer.name, float32, s.buffer.shape, Role.SCRATCH)
            for s in walk(kernel.body)
            if isinstance(s, Store) and s.accumulate and s.buffer.dtype is not s.value.dtype
        }
        if wide:
            rewriter = KernelRewriter()
            rewriter.buffers.update(wide)
            kernel = rewriter.kernel(kernel)
        kernels += kernel, *(_copy(sums, buffer) for buffer, sums in wide.items())
        scratch += wide.values()
    return replace(program, kernels=tuple(kernels), scratch=tuple(scratch))


def _copy(source: Buffer, target: Buffer) -> Kernel:
    position, value = tuple(Value(int64) for _ in target.shape), Value(float32)
    body = Load(value, source, position), Store(target, position, value)
    return Kernel(f"narrow_{target.name}", target.shape, position, body)
