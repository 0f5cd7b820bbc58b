"""A hashable summary of everything that a function or constant could make a trace depend on.

Tracing takes far longer than an eager op, so traces are reused while the fingerprints stay equal.
Whatever cannot be summarised for certain has no fingerprint, and is traced on every call.
"""

from __future__ import annotations

import dis
import enum
import functools
import sys
from collections.abc import Collection, Hashable, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ovl_tf.ir.types import DType

# Nobody rebinds what is in these, and apart from the names below it gives the same on every call.
_LIBRARIES = frozenset(
    "__future__ _operator abc builtins collections enum functools itertools keras math ml_dtypes "
    "numpy operator ovl_tf tensorflow typing".split()
)
_CHANGING_BUILTINS = frozenset(("eval", "exec", "globals", "input", "open"))
_CHANGING_ATTRIBUTES = frozenset(("floatx", "fromfile", "genfromtxt", "load", "loadtxt", "random"))
_ATOMS = frozenset((bool, int, str, bytes, type(None), type(...), DType))
_DESCRIPTORS = (GetSetDescriptorType, MemberDescriptorType)
_GLOBAL_LOADS = ("LOAD_GLOBAL", "LOAD_NAME")
_MAX_OBJECTS = 400
_MAX_ARRAY_BYTES = 4096
_MISSING = object()


class _Opaque(Exception):
    pass


def fingerprint(*values: Any) -> Hashable | None:
    try:
        return _summarise_all(None, values, {})
    except (_Opaque, RecursionError):
        return None


