"""Sequences of different lengths, packed one after another along the first axis.

Sequence s is the rows from `starts[s]` up to `starts[s + 1]`, and may be empty. The gradients are
paired: a derived one cannot know that the sequences do not overlap.
"""

from __future__ import annotations

from typing import Any

import ovl_tf as ovl
from ovl_tf.stdops._arguments import integer, require, require_equal
from ovl_tf.stdops._indices import checked_span, count_spans, position_even_if_empty


def _row_count(packed: Any, name: str) -> Any:
    require(packed.rank >= 1, f"`{name}` must have rows", **{name: packed})
    return packed.shape[0]


@ovl.operator()
def sequence_expand(x: Any, starts: Any, like: Any) -> Any:
    """Row s of `x` in every row of sequence s. The result has as many rows as `like`.

    >>> ovl.evaluate(sequence_expand([[1], [2], [3]], [0, 2, 2, 3], [0, 0, 0])).tolist()
    [[1], [1], [3]]
    """
    expectation = "`x` must have a row for each entry of `starts` but the last"
    require_equal(x.shape[:1], [count_spans(starts, "starts")], expectation, x=x, starts=starts)
    rows = _row_count(like, "like")
    pos, is_element = position_even_if_empty(x.shape)
    start, end = checked_span(starts, "starts", pos[0], rows, "rows of `like`")
    y = ovl.output([rows, *x.shape[1:]], x.dtype)
    if is_element:
        element = x[pos]
        for row in range(start, end):
            y[(row, *pos[1:])] = element
    return y


@ovl.gradient(sequence_expand)
@ovl.operator()
def sequence_expand_grad(x: Any, starts: Any, like: Any, dy: Any) -> Any:
    pos, dx = ovl.position_in(x.shape), ovl.output_like(x)
    start, end = checked_span(starts, "starts", pos[0], dy.shape[0], "rows of `like`")
    dx[pos] = sum(dy[(row, *pos[1:])] for row in range(start, end))
    return dx, None, None


def _row_at(pos: Any, starts: Any, rows: Any, steps: Any, reverse: bool, names: Any) -> Any:
    """The packed row at a position in a padded batch, and whether there is one."""
    start, end = checked_span(starts, "starts", pos[0], rows, f"rows of `{names[0]}`")
    ovl.check(end - start <= steps, f"a sequence in `starts` is longer than {names[1]}")
    return end - 1 - pos[1] if reverse else start + pos[1], pos[1] < end - start


def _pad(x: Any, starts: Any, steps: Any, reverse: bool, with_mask: bool) -> Any:
    rows, shape = _row_count(x, "x"), [count_spans(starts, "starts"), steps, *x.shape[1:]]
    pos, is_element = position_even_if_empty(shape)
    row, is_filled = _row_at(pos, starts, rows, steps, reverse, ("x", "`steps`"))
    padded = ovl.output(shape, x.dtype)
    if is_element:
        padded[pos] = x[(row, *pos[2:])] if is_filled else False  # a zero of any dtype
    if not with_mask:
        return padded
    mask = ovl.output(shape[:2], ovl.bool_)
    if is_filled and all([i == 0 for i in pos[2:]]):
        mask[pos[:2]] = True
    return padded, mask


@ovl.operator()
def sequence_to_batch(x: Any, starts: Any, steps: Any = None, reverse: bool = False) -> Any:
    """Packed rows as `padded`, of shape `[sequences, steps, ...]`, and a bool `mask` of them.

    Zeros pad each sequence on the right, also where `reverse` turns it round.

    >>> padded, mask = ovl.evaluate(sequence_to_batch([1, 2, 3], [0, 1, 3], steps=2, reverse=True))
    >>> padded.tolist(), mask.tolist()
    ([[1, 0], [3, 2]], [[True, False], [True, True]])
    """
    return _pad(x, starts, integer(steps, "steps", 0, x=x), reverse, with_mask=True)


@ovl.operator()
def batch_to_sequence(padded: Any, starts: Any, like: Any, reverse: bool = False) -> Any:
    """The inverse of `sequence_to_batch`. The result has as many rows as `like`.

    >>> ovl.evaluate(batch_to_sequence([[1, 0], [2, 3]], [0, 1, 3], [0, 0, 0]))
    array([1, 2, 3])
    """
    named, rows = {"padded": padded, "starts": starts}, _row_count(like, "like")
    expectation = "`padded` must be [S, steps, ...] where `starts` is [S + 1]"
    require(padded.rank >= 2, expectation, **named)
    require_equal(padded.shape[:1], [count_spans(starts, "starts")], expectation, **named)
    pos, is_element = position_even_if_empty(padded.shape)
    names = "like", "the steps of `padded`"
    row, is_filled = _row_at(pos, starts, rows, padded.shape[1], reverse, names)
    packed = ovl.output([rows, *padded.shape[2:]], padded.dtype)
    if is_element and is_filled:
        packed[(row, *pos[2:])] = padded[pos]
    return packed


@ovl.gradient(sequence_to_batch)
def sequence_to_batch_grad(x: Any, starts: Any, d_padded: Any, _: Any, reverse: bool) -> Any:
    return batch_to_sequence(d_padded, starts, x, reverse=reverse), None


@ovl.gradient(batch_to_sequence)
@ovl.operator()
def batch_to_sequence_grad(
    padded: Any, starts: Any, like: Any, d_packed: Any, reverse: bool = False
) -> Any:
    return _pad(d_packed, starts, padded.shape[1], reverse, with_mask=False), None, None
