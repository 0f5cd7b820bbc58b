"""Spreads the long loops of a kernel with few workers over threads.

One kernel runs the loop's whole chunks side by side. The next combines their partial results, runs
the remaining iterations, and goes on. A chunk's length does not depend on the number of threads,
so neither does a sum.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from ovl_tf.analysis.affine import Forms
from ovl_tf.analysis.cost import work_per_worker
from ovl_tf.analysis.dependence import Accumulator, Dependent, unordered_accumulators_of
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Block,
    Buffer,
    Kernel,
    Loop,
    Operand,
    Program,
    Role,
    Statement,
    Store,
    Value,
    dim_operand,
    operand_dim,
    stored_buffers,
    walk,
)
from ovl_tf.ir.types import int64
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.simplify.dead_code import prune
from ovl_tf.transforms.terms import Term, repeat

_MAX_LOOPS = 4
# With several loops, a worker's data stays in the cache between them, and spreading loses that.
_FEW_WORKERS, _FEW_WORKERS_WITH_SEVERAL_LOOPS = 1024, 16
_LONG_FOR_ANY_GRID = 1 << 16
_CHUNK_WORK, _SHORTEST_CHUNK = 1 << 16, 128
_MAX_REPEATED_WORK = 512


def split_reductions(program: Program, contested: Set[Buffer]) -> Program:
    """The stores to `contested` outputs must keep their order, so no loop of them is spread."""
    scratch = list(program.scratch)
    kernels = [part for kernel in program.kernels for part in _parts(kernel, scratch, contested)]
    return replace(program, kernels=tuple(kernels), scratch=tuple(scratch))


def _parts(kernel: Kernel, scratch: list[Buffer], contested: Set[Buffer]) -> Iterator[Kernel]:
    loops = [statement for statement in kernel.body if isinstance(statement, Loop)]
    may_spread = 0 < len(loops) <= _MAX_LOOPS and contested.isdisjoint(stored_buffers(tuple(loops)))
    spread = _Spread.first_in(kernel, len(loops)) if may_spread else None
    if spread is None:
        yield kernel
    while spread is not None:
        scratch += spread.partials.values()
        yield spread.chunks()
        later = _Spread.first_in(spread.after_results(), len(loops))
        if later is None:
            yield spread.rest()
        else:
            scratch += spread.totals.values()
            yield spread.results()
        spread = later


def _chunk_length(kernel: Kernel, loop: Loop, loops: int) -> int | None:
    """None unless the loop may be long, and the workers too few."""
    workers, count = dims.product(kernel.grid), operand_dim(loop.count)
    work = max(dims.typical(work_per_worker(loop.body)), 1)
    if isinstance(workers, int):
        work *= max(workers, 1)
        is_wanted = workers <= (_FEW_WORKERS if loops == 1 else _FEW_WORKERS_WITH_SEVERAL_LOOPS)
    else:
        is_wanted = isinstance(count, int) and count >= _LONG_FOR_ANY_GRID
    length = max(1 << (_CHUNK_WORK // work).bit_length() >> 1, _SHORTEST_CHUNK)
    is_long = count is not None and (not isinstance(count, int) or count >= 4 * length)
    return length if is_wanted and is_long else None


def _can_repeat(before: Block, loop: Loop) -> bool:
    """Whether each chunk can run what comes before the loop, leaving its stores until later."""
    work = work_per_worker(before)
    shared = {buffer for buffer in stored_buffers(before) if buffer.role is not Role.LOCAL}
    return (
        isinstance(work, int)
        and work <= _MAX_REPEATED_WORK
        and not any(isinstance(s, Loop) and operand_dim(s.count) is None for s in walk(before))
        and not any(isinstance(s, Loop) and s.running for s in walk(before))
        and shared.isdisjoint(stored_buffers(loop.body))
        and not any(isinstance(s, Store) and s.accumulate for s in walk(loop.body))
    )


class _Copy(KernelRewriter):
    """A new kernel in which each of the old one's workers appears."""

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.position = tuple(map(self.counter, kernel.position, map(dim_operand, kernel.grid)))
        self._grid, self._keeps_stores = kernel.grid, True

    def for_its_variables(self, block: Block) -> None:
        self._keeps_stores = False
        self.block(block)
        self._keeps_stores = True

    def store(self, store: Store) -> None:
        if self._keeps_stores or store.buffer.role is Role.LOCAL:
            super().store(store)

    def slot(self, row: Operand) -> tuple[Operand]:
        """The worker's element in one row of a table."""
        offset = Term(self.builder, row)
        for index, size in zip(self.position, self._grid, strict=True):
            offset = offset * dim_operand(size) + index
        return (offset.operand,)

    def iterations(self, loop: Loop, start: Operand, count: Dim) -> None:
        if count != 0:
            with repeat(self.builder, dim_operand(count), loop.index.name) as index:
                self.values[loop.index] = (Term(self.builder, start) + index).operand
                self.block(loop.body)


