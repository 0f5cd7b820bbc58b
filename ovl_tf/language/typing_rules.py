"""Traced numbers, and the rules by which they meet: no silent promotion."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ovl_tf.errors import OperatorTypeError
from ovl_tf.ir import dims, primitives
from ovl_tf.ir.dims import Poly
from ovl_tf.ir.nodes import Compute, Const, Operand, Value
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import DType, bfloat16, bool_, float64, int64, integer_range
from ovl_tf.language.frames import here
from ovl_tf.language.trace import current


class Kind(enum.Enum):
    """How readily a number takes another dtype."""

    TYPED = enum.auto()  # never
    INDEX = enum.auto()  # an int64 that integers join, and that any integer destination takes
    SIZE = enum.auto()  # an index among integers, and like a Python int among floats
    WEAK = enum.auto()  # like a Python number: made only of constants and bools


class TracedTerm(NamedTuple):
    operand: Operand
    dtype: DType  # a half type here is float32 in the operand
    kind: Kind = Kind.TYPED
    whole: Callable[[], TracedTerm] | None = None  # for a quotient of sizes: the same as a size

    @property
    def is_adaptable(self) -> bool:
        return self.dtype is bool_ or self.kind in (Kind.SIZE, Kind.WEAK)


Number: TypeAlias = bool | int | float
Term: TypeAlias = TracedTerm | Number


def as_term(value: Any) -> Term:
    """Whatever the user may write where a number is expected, read now."""
    read = getattr(type(value), "_as_term", None)
    if read is not None:
        term: Term = read(value)
        if isinstance(term, TracedTerm):
            current().use(term.operand)
        return term
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, (bool, np.bool_)):
        return bool(value)
    if isinstance(value, (int, np.integer)):
        return int(value)
    if isinstance(value, (float, np.floating)) or (
        isinstance(value, np.generic) and bfloat16 == value.dtype
    ):
        return float(value)
    raise OperatorTypeError(
        f"expected a number or a traced scalar, not {type(value).__name__}. Pass arrays and "
        "tensors to the operator as inputs, and index them.",
        here(),
    )


def compute(primitive: Primitive, *arguments: Operand, dtype: DType | None = None) -> Value:
    result = Value(dtype or primitive.result_dtype([argument.dtype for argument in arguments]))
    current().emit(Compute(result, primitive, arguments))
    return result


def convert(operand: Operand, dtype: DType) -> Operand:
    if operand.dtype is dtype:
        return operand
    if isinstance(operand, Const):
        return Const(operand.value, dtype)
    if isinstance(operand, Poly) and dtype.is_float:
        return convert(real_size(operand, functools.partial(compute, dtype=float64)), dtype)
    return compute(primitives.CAST, operand, dtype=dtype)


def real_size(size: Poly, compute_real: Callable[..., Value]) -> Operand:
    """The size as a float64. A product such as `n**3` is taken in floats, where it cannot wrap."""
    if max(map(abs, dims.interval(size))) <= integer_range(int64)[1]:
        return compute_real(primitives.CAST, size)
    total: Operand = Const(-0.0, float64)
    for atoms, factor in size.terms:
        term: Operand = Const(factor, float64)
        for atom in atoms:
            real = compute_real(primitives.CAST, dims.of(atom))
            term = compute_real(primitives.MULTIPLY, term, real)
        total = compute_real(primitives.ADD, total, term)
    return total


def truth(value: Any) -> Operand:
    term = as_term(value)
    return convert(term.operand, bool_) if isinstance(term, TracedTerm) else Const(term, bool_)


def is_fractional(term: Term) -> bool:
    return term.dtype.is_float if isinstance(term, TracedTerm) else isinstance(term, float)


def common_type(primitive: Primitive, terms: Sequence[Term]) -> tuple[DType, Kind]:
    """The dtype in which `primitive` works on these terms."""
    traced = [term for term in terms if isinstance(term, TracedTerm)]
    firm = [term for term in traced if not term.is_adaptable]
    sized = any(term.kind is Kind.SIZE or term.whole for term in traced)
    if firm:
        indexed = sized or any(term.kind is Kind.INDEX for term in firm)
        if indexed and all(term.dtype.is_integer for term in firm):
            return int64, Kind.INDEX
        if any(term.dtype is not firm[0].dtype for term in firm):
            names = " and ".join(_describe(term) for term in firm)
            raise OperatorTypeError(
                f"`{primitive}` got {names}, and dtypes are never promoted. Convert one side "
                "with `ovl.cast(value, dtype)`.",
                here(),
            )
        return firm[0].dtype, Kind.TYPED
    bools = (t.dtype is bool_ if isinstance(t, TracedTerm) else isinstance(t, bool) for t in terms)
    if primitive.allows(bool_) and all(bools):
        return bool_, Kind.TYPED
    divides = primitive is primitives.DIVIDE
    if divides or not primitive.allows(int64) or any(map(is_fractional, terms)):
        return float64, Kind.WEAK
    return int64, Kind.SIZE if sized else Kind.WEAK


def adapt(term: Term, dtype: DType, *, widen: bool = False) -> Operand:
    """The term as `dtype`, if the rules allow. With `widen`, any integer may become an index."""
    if not isinstance(term, TracedTerm):
        return _constant(term, dtype)
    if term.whole is not None and dtype.is_integer:
        term = term.whole()
    if term.dtype is dtype or term.dtype is bool_:
        allowed = True
    elif dtype.is_integer:
        allowed = term.dtype.is_integer and (widen or term.kind is not Kind.TYPED)
    else:
        allowed = dtype.is_float and term.is_adaptable
    if not allowed:
        raise OperatorTypeError(
            f"{_describe(term)} is used where {dtype} is needed, and dtypes are never promoted. "
            f"Convert it with `ovl.cast(value, ovl.{'bool_' if dtype is bool_ else dtype})`.",
            here(),
        )
    return convert(term.operand, dtype.computed)


def _constant(number: Number, dtype: DType) -> Const:
    if dtype.is_float:
        return Const(float(number), dtype.computed)
    if not math.isfinite(number) or number != int(number):
        raise OperatorTypeError(
            f"the fractional constant {number} is used with {dtype}. Convert the other side "
            "first, with `ovl.cast(value, ovl.float32)`.",
            here(),
        )
    low, high = integer_range(dtype)
    wraps = number < 0 and dtype.is_integer and not dtype.is_signed
    if not (wraps or low <= number <= high):
        raise OperatorTypeError(
            f"the constant {number} does not fit in {dtype}. Use `ovl.cast` to widen the other "
            "side, or on the constant to wrap it.",
            here(),
        )
    return Const(int(number), dtype)


def _describe(term: TracedTerm) -> str:
    return "an index value (int64)" if term.kind is Kind.INDEX else str(term.dtype)
