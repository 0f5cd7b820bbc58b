"""Chooses which sizes a trace is specialised for.

The first eager call gets a kernel for exactly its shapes. When other shapes come, the sizes that
changed become symbols; if others change later, all do. Python still sees every size's true value,
and guards record what it learnt, so a symbolic trace is reused only where it would be repeated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

from ovl_tf._recent import Recent
from ovl_tf.frontend.context import Shapes
from ovl_tf.frontend.tracing import Subject, Traced, trace_program
from ovl_tf.ir import dims, equalities
from ovl_tf.ir.dims import StaticShape, Symbol

InputShapes = tuple[StaticShape, ...]


class Specialisation(NamedTuple):
    traced: Traced
    output_shapes: tuple[StaticShape, ...]


class Family:
    """The traces of one function with one set of constants, dtypes and ranks."""

    def __init__(self) -> None:
        self.known: Recent[tuple[InputShapes, bool], Specialisation] = Recent(256)
        self._first: InputShapes | None = None
        self._symbolic: frozenset[Symbol] = frozenset()
        self._pinned: frozenset[Symbol] = frozenset()
        self._settled: list[tuple[InputShapes, Traced]] = []

    def specialise(self, subject: Subject, shapes: InputShapes, is_eager: bool) -> Specialisation:
        may_settle = is_eager and not any(None in shape for shape in shapes)
        traced = self._settle(subject, shapes) if may_settle else None
        traced = traced or trace_program(subject, shapes, None)
        result = Specialisation(traced, static_output_shapes(traced, shapes))
        if subject.is_repeatable():
            self.known.setdefault((shapes, is_eager), result)
        return result

    def _settle(self, subject: Subject, shapes: InputShapes) -> Traced | None:
        sizes = cast(Shapes, shapes)
        for pattern, traced in self._settled:
            if not _differences(pattern, shapes) and all(guard(sizes) for guard in traced.guards):
                return traced
        if self._first is None:
            self._first = shapes
        changed = _differences(self._first, shapes) - self._pinned
        if self._symbolic and not changed <= self._symbolic:
            changed = frozenset(_sizes(shapes))
        self._symbolic = (self._symbolic | changed) - self._pinned
        while self._symbolic and shapes != self._first:
            pattern = tuple(
                tuple(None if Symbol(i, k) in self._symbolic else n for k, n in enumerate(shape))
                for i, shape in enumerate(shapes)
            )
            try:
                traced = trace_program(subject, pattern, sizes)
            except Exception:
                return None  # a concrete trace gives the error that counts, if there is one
            if not traced.pinned:
                if subject.is_repeatable():
                    self._settled.append((pattern, traced))
                return traced
            self._pinned |= traced.pinned
            self._symbolic -= traced.pinned
        return None


def _sizes(shapes: InputShapes) -> dict[Symbol, int]:
    return {
        Symbol(number, axis): size
        for number, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
        if size is not None
    }


def _differences(pattern: InputShapes, shapes: InputShapes) -> frozenset[Symbol]:
    given = _sizes(shapes)
    return frozenset(s for s, size in _sizes(pattern).items() if given[s] != size)


def static_output_shapes(traced: Traced, shapes: InputShapes) -> tuple[StaticShape, ...]:
    sizes, solved = _sizes(shapes), equalities.solve(traced.program.requirements)

    def static(shape: Sequence[dims.Dim]) -> StaticShape:
        found = (dims.substitute(dims.substitute(dim, solved), sizes) for dim in shape)
        return tuple(dim if isinstance(dim, int) and dim >= 0 else None for dim in found)

    return tuple(static(buffer.shape) for buffer in traced.program.outputs)
