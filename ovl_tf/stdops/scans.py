"""Running results along an axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ovl_tf as ovl
from ovl_tf.stdops._arguments import axis_number, replaced, require


def _scan(x: Any, combine: Callable[[Any, Any], Any], axis: Any) -> Any:
    axis = axis_number(axis, "axis", x=x)
    length = x.shape[axis]
    # A worker starts at the first element of each line. An empty axis has none.
    first = ovl.position_in(replaced(x.shape, axis, min(length, 1)))
    out = ovl.output_like(x)
    so_far = x[first]
    out[first] = so_far
    for k in range(1, length):
        index = replaced(first, axis, k)
        so_far = combine(so_far, x[index])
        out[index] = so_far
    return out


@ovl.operator()
def accumulate(x: Any, inner_fcn: Any = None, axis: Any = None) -> Any:
    """The running `inner_fcn(so_far, next)` along `axis`, from the first element on.

    >>> ovl.evaluate(accumulate([1, 3, 2, 4], inner_fcn=ovl.maximum, axis=0))
    array([1, 3, 3, 4])
    """
    require(callable(inner_fcn), "`inner_fcn` must be a function of two scalars", x=x)
    return _scan(x, inner_fcn, axis)


@ovl.operator()
def cumsum(x: Any, axis: Any = None) -> Any:
    """The running sum along `axis`.

    >>> ovl.evaluate(cumsum([[1, 2, 3], [4, 5, 6]], axis=-1))
    array([[ 1,  3,  6],
           [ 4,  9, 15]])
    """
    return _scan(x, lambda a, b: a + b, axis)


@ovl.operator()
def cumprod(x: Any, axis: Any = None) -> Any:
    """The running product along `axis`. Its gradient is right at zeros too.

    >>> ovl.evaluate(cumprod([1, 2, 3, 4], axis=0))
    array([ 1,  2,  6, 24])
    """
    return _scan(x, lambda a, b: a * b, axis)
