"""Arithmetic on indices, and checks on the tensors that hold them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import ovl_tf as ovl
from ovl_tf.stdops._arguments import require, require_at_most


def flat_offset(index: Iterable[Any], shape: Sequence[Any]) -> Any:
    """How many elements come before `index`."""
    offset = 0
    for component, size in zip(index, shape, strict=True):
        offset = offset * size + component
    return offset


def unravelled(offset: Any, shape: Sequence[Any]) -> list[Any]:
    """The index that has `offset` elements before it."""
    index: list[Any] = []
    for size in reversed(shape[1:]):
        index.insert(0, offset % size)
        offset = offset // size
    return [offset, *index] if shape else []


def position_even_if_empty(shape: Sequence[Any], first_axis: int = 0) -> tuple[Any, Any]:
    """A position, and whether it is in `shape`.

    From `first_axis` on, an empty axis still has a worker, so that index data is checked.
    """
    grid = [max(n, 1) for n in shape[first_axis:]]
    pos = ovl.position_in([*shape[:first_axis], *grid])
    return pos, all([i < size for i, size in zip(pos, shape, strict=True)])


def require_integers(tensor: Any, name: str) -> None:
    expectation = f"`{name}` must hold integers rather than {tensor.dtype}"
    require(tensor.dtype.is_integer, expectation, **{name: tensor})


def count_spans(offsets: Any, name: str) -> Any:
    """`offsets` holds where each span starts, and then where the last one ends."""
    require_integers(offsets, name)
    expectation = f"`{name}` must be a vector of at least one entry"
    require(offsets.rank == 1, expectation, **{name: offsets})
    require_at_most(1, offsets.shape[0], expectation, **{name: offsets})
    return offsets.shape[0] - 1


def checked_span(offsets: Any, name: str, number: Any, total: Any, of: str) -> tuple[Any, Any]:
    """The start and the end of one of the spans that divide up `total` things.

    Where there are no spans, number 0 is empty.
    """
    last = offsets.shape[0] - 1
    places = 0, number, min(number + 1, last), last
    zero, start, end, final = (int(offsets[place]) for place in places)
    ovl.check(zero == 0, f"`{name}` must begin with 0")
    ovl.check(final == total, f"`{name}` must end with the number of {of}")
    ovl.check(0 <= start <= end <= total, f"`{name}` must never decrease")
    return start, end
