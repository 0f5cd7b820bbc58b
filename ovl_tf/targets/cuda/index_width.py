"""Finds the index arithmetic that a GPU can do in 32 bits, which takes a third of the instructions.

Sums and products that wrap at 32 bits keep the low bits of the true result. An access is in range,
so in a buffer of fewer than 2**31 elements the low bits of its offset are the offset.
"""

from __future__ import annotations

from dataclasses import dataclass

from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Compute,
    Kernel,
    Load,
    Loop,
    Operand,
    Store,
    Value,
    operand_dim,
    operands,
    walk,
)
from ovl_tf.ir.types import int64

_LIMIT = 1 << 31
_WRAPPING = (p.ADD, p.SUBTRACT, p.MULTIPLY, p.NEGATIVE)


@dataclass(frozen=True, eq=False)
class Narrow:
    """Counters that fit in a uint32, and values of which only the low 32 bits are ever used."""

    values: frozenset[Value]
    sizes: tuple[Dim, ...]  # a launch must find each of these in [0, 2**31)


def narrow(kernel: Kernel) -> Narrow | None:
    """None if some size is known to be too large."""
    sizes = [dims.product(kernel.grid)]
    values = set(kernel.position)
    used_in_full: set[Operand] = set()
    for statement in reversed(list(walk(kernel.body))):
        if isinstance(statement, (Load, Store)):
            sizes += statement.buffer.shape
            used_in_full.update(operands(statement)[len(statement.index) :])
        elif (
            isinstance(statement, Compute)
            and statement.primitive in _WRAPPING
            and statement.result.dtype is int64
            and statement.result not in used_in_full
        ):
            values.add(statement.result)
        else:
            used_in_full.update(operands(statement))
        count = operand_dim(statement.count) if isinstance(statement, Loop) else None
        if isinstance(statement, Loop) and count is not None and _may_fit(count):
            values.add(statement.index)
            sizes.append(count)
    if not all(map(_may_fit, sizes)):
        return None
    unsure = (size for size in sizes if not isinstance(size, int))
    return Narrow(frozenset(values), tuple(dict.fromkeys(unsure)))


def _may_fit(size: Dim) -> bool:
    return not isinstance(size, int) or 0 <= size < _LIMIT
