"""Python's functions of iterables, written in Python so that they are translated like the user's.

A generator may be a loop of the kernel, and then these run inside that loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

_MISSING: Any = object()


def sum_(items: Iterable[Any], /, start: Any = 0) -> Any:
    total = start
    for item in items:
        total = total + item
    return total


def product(items: Iterable[Any], /, *, start: Any = 1) -> Any:
    total = start
    for item in items:
        total = total * item
    return total


def reduce(function: Callable[..., Any], items: Iterable[Any], start: Any = _MISSING, /) -> Any:
    is_started = start is not _MISSING
    result = start if is_started else 0
    for item in items:
        result = function(result, item) if is_started else item
        is_started = True
    if not is_started:
        raise TypeError("reduce() of an empty iterable with no initial value")
    return result


def extreme(
    pick: Callable[..., Any],
    beats: Callable[..., Any],
    /,
    *items: Any,
    key: Any = None,
    default: Any = _MISSING,
) -> Any:
    is_found, best, best_key = False, 0, 0
    for item in items if len(items) > 1 else items[0]:
        if key is None:
            best = pick(best, item) if is_found else item
        else:
            item_key = key(item)
            if not is_found or beats(item_key, best_key):
                best, best_key = item, item_key
        is_found = True
    if default is _MISSING and not is_found:
        raise ValueError("min() or max() of an empty iterable")
    return best if default is _MISSING or is_found else default


def any_(items: Iterable[Any]) -> Any:
    for item in items:
        if item:
            return True
    return False


def all_(items: Iterable[Any]) -> Any:
    for item in items:
        if not item:
            return False
    return True


def first(items: Iterable[Any], default: Any = _MISSING) -> Any:
    for item in items:
        return item
    if default is _MISSING:
        raise StopIteration("next() of an empty generator")
    return default


def contains(items: Iterable[Any], wanted: Any) -> Any:
    return any(item == wanted for item in items)


def enumerate_(items: Iterable[Any], start: Any = 0) -> Iterator[tuple[Any, Any]]:
    count = start
    for item in items:
        yield count, item
        count = count + 1


def map_(function: Callable[..., Any], *iterables: Iterable[Any]) -> Iterator[Any]:
    if len(iterables) == 1:
        return (function(item) for item in iterables[0])
    return (function(*items) for items in zip(*iterables, strict=False))


def filter_(function: Callable[..., Any] | None, items: Iterable[Any]) -> Iterator[Any]:
    return (item for item in items if (item if function is None else function(item)))


def chain(*iterables: Iterable[Any]) -> Iterator[Any]:
    for items in iterables:
        yield from items
