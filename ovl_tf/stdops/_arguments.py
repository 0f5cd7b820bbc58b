"""Checks on the standard operators' arguments."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

from ovl_tf.errors import OperatorValueError
from ovl_tf.language.shapes import Shape


def require(holds: Any, expectation: str, **tensors: Any) -> None:
    """An equality between unknown sizes passes here, and is checked at launch."""
    if not holds:
        shapes = ", ".join(f"`{name}` is {tensor.shape}" for name, tensor in tensors.items())
        raise OperatorValueError(f"{expectation}, but {shapes}.")


def axis_number(axis: Any, name: str, **tensors: Any) -> int:
    """The constant called `name` as an axis of the first tensor, counted from the front."""
    rank = next(iter(tensors.values())).rank
    is_valid = isinstance(axis, Integral) and -rank <= int(axis) < rank
    require(is_valid, f"`{name}`={axis!r} must be an axis", **tensors)
    return int(axis % rank)


def replaced(items: Iterable[Any], axis: int, item: Any) -> Shape:
    """A shape or an index with one entry changed."""
    return Shape(item if number == axis else old for number, old in enumerate(items))
