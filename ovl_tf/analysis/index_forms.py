"""Indices as polynomials, simplified with what is known of the values in them."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Sequence

from ovl_tf.analysis.affine import values_in
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import Value
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import int64


class Cause(enum.IntEnum):
    """What decides a value. Of several causes, the greatest counts."""

    LOOP = 0
    ELEMENT = 1  # the index of the output's element that is asked about
    DATA = 2


class Unknowns:
    """The values that forms are over, each from 0 up to its count, if it has one.

    Forms hold away from the edges: clamping or wrapping an index to one of `edges` is left out.
    """

    def __init__(self, edges: Collection[Dim]) -> None:
        self._edges = edges
        self._causes: dict[Value, Cause] = {}
        self._counts: dict[Value, Dim | None] = {}
        self._named: dict[object, Value] = {}

    def new(self, key: object, cause: Cause, count: Dim | None = None) -> Dim:
        """Equal keys give the same value."""
        if count == 1:
            return 0
        value = self._named.setdefault((key, cause, count), Value(int64))
        self._causes[value], self._counts[value] = cause, count
        return dims.of(value)

    def cause(self, *forms: Dim) -> Cause:
        return max((self._causes[v] for form in forms for v in values_in(form)), default=Cause.LOOP)

    def compute(self, primitive: Primitive, arguments: Sequence[Dim]) -> Dim:
        a, b = arguments[0], arguments[-1]
        if primitive in (p.ADD, p.SUBTRACT, p.NEGATIVE, p.MULTIPLY):
            return {p.ADD: a + b, p.SUBTRACT: a - b, p.NEGATIVE: -a}.get(primitive, a * b)
        if primitive is p.RANGE_LENGTH and b in (1, -1):
            return (arguments[1] - a) * b
        if primitive in (p.MINIMUM, p.MAXIMUM):
            for index, limit in (a, b), (b, a):
                is_top = limit in self._edges or limit + 1 in self._edges
                if values_in(index) and (is_top if primitive is p.MINIMUM else limit == 0):
                    return index
        if primitive in (p.FLOOR_DIVIDE, p.MOD) and b != 0 and dims.is_nonnegative(b):
            return self._divide(a, b)[primitive is p.MOD]
        return self.new((primitive, *arguments), self.cause(*arguments))

    def _divide(self, dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
        """This takes a flat offset apart again, as a reshape does."""
        if not values_in(dividend):
            return dims.floor_divide(dividend, divisor), dims.mod(dividend, divisor)
        parts = [dims.from_terms([term]) for term in dims.terms(dividend)]
        quotients = [dims.floor_divide(part, divisor) for part in parts]
        whole = sum(q for q, part in zip(quotients, parts, strict=True) if q * divisor == part)
        rest = dividend - whole * divisor
        cause, ends = self.cause(rest), self.ends(rest, Cause.DATA)
        if ends and dims.is_nonnegative(ends[0]) and dims.is_nonnegative(divisor - 1 - ends[1]):
            return whole, rest
        count = None
        if ends and ends[0] == 0 and not values_in(ends[1]):
            count = dims.floor_divide(ends[1] + 1, divisor)
            count = count if count * divisor == ends[1] + 1 else None
        quotient = self.new(("//", rest, divisor), cause, count)
        wraps = divisor in self._edges and count is None
        return whole + quotient, rest if wraps else self.new(("%", rest, divisor), cause, divisor)

    def ends(self, form: Dim, up_to: Cause) -> tuple[Dim, Dim] | None:
        """The least and greatest that it takes, as the values with up to this cause vary."""
        low, high = self._end(form, up_to, False), self._end(form, up_to, True)
        return None if low is None or high is None else (low, high)

    def _end(self, form: Dim, up_to: Cause, is_high: bool) -> Dim | None:
        # Newest first, since a count can depend on older values.
        while free := [value for value in values_in(form) if self._causes[value] <= up_to]:
            stride, rest = dims.split(form, free[-1]) or (None, 0)
            if stride is None or not any(map(dims.is_nonnegative, (stride, -stride))):
                return None
            if dims.is_nonnegative(stride) != is_high:
                form = rest
            elif (count := self._counts[free[-1]]) is None:
                return None
            else:
                form = rest + stride * (count - 1)
        return form


def solved(zero: Dim, candidates: Iterable[Value]) -> dict[Value, Dim]:
    """The first of the candidates that follows from a form being zero, if any does."""
    for value in candidates:
        stride, rest = dims.split(zero, value) or (0, 0)
        if stride in (1, -1):
            return {value: -stride * rest}
    return {}
