"""Has the user's functions run translated, from when they are first seen until the trace ends.

The code is swapped in place, so that it also runs where Python or a library makes the call: for a
property, an operator such as `+`, a context manager or a callback.
"""

from __future__ import annotations

import functools
from types import FunctionType, MethodType
from typing import Any, TypeVar

from ovl_tf.frontend.context import active
from ovl_tf.frontend.frames import has_no_source, is_library_class
from ovl_tf.frontend.translation.statements import translated_code

Thing = TypeVar("Thing")

_WRAPPERS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__wrapped__",),
    MethodType: ("__func__",),
    classmethod: ("__func__",),
    staticmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func",),
    functools.partialmethod: ("func",),
    type(functools.cache(len)): ("__wrapped__",),
}


def adopt(thing: Thing) -> Thing:
    """Translates a function, what it wraps, or the methods of a class or of an object's class."""
    trace, kind = active.get(), type(thing)
    subject: Any = thing if kind in _WRAPPERS or issubclass(kind, type) else kind
    if trace is None or id(subject) in trace.state.adopted:
        return thing
    state = trace.state
    state.adopted[id(subject)] = subject
    if kind is FunctionType and has_no_source(subject.__code__):
        code = translated_code(subject)
        if code is not None:
            state.codes[subject], subject.__code__ = subject.__code__, code
    if kind in _WRAPPERS:
        parts = [getattr(subject, name, None) for name in _WRAPPERS[kind]]
    else:
        own = (cls for cls in subject.__mro__ if not is_library_class(cls))
        parts = [member for cls in own for member in vars(cls).values()]
    for part in parts:
        if type(part) in _WRAPPERS:
            adopt(part)
    return thing
