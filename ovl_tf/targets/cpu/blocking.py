"""Cuts a group of axes into blocks, each of which has consecutive places in a buffer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from ovl_tf.analysis.cost import Bounded, extent
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import Compute, Operand, Value, dim_operand
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.terms import Term, repeat


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


class Blocking:
    """A block has a stretch of the last axis or, if that is short, several whole runs of it."""

    def __init__(self, counts: Mapping[Value, Dim], most: int, multiple: int) -> None:
        self.counts = {axis: dims.maximum(count, 0) for axis, count in counts.items()}
        *self.outer, self.inner = counts
        self.length = self.counts[self.inner]
        self.runs = dims.product(self.counts[axis] for axis in self.outer)
        self.stretch: Dim = dims.maximum(dims.minimum(self.length, most), 1)
        if isinstance(self.length, int) and self.length > most:
            self.stretch = _even_share(self.length, most, multiple)
        self.runs_each: Dim = dims.floor_divide(most, self.stretch) if self.outer else 1
        if isinstance(self.runs, int) and isinstance(self.runs_each, int):
            self.runs_each = _even_share(max(self.runs, 1), self.runs_each, 1)
        held = self.stretch * self.runs_each
        self.capacity = round_up(held, multiple) if isinstance(held, int) else most
        self.stretches = dims.divide_up(self.length, self.stretch)
        self.blocks = dims.divide_up(self.runs, self.runs_each) * self.stretches


def _even_share(total: int, most: int, multiple: int) -> int:
    parts = -(-total // most)
    return round_up(-(-total // parts), multiple)


class Block:
    """One block of a `Blocking`, whose bounds are computed where this is made."""

    def __init__(self, builder: Builder, blocking: Blocking, number: Operand) -> None:
        self._builder, self.blocking = builder, blocking
        term, stretches = Term(builder, number), dim_operand(dims.maximum(blocking.stretches, 1))
        zero = Term(builder, dim_operand(0))
        run, stretch = (
            (term.floor_divide(stretches), term.mod(stretches)) if blocking.outer else (zero, term)
        )
        self._first_run = run * dim_operand(blocking.runs_each)
        self._start = stretch * dim_operand(blocking.stretch)
        self._runs = self._at_most(blocking.runs_each, dim_operand(blocking.runs), self._first_run)
        self._length = self._at_most(blocking.stretch, dim_operand(blocking.length), self._start)
        self.size = (Term(builder, self._runs) * self._length).operand

    def _at_most(self, most: Dim, total: Operand, start: Term) -> Operand:
        if isinstance(most, int) and total == dim_operand(most):
            return total
        count, left = (
            Bounded(min(extent(most), self.blocking.capacity)),
            (Term(self._builder, total) - start).operand,
        )
        self._builder.append(Compute(count, p.MINIMUM, (left, dim_operand(most))))
        return count

    @contextlib.contextmanager
    def runs(self, counters: dict[Operand, Operand]) -> Iterator[Term]:
        """A loop over the runs, which sets the outer axes' counters. Gives a run's first place."""
        builder, blocking = self._builder, self.blocking
        if not blocking.outer:
            yield Term(builder, dim_operand(0))
            return
        with repeat(builder, self._runs) as run:
            counters.update(_unravelled(self._first_run + run, blocking.outer, blocking.counts))
            yield Term(builder, run) * self._length

    @contextlib.contextmanager
    def stretch(self, counters: dict[Operand, Operand], first: Term) -> Iterator[Term]:
        """A loop along a run, which sets the last axis's counter. Gives each element's place."""
        with repeat(self._builder, self._length, self.blocking.inner.name) as step:
            self.step = step
            counters[self.blocking.inner] = (self._start + step).operand
            yield first + step


def _unravelled(
    number: Term, axes: Sequence[Value], counts: Mapping[Value, Dim]
) -> Iterator[tuple[Value, Operand]]:
    for axis in reversed(axes[1:]):
        count = dim_operand(dims.maximum(counts[axis], 1))
        yield axis, number.mod(count).operand
        number = number.floor_divide(count)
    yield axes[0], number.operand
