"""Operators that apply a function of scalars to each element, with NumPy's broadcasting."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

import ovl_tf as ovl
from ovl_tf.dispatch import hosts
from ovl_tf.dispatch.handles import Application
from ovl_tf.dispatch.operators import OperatorFunction
from ovl_tf.dispatch.parameters import Parameters
from ovl_tf.errors import OperatorTypeError
from ovl_tf.frontend.frames import here
from ovl_tf.frontend.values.typing_rules import adapt
from ovl_tf.stdops._arguments import require_equal


def _is_one(size: Any) -> bool:
    """A size that is unknown until launch is not taken to be 1."""
    return bool(size.has_value and size == 1)


def _broadcast_shape(tensors: dict[str, Any]) -> list[Any]:
    shape: list[Any] = []
    for axis in range(-max(tensor.rank for tensor in tensors.values()), 0):
        sizes = [tensor.shape[axis] for tensor in tensors.values() if tensor.rank >= -axis]
        longer = [size for size in sizes if not _is_one(size)]
        for size in longer[1:]:
            require_equal([size], [longer[0]], "the shapes must broadcast", **tensors)
        shape.append((longer or sizes)[0])
    return shape


def _element(tensor: Any, position: Any) -> Any:
    trailing = position[len(position) - tensor.rank :]
    return tensor[[0 if _is_one(n) else i for i, n in zip(trailing, tensor.shape, strict=True)]]


class _Elementwise(OperatorFunction):
    """Python and NumPy scalars among the operands take the dtype of the last tensor."""

    def apply(
        self, arguments: Sequence[Any], keywords: dict[str, Any], remember_as: Hashable = None
    ) -> Application:
        # The condition of `where` has a dtype of its own, and no operator has more operands.
        conditions, operands = arguments[:-2], arguments[-2:]
        may_wrap = self.name in ("add", "sub", "mul", "where")
        typed = [*conditions, *_with_typed_numbers(operands, may_wrap)]
        return super().apply(typed, keywords, remember_as)


def _with_typed_numbers(operands: Sequence[Any], may_wrap: bool) -> Sequence[Any]:
    is_number = [isinstance(operand, (int, float, np.number)) for operand in operands]
    if not any(is_number):
        return operands
    if all(is_number):
        is_number = [not isinstance(operand, np.number) for operand in operands]
    tensors = [a for a, number in zip(operands, is_number, strict=True) if not number]
    dtype = _number_type(tensors[-1]) if tensors else None
    if dtype is None:
        return operands
    is_unsigned = dtype.is_integer and not dtype.is_signed
    if (
        is_unsigned
        and not may_wrap
        and any(n and a < 0 for a, n in zip(operands, is_number, strict=True))
    ):
        raise OperatorTypeError(
            f"a negative number does not fit in {dtype}. Cast the tensor.", here()
        )
    return [
        np.asarray(adapt(a, dtype).value, dtype.dtype) if number else a  # type: ignore[union-attr]
        for a, number in zip(operands, is_number, strict=True)
    ]


def _number_type(tensor: Any) -> ovl.DType | None:
    try:
        dtype = ovl.DType(getattr(tensor, "dtype", None))
    except OperatorTypeError:
        return None
    return None if dtype is ovl.bool_ else dtype


def elementwise(function: Callable[..., Any]) -> OperatorFunction:
    """The operator for `function`, which takes scalars, and then keyword-only constants."""
    signature = inspect.signature(function).parameters.values()
    names = [item.name for item in signature if item.kind is item.POSITIONAL_OR_KEYWORD]

    def kernel(*tensors: Any, **constants: Any) -> Any:
        shape = _broadcast_shape(dict(zip(names, tensors, strict=True)))
        position = ovl.position_in(shape)
        value = function(*(_element(tensor, position) for tensor in tensors), **constants)
        out = ovl.output(shape, value.dtype)
        out[position] = value
        return out

    parameters = Parameters(function, keywords_are_constants=False)
    operator = _Elementwise(kernel, function.__name__, parameters, True)
    operator.describe_as(function)
    return operator


def infix(function: Callable[..., Any]) -> OperatorFunction:
    """An elementwise operator that also serves one of a handle's Python operators."""
    operator = hosts.infix[function.__name__] = elementwise(function)
    return operator
