"""The arithmetic of PaddlePaddle's classic layers."""

from __future__ import annotations

from typing import Any

import ovl_tf as ovl
from ovl_tf.errors import OperatorValueError
from ovl_tf.stdops._arguments import (
    axis_number,
    integer,
    replaced,
    require,
    require_alike,
    require_at_most,
    require_equal,
    require_numbers,
)
from ovl_tf.stdops._indices import position_even_if_empty, require_integers


def _require_column(name: str, column: Any, x: Any) -> None:
    expectation, named = f"`{name}` must be [B, 1] where `x` is [B, D]", {name: column, "x": x}
    require(x.rank == 2, expectation, **named)
    require_equal(column.shape, [x.shape[0], 1], expectation, **named)


@ovl.operator()
def row_power(p: Any, x: Any) -> Any:
    """Each row of `x` to its own power: `x[b, :] ** p[b, 0]`.

    >>> ovl.evaluate(row_power([[2.0], [0.5]], [[1.0, 3.0], [4.0, 9.0]])).tolist()
    [[1.0, 9.0], [2.0, 3.0]]
    """
    _require_column("p", p, x)
    row, k = ovl.position_in(x.shape)
    y = ovl.output_like(x)
    y[row, k] = x[row, k] ** p[row, 0]
    return y


@ovl.operator()
def interpolate(w: Any, x: Any, y: Any) -> Any:
    """`w[b, 0] * x[b, :] + (1 - w[b, 0]) * y[b, :]`.

    >>> ovl.evaluate(interpolate([[0.25]], [[4.0, 0.0]], [[0.0, 4.0]]))
    array([[1., 3.]])
    """
    _require_column("w", w, x)
    require_alike(y=y, x=x)
    row, k = ovl.position_in(x.shape)
    mixed, weight = ovl.output_like(x), w[row, 0]
    mixed[row, k] = weight * x[row, k] + (1 - weight) * y[row, k]
    return mixed


@ovl.operator()
def slope_intercept(x: Any, slope: Any = None, intercept: Any = None) -> Any:
    """`slope * x + intercept`.

    >>> ovl.evaluate(slope_intercept([1.0, 2.0], slope=3.0, intercept=-1.0))
    array([2., 5.])
    """
    require_numbers({"slope": slope, "intercept": intercept}, x=x)
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    y[pos] = slope * x[pos] + intercept
    return y


@ovl.operator()
def scale_sub_region(x: Any, boxes: Any, value: Any = None) -> Any:
    """`x`, of shape `[B, C, H, W]`, with one box of each sample multiplied by `value`.

    `boxes[b]` holds the first and last channel, row and column, counted from 1.

    >>> ovl.evaluate(scale_sub_region([[[[1, 2], [3, 4]]]], [[1, 1, 1, 2, 2, 2]], value=10))[0, 0]
    array([[ 1, 20],
           [ 3, 40]])
    """
    expectation = "`boxes` must be [B, 6] where `x` is [B, C, H, W]"
    require(x.rank == 4, expectation, x=x, boxes=boxes)
    require_equal(boxes.shape, [x.shape[0], 6], expectation, x=x, boxes=boxes)
    require_integers(boxes, "boxes")
    require_numbers({"value": value}, x=x)
    pos, is_element = position_even_if_empty(x.shape, first_axis=1)
    inside = []
    for axis, noun in enumerate(("channel", "row", "column"), 1):
        first, last = (int(boxes[pos[0], 2 * axis - k]) for k in (2, 1))
        is_valid = 1 <= first <= last <= x.shape[axis]
        ovl.check(is_valid, f"`boxes` must have 1 <= first {noun} <= last {noun} <= {noun}s of `x`")
        inside.append(first - 1 <= pos[axis] < last)
    y = ovl.output_like(x)
    if is_element:
        element = x[pos]
        y[pos] = element * value if all(inside) else element
    return y


