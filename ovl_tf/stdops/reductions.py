"""Sums, means and extremes along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import ovl_tf as ovl
from ovl_tf.frontend.values.scalars import truncated_quotient
from ovl_tf.stdops._arguments import axis_numbers, require, require_at_most


class _Reduction:
    """Starts a worker for each element of the result."""

    def __init__(self, x: Any, axis: Any, keepdims: bool) -> None:
        self._axes = sorted(axis_numbers(range(x.rank) if axis is None else axis, "axis", x=x))
        self._x = x
        self._kept = [k for k in range(x.rank) if keepdims or k not in self._axes]
        self.shape = [1 if k in self._axes else x.shape[k] for k in self._kept]
        self.position = ovl.position_in(self.shape)
        self.count = math.prod(x.shape[k] for k in self._axes)

    def indices(self, *outer: Any) -> Iterator[list[Any]]:
        """Those of the worker's elements."""
        if len(outer) < len(self._axes):
            for k in range(self._x.shape[self._axes[len(outer)]]):
                yield from self.indices(*outer, k)
        else:
            index = dict(zip((*self._kept, *self._axes), (*self.position, *outer), strict=True))
            yield [index[k] for k in range(self._x.rank)]

    def total(self, dtype: Any, term: Callable[..., Any]) -> Any:
        return sum((ovl.cast(term(index), dtype) for index in self.indices()), ovl.cast(0, dtype))

    def extreme(self, pick: Callable[..., Any]) -> Any:
        x = self._x
        require_at_most(1, self.count, "`axis` must not be empty for a minimum or maximum", x=x)
        dtype = ovl.uint8 if x.dtype is ovl.bool_ else x.dtype
        low, high = ovl.lowest_value(dtype), ovl.max_value(dtype)
        if dtype.is_float:
            low, high = -math.inf, math.inf
        best = ovl.cast(low if pick is ovl.maximum else high, dtype)
        for index in self.indices():
            best = pick(best, ovl.cast(x[index], dtype))
        return best

    def result(self, value: Any) -> Any:
        out = ovl.output(self.shape, self._x.dtype)
        out[self.position] = ovl.cast(value, self._x.dtype)
        return out


def _wide_type(x: Any) -> Any:
    """What a sum is kept in. A float32 would stop growing after 16 million equal terms."""
    if x.dtype.is_float:
        return ovl.float64
    return ovl.uint64 if x.dtype is ovl.uint64 else ovl.int64


def _require_numbers(x: Any) -> None:
    require(x.dtype is not ovl.bool_, "`x` must be cast from bool to be added up", x=x)


@ovl.operator(forbid_none_valued_constants=False)
def reduce_sum(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The sum along `axis`: an int, several of them, or None for all.

    >>> ovl.evaluate(reduce_sum([[1, 2], [3, 4]], axis=0))
    array([4, 6])
    """
    _require_numbers(x)
    reduction, dtype = _Reduction(x, axis, keepdims), _wide_type(x) if x.dtype.is_float else x.dtype
    return reduction.result(reduction.total(dtype, x.__getitem__))


@ovl.operator(forbid_none_valued_constants=False)
def reduce_mean(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The mean along `axis`. That of integers is truncated, and that of no floats is NaN.

    >>> ovl.evaluate(reduce_mean([[1.0, 2.0], [3.0, 4.0]], axis=-1, keepdims=True))
    array([[1.5],
           [3.5]])
    """
    _require_numbers(x)
    reduction, wide = _Reduction(x, axis, keepdims), _wide_type(x)
    if x.dtype.is_integer:
        require_at_most(1, reduction.count, "`axis` must not be empty for a mean of integers", x=x)
    total = reduction.total(wide, x.__getitem__)
    return reduction.result(truncated_quotient(total, ovl.cast(reduction.count, wide)))


@ovl.operator(forbid_none_valued_constants=False)
def reduce_min(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The minimum along `axis`. Tied elements share its gradient equally.

    >>> ovl.evaluate(reduce_min([[1, 5], [3, 2]], axis=1))
    array([1, 2])
    """
    reduction = _Reduction(x, axis, keepdims)
    return reduction.result(reduction.extreme(ovl.minimum))


@ovl.operator(forbid_none_valued_constants=False)
def reduce_max(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The maximum along `axis`. Tied elements share its gradient equally.

    >>> int(ovl.evaluate(reduce_max([[1, 5], [3, 2]])))
    5
    """
    reduction = _Reduction(x, axis, keepdims)
    return reduction.result(reduction.extreme(ovl.maximum))


# The derived gradient would keep every running extreme, and so run on one thread.
@ovl.operator(forbid_none_valued_constants=False, name="extreme_grad")
def _extreme_grad(
    x: Any, dy: Any, axis: Any = None, keepdims: bool = False, pick: Any = None
) -> Any:
    reduction = _Reduction(x, axis, keepdims)
    extreme = reduction.extreme(pick)

    def is_extreme(index: list[Any]) -> Any:
        return (element := x[index]) == extreme or math.isnan(element)

    ties = reduction.total(_wide_type(x), is_extreme)
    share = ovl.cast(ovl.cast(dy[reduction.position], ties.dtype) / ties, x.dtype)
    dx = ovl.output_like(x)
    for index in reduction.indices():
        dx[index] = share if is_extreme(index) else 0
    return dx


@ovl.gradient(reduce_min)
def _reduce_min_grad(x: Any, dy: Any, **constants: Any) -> Any:
    return _extreme_grad(x, dy, pick=ovl.minimum, **constants) if x.dtype.is_float else None


@ovl.gradient(reduce_max)
def _reduce_max_grad(x: Any, dy: Any, **constants: Any) -> Any:
    return _extreme_grad(x, dy, pick=ovl.maximum, **constants) if x.dtype.is_float else None
