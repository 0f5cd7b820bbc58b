"""The functions of scalars that an operator may call. NaN and infinity behave as in NumPy."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ovl_tf.errors import OperatorTypeError
from ovl_tf.frontend.frames import here
from ovl_tf.frontend.values.function_examples import example_of
from ovl_tf.frontend.values.scalars import Scalar, as_dtype, operate
from ovl_tf.frontend.values.sizes import Size, as_dim
from ovl_tf.frontend.values.typing_rules import (
    Kind,
    TracedTerm,
    adapt,
    as_term,
    common_type,
    compute,
    convert,
    is_fractional,
    truth,
    whole_form,
)
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import FALSE, TRUE, Const, Operand
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import bool_, integer_range


def _publish(function: Any, primitive: Primitive, doc: str) -> Any:
    function.__name__ = function.__qualname__ = primitive.name
    function.__doc__ = f"{doc}\n{example_of(primitive.name)}"
    return function


def _unary(primitive: Primitive, doc: str) -> Callable[[Any], Scalar]:
    return _publish(lambda x: operate(primitive, x), primitive, doc)  # type: ignore[no-any-return]


def _binary(primitive: Primitive, doc: str) -> Callable[[Any, Any], Scalar]:
    return _publish(lambda a, b: operate(primitive, a, b), primitive, doc)  # type: ignore[no-any-return]


def _trivial_on_integers(
    primitive: Primitive, doc: str, answer: Const | None = None
) -> Callable[[Any], Scalar]:
    """A function of floats that, for other types, gives `answer` or else its argument."""

    def function(x: Any) -> Scalar:
        term = as_term(x)
        if not isinstance(term, TracedTerm):
            return operate(primitive, term)
        if is_fractional(term):
            return operate(primitive, Scalar(term))
        return Scalar(term if answer is None else TracedTerm(answer, bool_))

    return _publish(function, primitive, doc)  # type: ignore[no-any-return]


def _extremum(primitive: Primitive, doc: str) -> Callable[[Any, Any], Any]:
    def function(a: Any, b: Any) -> Any:
        # Of sizes, the result is a size again, which can stand in a shape.
        if Size in (type(a), type(b)) and a.__class__ is b.__class__ is int:
            return Size(dims.CALLS[primitive.name](as_dim(a), as_dim(b)))
        return operate(primitive, a, b)

    return _publish(function, primitive, doc)  # type: ignore[no-any-return]


absolute = _unary(p.ABSOLUTE, "The magnitude of `x`.")
sign = _unary(p.SIGN, "-1, 0 or 1.")
sqrt = _unary(p.SQRT, "The square root.")
rsqrt = _unary(p.RSQRT, "`1 / sqrt(x)`.")
exp = _unary(p.EXP, "e to the power `x`.")
expm1 = _unary(p.EXPM1, "`exp(x) - 1`, precise near zero.")
log = _unary(p.LOG, "The natural logarithm.")
log1p = _unary(p.LOG1P, "`log(1 + x)`, precise near zero.")
log10 = _unary(p.LOG10, "The logarithm to base 10.")
sigmoid = _unary(p.SIGMOID, "`1 / (1 + exp(-x))`, without overflow.")
erf = _unary(p.ERF, "The error function.")
sin = _unary(p.SIN, "The sine of an angle in radians.")
cos = _unary(p.COS, "The cosine of an angle in radians.")
tan = _unary(p.TAN, "The tangent of an angle in radians.")
sinh = _unary(p.SINH, "The hyperbolic sine.")
cosh = _unary(p.COSH, "The hyperbolic cosine.")
tanh = _unary(p.TANH, "The hyperbolic tangent.")
arcsin = _unary(p.ARCSIN, "The inverse sine.")
arccos = _unary(p.ARCCOS, "The inverse cosine.")
arctan = _unary(p.ARCTAN, "The inverse tangent.")
arctan2 = _binary(p.ARCTAN2, "The angle of the point with ordinate `a` and abscissa `b`.")
power = _binary(p.POWER, "`a ** b`. A negative power of an integer is a run-time error.")
fmod = _binary(p.FMOD, "The remainder with the sign of `a`, as in C.")
left_shift = _binary(p.LEFT_SHIFT, "`a` shifted left by `b` bits.")
right_shift = _binary(p.RIGHT_SHIFT, "`a` shifted right by `b` bits, keeping its sign.")
minimum = _extremum(p.MINIMUM, "The lesser of two numbers, or NaN if either is.")
maximum = _extremum(p.MAXIMUM, "The greater of two numbers, or NaN if either is.")
floor = _trivial_on_integers(p.FLOOR, "The greatest whole number not above `x`.")
ceil = _trivial_on_integers(p.CEIL, "The least whole number not below `x`.")
round = _trivial_on_integers(p.ROUND, "The nearest whole number, and the even one at a tie.")
stop_gradient = _trivial_on_integers(p.STOP_GRADIENT, "`x`, as a constant to derived gradients.")
isnan = _trivial_on_integers(p.ISNAN, "Whether `x` is NaN.", FALSE)
isinf = _trivial_on_integers(p.ISINF, "Whether `x` is infinite.", FALSE)
isfinite = _trivial_on_integers(p.ISFINITE, "Whether `x` is neither NaN nor infinite.", TRUE)


def _logical(primitive: Primitive, *values: Any) -> Scalar:
    return Scalar(TracedTerm(compute(primitive, *map(truth, values)), bool_))


def logical_and(a: Any, b: Any) -> Scalar:
    """Whether both are nonzero. Both are always evaluated.

    >>> @ovl.operator
    ... def is_digit(x):
    ...     pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    ...     y[pos] = ovl.logical_and(x[pos] >= 0, x[pos] <= 9)
    ...     return y
    >>> ovl.evaluate(is_digit([-1, 5, 12])).tolist()
    [0, 1, 0]
    """
    return _logical(p.AND, a, b)


def logical_or(a: Any, b: Any) -> Scalar:
    """Whether either is nonzero. Both are always evaluated.

    >>> @ovl.operator
    ... def is_outside(x):
    ...     pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    ...     y[pos] = ovl.logical_or(x[pos] < 0, x[pos] > 9)
    ...     return y
    >>> ovl.evaluate(is_outside([-1, 5, 12])).tolist()
    [1, 0, 1]
    """
    return _logical(p.OR, a, b)


def logical_not(x: Any) -> Scalar:
    """Whether `x` is zero.

    >>> @ovl.operator
    ... def is_zero(x):
    ...     pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    ...     y[pos] = ovl.logical_not(x[pos])
    ...     return y
    >>> ovl.evaluate(is_zero([0, 5])).tolist()
    [1, 0]
    """
    return _logical(p.INVERT, x)


def where(condition: Any, a: Any, b: Any) -> Scalar:
    """`a` if `condition` is nonzero, else `b`. Unlike `a if c else b`, it evaluates both.

    >>> @ovl.operator
    ... def leaky(x):
    ...     pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    ...     y[pos] = ovl.where(x[pos] > 0, x[pos], x[pos] / 10)
    ...     return y
    >>> ovl.evaluate(leaky([-5.0, 2.0])).tolist()
    [-0.5, 2.0]
    """
    test, arms = truth(condition), [as_term(a), as_term(b)]
    dtype, kind = common_type(p.WHERE, arms)
    operands = [adapt(arm, dtype, widen=kind is Kind.INDEX) for arm in arms]
    whole = whole_form(arms, functools.partial(where, TracedTerm(test, bool_)))
    return Scalar(TracedTerm(compute(p.WHERE, test, *operands), dtype, kind, whole))


def cast(value: Any, dtype: Any) -> Scalar:
    """`value` as `dtype`. Floats become integers by truncating and saturating; NaN gives 0.

    >>> @ovl.operator
    ... def to_bytes(x):
    ...     pos, y = ovl.position_in(x.shape), ovl.output(x.shape, ovl.uint8)
    ...     y[pos] = ovl.cast(x[pos], ovl.uint8)
    ...     return y
    >>> ovl.evaluate(to_bytes([-1.0, 2.7, 300.0])).tolist()
    [0, 2, 255]
    """
    term, target = as_term(value), as_dtype(dtype)
    operand: Operand
    if isinstance(term, TracedTerm):
        operand = convert(term.operand, target.computed)
    else:
        operand = Const(term, target.computed)
    if target in p.ROUND_TO:
        operand = compute(p.ROUND_TO[target], operand)
    return Scalar(TracedTerm(operand, target))


def _limit(dtype: Any, of_floats: str, end_of_integers: int) -> Any:
    dtype = as_dtype(dtype)
    if dtype.name == "bfloat16":
        import ml_dtypes

        return float(getattr(ml_dtypes.finfo(dtype.dtype), of_floats))
    if dtype.is_float:
        return float(getattr(np.finfo(dtype.dtype), of_floats))
    return integer_range(dtype)[end_of_integers]


def max_value(dtype: Any) -> Any:
    """The greatest finite number of `dtype`.

    >>> ovl.max_value(ovl.int8), ovl.max_value(ovl.float16)
    (127, 65504.0)
    """
    return _limit(dtype, "max", 1)


def lowest_value(dtype: Any) -> Any:
    """The least finite number of `dtype`.

    >>> ovl.lowest_value(ovl.int8), ovl.lowest_value(ovl.float16)
    (-128, -65504.0)
    """
    return _limit(dtype, "min", 0)


def min_value(dtype: Any) -> Any:
    """The least integer of `dtype`, or its smallest *positive* normal float.

    >>> ovl.min_value(ovl.int8), ovl.min_value(ovl.float16) == 2**-14
    (-128, True)
    """
    return _limit(dtype, "smallest_normal", 0)


def epsilon(dtype: Any) -> Any:
    """The distance from 1 to the next float of `dtype`.

    >>> ovl.epsilon(ovl.float32) == 2**-23
    True
    """
    if not as_dtype(dtype).is_float:
        raise OperatorTypeError(f"`epsilon` needs a float type, not {as_dtype(dtype)}.", here())
    return _limit(dtype, "eps", 0)
