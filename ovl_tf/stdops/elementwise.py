"""Elementwise operators. Sizes known to be 1 broadcast; unknown sizes must match at launch."""

from __future__ import annotations

from typing import Any

import ovl_tf as ovl
from ovl_tf.errors import OperatorTypeError
from ovl_tf.frontend.values.scalars import truncated_quotient
from ovl_tf.stdops._arguments import require, require_numbers
from ovl_tf.stdops._broadcasting import elementwise, infix


@infix
def add(a: Any, b: Any) -> Any:
    """`a + b`.

    >>> ovl.evaluate(add([1, 2], 10)).tolist()
    [11, 12]
    """
    return a + b


@infix
def sub(a: Any, b: Any) -> Any:
    """`a - b`.

    >>> ovl.evaluate(sub([1, 2], 10)).tolist()
    [-9, -8]
    """
    return a - b


@infix
def mul(a: Any, b: Any) -> Any:
    """`a * b`.

    >>> ovl.evaluate(mul([1, 2], 10)).tolist()
    [10, 20]
    """
    return a * b


@elementwise
def div(a: Any, b: Any) -> Any:
    """`a / b`, which truncates for integers.

    >>> ovl.evaluate(div([7, -7], 2)).tolist()
    [3, -3]
    """
    return truncated_quotient(a, b)


@infix
def true_divide(a: Any, b: Any) -> Any:
    """A handle's `/`."""
    if not (a.dtype.is_float or b.dtype.is_float):
        raise OperatorTypeError(
            "`/` between tensors of integers could mean two things. Cast one with "
            "`ovl.stdops.cast`, or call `ovl.stdops.div` for a truncated quotient."
        )
    return a / b


@infix
def mod(a: Any, b: Any) -> Any:
    """`a % b`, with the sign of `b`.

    >>> ovl.evaluate(mod([7, -7], 5)).tolist()
    [2, 3]
    """
    return a % b


@infix
def equal(a: Any, b: Any) -> Any:
    """`a == b`.

    >>> ovl.evaluate(equal([1, 2], 2)).tolist()
    [False, True]
    """
    return a == b


@infix
def not_equal(a: Any, b: Any) -> Any:
    """`a != b`.

    >>> ovl.evaluate(not_equal([1, 2], 2)).tolist()
    [True, False]
    """
    return a != b


@infix
def less(a: Any, b: Any) -> Any:
    """`a < b`.

    >>> ovl.evaluate(less([1, 2], 2)).tolist()
    [True, False]
    """
    return a < b


@infix
def less_equal(a: Any, b: Any) -> Any:
    """`a <= b`.

    >>> ovl.evaluate(less_equal([2, 3], 2)).tolist()
    [True, False]
    """
    return a <= b


@infix
def greater(a: Any, b: Any) -> Any:
    """`a > b`.

    >>> ovl.evaluate(greater([2, 3], 2)).tolist()
    [False, True]
    """
    return a > b


@infix
def greater_equal(a: Any, b: Any) -> Any:
    """`a >= b`.

    >>> ovl.evaluate(greater_equal([1, 2], 2)).tolist()
    [False, True]
    """
    return a >= b


@infix
def neg(x: Any) -> Any:
    """`-x`.

    >>> ovl.evaluate(neg([1, -2])).tolist()
    [-1, 2]
    """
    return -x


@elementwise
def minimum(a: Any, b: Any) -> Any:
    """The lesser of `a` and `b`, or NaN if either is.

    >>> ovl.evaluate(minimum([1, 3], 2)).tolist()
    [1, 2]
    """
    return ovl.minimum(a, b)


@elementwise
def maximum(a: Any, b: Any) -> Any:
    """The greater of `a` and `b`, or NaN if either is.

    >>> ovl.evaluate(maximum([1, 3], 2)).tolist()
    [2, 3]
    """
    return ovl.maximum(a, b)


@elementwise
def power(a: Any, b: Any) -> Any:
    """`a ** b`.

    >>> ovl.evaluate(power([2, 3], 2)).tolist()
    [4, 9]
    """
    return a**b


@elementwise
def where(condition: Any, a: Any, b: Any) -> Any:
    """`a` where `condition` is nonzero, and `b` elsewhere.

    >>> ovl.evaluate(where([True, False], [1, 2], 0)).tolist()
    [1, 0]
    """
    return ovl.where(condition, a, b)


@elementwise
def tanh(x: Any) -> Any:
    """The hyperbolic tangent.

    >>> ovl.evaluate(tanh(1.0)).round(4).item()
    0.7616
    """
    return ovl.tanh(x)


@elementwise
def sin(x: Any) -> Any:
    """The sine.

    >>> ovl.evaluate(sin(1.0)).round(4).item()
    0.8415
    """
    return ovl.sin(x)


@elementwise
def cos(x: Any) -> Any:
    """The cosine.

    >>> ovl.evaluate(cos(1.0)).round(4).item()
    0.5403
    """
    return ovl.cos(x)


@elementwise
def tan(x: Any) -> Any:
    """The tangent.

    >>> ovl.evaluate(tan(1.0)).round(4).item()
    1.5574
    """
    return ovl.tan(x)


@elementwise
def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`.

    >>> ovl.evaluate(sigmoid(0.0)).round(4).item()
    0.5
    """
    return ovl.sigmoid(x)


@elementwise
def exp(x: Any) -> Any:
    """e to the power `x`.

    >>> ovl.evaluate(exp(1.0)).round(4).item()
    2.7183
    """
    return ovl.exp(x)


@elementwise
def log(x: Any) -> Any:
    """The natural logarithm.

    >>> ovl.evaluate(log(2.0)).round(4).item()
    0.6931
    """
    return ovl.log(x)


@elementwise
def sqrt(x: Any) -> Any:
    """The square root.

    >>> ovl.evaluate(sqrt(9.0)).round(4).item()
    3.0
    """
    return ovl.sqrt(x)


@elementwise
def expm1(x: Any) -> Any:
    """`exp(x) - 1`, precise near zero.

    >>> ovl.evaluate(expm1(1e-99)).item()
    1e-99
    """
    return ovl.expm1(x)


@elementwise
def log1p(x: Any) -> Any:
    """`log(1 + x)`, precise near zero.

    >>> ovl.evaluate(log1p(1e-99)).item()
    1e-99
    """
    return ovl.log1p(x)


@elementwise
def cast(x: Any, *, dtype: Any = None) -> Any:
    """`x` as `dtype`. Floats become integers by truncating and saturating.

    >>> ovl.evaluate(cast([1.9, 300.0], dtype=ovl.uint8)).tolist()
    [1, 255]
    """
    return ovl.cast(x, dtype)


@ovl.operator()
def clip(x: Any, a_min: Any = None, a_max: Any = None) -> Any:
    """`x` held within the closed range from `a_min` to `a_max`, where its gradient passes.

    >>> ovl.evaluate(clip([-5, 1, 5], a_min=0, a_max=2)).tolist()
    [0, 1, 2]
    """
    require_numbers({"a_min": a_min, "a_max": a_max}, x=x)
    low, high = a_min, a_max
    if x.dtype.is_integer:  # a bound beyond the dtype would wrap
        low, high = max(low, ovl.lowest_value(x.dtype)), min(high, ovl.max_value(x.dtype))
    require(low <= high, f"`a_min`={a_min} to `a_max`={a_max} must hold some {x.dtype}", x=x)
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    y[pos] = ovl.minimum(ovl.maximum(x[pos], low), high)
    return y
