"""Python's comparisons, `is` and `in`, where they meet traced values or tuples of them."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterable, Set
from types import GeneratorType
from typing import Any

from ovl_tf.frontend.context import current
from ovl_tf.frontend.control.branches import as_test, connect, is_traced, negate
from ovl_tf.frontend.control.joins import Choice
from ovl_tf.frontend.control.loops import Range
from ovl_tf.frontend.translation import prelude
from ovl_tf.frontend.translation.adoption import adopt
from ovl_tf.frontend.values.scalars import Arithmetic, Scalar
from ovl_tf.frontend.values.sizes import Size
from ovl_tf.frontend.values.tensors import Tensor
from ovl_tf.frontend.values.typing_rules import as_term
from ovl_tf.ir.types import bool_


def is_lazy(value: Any) -> bool:
    """Whether iterating over it may be a loop of the kernel."""
    return issubclass(type(value), (GeneratorType, Range, Tensor))


def holds_traced(value: Any) -> bool:
    is_sequence = issubclass(type(value), (list, tuple))
    return any(map(holds_traced, value)) if is_sequence else is_traced(value)


def any_of(wanted: bool, tests: Iterable[Any]) -> Any:
    """`any` or, if False is wanted, `all`."""
    join = operator.or_ if wanted else operator.and_
    return functools.reduce(join, map(as_test, tests), not wanted)


def _are_sequences(left: Any, right: Any) -> bool:
    """Of one kind, and such that Python cannot compare them."""
    is_plain = type(left) is type(right) is list or all(
        issubclass(type(side), tuple) and side.__class__.__eq__ is tuple.__eq__
        for side in (left, right)
    )
    return is_plain and holds_traced([left, right])


def _equal(left: Any, right: Any) -> Any:
    if _are_sequences(left, right):
        return len(left) == len(right) and any_of(False, map(_equal, left, right))
    return left == right


def _not_equal(left: Any, right: Any) -> Any:
    return negate(_equal(left, right)) if _are_sequences(left, right) else left != right


def ordered(relation: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    if not _are_sequences(left, right):
        return relation(left, right)
    result = relation(len(left), len(right))
    for a, b in reversed(list(zip(left, right, strict=False))):
        is_tied = as_test(_equal(a, b))
        result = (is_tied & result) | (negate(is_tied) & as_test(ordered(relation, a, b)))
    return result


def _is(left: Any, right: Any) -> Any:
    """Bools, members of an IntEnum and tensors that differ between workers are told by value."""
    if type(left) is Choice or type(right) is Choice:
        return any_of(
            True, (a & b for x, a in _options(left) for y, b in _options(right) if x is y)
        )
    if left is right or not any(issubclass(type(side), Arithmetic) for side in (left, right)):
        return left is right
    is_member = any(isinstance(side, enum.IntEnum | enum.IntFlag) for side in (left, right))
    if is_member or (_is_bool(left) and _is_bool(right)):
        return left == right
    sides = left, right
    if all(type(side) in (int, float, Scalar) and not _is_bool(side) for side in sides):
        current().blame(as_term(side).operand for side in sides if type(side) is Scalar)  # type: ignore[union-attr]
        current().refuse("`is` cannot tell traced numbers apart. Compare them with `==`.")
    return False


def _options(value: Any) -> list[tuple[Any, Any]]:
    if type(value) is not Choice:
        return [(value, True)]
    return [(tensor, value.number == k) for k, tensor in enumerate(value.tensors)]


def _is_bool(value: Any) -> bool:
    is_number = issubclass(type(value), Arithmetic) and type(value) not in (Size, Tensor)
    return value.dtype is bool_ if is_number else value.__class__ is bool


def _is_in(item: Any, items: Any) -> Any:
    if isinstance(items, range):
        is_own = type(items) is not range
        start, stop, step = items.bounds if is_own else (items.start, items.stop, items.step)  # type: ignore[attr-defined]
        if not is_traced(step) and holds_traced((item, start, stop)):
            low, high = (start, stop) if step > 0 else (stop + 1, start + 1)
            return (low <= item) & (item < high) & ((item - start) % step == 0)
    elif isinstance(items, (tuple, list, dict, Set)) and holds_traced((item, *items)):
        return any_of(True, (_equal(item, other) for other in items))
    elif is_lazy(items):
        return adopt(prelude.contains)(items, item)
    return item in items


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": _equal,
    "NotEq": _not_equal,
    "Lt": functools.partial(ordered, operator.lt),
    "LtE": functools.partial(ordered, operator.le),
    "Gt": functools.partial(ordered, operator.gt),
    "GtE": functools.partial(ordered, operator.ge),
    "Is": _is,
    "IsNot": lambda left, right: negate(_is(left, right)),
    "In": _is_in,
    "NotIn": lambda item, items: negate(_is_in(item, items)),
}


def compare(left: Any, comparison: str, right: Any, *more: Any) -> Any:
    """A chain of comparisons. `more` has each further one, and a function for its operand."""
    result = _COMPARISONS[comparison](left, right)
    if not more:
        return result
    return connect(True, result, lambda: compare(right, more[0], more[1](), *more[2:]))
