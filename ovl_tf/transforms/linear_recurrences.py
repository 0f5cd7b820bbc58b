"""Turns a local tensor that a loop keeps rescaling and adding to into a plain weighted sum.

After `a[d] = a[d] * fade + weight * x[j, d]` for each `j`, `a` is a sum of rows of `x`, each times
its weight and all later fades. Those coefficients are scalars, so finding them first costs little,
and leaves a contraction. A running softmax and a moving average have this form. No fade may exceed
one, or the coefficients could overflow or cancel where the sum as written does not.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ovl_tf.analysis.reductions import Guard, Listing
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    Allocate,
    Buffer,
    Compute,
    Const,
    Kernel,
    Load,
    Loop,
    Operand,
    Role,
    Store,
    dim_operand,
    operand_dim,
)
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import DType, float64
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.slices import Slice
from ovl_tf.transforms.terms import Term, repeat

_MAX_DEPTH = 8  # of an update's expression


class _Recurrence(NamedTuple):
    buffer: Buffer
    loop: Loop
    updates: dict[Loop, Store]  # each loop goes over the whole buffer
    row: Operand  # the element of `x`
    row_loop: Loop


def unfold_linear_recurrences(listing: Listing) -> Kernel:
    """The first one that is found, if any."""
    kernel = listing.kernel
    for loop in (s for s in kernel.body if isinstance(s, Loop) and s.index in listing.counts):
        for start in (s for s in kernel.body if isinstance(s, Allocate)):
            if found := _recurrence(listing, start.buffer, loop):
                return _Unfolder(listing, found).kernel(kernel)
    return kernel


def _recurrence(listing: Listing, buffer: Buffer, loop: Loop) -> _Recurrence | None:
    if len(buffer.shape) != 1 or not buffer.dtype.is_float or listing.checks:
        return None
    uses = [s for s in listing.uses[buffer] if loop in listing.places[s].loops]
    updates, rows, is_rescaled = {}, list[tuple[Operand, Loop]](), False
    for store in (s for s in uses if isinstance(s, Store)):
        inner = listing.places[store].loops[-1]
        is_whole = store.index == (inner.index,) and operand_dim(inner.count) == buffer.shape[0]
        others = (s for s in inner.body if s is not store and not isinstance(s, (Compute, Load)))
        if not is_whole or len(listing.places[store].loops) != 2 or inner.running or any(others):
            return None
        if store not in inner.body or (found := _rows_in(listing, store.value, store, 0)) is None:
            return None
        if not _fades(listing, store.value, store):
            return None
        updates[inner] = store
        rows += ((row, inner) for row in found)
        s = listing.definitions.get(store.value)
        is_sum = isinstance(s, Compute) and s.primitive in (p.ADD, p.SUBTRACT)
        old = (listing.definitions.get(x) for x in s.arguments) if is_sum else ()  # type: ignore[union-attr]
        is_rescaled |= not any(isinstance(x, Load) and x.buffer is buffer for x in old)
    if len(rows) != 1 or not is_rescaled:
        return None
    if any(listing.places[s].loops[-1] not in updates for s in uses):
        return None
    ((row, row_loop),) = rows
    needed = [row, *(x for guard in _guards(listing, row_loop) for x in guard.operands)]
    loads = (s for s in listing.behind(needed) if isinstance(s, Load))
    is_shared = not listing.counters(row).issuperset(listing.kernel.position)
    is_pure = all(load.buffer.role is not Role.LOCAL for load in loads)
    return _Recurrence(buffer, loop, updates, row, row_loop) if is_pure and is_shared else None


def _guards(listing: Listing, loop: Loop) -> tuple[Guard, ...]:
    return listing.places[loop].guards


def _has_old(listing: Listing, operand: Operand, store: Store) -> bool:
    return any(isinstance(s, Load) and s.buffer is store.buffer for s in listing.behind([operand]))


def _is_scalar(listing: Listing, operand: Operand, store: Store) -> bool:
    varies = store.index[0] in listing.counters(operand)
    return not varies and not _has_old(listing, operand, store)


def _fades(listing: Listing, value: Operand, store: Store) -> bool:
    """Whether the old element is in the value once, times something no larger than one."""
    s = listing.definitions.get(value)
    if not isinstance(s, Compute):
        return _has_old(listing, value, store)
    olds = [x for x in s.arguments if _has_old(listing, x, store)]
    if len(olds) != 1 or not _fades(listing, olds[0], store):
        return False
    other = s.arguments[s.arguments[0] is olds[0]]
    if s.primitive is p.DIVIDE:
        return isinstance(other, Const) and bool(abs(other.value) >= 1)
    return s.primitive is not p.MULTIPLY or _is_small(listing, other, listing.places[store].guards)


def _is_small(listing: Listing, value: Operand, guards: Sequence[Guard]) -> bool:
    """Whether its magnitude is at most one."""

    def made_by(operand: Operand, *primitives: Primitive) -> tuple[Operand, ...]:
        s = listing.definitions.get(operand)
        return s.arguments if isinstance(s, Compute) and s.primitive in primitives else ()

    def is_at_most(low: Operand, high: Operand) -> bool:
        if any(made_by(guard.value, p.LESS) == (low, high) and guard.holds for guard in guards):
            return True
        if choice := made_by(high, p.WHERE):
            return choice[2] is low and made_by(choice[0], p.LESS) == (low, choice[1])
        for x in made_by(high, p.MAXIMUM):
            choice = made_by(x, p.WHERE)  # by which Python's `max` passes over a NaN
            if x is low or (choice and choice[2] is low and made_by(choice[0], p.ISNAN) == (low,)):
                return True
        return False

    if isinstance(value, Const):
        return bool(abs(value.value) <= 1)
    if exponent := made_by(value, p.EXP):
        difference = made_by(exponent[0], p.SUBTRACT)
        return bool(difference) and is_at_most(*difference)
    return bool(made_by(value, p.SIGMOID, p.TANH))


def _rows_in(listing: Listing, value: Operand, store: Store, depth: int) -> list[Operand] | None:
    """None unless the value is the old element and these rows, each times a scalar."""
    s = listing.definitions.get(value)
    if s is None or _is_scalar(listing, value, store) or depth > _MAX_DEPTH:
        return None
    if isinstance(s, Load) and s.buffer is store.buffer:
        return [] if s.index == store.index else None
    if isinstance(s, Compute) and (parts := _linear_parts(listing, s, store)):
        found = [_rows_in(listing, part, store, depth + 1) for part in parts]
        return None if None in found else [row for rows in found for row in rows or ()]
    return None if _has_old(listing, value, store) else [value]


def _linear_parts(listing: Listing, s: Compute, store: Store) -> list[Operand]:
    """The arguments in which it is linear, if it is worth taking apart."""
    parts = [x for x in s.arguments if not _is_scalar(listing, x, store)]
    if s.primitive in (p.ADD, p.SUBTRACT):
        return list(s.arguments) if _has_old(listing, s.result, store) else []
    is_scaled = s.primitive is p.MULTIPLY or (s.primitive is p.DIVIDE and parts == [s.arguments[0]])
    return parts if is_scaled and len(parts) == 1 else []


class _Unfolder(KernelRewriter):
    def __init__(self, listing: Listing, recurrence: _Recurrence) -> None:
        super().__init__()
        self._listing, self._found = listing, recurrence
        self._count = dims.maximum(listing.counts[recurrence.loop.index], 0)

    def loop(self, loop: Loop) -> None:
        if loop in self._found.updates:
            return self._note(loop, self._found.updates[loop])
        if loop is not self._found.loop:
            return super().loop(loop)
        builder, dtype = self.builder, self._found.buffer.dtype
        self._fades, self._weights = fades, weights = (
            Buffer("fades", dtype, (self._count,), Role.LOCAL),
            Buffer("weights", dtype, (self._count,), Role.LOCAL),
        )
        builder.allocate(fades, Const(1, dtype))
        builder.allocate(weights, Const(0, dtype))
        self.added += fades, weights
        super().loop(loop)
        # In float64, since the product of all fades may leave the range that the sum stays in.
        later = builder.variable(Const(1, float64), "later_fades")
        with repeat(builder, dim_operand(self._count)) as step:
            j, product = (
                ((Term(builder, dim_operand(self._count - 1)) - step).operand,),
                builder.load(later),
            )
            weight = self._cast(builder.load(weights, j), float64).scale(product)
            builder.store(weights, j, self._cast(weight.operand, dtype).operand)
            builder.store(
                later, (), (self._cast(builder.load(fades, j), float64) * product).operand
            )
        return self._add_rows(self._cast(builder.load(later), dtype))

    def _cast(self, operand: Operand, dtype: DType) -> Term:
        return Term(self.builder, self.builder.compute(p.CAST, operand, dtype=dtype))

    def _note(self, loop: Loop, store: Store) -> None:
        """Composes this update with the iteration's earlier ones."""
        builder, j = self.builder, (self.operand(self._found.loop.index),)
        for s in loop.body:
            if isinstance(s, (Compute, Load)) and _is_scalar(self._listing, s.result, store):
                self.statement(s)
        fade, weight = self._coefficients(store.value, store)
        fade = fade or Term(builder, Const(0, store.buffer.dtype))
        is_first = loop is next(iter(self._found.updates))
        if not is_first:
            old = Term(builder, builder.load(self._weights, j)).scale(fade)
            fade, weight = fade * builder.load(self._fades, j), old + weight if weight else old
        builder.store(self._fades, j, fade.operand)
        if weight is not None:
            builder.store(self._weights, j, weight.operand)

    def _coefficients(self, value: Operand, store: Store) -> tuple[Term | None, Term | None]:
        """Of the old element, and of the row."""
        s, one = self._listing.definitions[value], Term(self.builder, Const(1, value.dtype))
        parts = _linear_parts(self._listing, s, store) if isinstance(s, Compute) else []
        if not isinstance(s, Compute) or not parts:
            return (None, one) if value is self._found.row else (one, None)
        first, *other = (self._coefficients(part, store) for part in parts)
        if not other:
            scalar = self.operand(next(x for x in s.arguments if x is not parts[0]))
            a, b = (x and x.of(s.primitive, x.operand, scalar) for x in first)
            return a, b
        second = (y and (-y if s.primitive is p.SUBTRACT else y) for y in other[0])
        a, b = (x + y if x and y else x or y for x, y in zip(first, second, strict=True))
        return a, b

    def _add_rows(self, all_fades: Term) -> None:
        builder, listing, found = self.builder, self._listing, self._found
        total, length = self.buffers[found.buffer], dim_operand(found.buffer.shape[0])
        start, first, *_ = listing.uses[found.buffer]
        is_from_zero = isinstance(start, Allocate) and start.fill == Const(0, total.dtype)
        if not is_from_zero or found.loop not in listing.places[first].loops:
            with repeat(builder, length) as d:
                old = Term(builder, builder.load(total, (d,)))
                builder.store(total, (d,), old.scale(all_fades).operand)
        position: dict[Operand, Operand] = {k: self.operand(k) for k in listing.kernel.position}
        with repeat(builder, dim_operand(self._count), found.loop.index.name) as j:
            copy = Slice(listing, builder, {**position, found.loop.index: j})
            with copy.under(_guards(listing, found.row_loop)), repeat(builder, length) as d:
                copy.values[found.row_loop.index] = d
                term = Term(builder, builder.load(self._weights, (j,))) * copy.value(found.row)
                builder.store(total, (d,), (term + builder.load(total, (d,))).operand)
