"""Keeps Python's ints from wrapping, where a kernel computes them in int64.

Those are the ints made only of constants, sizes and the indices of `range` loops. Each has a bound
on its magnitude. Where that passes int64, a short loop is unrolled so that Python does the
arithmetic, and otherwise the kernel checks it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ovl_tf.frontend.context import current
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Poly
from ovl_tf.ir.nodes import Const, Operand
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import bool_, int64

LIMIT = 2.0**63
UNKNOWN_SIZE = 2.0**20  # so that a product of three, which is likely an index, needs no check
_COUNTER = 2.0**30
_SLOW_GROWTH = 1 + 1 / 32


def magnitude(operand: Operand) -> float | None:
    """None for a number that is not one of Python's ints."""
    if operand.dtype is bool_:
        return 1
    if isinstance(operand, Poly):
        return sum(abs(k) * UNKNOWN_SIZE ** len(atoms) for atoms, k in dims.terms(operand))
    if isinstance(operand, Const):
        return abs(float(operand.value)) if operand.dtype is int64 else None
    return current().magnitudes.get(operand)


def note(result: Operand, primitive: Primitive, arguments: Sequence[Operand]) -> None:
    found = [size for size in map(magnitude, arguments) if size is not None]
    if result.dtype is int64 and len(found) == len(arguments):
        current().magnitudes[result] = _bound(primitive, arguments[-1], found[0], *found[-2:])


def _bound(primitive: Primitive, last: Operand, first: float, a: float, b: float = 0) -> float:
    if primitive in (p.ADD, p.SUBTRACT, p.RANGE_LENGTH):
        return first + (a if primitive is p.RANGE_LENGTH else b)
    if primitive is p.MULTIPLY:
        return a * b if a and b else 0
    if primitive in (p.POWER, p.LEFT_SHIFT):
        base, scale = (a, 1) if primitive is p.POWER else (2, a)
        is_large = b > 63 or base > LIMIT or (base >= UNKNOWN_SIZE and b > 2)
        return math.inf if is_large and base > 1 else scale * max(base, 1) ** b
    constant = abs(int(last.value)) if isinstance(last, Const) else 0
    if primitive in (p.FLOOR_DIVIDE, p.RIGHT_SHIFT):
        return a / (max(constant, 1) if primitive is p.FLOOR_DIVIDE else 2 ** min(constant, 64)) + 1
    is_mask = primitive is p.AND and isinstance(last, Const) and last.value >= 0
    return b if is_mask or primitive in (p.MOD, p.FMOD) else max(a, b)


def carried(magnitudes: Sequence[float]) -> float:
    """For a name in a loop, from its value before that and those that iterations gave it."""
    start = max(magnitudes[0], _COUNTER)
    return start if max(magnitudes) <= start * _SLOW_GROWTH else math.inf
