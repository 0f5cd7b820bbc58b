"""Shapes and tensor types, as users see them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from typing import Any

from ovl_tf.errors import OperatorTypeError, OperatorValueError
from ovl_tf.frontend.context import current
from ovl_tf.frontend.frames import here
from ovl_tf.frontend.values.scalars import Arithmetic, as_dtype
from ovl_tf.frontend.values.sizes import Size, as_dim, size_of
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.types import DType


class Shape(list[Any]):
    """A list of sizes that also equals, and joins with, a tuple. Changing it changes no tensor."""

    def _equals(self, other: object, negated: bool) -> Any:
        if hasattr(other, "as_list"):
            other = other.as_list()
        if not isinstance(other, (list, tuple)) or len(other) != len(self):
            return negated
        sizes = [*self, *other]
        if any(size is None for size in sizes) or Size not in map(type, sizes):
            return list.__eq__(self, list(other)) != negated
        are_equal = functools.reduce(operator.and_, map(operator.eq, self, other), Size(True))
        return ~are_equal if negated else are_equal

    def __eq__(self, other: object) -> Any:
        return self._equals(other, negated=False)

    def __ne__(self, other: object) -> Any:
        return self._equals(other, negated=True)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __getitem__(self, key: Any) -> Any:
        item = super().__getitem__(key)
        return Shape(item) if isinstance(key, slice) else item

    def __add__(self, other: Iterable[Any]) -> Shape:
        return Shape([*self, *other])

    def __radd__(self, other: Iterable[Any]) -> Shape:
        return Shape([*other, *self])


def _entries(shape: Any) -> list[Any]:
    is_single = isinstance(shape, Arithmetic) or not isinstance(shape, Iterable)
    return [shape] if is_single or getattr(shape, "ndim", 1) == 0 else list(shape)


def as_dims(shape: Any) -> tuple[Dim, ...]:
    """The dimensions of a shape given inside an operator. A bare size is a shape of rank 1."""
    found = [current().at_least(as_dim(n), 0, "a size cannot be negative") for n in _entries(shape)]
    result = tuple(dim for dim in found if dim is not None)
    if len(result) < len(found):
        raise OperatorValueError(f"the shape {_entries(shape)} has a negative size.", here())
    if math.prod(dim for dim in result if isinstance(dim, int) and dim) > dims.MAX_SIZE:
        raise OperatorValueError(f"the shape {_entries(shape)} is too large.", here())
    return result


class TensorType:
    """A shape and a dtype. Outside an operator, an unknown size is None.

    >>> matrix = ovl.TensorType([2, 3], ovl.float32)
    >>> matrix.rank, matrix.size, matrix.dtype
    (2, 6, float32)
    """

    __slots__ = ("_sizes", "dtype")

    def __init__(self, shape: Any, dtype: Any) -> None:
        self.dtype: DType = as_dtype(dtype)
        self._sizes = [None if s is None else as_dim(s) for s in _entries(shape)]
        if any(isinstance(size, int) and size < 0 for size in self._sizes):
            raise OperatorValueError(f"the shape {self._sizes} has a negative size.", here())

    @staticmethod
    def like(tensor: Any) -> TensorType:
        """The type of anything with a `shape` and a `dtype`."""
        if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
            raise OperatorTypeError(
                f"expected a tensor, not {type(tensor).__name__}. Give a shape and a dtype.",
                here(),
            )
        return TensorType(tensor.shape, tensor.dtype)

    @property
    def shape(self) -> Shape:
        return Shape(None if size is None else size_of(size) for size in self._sizes)

    @property
    def rank(self) -> int:
        return len(self._sizes)

    @property
    def size(self) -> Any:
        """The number of elements."""
        sizes = [size for size in self._sizes if size is not None]
        return size_of(dims.product(sizes)) if len(sizes) == self.rank else None

    def __eq__(self, other: object) -> Any:
        return (
            isinstance(other, TensorType)
            and self.dtype is other.dtype
            and (self.shape == other.shape)
        )

    def __ne__(self, other: object) -> Any:
        return (
            not isinstance(other, TensorType)
            or self.dtype is not other.dtype
            or (self.shape != other.shape)
        )

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))

    def __repr__(self) -> str:
        return f"TensorType({self.shape}, {self.dtype})"


class HasTensorType:
    """The attributes that every tensor and one-output handle has."""

    __slots__ = ()

    @property
    def tensor_type(self) -> TensorType:
        raise NotImplementedError

    @property
    def shape(self) -> Shape:
        return self.tensor_type.shape

    @property
    def dtype(self) -> DType:
        return self.tensor_type.dtype

    @property
    def rank(self) -> int:
        return self.tensor_type.rank

    @property
    def size(self) -> Any:
        """The number of elements."""
        return self.tensor_type.size
