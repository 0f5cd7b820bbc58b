"""Vectorises code that treats neighbouring elements differently, as `j % 2` and `2 * j + 1` do.

A worker takes one whole period of the last axis, which makes its indices linear. Its stores to
neighbouring elements are then shuffled together, and written as whole vectors.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ovl_tf.analysis.affine import Forms
from ovl_tf.analysis.uniformity import Lanes
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    Block,
    Buffer,
    Check,
    Compute,
    Const,
    Kernel,
    Operand,
    Role,
    Statement,
    Store,
    Value,
    dim_operand,
    walk,
)
from ovl_tf.ir.types import int64
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.simplify.dead_code import prune
from ovl_tf.transforms.terms import Term

_LONGEST_PERIOD = 4
_MAX_STATEMENTS = 100


class Unrolled(NamedTuple):
    kernel: Kernel
    originals: dict[Check, Check]


def unroll_period(kernel: Kernel) -> Unrolled | None:
    statements, index = list(walk(kernel.body)), kernel.position[-1]
    periods = {found[0] for s in statements if (found := _division_of(index, s))}
    if len(periods) != 1 or len(statements) > _MAX_STATEMENTS:
        return None
    (period,) = periods
    if not 1 < period <= _LONGEST_PERIOD or dims.mod(kernel.grid[-1], period) != 0:
        return None
    copy, quotient = _Phase(), Value(int64, index.name)
    copy.values.update((axis, axis) for axis in kernel.position)
    with copy.builder.block() as body:
        for remainder in range(period):
            copy.values[index] = (Term(copy.builder, quotient) * period + remainder).operand
            copy.index, copy.parts = index, (quotient, dim_operand(remainder))
            copy.block(kernel.body)
    grid = *kernel.grid[:-1], dims.floor_divide(kernel.grid[-1], period)
    unrolled = Kernel(kernel.name, grid, (*kernel.position[:-1], quotient), tuple(body))
    return Unrolled(prune(unrolled), copy.originals)


def _division_of(index: Value, s: Statement) -> tuple[int, bool] | None:
    """The divisor, and whether it is the remainder that is taken."""
    if not isinstance(s, Compute) or s.arguments[0] is not index:
        return None
    if not isinstance(constant := s.arguments[-1], Const):
        return None
    number = int(constant.value)
    if s.primitive in (p.FLOOR_DIVIDE, p.MOD):
        return number, s.primitive is p.MOD
    if s.primitive is p.RIGHT_SHIFT and 0 <= number < 8:
        return 1 << number, False
    is_remainder = s.primitive is p.AND and number > 0 and (number + 1).bit_count() == 1
    return (number + 1, True) if is_remainder else None


class _Phase(KernelRewriter):
    index: Value
    parts: tuple[Operand, Operand]  # the quotient and the remainder

    def compute(self, statement: Compute) -> Operand:
        found = _division_of(self.index, statement)
        return super().compute(statement) if found is None else self.parts[found[1]]


def interleaved_stores(body: Block, lanes: Lanes) -> dict[Store, list[Store]]:
    """Groups that fill a run of memory between them, in its order. Only the last has the list."""
    forms, by_buffer = Forms(body), defaultdict[Buffer, list[Store]](list)
    for s in walk(body):
        if isinstance(s, Store) and s.buffer.role is not Role.LOCAL:
            by_buffer[s.buffer].append(s)
    groups: dict[Store, list[Store]] = {}
    for stores in by_buffer.values():
        count, first = len(stores), forms.of(stores[0].index[0])
        if not 1 < count <= _LONGEST_PERIOD or any(s.accumulate or s not in body for s in stores):
            continue
        gaps = {gap: s for s in stores if isinstance(gap := forms.of(s.index[0]) - first, int)}
        is_run = len(gaps) == count and max(gaps) - min(gaps) == count - 1
        if is_run and all(lanes.stride(s.index[0]) == count for s in stores):
            groups |= {s: [] for s in stores} | {stores[-1]: [gaps[k] for k in sorted(gaps)]}
    return groups
