"""Rules that replace a computation by something simpler with exactly the same result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import FALSE, TRUE, Compute, Const, Operand, dim_operand, operand_dim
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import DType, bool_, float32, float64, int64, integer_range


class Context(Protocol):
    def compute(
        self, primitive: Primitive, *arguments: Operand, dtype: DType | None = None
    ) -> Operand: ...

    def definition(self, operand: Operand) -> Compute | None: ...


def fold(
    context: Context, primitive: Primitive, arguments: Sequence[Operand], dtype: DType
) -> Operand | None:
    constants = [argument.value for argument in arguments if isinstance(argument, Const)]
    if len(constants) == len(arguments):
        with np.errstate(all="ignore"):
            return Const(p.apply(primitive, constants, dtype), dtype)
    sizes = [dim for argument in arguments if (dim := operand_dim(argument)) is not None]
    if len(sizes) == len(arguments) and all(map(fits_int64, sizes)):
        folded = _fold_dims(primitive, sizes)
        if folded is not None:
            return folded
    if primitive is p.CAST:
        return _fold_cast(context, arguments[0], dtype)
    if primitive is p.WHERE:
        return _fold_where(context, *arguments)
    if primitive is p.INVERT:
        inner = context.definition(arguments[0])
        return inner.arguments[0] if inner and inner.primitive is p.INVERT else None
    if primitive is p.SCALE and isinstance(arguments[0], Const):
        return arguments[0] if arguments[0].value == 0 else context.compute(p.MULTIPLY, *arguments)
    if primitive is p.POWER and isinstance(arguments[1], Const):
        return _fold_power(context, arguments[0], arguments[1].value)
    return _fold_identity(primitive, *arguments) if len(arguments) == 2 else None


def fits_int64(dim: Dim) -> bool:
    (low, high), (least, greatest) = dims.interval(dim), integer_range(int64)
    return least <= low and high <= greatest


_ON_DIMS: dict[Primitive, Callable[..., Dim]] = {
    p.ADD: lambda a, b: a + b,
    p.SUBTRACT: lambda a, b: a - b,
    p.MULTIPLY: lambda a, b: a * b,
    p.NEGATIVE: lambda a: -a,
    p.MINIMUM: dims.minimum,
    p.MAXIMUM: dims.maximum,
}


def _fold_dims(primitive: Primitive, sizes: Sequence[Dim]) -> Operand | None:
    last = sizes[-1]
    if primitive in _ON_DIMS:
        result = _ON_DIMS[primitive](*sizes)
    elif primitive in (p.FLOOR_DIVIDE, p.MOD) and isinstance(last, int) and last:
        result = (dims.mod if primitive is p.MOD else dims.floor_divide)(*sizes)
    elif primitive is p.RANGE_LENGTH and isinstance(last, int) and last:
        # A negative count runs no iteration either, and is easier to reason about than a maximum.
        span = (sizes[1] - sizes[0]) * (1 if last > 0 else -1)
        result = dims.divide_up(span, abs(last))
    elif primitive in (p.EQUAL, p.NOT_EQUAL) and isinstance(sizes[0] - last, int):
        return Const((sizes[0] == last) == (primitive is p.EQUAL), bool_)
    else:
        return None
    return dim_operand(result) if fits_int64(result) else None


def _fold_cast(context: Context, operand: Operand, dtype: DType) -> Operand | None:
    if operand.dtype is dtype:
        return operand
    inner = context.definition(operand)
    if inner is None:
        return None
    if inner.primitive is p.CAST and inner.arguments[0].dtype is bool_:
        return context.compute(p.CAST, inner.arguments[0], dtype=dtype)
    was_wider = dtype.is_integer and operand.dtype.is_integer and operand.dtype.size > dtype.size
    if was_wider and inner.primitive is p.CAST and inner.arguments[0].dtype is dtype:
        return inner.arguments[0]
    if (dtype, operand.dtype) == (float32, float64) and inner.primitive in _ROUNDED_ONCE:
        sources = [_exact_in_float32(context, argument) for argument in inner.arguments]
        if None not in sources:
            narrow = (context.compute(p.CAST, x, dtype=float32) for x in sources if x is not None)
            return context.compute(inner.primitive, *narrow)
    # Choices between Python numbers are traced in 64 bits; choosing after the cast is cheaper.
    if inner.primitive is p.WHERE and all(isinstance(a, Const) for a in inner.arguments[1:]):
        arms = [context.compute(p.CAST, arm, dtype=dtype) for arm in inner.arguments[1:]]
        return context.compute(p.WHERE, inner.arguments[0], *arms)
    return None


# On float32 operands, these give the same bits by way of float64, as `pixel / 255` is traced.
_ROUNDED_ONCE = p.ADD, p.SUBTRACT, p.MULTIPLY, p.DIVIDE


def _exact_in_float32(context: Context, operand: Operand) -> Operand | None:
    """A constant that float32 holds, or the small integer that the operand was made from."""
    if isinstance(operand, Const):
        is_normal = operand.value == 0 or 2.0**-64 < abs(operand.value) < 2.0**64
        return operand if is_normal and float(np.float32(operand.value)) == operand.value else None
    made = context.definition(operand)
    source = made.arguments[0] if made and made.primitive is p.CAST else None
    return source if source and source.dtype.is_integer and source.dtype.size <= 2 else None


def _fold_where(context: Context, condition: Operand, a: Operand, b: Operand) -> Operand | None:
    if condition == TRUE or a == b:
        return a
    if condition == FALSE:
        return b
    for side, arm in ((1, a), (2, b)):
        inner = context.definition(arm)
        if inner and inner.primitive is p.WHERE and inner.arguments[0] == condition:
            arms = (inner.arguments[1], b) if side == 1 else (a, inner.arguments[2])
            return context.compute(p.WHERE, condition, *arms)
    inner = context.definition(a)
    if inner and inner.primitive is p.WHERE and inner.arguments[2] == b:
        both = context.compute(p.AND, condition, inner.arguments[0])
        return context.compute(p.WHERE, both, inner.arguments[1], b)
    if b == FALSE or a == TRUE:
        return context.compute(p.AND if b == FALSE else p.OR, condition, a if b == FALSE else b)
    if a == FALSE or b == TRUE:
        return _fold_where(context, context.compute(p.INVERT, condition), b, a)
    return None


def _fold_power(context: Context, base: Operand, exponent: float) -> Operand | None:
    if exponent == 0:
        return Const(1, base.dtype)
    if exponent == 1:
        return base
    if exponent == -1 and base.dtype.is_float:
        return context.compute(p.DIVIDE, Const(1, base.dtype), base)
    if exponent in (2, 3, 4):  # few enough roundings to stay within the bound of `power`
        square = context.compute(p.MULTIPLY, base, base)
        other = base if exponent == 3 else square
        return square if exponent == 2 else context.compute(p.MULTIPLY, square, other)
    return None


def _fold_identity(primitive: Primitive, a: Operand, b: Operand) -> Operand | None:
    dtype = a.dtype
    if isinstance(a, Const) and primitive in (p.ADD, p.MULTIPLY, p.AND, p.OR):
        a, b = b, a
    if not isinstance(b, Const):
        return a if a == b and primitive in (p.AND, p.OR, p.MINIMUM, p.MAXIMUM) else None
    if dtype is bool_ and primitive in (p.AND, p.OR):
        return a if bool(b.value) == (primitive is p.AND) else b
    is_neutral = (
        (primitive is p.ADD and b == Const(-0.0, dtype))  # x + 0.0 would turn -0.0 into 0.0
        or (primitive is p.SUBTRACT and b == Const(0, dtype))
        or (primitive in (p.MULTIPLY, p.DIVIDE) and b.value == 1)
        or (primitive is p.FLOOR_DIVIDE and dtype.is_integer and b.value == 1)
    )
    if is_neutral:
        return a
    return b if primitive is p.MULTIPLY and dtype.is_integer and b.value == 0 else None
