"""Makes a program of a kernel that was cut out of another, or derived from it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ovl_tf.ir import dims
from ovl_tf.ir.dims import Symbol
from ovl_tf.ir.nodes import Buffer, Kernel, Load, Program, Requirement, Role, walk
from ovl_tf.transforms.rewriter import KernelRewriter


def program_of(
    source: Program, kernel: Kernel, available: Iterable[Buffer], outputs: Sequence[Buffer]
) -> tuple[Program, list[Buffer]]:
    """The program, and which of the `available` buffers it takes.

    Those start with the counterparts of the source's inputs, which it takes for their sizes.
    """
    copy, requirements, available = KernelRewriter(), list(source.requirements), list(available)
    copy.buffers.update(zip(available, source.inputs, strict=False))
    loaded = {s.buffer for s in walk(kernel.body) if isinstance(s, Load)}
    for buffer in available:
        if buffer in loaded and buffer not in copy.buffers:
            copy.buffers[buffer] = as_input(buffer, len(copy.buffers), requirements)
    read = dict(copy.buffers)
    copy.buffers.update((buffer, replace(buffer, role=Role.OUTPUT)) for buffer in outputs)
    program = Program(
        kernel.name,
        tuple(read.values()),
        tuple(copy.buffers[buffer] for buffer in outputs),
        (copy.kernel(kernel),),
        tuple(requirements),
    )
    return program, list(read)


@functools.lru_cache(maxsize=1024)
def inputs_read(program: Program) -> Sequence[bool]:
    statements = (s for kernel in program.kernels for s in walk(kernel.body))
    loaded = {s.buffer for s in statements if isinstance(s, Load)}
    return [buffer in loaded for buffer in program.inputs]


def as_input(buffer: Buffer, number: int, requirements: list[Requirement]) -> Buffer:
    """The buffer with sizes of its own, which `requirements` then tie to its shape."""
    shape = tuple(
        size if isinstance(size, int) else dims.of(Symbol(number, axis))
        for axis, size in enumerate(buffer.shape)
    )
    message = f"`{buffer.name}` must have the shape of the output it belongs to"
    for own, size in zip(shape, buffer.shape, strict=True):
        if own != size:
            requirements.append(Requirement(own, "==", size, message))
    return Buffer(buffer.name, buffer.dtype, shape, Role.INPUT)
