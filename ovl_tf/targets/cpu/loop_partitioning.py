"""Specialises a worker for the middle of its row, where tests for the edges all go one way.

There a stencil's branches are decided, and clamped or wrapped indices are plain ones.
"""

from __future__ import annotations

from typing import NamedTuple

from ovl_tf.analysis.affine import Forms, sizes_in, values_in
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    FALSE,
    TRUE,
    Allocate,
    Block,
    Check,
    Compute,
    Kernel,
    Operand,
    Value,
    operand_dim,
    walk,
)
from ovl_tf.ir.types import int64
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.simplify.dead_code import prune

_SHORTEST_ROW = 24
_MAX_BOUNDS = 16
_LARGEST = 1 << 61  # so that no difference of two wraps


class Interior(NamedTuple):
    """`body` serves the workers from the greatest of `starts` up to the least of `stops`."""

    body: Block
    starts: list[Dim]  # over sizes and the position's other components
    stops: list[Dim]
    originals: dict[Check, Check]  # of the checks in `body`

    @property
    def sizes(self) -> list[Dim]:
        """Deciding a test can leave arithmetic on sizes that the edges do not have."""
        return [*sizes_in(self.body), *self.starts, *self.stops]


def interior_of(kernel: Kernel) -> Interior | None:
    has_tensors = any(isinstance(s, Allocate) and s.buffer.shape for s in walk(kernel.body))
    if has_tensors or dims.typical(kernel.grid[-1]) < _SHORTEST_ROW:
        return None
    copy = _Specialiser(kernel)
    with copy.builder.block() as body:
        copy.block(kernel.body)
    if not (copy.starts or copy.stops):
        return None
    specialised = prune(Kernel(kernel.name, kernel.grid, kernel.position, tuple(body)))
    return Interior(specialised.body, list(copy.starts), list(copy.stops), copy.originals)


class _Specialiser(KernelRewriter):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.values.update((index, index) for index in kernel.position)
        self.starts: dict[Dim, None] = {}
        self.stops: dict[Dim, None] = {}
        self._position, self._forms = kernel.position, Forms()
        self._counts: dict[Value, Dim] = dict(zip(kernel.position, kernel.grid, strict=True))

    def counter(self, index: Value, count: Operand) -> Value:
        copy, known = super().counter(index, count), operand_dim(count)
        if known is not None:
            self._counts[copy] = known
        return copy

    def compute(self, statement: Compute) -> Operand:
        arguments = self.operands(statement.arguments)
        if len(arguments) == 2 and arguments[0].dtype is int64:
            decided = self._decide(statement.primitive, *arguments)
            if decided is not None:
                return decided
        return self._with_form(super().compute(statement))

    def _with_form(self, result: Operand) -> Operand:
        definition = self.builder.definition(result)
        if definition and result.dtype is int64 and (form := self._forms.derive(definition)):
            self._forms.known[definition.result] = form
        return result

    def _decide(self, primitive: p.Primitive, left: Operand, right: Operand) -> Operand | None:
        a, b = self._forms.of(left), self._forms.of(right)
        if not (self._is_tame(a) and self._is_tame(b)):
            return None
        if primitive in (p.LESS, p.LESS_EQUAL):
            margin = b - a - (primitive is p.LESS)
            return TRUE if self._assume(margin) else FALSE if self._assume(-1 - margin) else None
        if primitive in (p.EQUAL, p.NOT_EQUAL) and (
            self._assume(a - b - 1) or self._assume(b - a - 1)
        ):
            return TRUE if primitive is p.NOT_EQUAL else FALSE
        if primitive in (p.MINIMUM, p.MAXIMUM):
            low, high = (left, right) if primitive is p.MINIMUM else (right, left)
            return low if self._assume(b - a) else high if self._assume(a - b) else None
        if primitive is p.IN_RANGE and self._assume(a, b - 1 - a):
            return TRUE
        # A short period is a pattern along the row, not an edge.
        if primitive is p.MOD and 2 * self._in_the_middle(b) > self._row_length():
            if self._assume(a, b - 1 - a):
                return left
            if self._assume(a - b, 2 * b - 1 - a):
                return self._with_form(self.builder.compute(p.SUBTRACT, left, right))
        return None

    def _is_tame(self, form: Dim) -> bool:
        values = values_in(form)
        if not all(value in self._counts for value in values):
            return False
        known = {value: (0, dims.interval(self._counts[value])[1]) for value in values}
        return all(abs(end) < _LARGEST for end in dims.interval(form, known))

    def _row_length(self) -> int:
        return dims.typical(self._counts[self._position[-1]])

    def _in_the_middle(self, form: Dim) -> int:
        middle = {value: dims.typical(self._counts[value]) // 2 for value in values_in(form)}
        return dims.typical(dims.substitute(form, middle))

    def _assume(self, *margins: Dim) -> bool:
        """Narrows the interior to where all are at least 0, if it then still has the middle."""
        lowest = [self._at_worst(margin) for margin in margins]
        parts = [None if form is None else dims.split(form, self._position[-1]) for form in lowest]
        if not (
            len(self.starts) + len(self.stops) < _MAX_BOUNDS
            and all(part and part[0] in (1, -1) for part in parts)
            and all(form is not None and self._in_the_middle(form) >= 0 for form in lowest)
        ):
            return False
        for factor, rest in filter(None, parts):
            (self.starts if factor == 1 else self.stops)[-rest if factor == 1 else rest + 1] = None
        return True

    def _at_worst(self, margin: Dim) -> Dim | None:
        """The least that it is in any iteration of the loops around it."""
        for index in values_in(margin):
            if index not in self._position:
                factor, rest = dims.split(margin, index) or (None, 0)
                if not isinstance(factor, int):
                    return None
                margin = rest + min(factor, 0) * (self._counts[index] - 1)
        return margin
