"""Sizes that are known while tracing: Python numbers that behave as unknown sizes would."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from ovl_tf.errors import OperatorValueError
from ovl_tf.ir.nodes import Const
from ovl_tf.ir.types import float64, int64
from ovl_tf.language.frames import here
from ovl_tf.language.trace import active
from ovl_tf.language.typing_rules import Kind, Term, TracedTerm


def _closed(method: str, base: type) -> Callable[..., Any]:
    """The built-in method, with a result that is still marked as coming from a size."""

    def apply(self: Any, *others: Any) -> Any:
        result = getattr(base, method)(self, *others)
        if result is NotImplemented and type(others[0]) is float and hasattr(float, method):
            result = getattr(float(self), method)(*others)
        if type(result) is bool:
            return as_truth(result)
        if type(result) is int:
            return KnownSize(result)
        return KnownQuotient(result) if type(result) is float else result

    return apply


def _close_arithmetic(cls: type) -> None:
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
        for method in (f"__{name}__", f"__r{name}__"):
            setattr(cls, method, _closed(method, cls.__mro__[1]))
    for name in ("neg", "abs", "eq", "ne", "lt", "le", "gt", "ge"):
        setattr(cls, f"__{name}__", _closed(f"__{name}__", cls.__mro__[1]))


class KnownTruth(int):
    """A bool that `~` negates, as it would a test of unknown sizes. Python's `~True` is -2."""

    def __invert__(self) -> KnownTruth:
        return KnownTruth(not self)

    def _combine(self, function: Callable[[Any, Any], Any], other: Any) -> Any:
        result = function(bool(self), bool(other) if type(other) is KnownTruth else other)
        return KnownTruth(result) if type(result) is bool else result

    __and__ = __rand__ = functools.partialmethod(_combine, operator.and_)
    __or__ = __ror__ = functools.partialmethod(_combine, operator.or_)
    __xor__ = __rxor__ = functools.partialmethod(_combine, operator.xor)

    def _as_term(self) -> Term:
        return bool(self)

    def __repr__(self) -> str:
        return repr(bool(self))


def as_truth(holds: bool) -> Any:
    return holds if active.get() is None else KnownTruth(holds)


class KnownSize(int):
    """An int that is an index value, so that it behaves exactly as an unknown size would."""

    def _as_term(self) -> Term:
        number = int(self)
        return (
            TracedTerm(Const(number, int64), int64, Kind.SIZE) if abs(number) < 1 << 63 else number
        )

    __lshift__, __rshift__ = _closed("__lshift__", int), _closed("__rshift__", int)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other


class KnownQuotient(float):
    """A float such as `x.shape[1] / 4`, which is a size again if it is whole."""

    def __index__(self) -> int:
        return whole_number(self)

    def _as_term(self) -> Term:
        return TracedTerm(Const(float(self), float64), float64, Kind.WEAK, self._as_size)

    def _as_size(self) -> TracedTerm:
        return TracedTerm(Const(whole_number(self), int64), int64, Kind.SIZE)


_close_arithmetic(KnownSize)
_close_arithmetic(KnownQuotient)


def whole_number(value: Any) -> int:
    """The int for a float that stands as a size or an index."""
    if not float(value).is_integer():
        raise not_whole(value)
    return int(value)


def not_whole(value: Any) -> OperatorValueError:
    return OperatorValueError(
        f"{value} is not a whole number, so it cannot be a size or an index. If it does not have "
        "to divide evenly, use `//`.",
        here(),
    )
