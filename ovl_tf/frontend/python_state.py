"""The Python state that traced blocks can change: names, items and attributes.

A block's Python runs once, whatever its condition and however often it repeats. So each object
that the block gets hold of is noted first. Its contents can then be put back for the other arm of
a branch, and joined afterwards.
"""

from __future__ import annotations

import array
import contextlib
import operator
from collections import deque
from collections.abc import Callable, Hashable
from types import CellType, MemberDescriptorType
from typing import Any, TypeAlias

import numpy as np

Contents: TypeAlias = dict[Any, Any]
Snapshot: TypeAlias = "dict[Holder, Contents]"

CONTAINERS = list, deque, dict, set, bytearray, array.array, np.ndarray


class Holder:
    """An object, as a mapping from keys to what is stored under them."""

    holds_names = False  # which may come and go
    holds_attributes = False
    is_opaque = False  # a change can be noticed, but not carried

    def __init__(self, thing: Any, name: str = "") -> None:
        self.thing = thing
        self.name = name
        self.born = 0
        self.noted = 0
        self.initial: Contents = {}  # when it was noted
        self.was_written = False  # since then

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        raise NotImplementedError

    def put(self, contents: Contents) -> None:
        if not are_identical(contents, self.read()):
            self.was_written = True
            self.write(contents)

    def has_changed(self) -> bool:
        return bool(self.noted) and (
            self.was_written or not are_identical(self.initial, self.read())
        )

    def describe(self, key: Any) -> str:
        if self.holds_names:
            return f"`{key}`"
        return f"`{self.name}.{key}`" if self.holds_attributes else f"`{self.name}[{key!r}]`"

    def __str__(self) -> str:
        return f"`{self.name}`" if self.name else f"a {type(self.thing).__name__}"


class Cell(Holder):
    """One of a translated function's names."""

    holds_names = True
    _last: Contents = {}  # noqa: RUF012  # given again while it is true, which is quick to compare

    def read(self) -> Contents:
        try:
            value = self.thing.cell_contents
        except ValueError:
            return {}
        if self._last.get(self.name, self) is not value:
            self._last = {self.name: value}
        return self._last

    def write(self, contents: Contents) -> None:
        if contents:
            self.thing.cell_contents = contents[self.name]
        else:
            del self.thing.cell_contents


class _Sequence(Holder):
    def read(self) -> Contents:
        return dict(enumerate(self.thing))

    def write(self, contents: Contents) -> None:
        self.thing.clear()
        self.thing.extend(contents.values())


class _Mapping(Holder):
    def read(self) -> Contents:
        return dict(self.thing)

    def write(self, contents: Contents) -> None:
        # A module's globals are never emptied on the way, and their order does not matter.
        if not self.holds_names and list(self.thing) != list(contents):
            self.thing.clear()
        for key in self.thing.keys() - contents.keys():
            del self.thing[key]
        for key, value in contents.items():
            self.thing[key] = value


class _Attributes(Holder):
    """Those of a class, or an object's slots. Others are in a dictionary."""

    def read(self) -> Contents:
        if isinstance(self.thing, type):
            return dict(vars(self.thing))
        contents = {}
        for name, slot in (item for cls in type(self.thing).__mro__ for item in vars(cls).items()):
            if type(slot) is MemberDescriptorType and not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    contents[name] = slot.__get__(self.thing)
        return contents

    def write(self, contents: Contents) -> None:
        base: Any = type if isinstance(self.thing, type) else object
        old = self.read()
        for name in old.keys() - contents.keys():
            base.__delattr__(self.thing, name)
        for name, value in contents.items():
            if name not in old or old[name] is not value:
                base.__setattr__(self.thing, name, value)


class Opaque(Holder):
    """Has a `summary`, which is one object for as long as it stays equal."""

    is_opaque = True

    def __init__(self, thing: Any, summary: Callable[[Any], Any], name: str = "") -> None:
        super().__init__(thing, name)
        self._summary = summary
        self._seen: dict[Any, Any] = {}

    def read(self) -> Contents:
        summary = self._summary(self.thing)
        return {None: self._seen.setdefault(summary, summary)}

    def write(self, contents: Contents) -> None:
        thing, summary = self.thing, contents[None]
        if isinstance(thing, set):
            thing.clear()
            thing.update(summary)
        elif isinstance(thing, bytearray):
            thing[:] = summary
        elif isinstance(thing, array.array):
            thing[:] = array.array(thing.typecode, summary)
        elif isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
            thing[...] = np.frombuffer(summary, thing.dtype).reshape(thing.shape)


