"""Traced numbers, and the rules by which they meet: no width is silently promoted."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ovl_tf.errors import OperatorTypeError
from ovl_tf.frontend.context import current
from ovl_tf.frontend.frames import here
from ovl_tf.frontend.values import magnitudes
from ovl_tf.ir import dims, primitives
from ovl_tf.ir.dims import Poly
from ovl_tf.ir.nodes import Compute, Const, Operand, Value
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import DType, bfloat16, bool_, float64, int64, integer_range, uint64

MODULAR = {
    primitives.BY_NAME[name]
    for name in "add subtract multiply bitwise_and bitwise_or bitwise_xor left_shift".split()
}


class Kind(enum.Enum):
    """How readily a number takes another dtype."""

    TYPED = enum.auto()  # only an integer that meets a float does
    INDEX = enum.auto()  # an int64 that integers join, and that any integer destination takes
    SIZE = enum.auto()  # an index that is the same in all workers
    WEAK = (
        enum.auto()
    )  # like a Python number: made of constants and bools, or a quotient of integers


class TracedTerm(NamedTuple):
    operand: Operand
    dtype: DType  # a half type here is float32 in the operand
    kind: Kind = Kind.TYPED
    whole: Whole | None = None  # for a float that may serve as an integer: the same as one

    def _as_term(self) -> TracedTerm:
        return self

    @property
    def is_adaptable(self) -> bool:
        return self.dtype is bool_ or self.kind in (Kind.SIZE, Kind.WEAK)


Number: TypeAlias = bool | int | float
Term: TypeAlias = TracedTerm | Number
Whole: TypeAlias = Callable[[], TracedTerm]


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
    magnitudes.note(result, primitive, arguments)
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


def has_negative(terms: Sequence[Term]) -> bool:
    return any(not isinstance(term, TracedTerm) and term < 0 for term in terms)


def common_type(primitive: Primitive, terms: Sequence[Term]) -> tuple[DType, Kind]:
    """The dtype in which `primitive` works on these terms."""
    traced = [term for term in terms if isinstance(term, TracedTerm)]
    firm = [term for term in traced if not term.is_adaptable]
    if any(term.dtype.is_float for term in firm):
        return _shared_dtype(primitive, [t for t in firm if t.dtype.is_float]), Kind.TYPED
    bools = (t.dtype is bool_ if isinstance(t, TracedTerm) else isinstance(t, bool) for t in terms)
    if primitive.allows(bool_) and all(bools):
        return bool_, Kind.TYPED
    if (
        primitive is primitives.DIVIDE
        or not primitive.allows(int64)
        or any(map(is_fractional, terms))
    ):
        return float64, Kind.WEAK
    kinds = {term.kind for term in traced if term.dtype is not bool_}
    if not firm:
        return int64, Kind.SIZE if Kind.SIZE in kinds else Kind.WEAK
    if kinds & {Kind.INDEX, Kind.SIZE}:
        return int64, Kind.INDEX
    dtype = _shared_dtype(primitive, firm)
    weak = (term.operand for term in traced if term.kind is Kind.WEAK)
    if any((magnitudes.magnitude(x) or 0) > integer_range(dtype)[1] for x in weak):
        return (dtype, Kind.TYPED) if dtype.size == 8 else (int64, Kind.INDEX)
    # Wrapping an operand first changes no sum or product, but it would change a comparison.
    if primitive not in MODULAR and dtype is not uint64:
        may_not_fit = primitive.gives_bool or dtype.size < 4 or not dtype.is_signed
        if (has_negative(terms) and not dtype.is_signed) or (Kind.WEAK in kinds and may_not_fit):
            return int64, Kind.INDEX
    return dtype, Kind.TYPED


def _shared_dtype(primitive: Primitive, terms: Sequence[TracedTerm]) -> DType:
    if any(term.dtype is not terms[0].dtype for term in terms):
        raise OperatorTypeError(
            f"`{primitive}` got {' and '.join(map(_describe, terms))}, and widths are never "
            "promoted. Convert one side with `ovl.cast(value, dtype)`.",
            here(),
        )
    return terms[0].dtype


def whole_form(terms: Sequence[Term], operation: Callable[..., Any]) -> Whole | None:
    """How to do an operation in integers, if its floats may all be whole, as in `i + n / 2`."""
    fractional = [term for term in terms if is_fractional(term)]
    if not fractional or not all(
        term.whole if isinstance(term, TracedTerm) else float(term).is_integer()
        for term in fractional
    ):
        return None

    def whole(term: Term) -> Term:
        if not is_fractional(term):
            return term
        return term.whole() if isinstance(term, TracedTerm) and term.whole else int(term)  # type: ignore[arg-type]

    return lambda: as_term(operation(*map(whole, terms)))  # type: ignore[return-value]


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
        allowed = dtype.is_float and (term.is_adaptable or term.dtype.is_integer)
    if allowed:
        return convert(term.operand, dtype.computed)
    mend = f"Convert it with `ovl.cast(value, ovl.{'bool_' if dtype is bool_ else dtype})`."
    if dtype.is_integer and term.dtype.is_float:
        mend += " `/` gives a float even between integers: for a whole quotient, write `//`."
    raise OperatorTypeError(f"{_describe(term)} is used where {dtype} is needed. {mend}", here())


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
    if term.kind is Kind.WEAK and term.dtype.is_float:
        return "a float"
    return "an index value (int64)" if term.kind is Kind.INDEX else str(term.dtype)
