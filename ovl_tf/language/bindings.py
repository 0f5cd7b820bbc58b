"""Watches the user's Python names while a block is traced.

A block's Python code runs once, however often and whenever the block does. So `s = s + x[i]` in a
loop, or `v = 0` under `if_`, would silently mean something else than it says.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from types import FrameType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np

from ovl_tf.errors import Location, OperatorSyntaxError
from ovl_tf.ir.nodes import Buffer, Role, Value
from ovl_tf.language import frames
from ovl_tf.language.bytecode import Step, flow_of, spellings_of
from ovl_tf.language.scalars import Arithmetic, Scalar, Variable
from ovl_tf.language.tensors import Tensor
from ovl_tf.language.trace import Trace

_MAX_NESTING = 3
_MAX_MEMBERS = 512
_Path = tuple[Any, ...]  # a name, then the keys that lead into what it holds


def _definition(thing: object) -> Value | Buffer | None:
    if type(thing) is Scalar:
        operand = thing._traced.operand
        return operand if isinstance(operand, Value) else None
    return thing._buffer if type(thing) in (Variable, Tensor) else None  # type: ignore[attr-defined]


def name_definitions(frame: FrameType) -> None:
    """Names values and tensors after the Python names that hold them."""
    for name, thing in frame.f_locals.items():
        definition = _definition(thing)
        if definition is not None and not definition.name:
            definition.name = name


def _members(thing: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(thing)
    if issubclass(kind, (list, tuple, deque)):
        yield from enumerate(thing)
    elif kind is np.ndarray:
        yield from enumerate(thing.flat)
    elif issubclass(kind, dict):
        yield from ((id(k) if isinstance(k, Arithmetic) else k, v) for k, v in thing.items())
    elif kind is FunctionType:
        for name, cell in zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True):
            if _is_filled(cell):
                yield name, cell.cell_contents
    elif not issubclass(kind, (Arithmetic, ModuleType, type)):
        with contextlib.suppress(AttributeError):
            yield from object.__getattribute__(thing, "__dict__").items()
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            if type(slot) is MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield name, slot.__get__(thing)


def _is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _snapshot(frame: FrameType) -> dict[_Path, Any]:
    names: Mapping[str, Any] = {
        **{name: frame.f_globals.get(name) for name in flow_of(frame.f_code).stored_globals},
        **frame.f_locals,
    }
    level: dict[_Path, Any] = {(name,): thing for name, thing in names.items()}
    slots = dict(level)
    for _ in range(_MAX_NESTING):
        level = {
            (*path, key): member
            for path, thing in level.items()
            for key, member in itertools.islice(_members(thing), _MAX_MEMBERS)
        }
        slots.update(level)
    return slots


def _is_same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) in (list, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    if issubclass(type(old), np.generic):
        return bool(old.tobytes() == new.tobytes())
    return issubclass(type(old), (int, float, str)) and old == new


def _spellings(path: _Path, before: Mapping[_Path, Any], after: Mapping[_Path, Any]) -> list[Step]:
    """How the code may name the member at `path`, as in `index[0]`, `index[axis]` or `self.i`."""
    if len(path) != 2:
        return []
    holder, key = after[path[:1]], path[1]
    keys = [key, key - len(holder)] if type(holder) is list else [key]
    names = (
        name
        for (name, *members), value in after.items()
        if not members and type(value) in (int, str) and value in keys
        if _is_same(before.get((name,)), value)
    )
    return [step for key in keys for step in spellings_of(key)] + [("LOAD", n) for n in names]


class Watch:
    """What the user's names held when a block began."""

    def __init__(self, trace: Trace, location: Location, is_loop: bool) -> None:
        self._trace = trace
        self._location = location
        self._is_loop = is_loop
        self._before = [(f, f.f_lasti, _snapshot(f)) for f in frames.stack(trace.root)]

    def finish(self, also_read: tuple[str, ...] = ()) -> None:
        """Call when the block is closed. Raises if it changed something that is read again."""
        for frame, start, before in self._before:
            name_definitions(frame)
            flow, after = flow_of(frame.f_code), _snapshot(frame)
            places = (start, frame.f_lasti) if self._is_loop else (frame.f_lasti,)
            for path, new in after.items():
                holder = after.get(path[:-1])
                is_new = path not in before and not hasattr(type(holder), "__missing__")
                if is_new or (path not in before and holder is not before.get(path[:-1])):
                    is_lost = self._is_appended(before.get(path[:-1]), holder, new)
                else:  # a defaultdict had a value for the key all along
                    is_lost = self._is_lost(before.get(path), new, type(holder) is list)
                if not is_lost:
                    continue
                name, member = path[0], _spellings(path, before, after)
                if name in also_read or any(flow.is_live(name, at, member) for at in places):
                    raise self._mistake(path, is_appended=is_new)

    def _is_appended(self, old_holder: Any, holder: Any, item: Any) -> bool:
        """Whether a number joined a list from outside the block, and nothing else would tell."""
        return (
            holder is old_holder
            and type(holder) in (list, deque)
            and issubclass(type(item), (Scalar, int, float))
            and (self._is_loop or not self._is_stale(item))
        )

    def _is_lost(self, old: Any, new: Any, is_in_list: bool) -> bool:
        """Whether reading `new` in place of `old` would go wrong, and nothing else would tell."""
        if _is_same(old, new) or (is_in_list and old is None and self._is_stale(new)):
            return False
        definition = _definition(new)
        if old is None and isinstance(definition, Buffer) and definition.role is Role.OUTPUT:
            return False
        return not self._is_stale(new) or (self._is_loop and not self._is_stale(old))

    def _is_stale(self, thing: Any) -> bool:
        """Whether it is out of scope, which is an error of its own when it is used."""
        if type(thing) in (list, tuple):
            return bool(thing) and all(map(self._is_stale, thing))
        definition = _definition(thing)
        return definition is not None and definition not in self._trace.visible

    def _mistake(self, path: _Path, is_appended: bool) -> OperatorSyntaxError:
        name = path[0] + "".join(f"[{key!r}]" for key in path[1 : len(path) - is_appended])
        lost = "not carry over to the next pass" if self._is_loop else "ignore the condition"
        if is_appended:
            return OperatorSyntaxError(
                f"the list `{name}` grows inside this block, but Python runs the block just once, "
                f"so that would {lost}. Keep the numbers in `ovl.variable(initial, dtype)` or "
                "`ovl.zeros(shape, dtype)`, or make the list inside the block.",
                self._location,
            )
        return OperatorSyntaxError(
            f"`{name}` is assigned with `=` inside this block and read later, so the update would "
            f"{lost}. Before the block, declare `{name} = ovl.variable(initial, dtype)`, and "
            f"assign it with `{name} <<= value`. If it is only a temporary, give it a new name.",
            self._location,
        )
