"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ovl_tf as ovl
from ovl_tf.errors import OperatorTypeError
from ovl_tf.stdops._arguments import require, require_equal


def _inserted(items: Sequence[Any], axis: int, item: Any) -> list[Any]:
    return [*items[:axis], item, *items[axis:]]


def _sum_of_products(
    a: Any, b: Any, axes: tuple[int, int], in_a: Sequence[Any], in_b: Sequence[Any]
) -> Any:
    """Over one axis of each tensor. `in_a` and `in_b` index the other axes."""
    length = a.shape[axes[0]]
    expectation = f"axis {axes[0]} of `a` and axis {axes[1]} of `b` must be equally long"
    require_equal([length], [b.shape[axes[1]]], expectation, a=a, b=b)
    if a.dtype is not b.dtype:
        raise OperatorTypeError(f"`a` and `b` must have one dtype, not {a.dtype} and {b.dtype}.")
    return sum(
        a[_inserted(in_a, axes[0], k)] * b[_inserted(in_b, axes[1], k)] for k in range(length)
    )


@ovl.operator()
def dot(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """Contracts the last axis of `a` (its first, if transposed) with the first of `b` (its last).

    Two vectors give the shape (1,).

    >>> ovl.evaluate(dot([[1, 2], [3, 4]], [[1, 0], [1, 1]]))
    array([[3, 2],
           [7, 4]])
    """
    require(a.rank > 0 and b.rank > 0, "`a` and `b` must each have an axis", a=a, b=b)
    axes = 0 if transpose_a else a.rank - 1, b.rank - 1 if transpose_b else 0
    shape = [n for k, n in enumerate(a.shape) if k != axes[0]]
    shape += [n for k, n in enumerate(b.shape) if k != axes[1]]
    pos = ovl.position_in(shape or [1])
    free = list(pos)[: len(shape)]
    out = ovl.output(shape or [1], a.dtype)
    out[pos] = _sum_of_products(a, b, axes, free[: a.rank - 1], free[a.rank - 1 :])
    return out


@ovl.operator()
def batch_dot(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """The matrix product of `a[n]` and `b[n]`, each transposed if asked, for every n.

    >>> ovl.evaluate(batch_dot([[[1, 2]], [[3, 4]]], [[[1, 1]], [[2, 0]]], transpose_b=True))
    array([[[3]],
    <BLANKLINE>
           [[6]]])
    """
    require(a.rank == 3 and b.rank == 3, "`a` and `b` must have rank 3", a=a, b=b)
    require_equal(a.shape[:1], b.shape[:1], "`a` and `b` must have the same batch size", a=a, b=b)
    axes = 1 if transpose_a else 2, 2 if transpose_b else 1
    shape = a.shape[0], a.shape[3 - axes[0]], b.shape[3 - axes[1]]
    n, i, j = ovl.position_in(shape)
    out = ovl.output(shape, a.dtype)
    out[n, i, j] = _sum_of_products(a, b, axes, (n, i), (n, j))
    return out
