"""Reading and replacing a box of a tensor.

A bound of None is that end of its axis, and a negative one counts from the end. Unlike NumPy's, a
bound beyond the axis is an error.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any, NamedTuple

import ovl_tf as ovl
from ovl_tf.stdops._arguments import (
    axis_number,
    entries,
    require,
    require_at_most,
    require_equal,
    require_numbers,
)


class _Box(NamedTuple):
    corner: list[Any]
    shape: list[Any]

    def holds(self, pos: Any) -> Any:
        sides = zip(pos, self.corner, self.shape, strict=True)
        return all([first <= i < first + size for i, first, size in sides])


def _box(x: Any, begin: Any, end: Any, first_axis: int = 0) -> _Box:
    """`begin` and `end` bound the axes from `first_axis` on. The others are whole."""
    title, begins, ends = f"`begin`={begin!r} and `end`={end!r}", entries(begin), entries(end)
    is_valid = all(bound is None or isinstance(bound, Integral) for bound in (*begins, *ends))
    require(is_valid, f"{title} must hold ints and None", x=x)
    require(len(begins) == len(ends) <= x.rank, f"{title} must bound the same axes of `x`", x=x)
    box = _Box([0] * x.rank, x.shape)
    for axis, bounds in enumerate(zip(begins, ends, strict=True), first_axis):
        size = x.shape[axis]
        first, last = (
            default if bound is None else int(bound) + (size if bound < 0 else 0)
            for bound, default in zip(bounds, (0, size), strict=True)
        )
        for lower, upper in ((0, first), (first, last), (last, size)):
            require_at_most(lower, upper, f"{title} must lie in order within axis {axis}", x=x)
        box.corner[axis], box.shape[axis] = first, last - first
    return box


def _cut(x: Any, box: _Box) -> Any:
    pos, y = ovl.position_in(box.shape), ovl.output(box.shape, x.dtype)
    y[pos] = x[[first + i for first, i in zip(box.corner, pos, strict=True)]]
    return y


@ovl.operator()
def slice(x: Any, begin: Any = None, end: Any = None) -> Any:
    """`x[begin[0]:end[0], begin[1]:end[1], ...]`.

    >>> ovl.evaluate(slice([[1, 2, 3], [4, 5, 6]], begin=(1, None), end=(None, -1)))
    array([[4, 5]])
    """
    return _cut(x, _box(x, begin, end))


@ovl.operator(forbid_none_valued_constants=False)
def slice_axis(x: Any, axis: Any = None, begin: Any = ..., end: Any = ...) -> Any:
    """`begin:end` along `axis`, and all of the other axes.

    >>> ovl.evaluate(slice_axis([[1, 2, 3], [4, 5, 6]], axis=1, begin=-2, end=None)).tolist()
    [[2, 3], [5, 6]]
    """
    for name, bound in (("begin", begin), ("end", end)):
        is_valid = bound is None or isinstance(bound, Integral)
        require(is_valid, f"`{name}` must be given, as an int or None", x=x)
    return _cut(x, _box(x, begin, end, axis_number(axis, "axis", x=x)))


@ovl.operator()
def slice_assign(x: Any, value: Any, begin: Any = None, end: Any = None) -> Any:
    """A copy of `x` with the tensor `value` in the place of `slice(x, begin=, end=)`.

    >>> ovl.evaluate(slice_assign([1, 2, 3, 4], [8, 9], begin=(1,), end=(3,)))
    array([1, 8, 9, 4])
    """
    box = _box(x, begin, end)
    expectation = f"`value` must have the shape of the box from `begin`={begin!r} to `end`={end!r}"
    require_equal(value.shape, box.shape, expectation, x=x, value=value)
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    if box.holds(pos):
        y[pos] = value[[i - first for i, first in zip(pos, box.corner, strict=True)]]
    else:
        y[pos] = x[pos]
    return y


@ovl.operator()
def slice_assign_scalar(x: Any, scalar: Any = None, begin: Any = None, end: Any = None) -> Any:
    """A copy of `x` with the number `scalar` all over `slice(x, begin=, end=)`.

    >>> ovl.evaluate(slice_assign_scalar([1, 2, 3, 4], scalar=0, begin=(-2,), end=(None,)))
    array([1, 2, 0, 0])
    """
    require_numbers({"scalar": scalar}, x=x)
    box = _box(x, begin, end)
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    y[pos] = ovl.where(box.holds(pos), scalar, x[pos])
    return y