class _Spread:
    """One loop, and the kernels that it becomes."""

    def __init__(
        self, kernel: Kernel, place: int, length: int, accumulators: dict[Buffer, Accumulator]
    ) -> None:
        loop = kernel.body[place]
        assert isinstance(loop, Loop)
        count = operand_dim(loop.count)
        assert count is not None
        self._kernel, self._loop, self._accumulators = kernel, loop, accumulators
        self._before, self._after = kernel.body[:place], kernel.body[place + 1 :]
        self._length, self._count = length, dims.maximum(count, 0)
        self._chunks = dims.floor_divide(self._count, length)
        self.partials, self.totals = self._tables("partial", self._chunks), self._tables("total", 1)

    @classmethod
    def first_in(cls, kernel: Kernel, loops: int) -> _Spread | None:
        for place, loop in enumerate(kernel.body):
            length = _chunk_length(kernel, loop, loops) if isinstance(loop, Loop) else None
            if isinstance(loop, Loop) and length and _can_repeat(kernel.body[:place], loop):
                try:
                    accumulators = unordered_accumulators_of(loop, Forms(kernel.body))
                except Dependent:
                    return None
                return cls(kernel, place, length, accumulators)
        return None

    def _tables(self, kind: str, rows: Dim) -> dict[Buffer, Buffer]:
        size = rows * dims.product(self._kernel.grid)
        return {
            variable: Buffer(f"{kind}_{variable.name}", variable.dtype, (size,), Role.SCRATCH)
            for variable in self._accumulators
        }

    def chunks(self) -> Kernel:
        copy, chunk = _Copy(self._kernel), Value(int64, "chunk")
        builder = copy.builder
        with builder.block() as body:
            copy.for_its_variables(self._before)
            for variable, accumulator in self._accumulators.items():
                builder.store(copy.buffers[variable], (), accumulator.identity(variable.dtype))
            copy.iterations(self._loop, (Term(builder, chunk) * self._length).operand, self._length)
            for variable, table in self.partials.items():
                builder.store(table, copy.slot(chunk), builder.load(copy.buffers[variable]))
        grid, position = (self._chunks, *self._kernel.grid), (chunk, *copy.position)
        return prune(Kernel(f"{self._kernel.name}_chunks", grid, position, tuple(body)))

    def _finish_loop(self, copy: _Copy) -> None:
        builder = copy.builder
        with repeat(builder, dim_operand(self._chunks), "chunk") as chunk:
            for variable, table in self.partials.items():
                own, primitive = copy.buffers[variable], self._accumulators[variable].primitive
                terms = builder.load(own), builder.load(table, copy.slot(chunk))
                builder.store(own, (), builder.compute(primitive, *terms))
        done = self._chunks * self._length
        copy.iterations(self._loop, dim_operand(done), self._count - done)

    def rest(self) -> Kernel:
        """All that `chunks` leaves."""
        copy = _Copy(self._kernel)
        with copy.builder.block() as body:
            copy.block(self._before)
            self._finish_loop(copy)
            copy.block(self._after)
        return self._of(copy, body)

    def results(self) -> Kernel:
        """Only finishes the loop, for `after_results` to go on from."""
        copy = _Copy(self._kernel)
        with copy.builder.block() as body:
            copy.for_its_variables(self._before)
            self._finish_loop(copy)
            for variable, table in self.totals.items():
                total = copy.builder.load(copy.buffers[variable])
                copy.builder.store(table, copy.slot(dim_operand(0)), total)
        return self._of(copy, body)

    def after_results(self) -> Kernel:
        copy = _Copy(self._kernel)
        with copy.builder.block() as body:
            copy.block(self._before)
            for variable, table in self.totals.items():
                total = copy.builder.load(table, copy.slot(dim_operand(0)))
                copy.builder.store(copy.buffers[variable], (), total)
            copy.block(self._after)
        return self._of(copy, body)

    def _of(self, copy: _Copy, body: Sequence[Statement]) -> Kernel:
        return prune(replace(self._kernel, position=copy.position, body=tuple(body)))