def holder_for(thing: Any, name: str = "") -> Holder:
    if isinstance(thing, (list, deque)):
        return _Sequence(thing, name)
    if isinstance(thing, dict):
        return _Mapping(thing, name)
    if isinstance(thing, CONTAINERS):
        summary = frozenset if isinstance(thing, set) else bytes
        return Opaque(thing, np.ndarray.tobytes if isinstance(thing, np.ndarray) else summary, name)
    return Cell(thing, name) if isinstance(thing, CellType) else _Attributes(thing, name)


def are_identical(one: Contents, other: Contents) -> bool:
    if one is other:
        return True
    return list(one) == list(other) and all(map(operator.is_, one.values(), other.values()))


class PythonState:
    def __init__(self) -> None:
        self.clock = 0
        self.changes = 0  # counts the chances that Python has had to change something
        self.live: dict[Holder, None] = {}  # what snapshots cover
        self.spoilt: dict[int, tuple[Any, str]] = {}  # objects that must not be used again, and why
        self.adopted: dict[int, Any] = {}  # whose functions are translated
        self.codes: dict[Any, Any] = {}  # of those functions, as they were
        self.can_be_restored = True  # no iterator from before the trace has been touched
        self.shared: dict[int, tuple[Holder, Contents, str]] = {}  # what must not change, and why
        self.joined: dict[int, tuple[Any, Any]] = {}  # a list that was joined, with the result
        self._holders: dict[Hashable, Holder] = {}
        self._births: dict[int, tuple[int, Any]] = {}
        self._originals: dict[Holder, Contents] = {}  # of what is older than the trace

    def tick(self) -> int:
        self.clock += 1
        return self.clock

    def register_birth(self, thing: Any, time: int = 0) -> None:
        self._births.setdefault(id(thing), (time or self.tick(), thing))

    def birth(self, thing: Any) -> int:
        """Zero for what may be older than the trace."""
        return self._births.get(id(thing), (0,))[0]

    def holder(self, thing: Any) -> Holder | None:
        return self._holders.get(id(thing))

    def add(self, holder: Holder, born: int) -> Holder:
        holder.born = born
        self._holders[id(holder.thing)] = holder
        return holder

    def remove(self, holder: Holder) -> None:
        self.live.pop(holder, None)
        self._holders.pop(id(holder.thing), None)

    def note(self, thing: Any, since: int, name: str = "", born: int | None = None) -> None:
        """Call before `thing` can be changed. Only what is older than `since` must be watched."""
        holder = self.holder(thing)
        born = holder.born if holder else self.birth(thing) if born is None else born
        if born and born > since:
            return
        holder = holder or self.add(holder_for(thing), born)
        holder.name = holder.name or name
        if not born and holder not in self._originals:
            self._originals[holder] = holder.read()
        if born <= since:
            self.watch(holder)

    def note_attributes(self, thing: Any, since: int, name: str, born: int | None = None) -> None:
        own = getattr(thing, "__dict__", None)
        has_slots = any(vars(cls).get("__slots__") for cls in type(thing).__mro__)
        for part in [own] * isinstance(own, dict) + [thing] * (
            has_slots or isinstance(thing, type)
        ):
            self.note(part, since, name, self.birth(thing) or born)
            if (holder := self.holder(part)) is not None:
                holder.holds_attributes = True

    def follow(self, names: Any, name: str) -> None:
        """For a cell or a module's globals, which can be assigned without being read first."""
        self.note(names, self.clock, name)
        self._holders[id(names)].holds_names = True

    def watch(self, holder: Holder) -> None:
        if holder not in self.live:
            holder.noted, holder.initial, holder.was_written = self.tick(), holder.read(), False
            self.live[holder] = None

    def forget(self, born_after: int) -> None:
        """What a block made, it takes with it."""
        self.live = {holder: None for holder in self.live if holder.born < born_after}

    def forget_unchanged(self) -> None:
        """Between blocks, so that a large table costs only the blocks that read it."""
        self.live = {h: None for h in self.live if h.holds_names or h.has_changed()}

    def snapshot(self) -> Snapshot:
        return {holder: holder.read() for holder in self.live}

    def restore(self, snapshot: Snapshot) -> None:
        for holder in self.live:
            holder.put(snapshot.get(holder, holder.initial))

    def undo(self, is_stale: Callable[[Any], bool] | None) -> None:
        """Gives objects from before the trace their old contents: all, or where they are stale."""
        for function, code in self.codes.items():
            function.__code__ = code
        for holder, original in self._originals.items():
            if is_stale is None:
                holder.put(original)
            elif holder.noted:
                now = holder.read()
                kept = {key: value for key, value in now.items() if not is_stale(value)}
                holder.put(
                    {k: kept.get(k, original.get(k)) for k in now if k in kept or k in original}
                )
