"""Checks on the standard operators' arguments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from ovl_tf.errors import OperatorValueError
from ovl_tf.frontend.context import current
from ovl_tf.frontend.values.shapes import Shape
from ovl_tf.frontend.values.sizes import as_dim


def require(holds: Any, expectation: str, **tensors: Any) -> None:
    """An equality between unknown sizes passes here, and is checked at launch."""
    if not holds:
        shapes = ", ".join(f"`{name}` is {tensor.shape}" for name, tensor in tensors.items())
        raise OperatorValueError(f"{expectation}, but {shapes}.")


def require_equal(
    sizes: Sequence[Any], others: Sequence[Any], expectation: str, **tensors: Any
) -> None:
    """`require(sizes == others, ...)`, but a launch that fails states the expectation too."""
    require(len(sizes) == len(others), expectation, **tensors)
    for size, other in zip(sizes, others, strict=True):
        holds = current().require(as_dim(size), "==", as_dim(other), expectation)
        require(holds, expectation, **tensors)


def require_alike(**pair: Any) -> None:
    """The first tensor has the shape of the second."""
    (name, tensor), (model_name, model) = pair.items()
    expectation = f"`{name}` must have the shape of `{model_name}`"
    require_equal(tensor.shape, model.shape, expectation, **pair)


def require_at_most(size: Any, limit: Any, expectation: str, **tensors: Any) -> None:
    """Unlike `ovl.check`, this fails while tracing if it can, and also where no worker runs."""
    holds = current().require(as_dim(limit), ">=", as_dim(size), expectation)
    require(holds, expectation, **tensors)


def require_numbers(constants: dict[str, Any], **tensors: Any) -> None:
    for name, value in constants.items():
        is_number = isinstance(value, (Real, np.bool_))
        require(is_number, f"`{name}`={value!r} must be a number", **tensors)


def integer(value: Any, name: str, least: int, **tensors: Any) -> int:
    """The constant called `name`, which is at least `least`."""
    is_valid = isinstance(value, Integral) and int(value) >= least
    require(is_valid, f"`{name}`={value!r} must be an int of at least {least}", **tensors)
    return int(value)


def entries(value: Any) -> list[Any]:
    """A constant that is a sequence, or stands for its only entry."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def integers(value: Any, name: str, least: int, **tensors: Any) -> list[int]:
    """The constant called `name`, which is an int or several."""
    items = entries(value)
    are_valid = all(isinstance(item, Integral) and int(item) >= least for item in items)
    require(are_valid, f"`{name}`={value!r} must hold ints of at least {least}", **tensors)
    return [int(item) for item in items]


def axis_number(axis: Any, name: str, **tensors: Any) -> int:
    """The constant called `name` as an axis of the first tensor, counted from the front."""
    rank = next(iter(tensors.values())).rank
    is_valid = isinstance(axis, Integral) and -rank <= int(axis) < rank
    require(is_valid, f"`{name}`={axis!r} must be an axis", **tensors)
    return int(axis % rank)


def axis_numbers(axes: Any, name: str, **tensors: Any) -> list[int]:
    """The constant called `name`, which is an axis or several different ones."""
    numbers = [axis_number(axis, name, **tensors) for axis in entries(axes)]
    require(len(set(numbers)) == len(numbers), f"`{name}`={axes!r} must not repeat", **tensors)
    return numbers


def replaced(items: Iterable[Any], axis: int, item: Any) -> Shape:
    """A shape or an index with one entry changed."""
    return Shape(item if number == axis else old for number, old in enumerate(items))
