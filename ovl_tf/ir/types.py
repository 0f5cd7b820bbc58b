"""Element types."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ovl_tf.errors import OperatorTypeError

_BY_NUMPY: dict[np.dtype[Any], DType] = {}  # all but bfloat16


class DType:
    """An element type. `DType(x)` finds the one for a NumPy or TensorFlow dtype, or a name."""

    name: str
    size: int  # bytes per stored element
    is_float: bool
    is_integer: bool
    is_signed: bool

    def __new__(cls, like: Any) -> DType:
        found = _find(like)
        if found is None:
            names = ", ".join(dtype.name for dtype in ALL_DTYPES)
            raise OperatorTypeError(f"{like!r} is not a supported dtype; use one of {names}")
        return found

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """Under this name, NumPy accepts a DType as a dtype."""
        if self is not bfloat16:
            return np.dtype(self.name)
        import ml_dtypes  # which nothing else needs

        scalar_type: type[np.generic] = ml_dtypes.bfloat16
        return np.dtype(scalar_type)

    def as_numpy(self) -> type[Any]:
        """The NumPy scalar type."""
        return self.dtype.type

    @property
    def computed(self) -> DType:
        """The type that values are held in between a load and a store."""
        return float32 if self is float16 or self is bfloat16 else self

    def __eq__(self, other: object) -> bool:
        return self is other or self is _find(other)

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[type[DType], tuple[str]]:
        return DType, (self.name,)

    def __repr__(self) -> str:
        return self.name


def _find(like: Any) -> DType | None:
    if isinstance(like, DType):
        return like
    if isinstance(like, np.dtype) and like in _BY_NUMPY:
        return _BY_NUMPY[like]
    like = getattr(like, "as_numpy_dtype", like)
    if not isinstance(like, (np.dtype, type, str)):
        return None
    if isinstance(like, str) and like == "bfloat16":
        return bfloat16
    try:
        dtype = np.dtype(like)
    except (TypeError, ValueError):
        return None
    found = _BY_NUMPY.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    return found or (bfloat16 if dtype.name == "bfloat16" else None)


def _define(scalar_type: type[Any] | None) -> DType:
    """None is bfloat16, which NumPy lacks."""
    new = object.__new__(DType)
    new.name, new.size = "bfloat16", 2
    if scalar_type is not None:
        dtype = np.dtype(scalar_type)
        new.name, new.size = dtype.name, dtype.itemsize
        _BY_NUMPY[dtype] = new
    new.is_float = "float" in new.name
    new.is_integer = "int" in new.name
    new.is_signed = new.name.startswith("int")
    return new


# In the order of OvlDType in cc/ovl/abi.h.
bool_ = _define(np.bool_)
int8 = _define(np.int8)
int16 = _define(np.int16)
int32 = _define(np.int32)
int64 = _define(np.int64)
uint8 = _define(np.uint8)
uint16 = _define(np.uint16)
uint32 = _define(np.uint32)
uint64 = _define(np.uint64)
float16 = _define(np.float16)
bfloat16 = _define(None)
float32 = _define(np.float32)
float64 = _define(np.float64)

_INTEGERS = int8, int16, int32, int64, uint8, uint16, uint32, uint64
ALL_DTYPES = (bool_, *_INTEGERS, float16, bfloat16, float32, float64)


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and greatest value of an integer or bool type."""
    if dtype is bool_:
        return 0, 1
    bits = 8 * dtype.size
    return (-(1 << bits - 1), (1 << bits - 1) - 1) if dtype.is_signed else (0, (1 << bits) - 1)


def wrap(value: int, dtype: DType) -> int:
    """What is left of `value` in an integer type."""
    low, high = integer_range(dtype)
    return (value - low) % (high - low + 1) + low
