"""Reads what an operator is applied to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ovl_tf.errors import OperatorTypeError
from ovl_tf.ir.types import DType
from ovl_tf.language import hooks
from ovl_tf.language.frames import here
from ovl_tf.language.scalars import Arithmetic

StaticShape = tuple[int | None, ...]


class Input:
    """An array or a framework's tensor, taken when the operator was applied."""

    __slots__ = ("dtype", "is_eager", "sizes", "value", "variable")

    def __init__(
        self, value: Any, dtype: DType, sizes: StaticShape, is_eager: bool, variable: Any = None
    ) -> None:
        self.value = value
        self.dtype = dtype
        self.sizes = sizes
        self.is_eager = is_eager  # not part of a graph, whose shapes are the user's choice
        self.variable = variable  # that `value` was read from


def read_input(value: Any, name: str, beside: Sequence[Any]) -> Input:
    """`beside` are all the operator's arguments: Python floats take the float type they share."""
    if not isinstance(value, (np.ndarray, np.generic)):
        framework = hooks.framework()
        found = framework.read(value) if framework else None
        if found is not None:
            return found
        value = _python_array(value, name, beside)
    if isinstance(value, np.ma.MaskedArray):
        raise OperatorTypeError(
            f"input `{name}` is a masked array, whose mask would be lost. Pass `.filled(...)`.",
            here(),
        )
    try:
        dtype = DType(value.dtype)
    except OperatorTypeError as error:
        raise OperatorTypeError(f"input `{name}`: {error}", here()) from None
    return Input(np.asarray(value), dtype, value.shape, True)


def _python_array(value: Any, name: str, beside: Sequence[Any]) -> Any:
    if isinstance(value, Arithmetic):
        raise OperatorTypeError(
            "an operator cannot be applied to traced values inside another. Share code through a "
            "plain Python function, or apply one operator to the other's result.",
            here(),
        )
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise OperatorTypeError(f"input `{name}` is not a tensor: {error}", here()) from None
    if array.dtype.kind in "OSU":
        raise OperatorTypeError(
            f"input `{name}` must be a tensor, an array, numbers or a handle, not "
            f"{type(value).__name__}. A constant needs a default value, and is passed by keyword.",
            here(),
        )
    if array.dtype == np.float64 and isinstance(value, (float, list, tuple)):
        floats = {dtype for other in beside if (dtype := _float_type(other))}
        if len(floats) == 1:
            return array.astype(floats.pop().dtype)
    return array


def _float_type(value: Any) -> DType | None:
    try:
        dtype = DType(getattr(value, "dtype", None))
    except OperatorTypeError:
        return None
    return dtype if dtype.is_float else None
