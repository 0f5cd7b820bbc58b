"""The same elements in another shape, or with the axes in another order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import ovl_tf as ovl
from ovl_tf.stdops._arguments import axis_numbers, integer, integers, require, require_equal
from ovl_tf.stdops._indices import flat_offset, unravelled

_KEEP, _INFER, _KEEP_REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4


def _reshaped(x: Any, shape: Sequence[Any]) -> Any:
    pos, y = ovl.position_in(shape), ovl.output(shape, x.dtype)
    y[pos] = x[unravelled(flat_offset(pos, shape), x.shape)]
    return y


def _inferred(total: Any, sizes: list[int], expectation: str, x: Any) -> list[Any]:
    """Sizes that multiply to `total`, where one may be given as -1."""
    given = math.prod(size for size in sizes if size != _INFER)
    result = [total // given if size == _INFER else size for size in sizes]
    require_equal([math.prod(result)], [total], expectation, x=x)
    return result


def _decoded(codes: list[int], sizes: list[Any], title: str, x: Any) -> list[Any]:
    """The shape that MXNet's `codes` make of `sizes`."""
    shape: list[Any] = []
    # Only sizes that no code carries over count towards a -1, so an empty batch is no obstacle.
    loose, stated = [], {}
    while codes:
        code, codes = codes[0], codes[1:]
        count = {_KEEP_REST: len(sizes), _MERGE: 2}.get(code, 1)
        taken, sizes = sizes[:count], sizes[count:]
        if code > 0 or code == _INFER:
            loose += taken
            stated[len(shape)] = code
            shape.append(code)
            continue
        require(len(taken) == count, f"{title} must have an axis left for its {code}", x=x)
        if code == _SPLIT:
            parts, codes = codes[:2], codes[2:]
            expectation = f"{title} must split an axis into two factors, of which one may be -1"
            factors = [part for part in parts if part != _INFER]
            require(len(parts) == 2 and min(factors, default=0) > 0, expectation, x=x)
            shape += _inferred(taken[0], parts, expectation, x)
        else:
            shape += [math.prod(taken)] if code == _MERGE else taken
    require([*stated.values()].count(_INFER) < 2, f"{title} may infer only one size", x=x)
    expectation = f"{title} must hold exactly the elements of `x`"
    found = _inferred(math.prod([*loose, *sizes]), [*stated.values()], expectation, x)
    for axis, size in zip(stated, found, strict=True):
        shape[axis] = size
    return shape


@ovl.operator()
def reshape(x: Any, shape: Any = None, reverse: bool = False) -> Any:
    """The elements of `x` in `shape`, which may hold MXNet's codes.

    0 keeps a size, -1 infers one, -2 keeps all the rest, -3 merges two, and -4 splits one into the
    next two entries, of which one may be -1. `reverse` reads both shapes from the right.

    >>> ovl.evaluate(reshape([[[1, 2], [3, 4]]], shape=(0, -3)))
    array([[1, 2, 3, 4]])
    """
    codes, step = integers(shape, "shape", _SPLIT, x=x), -1 if reverse else 1
    return _reshaped(x, _decoded(codes[::step], x.shape[::step], f"`shape`={shape!r}", x)[::step])


@ovl.operator()
def flatten(x: Any) -> Any:
    """`x` as `[B, rest]`.

    >>> ovl.evaluate(flatten([[[1, 2], [3, 4]]]))
    array([[1, 2, 3, 4]])
    """
    return _reshaped(x, [math.prod(x.shape[:1]), math.prod(x.shape[1:])])


@ovl.operator()
def expand_dims(x: Any, axis: Any = None) -> Any:
    """`x` with a new axis of size 1, which is axis `axis` of the result.

    >>> ovl.evaluate(expand_dims([1, 2], axis=-1)).tolist()
    [[1], [2]]
    """
    is_valid = isinstance(axis, Integral) and -x.rank - 1 <= int(axis) <= x.rank
    require(is_valid, f"`axis`={axis!r} must be an axis of the result", x=x)
    axis %= x.rank + 1
    return _reshaped(x, [*x.shape[:axis], 1, *x.shape[axis:]])


@ovl.operator()
def resize(x: Any, size: Any = None) -> Any:
    """The elements of `x` in rows of `size`.

    >>> ovl.evaluate(resize([[1, 2, 3, 4]], size=2)).tolist()
    [[1, 2], [3, 4]]
    """
    sizes = [_INFER, integer(size, "size", 1, x=x)]
    return _reshaped(x, _inferred(x.size, sizes, f"`size`={size} must divide the size of `x`", x))


# Unlike the derived gradient, this stores at the worker's position, so what reads it can fuse.
@ovl.gradient(reshape)
@ovl.gradient(flatten)
@ovl.gradient(expand_dims)
@ovl.gradient(resize)
@ovl.operator()
def reshape_grad(x: Any, dy: Any) -> Any:
    require_equal([dy.size], [x.size], "`dy` must have the size of `x`", x=x, dy=dy)
    return _reshaped(dy, x.shape)


def _transposed(x: Any, axes: Sequence[int]) -> Any:
    shape = [x.shape[axis] for axis in axes]
    pos, y = ovl.position_in(shape), ovl.output(shape, x.dtype)
    y[pos] = x[[pos[axes.index(axis)] for axis in range(x.rank)]]
    return y


@ovl.operator(forbid_none_valued_constants=False)
def transpose(x: Any, axes: Any = None) -> Any:
    """Axis k of the result is axis `axes[k]` of `x`. None reverses their order.

    >>> ovl.evaluate(transpose([[1, 2, 3], [4, 5, 6]])).tolist()
    [[1, 4], [2, 5], [3, 6]]
    """
    order = axis_numbers(range(x.rank)[::-1] if axes is None else axes, "axes", x=x)
    require(len(order) == x.rank, f"`axes`={axes!r} must name every axis", x=x)
    return _transposed(x, order)


@ovl.operator()
def batch_transpose(x: Any) -> Any:
    """`x` with its last two axes swapped.

    >>> ovl.evaluate(batch_transpose([[[1, 2]], [[3, 4]]])).tolist()
    [[[1], [2]], [[3], [4]]]
    """
    require(x.rank >= 2, "`x` must have at least two axes", x=x)
    return _transposed(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])
