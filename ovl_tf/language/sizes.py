"""Stand-ins for the sizes that only a launch knows, and the way between sizes and dimensions."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ovl_tf.errors import (
    OperatorTypeError,
    OperatorZeroDivisionError,
    UnknownDimensionError,
)
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim, Poly, Symbol
from ovl_tf.ir.nodes import Compute, Const, Operand, Value, dim_operand
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import bool_, float64, int64
from ovl_tf.language.frames import here
from ovl_tf.language.known_sizes import KnownSize, as_truth, not_whole, whole_number
from ovl_tf.language.scalars import Arithmetic, operate
from ovl_tf.language.trace import Shapes, active, current, decide_statically
from ovl_tf.language.typing_rules import Kind, Term, TracedTerm, compute, real_size

_EQUAL_SIZES = "two sizes must be equal"
_PYTHON: dict[Primitive, Callable[..., Any]] = {
    p.ADD: operator.add,
    p.SUBTRACT: operator.sub,
    p.MULTIPLY: operator.mul,
    p.DIVIDE: operator.truediv,
    p.FLOOR_DIVIDE: operator.floordiv,
    p.MOD: operator.mod,
    p.POWER: operator.pow,
    p.NEGATIVE: operator.neg,
    p.ABSOLUTE: operator.abs,
    p.EQUAL: operator.eq,
    p.NOT_EQUAL: operator.ne,
    p.LESS: operator.lt,
    p.LESS_EQUAL: operator.le,
}


class _Symbolic(Arithmetic):
    """A Python number that depends on unknown sizes."""

    __slots__ = ()

    def value(self, shapes: Shapes) -> Any:
        raise NotImplementedError

    def symbols(self) -> set[Symbol]:
        raise NotImplementedError

    def _operate(self, primitive: Primitive, *values: Any) -> Any:
        if primitive not in _PYTHON or not all(map(_is_python_number, values)):
            return operate(primitive, *values)
        whole = [_exact_dim(value) for value in values]
        if None not in whole:
            result = _operate_on_dims(primitive, *whole)  # type: ignore[arg-type]
            if result is not None:
                return result
        return _operate_on_reals(primitive, values)

    def _pin(self) -> Any:
        """The value, at the price of a trace that serves only these sizes."""
        trace = current()
        if trace.hints is None:
            _refuse("use as a number")
        trace.pinned |= self.symbols()
        return self.value(trace.hints)

    def __index__(self) -> int:
        return operator.index(as_dim(self._pin()))  # type: ignore[arg-type]

    def __int__(self) -> int:
        return int(self._pin())

    def __float__(self) -> float:
        return float(self._pin())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._pin(), digits)

    def __bool__(self) -> bool:
        trace = current()
        return trace.observe(self.value) if trace.hints is not None else _refuse("test")

    def __hash__(self) -> int:
        return hash(self._pin()) if _is_hinted() else id(self)

    def __format__(self, specification: str) -> str:
        return format(self._pin(), specification) if _is_hinted() else "None"

    def __repr__(self) -> str:
        return format(self)


class UnknownSize(_Symbolic):
    """A dimension, or whole-number arithmetic on dimensions, that only the launch knows."""

    __slots__ = ("dim",)

    def __init__(self, dim: Poly) -> None:
        self.dim = dim

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A settled trace must take the paths that a concrete one takes, `isinstance` included.
        return int if _is_hinted() else UnknownSize

    def value(self, shapes: Shapes) -> int:
        return dims.evaluate(self.dim, shapes)

    def symbols(self) -> set[Symbol]:
        return set(dims.symbols(self.dim))

    def _as_term(self) -> Term:
        return TracedTerm(self.dim, int64, Kind.SIZE)

    def __lshift__(self, bits: Any) -> Any:
        return self * (1 << bits)

    def __rshift__(self, bits: Any) -> Any:
        return self // (1 << bits)


numbers.Integral.register(UnknownSize)


class UnknownReal(_Symbolic):
    """A float such as `1 / n`, computed in float64 as Python would."""

    __slots__ = ("_primitive", "_symbols", "_values", "operand", "ratio")

    def __init__(self, primitive: Primitive, values: Sequence[Any]) -> None:
        self._primitive, self._values = primitive, values
        self._symbols = {s for v in values if isinstance(v, _Symbolic) for s in v.symbols()}
        self.operand = _in_preamble(primitive, *map(_real_operand, values))
        self.ratio = _combine_ratios(primitive, [_ratio(value) for value in values])

    def value(self, shapes: Shapes) -> Any:
        parts = (v.value(shapes) if isinstance(v, _Symbolic) else v for v in self._values)
        return _PYTHON[self._primitive](*parts)

    def symbols(self) -> set[Symbol]:
        return self._symbols

    def is_real(self, shapes: Shapes) -> bool:
        try:
            return isinstance(self.value(shapes), float)
        except ArithmeticError:
            return False

    def _as_term(self) -> Term:
        return TracedTerm(self.operand, float64, Kind.WEAK, self._as_size)

    def _as_size(self) -> TracedTerm:
        return TracedTerm(dim_operand(as_dim(self)), int64, Kind.SIZE)


class SizeTest(Arithmetic):
    """Comparisons of unknown sizes that must all hold (or, if `negated`, must not all hold).

    In a kernel this is a bool. If Python tests an equality, it is assumed, and checked at launch.
    """

    __slots__ = ("_location", "_negated", "_pairs", "_primitive")

    def __init__(self, primitive: Primitive, pairs: Sequence[tuple[Dim, Dim]], negated: bool):
        self._primitive, self._pairs, self._negated = primitive, pairs, negated
        self._location = here()

    def __bool__(self) -> bool:
        if self._primitive is not p.EQUAL:
            _refuse("compare")
        for left, right in self._pairs:
            current().require(left, "==", right, _EQUAL_SIZES, self._location)
        return not self._negated

    def _as_term(self) -> Term:
        result: Operand = Const(True, bool_)
        for pair in self._pairs:
            result = compute(p.AND, result, compute(self._primitive, *map(dim_operand, pair)))
        return TracedTerm(compute(p.INVERT, result) if self._negated else result, bool_)


def size_of(dim: Dim) -> Any:
    """What the user sees for a dimension."""
    return UnknownSize(dim) if isinstance(dim, Poly) else KnownSize(dim)


def is_size(value: Any) -> bool:
    return type(value) in (KnownSize, UnknownSize)


def as_dim(value: Any) -> Dim:
    """The dimension for a number that the user gave as a size or a constant index."""
    dim = _exact_dim(value)
    if dim is not None:
        return dim
    if isinstance(value, UnknownReal):
        if value.ratio is None:
            return as_dim(value._pin())
        numerator, denominator = value.ratio
        quotient = _floor_divide(numerator, denominator)
        message = "a size must divide evenly"
        if current().require(numerator, "==", denominator * quotient, message):
            return quotient
        raise not_whole(value)
    if not isinstance(value, (float, np.floating)):
        raise OperatorTypeError(
            f"a size must be an int or come from a shape, not {type(value).__name__}. It cannot "
            "depend on a tensor's elements or on the position.",
            here(),
        )
    return whole_number(value)


def all_equal(pairs: Sequence[tuple[Dim, Dim]], negated: bool = False) -> Any:
    """A bool if that can be told now, and otherwise a SizeTest."""
    answers = [decide_statically(left - right, "==") for left, right in pairs]
    if False in answers or None not in answers:
        return as_truth((False not in answers) != negated)
    if _is_hinted():
        return as_truth(
            all(current().require(a, "==", b, _EQUAL_SIZES) for a, b in pairs) != negated
        )
    return SizeTest(p.EQUAL, pairs, negated)


def _is_hinted() -> bool:
    trace = active.get()
    return trace is not None and trace.hints is not None


def _refuse(action: str) -> NoReturn:
    raise UnknownDimensionError(
        f"Python cannot {action} a dimension that is unknown until launch. Instead of `range(n)` "
        "write `ovl.arange(n)`; of `if n < 5`, `with ovl.if_(n < 5)`; of `assert n < 5`, "
        "`ovl.check(n < 5, message)`; of `min`, `max` or `math`, ovl's functions. Or give the "
        "input a static shape, with `tf.ensure_shape`.",
        here(),
    )


def _is_python_number(value: Any) -> bool:
    return isinstance(value, (_Symbolic, int, float, np.integer, np.floating))


def _exact_dim(value: Any) -> Dim | None:
    if type(value) is UnknownSize:
        return value.dim
    return int(value) if isinstance(value, (int, np.integer)) else None


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, int):
        valid = divisor != 0
    else:
        valid = current().require(divisor, ">=", 1, "a size that divides must be positive")
    if not valid:
        raise OperatorZeroDivisionError("a size is divided by a size that is not positive.", here())
    return dims.floor_divide(dividend, divisor)


def _operate_on_dims(primitive: Primitive, left: Dim, right: Dim = 0) -> Any:
    """None where the result is not a whole number."""
    if primitive in (p.EQUAL, p.NOT_EQUAL):
        return all_equal([(left, right)], negated=primitive is p.NOT_EQUAL)
    if primitive in (p.LESS, p.LESS_EQUAL):
        answer = current().decide(right - left - int(primitive is p.LESS), ">=")
        return SizeTest(primitive, [(left, right)], False) if answer is None else as_truth(answer)
    if primitive in (p.ADD, p.SUBTRACT, p.MULTIPLY):
        return size_of(_PYTHON[primitive](left, right))
    if primitive in (p.FLOOR_DIVIDE, p.MOD):
        quotient = _floor_divide(left, right)
        return size_of(quotient if primitive is p.FLOOR_DIVIDE else left - right * quotient)
    if primitive in (p.NEGATIVE, p.ABSOLUTE):
        return size_of(-left if primitive is p.NEGATIVE else dims.maximum(left, -left))
    if primitive is p.POWER and isinstance(right, int) and 0 <= right <= 8:
        return size_of(dims.product([left] * right))
    if primitive is p.POWER and not (isinstance(right, int) and right < 0):
        sizes = size_of(left), size_of(right)
        return int(sizes[0]) ** int(sizes[1]) if _is_hinted() else operate(primitive, *sizes)
    return None


def _operate_on_reals(primitive: Primitive, values: Sequence[Any]) -> Any:
    if primitive.gives_bool and not _is_hinted():
        return operate(primitive, *values)
    real = UnknownReal(primitive, values)
    if primitive.gives_bool:
        return as_truth(bool(real))
    if _is_hinted() and not current().observe(real.is_real):
        return real._pin()  # which raises as Python does
    return real


def _in_preamble(primitive: Primitive, *arguments: Operand) -> Value:
    trace, result = current(), Value(primitive.result_dtype([float64]))
    trace.preamble.append(Compute(result, primitive, arguments))
    trace.visible.add(result)
    return result


def _real_operand(value: Any) -> Operand:
    if type(value) is UnknownSize:
        return real_size(value.dim, _in_preamble)
    return value.operand if isinstance(value, UnknownReal) else Const(float(value), float64)


def _ratio(value: Any) -> tuple[Dim, Dim] | None:
    """The number as an exact fraction of dimensions."""
    if isinstance(value, UnknownReal):
        return value.ratio
    dim = _exact_dim(value)
    if dim is not None:
        return dim, 1
    return float(value).as_integer_ratio() if (float(value) * 1024).is_integer() else None


def _combine_ratios(
    primitive: Primitive, ratios: Sequence[tuple[Dim, Dim] | None]
) -> tuple[Dim, Dim] | None:
    if ratios[0] is None or ratios[-1] is None:
        return None
    (a, b), (c, d) = ratios[0], ratios[-1]
    return {
        p.NEGATIVE: (-a, b),
        p.ADD: (a * d + c * b, b * d),
        p.SUBTRACT: (a * d - c * b, b * d),
        p.MULTIPLY: (a * c, b * d),
        p.DIVIDE: (a * d, b * c),
    }.get(primitive)
