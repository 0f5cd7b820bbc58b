"""Functions that cannot be translated, because they were typed at a prompt or made by `exec`.

They write `if_`, `arange` and `while_`. Since they report nothing, all that their names lead to is
noted when a block begins, and what would need translating to be right is refused.
"""

from __future__ import annotations

import contextlib
import ctypes
import dis
import pickle
import random
import sys
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import (
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from ovl_tf.errors import Location
from ovl_tf.frontend import frames
from ovl_tf.frontend.context import OpenBlock, Trace
from ovl_tf.frontend.control.joins import Place, Unset
from ovl_tf.frontend.frames import has_no_source, is_library, is_library_class
from ovl_tf.frontend.python_state import CONTAINERS, Contents, Holder, Opaque
from ovl_tf.frontend.values.scalars import Arithmetic, Variable
from ovl_tf.frontend.values.tensors import Tensor
from ovl_tf.ir.nodes import Value

_COUNTING = frozenset(("accumulate", "enumerate", "islice", "zip", "zip_longest"))
_CHANGING_MODULES = frozenset("_contextvars _queue queue random secrets time uuid".split())
_GOTOS = "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_ABSOLUTE", "JUMP_BACKWARD_NO_INTERRUPT"
_ENDS = "RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"


class _Locals(Holder):
    holds_names = True

    def read(self) -> Contents:
        return dict(self.thing.f_locals)

    def write(self, contents: Contents) -> None:
        names = self.thing.f_locals
        for name in {**names, **contents}:
            message = f"`{name}` is read where it has no value."
            names[name] = contents.get(name, Unset(message, None))
        if sys.version_info < (3, 13):  # as debuggers do
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.thing), ctypes.c_int(0))


def _frames(trace: Trace) -> Iterator[FrameType]:
    return (frame for frame in frames.stack(trace.root) if has_no_source(frame.f_code))


def note_frames(trace: Trace) -> None:
    """Call as a block begins. What no outer block has noted was made inside that one."""
    state = trace.state
    for frame in _frames(trace):
        born = state.tick() if trace.blocks else 0
        state.watch(state.holder(frame) or state.add(_Locals(frame), born))
        for name, value in frame.f_locals.items():
            if type(value) in (Tensor, Variable):
                value._buffer.name = value._buffer.name or name
        note_deeply(
            trace, {**_globals(trace, frame.f_code, frame.f_globals), **frame.f_locals}, born
        )


def _globals(trace: Trace, code: CodeType, scope: dict[str, Any]) -> dict[str, Any]:
    trace.state.follow(scope, "globals()")
    found = {name: scope[name] for name in code.co_names if name in scope}
    for module in [value for value in found.values() if type(value) is ModuleType]:
        found |= {name: vars(module)[name] for name in code.co_names if name in vars(module)}
    for constant in code.co_consts:
        found |= _globals(trace, constant, scope) if isinstance(constant, CodeType) else {}
    return found


def note_deeply(trace: Trace, things: Mapping[str, Any], born: int | None) -> None:
    state, pending, visited = trace.state, list(things.items()), {}
    while pending:
        name, thing = pending.pop()
        kind = type(thing)
        if id(thing) in visited or issubclass(kind, (Arithmetic, Value, int, float, str)):
            continue
        visited[id(thing)] = thing
        inner: Any = ()
        if kind is FunctionType:
            if has_no_source(thing.__code__):
                pending += _globals(trace, thing.__code__, thing.__globals__).items()
                for free, cell in zip(
                    thing.__code__.co_freevars, thing.__closure__ or (), strict=True
                ):
                    state.follow(cell, free)
                    pending += state.holder(cell).read().items()  # type: ignore[union-attr]
                inner = thing.__defaults__ or ()
        elif kind in (MethodType, type(len)):
            inner = thing.__self__, getattr(thing, "__func__", None)
        elif is_random(thing) or (hasattr(kind, "__next__") and is_library_class(kind)):
            state.watch(state.holder(thing) or state.add(Opaque(thing, _progress, name), born or 0))
        elif issubclass(kind, (*CONTAINERS, tuple)):
            if not isinstance(thing, tuple):
                state.note(thing, state.clock, name, state.birth(thing) or born)
            if isinstance(thing, (dict, list, tuple, deque)):
                inner = thing.values() if isinstance(thing, dict) else thing
        elif _has_own_attributes(thing):
            state.note_attributes(thing, state.clock, name, born)
            members = getattr(thing, "__dict__", {}).items()
            inner = [kind, *(x for key, x in members if not key.endswith("__") or callable(x))]
        pending += ((name, item) for item in inner)


def _has_own_attributes(thing: Any) -> bool:
    if type(thing) is ModuleType:
        return not is_library(getattr(thing, "__file__", None) or "<frozen >")
    cls = thing if isinstance(thing, type) else type(thing)
    return (
        cls is type(thing) and (cls is SimpleNamespace or cls.__module__ == "collections")
    ) or not is_library_class(cls)


