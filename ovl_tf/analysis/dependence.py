"""Whether a loop's iterations can run side by side, and which variables then need combining."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import NamedTuple

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Allocate,
    Buffer,
    Compute,
    Const,
    Load,
    Loop,
    Operand,
    Role,
    Statement,
    Store,
    Value,
    has_loop,
    operands,
    walk,
)
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import DType, integer_range

_COMBINING = (p.ADD, p.MULTIPLY, p.MINIMUM, p.MAXIMUM, p.AND, p.OR, p.XOR)


class Dependent(Exception):
    """Says why the iterations must run one after another."""


class Accumulator(NamedTuple):
    """A variable that each iteration combines with something that does not depend on it."""

    primitive: Primitive
    scan: Compute | None = None  # the update, if the loop also uses the running value

    def identity(self, dtype: DType) -> Const:
        low, high = (-float("inf"), float("inf")) if dtype.is_float else integer_range(dtype)
        values = {p.ADD: -0.0, p.MULTIPLY: 1, p.MINIMUM: high, p.MAXIMUM: low, p.AND: -1}
        return Const(values.get(self.primitive, 0), dtype)


def accumulators_of(loop: Loop, forms: Forms) -> dict[Buffer, Accumulator]:
    """Raises Dependent if anything else flows from one iteration to another."""
    if loop.running is not None:
        raise Dependent("it can end early")
    statements = list(walk(loop.body))
    own, inner = _defined_by(statements)
    accesses: dict[Buffer, list[Load | Store]] = defaultdict(list)
    users: dict[Operand, list[Statement]] = defaultdict(list)
    for statement in statements:
        if isinstance(statement, (Load, Store)) and statement.buffer not in own:
            accesses[statement.buffer].append(statement)
        for operand in operands(statement):
            users[operand].append(statement)
    found = {}
    for buffer, group in accesses.items():
        if not any(isinstance(access, Store) for access in group):
            continue
        if buffer.is_variable:
            found[buffer] = reduction_of(buffer, statements) or _scan(buffer, group, loop, users)
        elif not _keeps_order(group, loop, forms, inner):
            raise Dependent(f"iterations may touch the same element of `{buffer.name}`")
    return found


def unordered_accumulators_of(loop: Loop, forms: Forms) -> dict[Buffer, Accumulator]:
    """Stricter than for vectors: threads keep no order, and do not see each other's locals."""
    accumulators = accumulators_of(loop, forms)
    for variable, accumulator in accumulators.items():
        if accumulator.scan is not None:
            raise Dependent(f"it uses the running value of `{variable.name or 'a variable'}`")
    statements = list(walk(loop.body))
    own, inner = _defined_by(statements)
    for store in statements:
        if not isinstance(store, Store) or not store.index or store.buffer in own:
            continue
        if store.buffer.role is Role.LOCAL:
            raise Dependent(f"it writes the local tensor `{store.buffer.name}`")
        stride, rest = dims.split(forms.of(store.index[0]), loop.index) or (0, 0)
        is_distinct = _is_nonzero(stride, store.buffer) and not inner & set(values_in(rest))
        if not (store.accumulate or is_distinct):
            raise Dependent(f"iterations may store to the same element of `{store.buffer.name}`")
    return accumulators


def _defined_by(statements: list[Statement]) -> tuple[set[Buffer], set[Value]]:
    values = {s.result for s in statements if isinstance(s, (Compute, Load))}
    values |= {s.index for s in statements if isinstance(s, Loop)}
    return {s.buffer for s in statements if isinstance(s, Allocate)}, values


def _is_nonzero(stride: Dim, buffer: Buffer) -> bool:
    """True also where a stride of zero would mean that the buffer has no element to store to."""
    if len(dims.terms(stride)) != 1 or abs(dims.terms(stride)[0][1]) >= 1 << 31:
        return False
    factors = set(dims.atoms(stride))
    return all(factors <= set(monomial) for monomial, _ in dims.terms(buffer.shape[0]))


