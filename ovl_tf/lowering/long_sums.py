"""Keeps a worker's long float32 sums in float64, where they neither stall nor drift.

The terms and their order stay as they are, and whatever else reads the total gets it rounded. If
sizes decide whether a sum is long, a launch picks one of two programs. If data do, the loop starts
in float32, and a copy of it goes on in float64.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from ovl_tf.analysis import sum_lengths
from ovl_tf.analysis.sum_lengths import (
    LocalSum,
    is_counted_by_data,
    is_short,
    launch_decides,
    local_sums,
    margin,
)
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    ENDLESS,
    MAX_DEPTH,
    Allocate,
    Buffer,
    Compute,
    Kernel,
    Load,
    Loop,
    Operand,
    Program,
    Store,
    Value,
    dim_operand,
    nesting_depth,
    walk,
)
from ovl_tf.ir.types import float32, float64, int64
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.terms import Term, when

_MAX_COPIED_STATEMENTS = 200


class Widened(Buffer):
    """A local buffer that is float32 in the source, and so needs less than float64's accuracy."""


class LongSums:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._sums = {kernel: local_sums(kernel) for kernel in program.kernels}
        self._split = {kernel: _loops_to_split(kernel, own) for kernel, own in self._sums.items()}
        self._lengths = {
            found: found.length(
                apart_from=(k for k, v in self._split[kernel].items() if found in v)
            )
            for kernel, own in self._sums.items()
            for found in own
        }
        # Where these are all at least zero, the sums that depend on sizes are short.
        self.margins = [margin(n) for n in self._lengths.values() if launch_decides(n)]

    def widened(self, in_long_launch: bool) -> Program:
        wide = {
            found
            for found, length in self._lengths.items()
            if not is_short(length) and (in_long_launch or not launch_decides(length))
        }
        kernels = (
            _Widener(own, wide, self._split[kernel]).kernel(kernel)
            if self._split[kernel] or wide.intersection(own)
            else kernel
            for kernel, own in self._sums.items()
        )
        return replace(self._program, kernels=tuple(kernels))


def _loops_to_split(kernel: Kernel, sums: list[LocalSum]) -> dict[Loop, list[LocalSum]]:
    found: dict[Loop, list[LocalSum]] = defaultdict(list)
    for one in sums:
        if all(buffer.is_variable for buffer in one.buffers):
            for loop in one.terms:
                if is_counted_by_data(loop) and one.per_iteration(loop) is not None:
                    found[loop].append(one)
    if not found or nesting_depth(kernel.body) >= MAX_DEPTH:
        return {}
    # Only the innermost, or the code would double at every level.
    bodies = {loop: list(walk(loop.body)) for loop in found}
    return {
        loop: found[loop]
        for loop, body in bodies.items()
        if len(body) <= _MAX_COPIED_STATEMENTS and found.keys().isdisjoint(body)
    }


class _Widener(KernelRewriter):
    def __init__(
        self, sums: list[LocalSum], wide: set[LocalSum], split: dict[Loop, list[LocalSum]]
    ) -> None:
        super().__init__()
        self._split = {loop: [s for s in own if s not in wide] for loop, own in split.items()}
        self._wide = {buffer for found in wide for buffer in found.buffers}
        self._partials = {value for found in sums for value in found.partials}
        self._unrounded: dict[Operand, Operand] = {}  # by the value in the original

    def _widen(self, operand: Operand) -> Operand:
        if operand in self._unrounded:
            return self._unrounded[operand]
        copy = self.operand(operand)
        return self.builder.compute(p.CAST, copy, dtype=float64) if copy.dtype is float32 else copy

    def _round(self, original: Value, wide: Operand) -> Operand:
        self._unrounded[original] = wide
        return self.builder.compute(p.CAST, wide, dtype=float32, name=original.name)

    def allocate(self, allocate: Allocate) -> None:
        if allocate.buffer not in self._wide:
            return super().allocate(allocate)
        buffer = allocate.buffer
        self.buffers[buffer] = wide = Widened(buffer.name, float64, buffer.shape, buffer.role)
        return self.builder.allocate(wide, self._widen(allocate.fill))

    def load(self, load: Load) -> Operand:
        value = super().load(load)
        return self._round(load.result, value) if load.buffer in self._wide else value

    def store(self, store: Store) -> None:
        if store.buffer not in self._wide:
            return super().store(store)
        return self.builder.store(*self.element(store), self._widen(store.value), store.location)

    def compute(self, statement: Compute) -> Operand:
        result, arguments = statement.result, statement.arguments
        if result not in self._partials or self._unrounded.keys().isdisjoint(arguments):
            return super().compute(statement)
        wide = self.builder.compute(statement.primitive, *map(self._widen, arguments))
        return self._round(result, wide)

    def loop(self, loop: Loop) -> None:
        sums = self._split.get(loop)
        if not sums:
            return super().loop(loop)
        most: Dim = 1
        for found in sums:
            most = dims.maximum(most, found.per_iteration(loop) or 1)
        builder, first = self.builder, dim_operand(dims.floor_divide(sum_lengths.SHORT, most))
        count = Term(builder, self.operand(loop.count))
        is_endless = loop.count == ENDLESS
        self._iterations(
            loop, dim_operand(0), first if is_endless else count.minimum(first).operand
        )
        goes_on = Term(builder, first).less(count).operand
        if loop.running is not None:
            running = builder.load(self.buffers[loop.running])
            goes_on = running if is_endless else builder.compute(p.AND, goes_on, running)
        with when(builder, goes_on):
            rest = ENDLESS if is_endless else (count - first).operand
            return self._wide_iterations(
                loop, first, rest, {b for one in sums for b in one.buffers}
            )

    def _wide_iterations(
        self, loop: Loop, start: Operand, count: Operand, summed: set[Buffer]
    ) -> None:
        builder, body = self.builder, list(walk(loop.body))
        outer = summed - {s.buffer for s in body if isinstance(s, Allocate)}
        used = (s.buffer for s in body if isinstance(s, (Load, Store)) and s.buffer in outer)
        narrow = {variable: self.buffers[variable] for variable in used}
        for variable, copy in narrow.items():
            so_far = builder.compute(p.CAST, builder.load(copy), dtype=float64)
            self.buffers[variable] = builder.variable(so_far, variable.name)
        self._wide |= summed
        self._iterations(loop, start, count)
        self._wide -= summed
        for variable, copy in narrow.items():
            result = builder.load(self.buffers[variable])
            builder.store(copy, (), builder.compute(p.CAST, result, dtype=float32))
            self.buffers[variable] = copy

    def _iterations(self, loop: Loop, start: Operand, count: Operand) -> None:
        builder, index = self.builder, Value(int64, loop.index.name)
        with builder.block(self.changed_by(loop.body)) as body:
            self.values[loop.index] = builder.compute(p.ADD, index, start)
            self.block(loop.body)
        builder.loop(index, count, body, loop.running and self.buffers[loop.running])