def is_random(thing: Any) -> bool:
    """Whether it gives something else each time, and keeps its place where we cannot see it."""
    if type(thing) is ModuleType:
        return thing is random or thing.__name__ == "numpy.random"
    owners = (thing,) if callable(thing) and not isinstance(thing, type) else ()
    for owner in (*owners, *type(thing).__mro__):
        module = str(getattr(owner, "__module__", ""))
        is_numeric = module.startswith(("jax", "keras", "numpy", "scipy", "tensorflow", "torch"))
        if module in _CHANGING_MODULES or (is_numeric and "random" in module):
            return True
    return thing is input or getattr(thing, "__name__", None) == "urandom" if owners else False


def _progress(thing: Any) -> Any:
    """Something that changes when an item is drawn."""
    if type(thing) is GeneratorType:
        frame = None if thing.gi_running else thing.gi_frame
        return frame and (frame.f_lasti, *map(id, frame.f_locals.values()))
    if type(thing) is ModuleType:
        thing = random.getstate() if thing is random else np.random.get_state()
    with contextlib.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pickle.dumps(thing)
    with contextlib.suppress(Exception):
        return thing.tell() if hasattr(thing, "tell") else thing.__length_hint__()
    return None


def refuse_losing_none(trace: Trace, before: Any, place: Place, block: OpenBlock) -> None:
    """Untranslated, `is None` would not notice that a name can no longer be read."""
    if before is None and any(_frames(trace)):
        name = place[0].describe(place[1])
        trace.refuse(
            f"{name} is None before this block, and is assigned in it. Start it at a number.",
            block.location,
        )


def starts_for_statement(frame: FrameType) -> bool:
    code = frame.f_code
    is_asking = dis.opname[code.co_code[frame.f_lasti]] in ("GET_ITER", "GET_YIELD_FROM_ITER")
    return is_asking and has_no_source(code) and not _builds_collection(code, frame.f_lasti)


def _builds_collection(code: CodeType, start: int) -> bool:
    """Whether the iterator is for a comprehension, whose loop does not come straight after."""
    following = (i.opname for i in dis.get_instructions(code) if i.offset > start)
    return next(name for name in following if name != "EXTENDED_ARG") not in (
        "FOR_ITER",
        "LOAD_CONST",
    )


def is_consumed_in_place(frame: FrameType, pulled: Sequence[FrameType | None]) -> bool:
    """Whether each item of a running generator goes straight to the body of a `for` or a `with`."""
    while frames.is_generator(frame) and frame not in pulled:
        assert frame.f_back is not None
        frame = frame.f_back
        code = frame.f_code
        if code.co_filename == contextlib.contextmanager.__code__.co_filename:
            return True
        place = frame.f_lasti + 2 * (
            sys.version_info < (3, 11)
            and frame.f_code.co_code[frame.f_lasti + 2] == dis.opmap.get("YIELD_FROM")
        )
        is_looping = dis.opname[code.co_code[place]] in ("FOR_ITER", "SEND", "YIELD_FROM")
        if not (is_looping and has_no_source(code) and _COUNTING.isdisjoint(code.co_names)):
            return False
    return True


def places(trace: Trace) -> dict[FrameType, tuple[int, Location]]:
    """Where each running function is, as a `with` block begins."""
    return {frame: (frame.f_lasti, frames.location_of(frame)) for frame in _frames(trace)}


def refuse_jumps(trace: Trace, entries: Mapping[FrameType, tuple[int, Location]]) -> None:
    """As a `with` block ends, which must not be by Python's `break`, `continue` or `return`."""
    for frame in _frames(trace):
        start, location = entries.get(frame, (frame.f_lasti, None))
        if start != frame.f_lasti and _is_jumping(frame.f_code, frame.f_lasti):
            trace.refuse(
                "Python's `break`, `continue` or `return` leaves this block in a function that has "
                "no source. Call `ovl.break_()` or `ovl.continue_()`, or put the function in a "
                "file.",
                location,
            )


def _is_jumping(code: CodeType, offset: int) -> bool:
    """Whether the `with` that exits here goes on otherwise than after a swallowed exception."""
    steps = [
        i
        for i in dis.get_instructions(code)
        if i.opname not in ("NOP", "EXTENDED_ARG", "NOT_TAKEN")
    ]

    def path(start: int) -> Iterator[tuple[str, str]]:
        # Compilers copy short tails, so paths are compared by what they do, up to a choice.
        for _ in steps:
            step = next(step for step in steps if step.offset >= start)
            start = step.argval if step.opname in _GOTOS else step.offset + 1
            if step.opname not in _GOTOS:
                yield step.opname.removesuffix("_CHECK"), step.argrepr
                if step.opname in _ENDS or step.opcode in dis.hasjrel + dis.hasjabs:
                    return

    lines = {i.offset: line for a, b, line in code.co_lines() for i in steps if a <= i.offset < b}
    line = lines[max(step.offset for step in steps if step.offset <= offset)]
    onward = list(path(offset + 1))
    if onward[0][0] != "POP_TOP":  # the manager is being called, not left
        return False
    normal = []
    for k, step in enumerate(steps):
        if step.opname == "WITH_EXCEPT_START" and lines[step.offset] == line:
            swallowed = next(s.argval for s in steps[k:] if s.opname.startswith("POP_JUMP"))
            after = list(path(swallowed))
            normal.append(
                after[after.index(("POP_EXCEPT", "")) + (2 if sys.version_info < (3, 11) else 3) :]
            )
    return bool(normal) and onward[1:] not in normal