class _Code:
    """What a code object reads from outside. Hashed by identity: code objects ignore their file."""

    def __init__(self, code: CodeType) -> None:
        self._code = code  # keeps its id taken
        instructions = [i for i in _instructions(code) if i.opname != "EXTENDED_ARG"]
        self.globals = {i.argval: None for i in instructions if i.opname in _GLOBAL_LOADS}
        imports = [k for k, i in enumerate(instructions) if i.opname == "IMPORT_NAME"]
        modules = [instructions[k].argval for k in imports]
        self.imports = [*modules, *(name.partition(".")[0] for name in modules if "." in name)]
        has_relative_import = any(instructions[k - 2].argval for k in imports)
        attributes = {i.argval for i in instructions if i.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        self.may_change = has_relative_import or bool(
            attributes & _CHANGING_ATTRIBUTES or self.globals.keys() & _CHANGING_BUILTINS
        )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


_codes: dict[int, _Code] = {}


def _code(code: CodeType) -> _Code:
    found = _codes.get(id(code))
    if found is None:
        if len(_codes) > 4096:
            _codes.clear()
        found = _codes[id(code)] = _Code(code)
    return found


@functools.lru_cache(maxsize=1024)
def _is_library(module: Hashable) -> bool:
    parts = str(module).split(".")  # the `__module__` of a Cython type may be a descriptor
    return parts[0] in _LIBRARIES and "random" not in parts


def _summarise_all(label: Any, values: Collection[Any], seen: dict[int, Any]) -> Hashable:
    """Every eager call comes through here, so plain values cost no further call."""
    if len(values) > _MAX_OBJECTS or len(seen) > _MAX_OBJECTS:
        raise _Opaque
    summary = [label]
    for value in values:
        kind = type(value)
        if kind in _ATOMS:
            summary.append((kind, value))
        elif kind is float:
            summary.append(value.hex())
        elif kind is ModuleType and _is_library(value.__name__):
            summary.append(value)
        elif id(value) in seen:
            summary.append(seen[id(value)][0])
        else:
            seen[id(value)] = len(seen), value
            name, parts = _function(value) if kind is FunctionType else _take_apart(value)
            summary.append(_summarise_all(name, parts, seen))
    return tuple(summary)


def _function(function: FunctionType) -> tuple[_Code, list[Any]]:
    code, scope, cells = _code(function.__code__), function.__globals__, function.__closure__
    try:
        parts = [cell.cell_contents for cell in cells] if cells else []
    except ValueError:
        raise _Opaque from None
    if not _is_library(scope.get("__name__")):
        if code.may_change:
            raise _Opaque
        # A name that is not there is a built-in.
        for name in code.globals:
            parts.append(scope.get(name, ...))
        for name in code.imports:
            parts.append(sys.modules.get(name, _MISSING))
        parts += function.__defaults__ or ()
        if function.__kwdefaults__ or function.__dict__:
            parts += function.__kwdefaults__, function.__dict__
    return code, parts


def _take_apart(value: Any) -> tuple[Any, Any]:
    """Something hashable that stands for `value` itself, and the values that it holds."""
    kind = type(value)
    if kind in (tuple, list, set, frozenset):
        return kind, value
    if kind is dict:
        return kind, (*value, *value.values())
    if hasattr(kind, "_fingerprint_parts"):
        return kind, value._fingerprint_parts()
    if isinstance(value, (np.generic, np.ndarray)):
        if value.nbytes > _MAX_ARRAY_BYTES or value.dtype.hasobject or hasattr(value, "__dict__"):
            raise _Opaque
        return (kind, value.dtype, value.shape, value.tobytes()), ()
    if isinstance(value, enum.Enum):
        own = {name: item for name, item in vars(value).items() if not name.endswith("_")}
        return (kind, value), (value.value, own, _additions(kind))
    if isinstance(value, (np.dtype, *_DESCRIPTORS)) or hasattr(kind, "as_numpy_dtype"):
        return (kind, value), ()
    if kind is BuiltinFunctionType:
        return _library_object(value, getattr(value.__self__, "__name__", None))
    if kind is MethodType:
        return kind, (value.__func__, value.__self__)
    if kind is functools.partial:
        return kind, (value.func, value.args, value.keywords)
    if kind in (slice, range):
        return kind, (value.start, value.stop, value.step)
    if kind in (staticmethod, classmethod, property):
        return kind, (value.fget if kind is property else value.__func__,)
    if kind is np.ufunc:
        if value.__name__.endswith("(vectorized)"):  # `np.frompyfunc` hides its Python function
            raise _Opaque
        return value, ()
    if kind is ModuleType:
        members = {name: item for name, item in vars(value).items() if not name.startswith("__")}
        return (value, *members), members.values()
    if isinstance(value, type):
        return (value, ()) if _is_library(value.__module__) else _class(value)
    return _instance(value)


def _library_object(value: Hashable, module: str | None) -> tuple[Any, Any]:
    if not _is_library(module):
        raise _Opaque
    return value, ()


def _class(cls: type) -> tuple[Any, Any]:
    members = {
        name: member
        for name, member in vars(cls).items()
        if (not name.startswith("__") and name != "_abc_impl") or _is_users_method(member)
    }
    return (cls, *members), [type(cls), *cls.__bases__, *members.values()]


def _additions(cls: type) -> list[tuple[str, Any]]:
    """The methods and data that a user gave an enum or a named tuple, without its machinery."""

    def is_data(name: str, member: Any) -> bool:
        return not (name.endswith("_") or hasattr(member, "__get__") or isinstance(member, cls))

    own = (base for base in cls.__mro__ if not _is_library(base.__module__))
    items = (item for base in own for item in vars(base).items())
    return [item for item in items if is_data(*item) or _is_users_method(item[1])]


def _is_users_method(member: Any) -> bool:
    """Not those that `dataclass`, `namedtuple` or `Enum` wrote, which only use the attributes."""
    function = member.fget if type(member) is property else getattr(member, "__func__", member)
    if type(function) is not FunctionType:
        return False
    module = function.__globals__.get("__name__") or ""
    return not (_is_library(module) or module.startswith(("dataclasses", "namedtuple_", "reprlib")))


def _instance(value: Any) -> tuple[Any, Any]:
    kind = type(value)
    base = next(c for c in kind.__mro__ if c.__module__ in ("builtins", "types"))
    if base in (int, float, tuple, list):
        added = _additions(kind) if hasattr(kind, "_fields") else kind
        return kind, (base(value), getattr(value, "__dict__", None), added)
    # Attributes must be all there is to it.
    own = [c for c in kind.__mro__ if not _is_library(c.__module__)]
    slotted = any(
        isinstance(member, MemberDescriptorType) for c in own for member in vars(c).values()
    )
    if kind is SimpleNamespace:
        return kind, (vars(value),)
    if base is not object or slotted or not own or not hasattr(value, "__dict__"):
        raise _Opaque
    modules = (str(c.__module__) for c in kind.__mro__)
    if any(module.startswith(("keras", "tensorflow", "functools")) for module in modules):
        raise _Opaque
    return object, (kind, vars(value))
