"""Elementwise operators. Sizes known to be 1 broadcast; unknown sizes must match at launch."""

from __future__ import annotations

from typing import Any

from ovl_tf.stdops._broadcasting import infix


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


@infix
def div(a: Any, b: Any) -> Any:
    """`a / b`, which truncates for integers.

    >>> ovl.evaluate(div([7, -7], 2)).tolist()
    [3, -3]
    """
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