@ovl.operator()
def multiplex(ids: Any, *xs: Any) -> Any:
    """Row b of the result is row b of `xs[ids[b]]`.

    >>> ovl.evaluate(multiplex([1, 0], [[1, 2], [3, 4]], [[5, 6], [7, 8]])).tolist()
    [[5, 6], [3, 4]]
    """
    if not xs:
        raise OperatorValueError("`multiplex` needs at least one tensor in `xs`.")
    named = {"ids": ids} | {f"xs[{number}]": x for number, x in enumerate(xs)}
    expectation = "`ids` must be [B] where all of `xs` have one shape [B, ...]"
    require(ids.rank == 1, expectation, **named)
    for x in xs:
        require_equal(x.shape, [ids.shape[0], *xs[0].shape[1:]], expectation, **named)
    require_integers(ids, "ids")
    pos, is_element = position_even_if_empty(xs[0].shape, first_axis=1)
    choice = int(ids[pos[0]])
    ovl.check(0 <= choice < len(xs), f"`ids` must be from 0 to {len(xs) - 1}")
    y = ovl.output_like(xs[0])
    if is_element:
        chosen = ovl.cast(0, y.dtype)
        for number, x in enumerate(xs):
            if choice == number:
                chosen = x[pos]
        y[pos] = chosen
    return y


@ovl.operator()
def cos_sim_vec_mat(v: Any, m: Any, scale: Any = 1.0) -> Any:
    """`scale` times the cosines between `v[b]` and each of the K vectors side by side in `m[b]`.

    The cosine with a vector of zeros is NaN.

    >>> ovl.evaluate(cos_sim_vec_mat([[3.0, 4.0]], [[6.0, 8.0, -1.0, 0.0]], scale=5.0))
    array([[ 5., -3.]])
    """
    expectation = "`m` must be [B, K * D] where `v` is [B, D] and D is positive"
    require(v.rank == m.rank == 2, expectation, v=v, m=m)
    rows, length = v.shape
    require_at_most(1, length, expectation, v=v, m=m)
    count = m.shape[1] // length
    require_equal(m.shape, [rows, count * length], expectation, v=v, m=m)
    require_numbers({"scale": scale}, v=v, m=m)
    row, k = ovl.position_in([rows, count])
    product, v_square, m_square = 0, 0, 0
    for d in range(length):
        a, b = v[row, d], m[row, k * length + d]
        product += a * b
        v_square += a * a
        m_square += b * b
    cosines = ovl.output([rows, count], v.dtype)
    cosines[row, k] = scale * product / (ovl.sqrt(v_square) * ovl.sqrt(m_square))
    return cosines


@ovl.operator()
def maxout(x: Any, groups: Any = None) -> Any:
    """The maximum of every `groups` consecutive channels. The first maximum gets the gradient.

    >>> ovl.evaluate(maxout([[1, 5, 4, 2]], groups=2))
    array([[5, 4]])
    """
    groups = integer(groups, "groups", 1, x=x)
    expectation = f"`x` must be [B, C * groups, ...] with `groups`={groups}"
    require(x.rank >= 2, expectation, x=x)
    shape = replaced(x.shape, 1, x.shape[1] // groups)
    require_equal([shape[1] * groups], [x.shape[1]], expectation, x=x)
    pos, y = ovl.position_in(shape), ovl.output(shape, x.dtype)
    best = x[replaced(pos, 1, pos[1] * groups)]
    # Unrolled, the gradient keeps each running maximum in a register.
    for member in range(1, groups) if groups <= 16 else ovl.arange(1, groups):
        best = ovl.maximum(best, x[replaced(pos, 1, pos[1] * groups + member)])
    y[pos] = best
    return y


@ovl.operator()
def bias_add(x: Any, bias: Any, axis: Any = 1) -> Any:
    """`x` plus a vector `bias` along `axis`, or plus a `bias` of shape `x.shape[1:]`.

    >>> ovl.evaluate(bias_add([[[1, 2], [3, 4]]], [10, 20])).tolist()
    [[[11, 12], [23, 24]]]
    """
    axes = [axis_number(axis, "axis", x=x)] if bias.rank == 1 else range(1, x.rank)
    expectation = f"`bias` must be as long as `axis`={axis!r} of `x`, or have the shape of `x[0]`"
    require_equal(bias.shape, [x.shape[k] for k in axes], expectation, x=x, bias=bias)
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    y[pos] = x[pos] + bias[[pos[k] for k in axes]]
    return y