def _combining(update: Compute, position: int) -> Primitive | None:
    """How `update` accumulates into its argument at `position`."""
    primitive = p.ADD if update.primitive is p.SUBTRACT and position == 0 else update.primitive
    # Regrouping a product of floats can overflow where the product itself does not.
    is_risky = primitive is p.MULTIPLY and update.result.dtype.is_float
    return primitive if primitive in _COMBINING and not is_risky else None


def reduction_of(variable: Buffer, statements: list[Statement]) -> Accumulator | None:
    partial: set[Operand] = set()  # the variable's old value, combined with other things
    primitives: set[Primitive | None] = set()
    for statement in statements:
        uses = [k for k, operand in enumerate(operands(statement)) if operand in partial]
        if isinstance(statement, Load) and statement.buffer is variable:
            partial.add(statement.result)
        elif isinstance(statement, Store) and statement.buffer is variable:
            if not uses:
                return None
        elif isinstance(statement, Loop) and statement.running is variable:
            return None
        elif uses:
            if not isinstance(statement, Compute):
                return None
            if not (statement.primitive is p.WHERE and uses == [1, 2]):
                primitives.add(_combining(statement, uses[0]) if len(uses) == 1 else None)
            partial.add(statement.result)
    primitive = primitives.pop() if len(primitives) == 1 else None
    return None if primitive is None else Accumulator(primitive)


def _scan(
    variable: Buffer, group: list[Load | Store], loop: Loop, users: dict[Operand, list[Statement]]
) -> Accumulator:
    load, store = group[0], group[-1]
    if len(group) == 2 and isinstance(load, Load) and isinstance(store, Store):
        update = users[load.result][0] if users[load.result] else None
        if (
            isinstance(update, Compute)
            and update.result is store.value
            and update.primitive is not p.SUBTRACT
            and update.arguments.count(load.result) == 1
            and all(statement in loop.body for statement in (load, update, store))
            and (primitive := _combining(update, 0)) is not None
        ):
            return Accumulator(primitive, update)
    raise Dependent(f"`{variable.name or 'a variable'}` is carried from iteration to iteration")


def _keeps_order(group: list[Load | Store], loop: Loop, forms: Forms, inner: set[Value]) -> bool:
    if group[0].buffer.role is not Role.LOCAL:
        if all(isinstance(access, Store) and access.accumulate for access in group):
            return True
        if len(group) == 1 and not has_loop(loop.body):
            return True  # the lanes of one store land in order
    offsets = {forms.of(access.index[0]) for access in group}
    parts = [dims.split(offset, loop.index) or (0, 0) for offset in offsets]
    stride, rest = parts[0]
    if len(parts) > 16 or any(other != stride for other, _ in parts):
        return False
    if not isinstance(stride, int) or not 0 < abs(stride) < 1 << 16:
        return False
    span = abs(stride) * forms.of(loop.count)
    if any(inner & set(values_in(other)) for _, other in parts):
        return len(parts) == 1 and _moves_by_whole_rows(rest, inner, span)
    return all(a == b or _never_meet(a - b, stride, span) for a in offsets for b in offsets)


def _moves_by_whole_rows(offset: Dim, inner: set[Value], span: Dim) -> bool:
    """Then each iteration keeps to a column of its own."""
    if len(dims.terms(span)) != 1 or values_in(span):
        return False
    ((sizes, length),) = dims.terms(span)
    return all(
        factor % length == 0 and not Counter(sizes) - Counter(monomial)
        for monomial, factor in dims.terms(offset)
        if not inner.isdisjoint(monomial)
    )


def _never_meet(distance: Dim, stride: int, span: Dim) -> bool:
    if isinstance(distance, int) and distance % stride:
        return True
    return dims.is_nonnegative(distance - span) or dims.is_nonnegative(-distance - span)
