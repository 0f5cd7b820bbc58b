"""Proves inequalities between a kernel's integers, from their definitions and from branches.

Integers wrap, so a polynomial form is trusted as a bound only on the side where it cannot.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.scoped import Scoped
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim, Interval
from ovl_tf.ir.nodes import Compute, Const, Operand, Value, operand_dim
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import DType, bool_, int64, integer_range

_MAX_FACTS = 6  # per value; the newest are kept
_MAX_STEPS = 64  # per proof


class _Fact(NamedTuple):
    """`factor * value + rest >= 0`, where `rest` is over older values."""

    factor: int
    rest: Dim


class _Intervals(dict[Value, Interval]):
    def __missing__(self, value: Value) -> Interval:
        return integer_range(value.dtype)


def _is_moderate(dim: Dim) -> bool:
    return all(abs(factor) < 1 << 30 for _, factor in dims.terms(dim))


class Ranges:
    def __init__(self, definition: Callable[[Operand], Compute | None]) -> None:
        self._definition = definition
        self._forms = Forms()
        self._intervals = _Intervals()
        # Under None are the facts about sizes alone, whose factor is 0.
        self._facts: Scoped[Value | None, tuple[_Fact, ...]] = Scoped()
        self._choices: dict[Value, list[Dim]] = {}  # the value is one of these
        self._seen: set[Value] = set()
        self.scope = self._facts.scope

    def form(self, operand: Operand) -> Dim:
        return self._forms.of(operand)

    def count_up(self, index: Value, count: Operand, is_exact: bool = False) -> None:
        """Learns that `index` runs from 0 up to `count`, a grid's extent if `is_exact`."""
        limit = self.form(count) if is_exact else self._at_most(count)
        greatest = integer_range(int64)[1]
        if limit is not None:
            greatest = min(greatest, self._interval(limit)[1])
            self._learn(limit - 1 - dims.of(index))
            self._learn(limit - 1)
        self._intervals[index] = 0, max(greatest - 1, 0)
        length = self._definition(count)
        if length is not None and length.primitive is p.RANGE_LENGTH:
            self._learn_range(index, *length.arguments)

    def _learn_range(self, index: Value, start: Operand, stop: Operand, step: Operand) -> None:
        if isinstance(step, Const):
            first, last = (start, stop) if step.value > 0 else (stop, start)
            low, high = self._at_least(first), self._at_most(last)
            if low is not None and high is not None:
                longest = self._interval(high - low)[1] // max(abs(int(step.value)), 1)
                self._intervals[index] = 0, min(max(longest, 0), self._intervals[index][1])
                self._learn(high - 1 - low - abs(int(step.value)) * dims.of(index))

    def define(self, operand: Operand) -> None:
        """Learns what follows from how `operand` is computed."""
        statement = self._definition(operand)
        if statement is None or statement.result in self._seen:
            return
        result, arguments = statement.result, statement.arguments
        self._seen.add(result)
        if not (result.dtype.is_integer and arguments[-1].dtype.is_integer):
            if statement.primitive is p.CAST and arguments[0].dtype is bool_:
                self._intervals[result] = 0, 1
            return
        for argument in arguments:
            self.define(argument)
        is_cast = statement.primitive is p.CAST
        form = self._exact(arguments[0]) if is_cast else self._forms.derive(statement)
        if form is not None and (result.dtype is int64 or self._fits(form, result.dtype)):
            self._forms.known[result] = form
        elif len(arguments) > 1:
            self._bound(statement)

    def _bound(self, statement: Compute) -> None:
        result, primitive = statement.result, statement.primitive
        a, b = statement.arguments[-2:]
        value = dims.of(result)
        (a_low, a_high), (b_low, b_high) = self._actual(a), self._actual(b)
        interval: Interval | None = None
        choices = [form for form in (self._exact(a), self._exact(b)) if form is not None]
        if primitive in (p.MINIMUM, p.MAXIMUM, p.WHERE) and len(choices) == 2:
            self._choices[result] = choices
        if primitive in (p.MINIMUM, p.MAXIMUM):
            pick = min if primitive is p.MINIMUM else max
            interval = pick(a_low, b_low), pick(a_high, b_high)
            self._bound_extremum(value, a, b, primitive is p.MINIMUM)
        elif primitive is p.WHERE:
            interval = min(a_low, b_low), max(a_high, b_high)
        elif primitive is p.AND and max(a_low, b_low) >= 0:
            interval = 0, a_high if b_low < 0 else b_high
        elif primitive in p.DIVISIONS and b_low >= 0:
            floors = primitive in (p.FLOOR_DIVIDE, p.MOD) or a_low >= 0
            if floors and primitive in (p.MOD, p.FMOD):
                interval = 0, max(b_high - 1, 0)
                if self._is_positive(b):
                    self._order(result, b, gap=1)
            elif floors:
                interval = min(a_low, 0), max(a_high // max(b_low, 1), 0)
                dividend = self._exact(a)
                if dividend is not None and b_low == b_high > 0:
                    self._learn(dividend - b_low * value)
                    self._learn(b_low * value + b_low - 1 - dividend)
        if interval is not None:
            self._intervals[result] = interval

    def _bound_extremum(self, value: Dim, a: Operand, b: Operand, is_minimum: bool) -> None:
        sign = -1 if is_minimum else 1
        forms = [self._exact(a), self._exact(b)]
        for form in forms:
            if form is not None:
                self._learn(sign * (value - form))
        margins = [None if form is None else self._best_lower_bound(-sign * form) for form in forms]
        if margins[0] is not None and margins[1] is not None:
            self._learn(-sign * value - dims.minimum(margins[0], margins[1]))

    def assume(self, condition: Operand, holds: bool) -> None:
        """Learns a condition's outcome, for the rest of the scope."""
        pending = [(condition, holds)]
        for _ in range(_MAX_STEPS):
            if not pending:
                break
            condition, holds = pending.pop()
            statement = self._definition(condition)
            if statement is None:
                continue
            primitive, arguments = statement.primitive, statement.arguments
            if primitive is p.INVERT:
                pending.append((arguments[0], not holds))
            elif primitive is (p.AND if holds else p.OR):
                pending += [(argument, holds) for argument in arguments]
            elif arguments[-1].dtype.is_integer:
                self._assume_comparison(statement, holds)

    def _assume_comparison(self, statement: Compute, holds: bool) -> None:
        primitive, a = statement.primitive, statement.arguments[0]
        zero = Const(0, a.dtype)
        b = zero if primitive is p.CAST else statement.arguments[1]
        if primitive in (p.LESS, p.LESS_EQUAL):
            is_strict = (primitive is p.LESS) == holds
            self._order(*((a, b) if holds else (b, a)), gap=int(is_strict))
        elif primitive is p.IN_RANGE:
            if holds:
                self._order(zero, a, gap=0)
                self._order(a, b, gap=1)
        elif (primitive is p.EQUAL) == holds:
            self._order(a, b, gap=0)
            self._order(b, a, gap=0)
        else:
            left, right = self._exact(a), self._exact(b)
            if left is not None and right is not None:
                for difference in (left - right, right - left):
                    if self.proves(difference):
                        self._learn(difference - 1)

    def _order(self, lesser: Operand, greater: Operand, gap: int) -> None:
        low, high = self._at_least(lesser), self._at_most(greater)
        if low is not None and high is not None:
            self._learn(high - low - gap)

    def _learn(self, nonnegative: Dim) -> None:
        value = next(reversed(values_in(nonnegative)), None)
        parts = dims.split(nonnegative, value) if value else (0, nonnegative)
        known = self._facts.get(value) or ()
        if parts and isinstance(parts[0], int) and parts not in known:
            self._facts[value] = (_Fact(parts[0], parts[1]), *known)[:_MAX_FACTS]

    def proves(self, goal: Dim, splits: int = 3) -> bool:
        """Whether `goal >= 0`."""
        margins = [0, *(fact.rest for fact in self._facts.get(None) or ())]
        bounds = self._lower_bounds(goal)
        if any(dims.is_nonnegative(bound - margin) for bound in bounds for margin in margins):
            return True
        chosen = next((v for v in reversed(values_in(goal)) if v in self._choices), None)
        if chosen is None or not splits:
            return False
        cases = (dims.substitute(goal, {chosen: form}) for form in self._choices[chosen])
        return all(self.proves(case, splits - 1) for case in cases)

    def decide(self, primitive: Primitive, a: Operand, b: Operand) -> bool | None:
        """The outcome of a comparison of integers, if it is certain."""
        if primitive is p.IN_RANGE:
            index, size = self.form(a), operand_dim(b)
            is_inside = size is not None and self.proves(index) and self.proves(size - 1 - index)
            return is_inside or None
        gap = int(primitive is p.LESS)
        for outcome, lesser, greater in ((True, a, b), (False, b, a)):
            high, low = self._at_most(lesser), self._at_least(greater)
            if high is not None and low is not None and self.proves(low - high - gap):
                return outcome
            gap = 1 - gap
        return None

    def limit(self, index: Value) -> Dim | None:
        """A dimension that a counter stays below, unless only its dtype bounds it."""
        bound = self._best_lower_bound(-dims.of(index))
        return None if bound is None else 1 - bound

    def _best_lower_bound(self, goal: Dim) -> Dim | None:
        return max(filter(_is_moderate, self._lower_bounds(goal)), key=dims.typical, default=None)

    def launch_condition(self, goal: Dim) -> Dim | None:
        """A dimension such that `goal >= 0` in every launch where it is, if a likely one exists."""
        likely = [
            bound
            for bound in self._lower_bounds(goal)
            if not isinstance(bound, int) and _is_moderate(bound)
        ]
        return max(likely, key=dims.typical, default=None)

    def _lower_bounds(self, goal: Dim) -> Iterator[Dim]:
        """Dimensions that are at most `goal`, found by replacing its values, newest first."""
        pending = [goal]
        for _ in range(_MAX_STEPS):
            if not pending:
                return
            goal = pending.pop()
            values = values_in(goal)
            if not values:
                yield goal
                continue
            parts = dims.split(goal, values[-1])
            pending += self._eliminate(values[-1], *parts) if parts else [self._interval(goal)[0]]

    def _eliminate(self, value: Value, factor: Dim, rest: Dim) -> list[Dim]:
        least, greatest = self._interval(factor)
        if least < 0 < greatest:
            return []
        sign = 1 if least >= 0 else -1
        bounds = [factor * self._intervals[value][sign < 0] + rest]
        for fact in reversed(self._facts.get(value) or ()):
            weight = sign * fact.factor
            if weight > 0 and all(k % weight == 0 for _, k in dims.terms(factor)):
                bounds.append(rest - sign * dims.floor_divide(factor, weight) * fact.rest)
            elif weight > 0:
                loose = next(self._lower_bounds(-fact.rest), None)
                if loose is not None:
                    bounds.append(rest - sign * factor * dims.floor_divide(-loose, weight))
        return bounds

    def _interval(self, form: Dim) -> Interval:
        return dims.interval(form, self._intervals)

    def _fits(self, form: Dim, dtype: DType) -> bool:
        (low, high), (least, greatest) = self._interval(form), integer_range(dtype)
        return least <= low and high <= greatest

    def _exact(self, operand: Operand) -> Dim | None:
        form = self.form(operand)
        return form if self._fits(form, operand.dtype) else None

    def _actual(self, operand: Operand) -> Interval:
        form = self._exact(operand)
        return integer_range(operand.dtype) if form is None else self._interval(form)

    def _at_most(self, operand: Operand) -> Dim | None:
        """The form, if wrapping can only have made the operand smaller."""
        form = self.form(operand)
        is_above = self._interval(form)[0] >= integer_range(operand.dtype)[0]
        return form if is_above or self.proves(form) else None

    def _at_least(self, operand: Operand) -> Dim | None:
        form = self.form(operand)
        return form if self._interval(form)[1] <= integer_range(operand.dtype)[1] else None

    def _is_positive(self, operand: Operand) -> bool:
        form = self._exact(operand)
        return form is not None and self.proves(form - 1)
