"""What two runs of some stores must have in common if they reach the same element."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from ovl_tf.analysis.accesses import Access, are_disjoint, determined, lie_in_bands, reach_of
from ovl_tf.analysis.affine import values_in
from ovl_tf.analysis.value_numbers import ValueNumbers
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import Compute, Kernel, Value, operand_dim
from ovl_tf.ir.types import bool_, int64

_MAX_COMPARED = 64

_Counts = dict[Value, Dim | None]  # how many consecutive values each can take


class Writers:
    def __init__(self, kernel: Kernel) -> None:
        self._position = set(kernel.position)
        self.numbers = ValueNumbers(kernel)

    def shared(self, stores: Sequence[Access], given: Iterable[Value] = ()) -> set[Value]:
        """The components of the position that are equal wherever two of the stores meet."""
        found = self._known(stores, given)
        if found == self._position or len(stores) == 1:
            return found
        meeting: list[Sequence[Access]] = [(store,) for store in stores]
        if not lie_in_bands(stores):
            if len(stores) > _MAX_COMPARED:
                return found
            meeting += (two for two in itertools.combinations(stores, 2) if not are_disjoint(*two))
        return found | set.intersection(*(self._known(group, given) for group in meeting))

    def _known(self, stores: Sequence[Access], given: Iterable[Value]) -> set[Value]:
        counts: _Counts = {}
        for counter, count in stores[0].counters.items():
            limits = {store.limits.get(counter) for store in stores}
            counts[counter] = limits.pop() if len(limits) == 1 else count
        known = {c for c, n in counts.items() if n is not None and dims.interval(n)[1] <= 1}
        known.update(given)
        forms = list(set.intersection(*(set(self._zeros(store)) for store in stores)))
        for axis in range(len(stores[0].index)):
            forms += self._common_form(stores, axis, counts)
        explained: set[Value] = set()
        progress = None
        while progress != (len(known), len(forms)):
            progress = len(known), len(forms)
            values = {value for form in forms for value in values_in(form)}
            known |= {value for value in values if self.numbers.is_fixed_by(value, known)}
            extents = {v: 1 if v in known else self._count(v, counts) for v in values}
            known |= determined(forms, extents)
            for value in known - explained:
                if (form := self._undone(value, known, counts)) is not None:
                    explained.add(value)
                    forms.append(form)
        return known & self._position

    def _zeros(self, store: Access) -> Iterator[Dim]:
        """The forms that are zero wherever the store runs."""
        pending = [(arm.branch.condition, arm.is_then) for arm in store.arms]
        seen = set(pending)
        while pending:
            condition, holds = pending.pop()
            test = self.numbers.definitions.get(condition)
            if test is None:
                continue
            left, right = test.arguments[0], test.arguments[-1]
            if left.dtype is bool_ and test.primitive in (p.INVERT, p.AND if holds else p.OR):
                parts = {(part, holds != (test.primitive is p.INVERT)) for part in test.arguments}
                pending += parts - seen
                seen |= parts
            elif left.dtype is int64 and test.primitive is (p.EQUAL if holds else p.NOT_EQUAL):
                yield self.numbers.form(left) - self.numbers.form(right)
            elif left.dtype is int64 and test.primitive is p.CAST and not holds:
                yield self.numbers.form(left)

    def _common_form(self, stores: Sequence[Access], axis: int, counts: _Counts) -> list[Dim]:
        """One form for all of the stores' indices, with a new counter for how they differ."""
        forms = [self.numbers.form(store.statement.index[axis]) for store in stores]
        if len(set(forms)) == 1:
            return forms[:1]
        loops = {c: 0 for store in stores for c in store.counters if c not in self._position}
        own = {_without_constant(dims.substitute(form, loops)) for form in forms}
        if len(own) > 1:
            return []
        base = own.pop()
        rests = [form - base for form in forms]
        moves = [rest - dims.substitute(rests[0], loops) for rest in rests]
        steps = (dims.split(rest, c) for rest in rests for c in values_in(rest) if c in loops)
        candidates = [*(step[0] for step in steps if step), *moves]
        unit = next((u for u in candidates if all(_divides(u, move) for move in moves)), 1)
        reaches = [reach_of(rest, store, set()) for rest, store in zip(rests, stores, strict=True)]
        lows = [reach.low for reach in reaches if reach and reach.low is not None]
        highs = [reach.high for reach in reaches if reach and reach.high is not None]
        digit = Value(int64)
        counts[digit] = None
        if len(lows) == len(highs) == len(stores):
            low = next((a for a in lows if all(dims.is_nonnegative(b - a) for b in lows)), None)
            high = next((a for a in highs if all(dims.is_nonnegative(a - b) for b in highs)), None)
            if low is not None and high is not None and _divides(unit, high - low):
                counts[digit] = dims.floor_divide(high - low, unit) + 1
        return [base + unit * dims.of(digit)]

    def _count(self, value: Value, counts: _Counts) -> Dim | None:
        step = self.numbers.definitions.get(value)
        divisor = operand_dim(step.arguments[1]) if step and step.primitive is p.MOD else None
        return divisor if divisor and dims.is_nonnegative(divisor) else counts.get(value)

    def _undone(self, value: Value, known: set[Value], counts: _Counts) -> Dim | None:
        """The form of the operand, if it can be told from the value."""
        step, numbers = self.numbers.definitions.get(value), self.numbers
        if step is None or step.arguments[0].dtype is not int64:
            return None
        form, other = numbers.form(step.arguments[0]), step.arguments[-1]
        if step.primitive is p.XOR and numbers.is_fixed_by(other, known):
            return form
        if step.primitive is not p.MOD or not numbers.is_fixed_by(other, known):
            return None
        quotients = (numbers.definitions.get(v) for v in known)
        if any(q and q.primitive is p.FLOOR_DIVIDE and self._match(q, step) for q in quotients):
            return form
        # A rotation: one counter, which goes round at most once.
        free = [v for v in values_in(form) if not numbers.is_fixed_by(v, known)]
        count, period = counts.get(free[0]) if len(free) == 1 else None, operand_dim(other)
        if count is None or period is None or not dims.is_nonnegative(period - count):
            return None
        return form if (dims.split(form, free[0]) or (0, 0))[0] in (1, -1) else None

    def _match(self, one: Compute, other: Compute) -> bool:
        first = self.numbers.first
        return [*map(first, one.arguments)] == [*map(first, other.arguments)]


def _without_constant(form: Dim) -> Dim:
    terms = dims.terms(form)
    return dims.from_terms(t for t in terms if any(isinstance(atom, Value) for atom in t[0]))


def _divides(unit: Dim, form: Dim) -> bool:
    is_simple = len(dims.terms(unit)) == 1 and not values_in(unit) and dims.is_nonnegative(unit)
    return is_simple and dims.mod(form, unit) == 0
