"""Splitting and joining tensors."""

from __future__ import annotations

from typing import Any

import ovl_tf as ovl
from ovl_tf.errors import OperatorValueError
from ovl_tf.stdops._arguments import axis_number, integer, replaced, require_equal


@ovl.operator()
def split(x: Any, split_dim: Any = None, num_split: Any = None) -> Any:
    """`num_split` equal parts of `x`, along the axis `split_dim`.

    >>> ovl.evaluate(split([1, 2, 3, 4], split_dim=0, num_split=2))
    [array([1, 2]), array([3, 4])]
    """
    axis = axis_number(split_dim, "split_dim", x=x)
    num_split = integer(num_split, "num_split", 1, x=x)
    shape = replaced(x.shape, axis, x.shape[axis] // num_split)
    expectation = f"`num_split`={num_split} must divide axis {axis}"
    require_equal([shape[axis] * num_split], [x.shape[axis]], expectation, x=x)
    pos = ovl.position_in(shape)
    parts = [ovl.output(shape, x.dtype) for _ in range(num_split)]
    for number, part in enumerate(parts):
        part[pos] = x[replaced(pos, axis, number * shape[axis] + pos[axis])]
    return parts


@ovl.operator()
def concat(*xs: Any, concat_dim: Any = None) -> Any:
    """The tensors one after another along the axis `concat_dim`, where their sizes may differ.

    >>> ovl.evaluate(concat([1, 2], [3], concat_dim=0))
    array([1, 2, 3])
    """
    named = {f"xs[{number}]": x for number, x in enumerate(xs)}
    if not xs:
        raise OperatorValueError("`concat` needs at least one tensor in `xs`.")
    axis = axis_number(concat_dim, "concat_dim", **named)
    expectation = f"the shapes must agree apart from `concat_dim`={concat_dim}"
    others = replaced(xs[0].shape, axis, 0)
    for x in xs:
        require_equal(replaced(x.shape, axis, 0), others, expectation, **named)
    sizes = [x.shape[axis] for x in xs]
    joined = ovl.output(replaced(xs[0].shape, axis, sum(sizes)), xs[0].dtype)
    # Each worker copies one element of every part, so no worker has to search for its part.
    pos = ovl.position_in(replaced(joined.shape, axis, max(sizes)))
    start = 0
    for x, size in zip(xs, sizes, strict=True):
        if pos[axis] < size:
            joined[replaced(pos, axis, start + pos[axis])] = x[pos]
        start += size
    return joined
