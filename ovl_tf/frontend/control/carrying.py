"""A loop of the kernel, which carries Python's names from one iteration to the next.

The body is traced with each carried name loaded from a variable. If it then assigns another name,
or gives one another type, the iteration is thrown away and traced again, until the types settle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from ovl_tf.frontend.blocks import Repeat, Scope, TooLargeError
from ovl_tf.frontend.context import OpenBlock, Site, current
from ovl_tf.frontend.control import sourceless
from ovl_tf.frontend.control.joins import (
    MISSING,
    Edge,
    Layout,
    Maybe,
    Place,
    Slot,
    UnjoinableError,
    Unset,
    can_join,
    is_number,
    is_same,
    layout_of,
    unset,
)
from ovl_tf.frontend.control.jumps import Region
from ovl_tf.frontend.frames import here
from ovl_tf.frontend.python_state import Holder, are_identical
from ovl_tf.frontend.values.scalars import Variable, operate
from ovl_tf.frontend.values.typing_rules import TracedTerm
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import ENDLESS, Const, Operand, Value
from ovl_tf.ir.types import int64

_MAX_ITERATIONS = 32  # of one loop
_MAX_DISCARDED = 200_000  # statements, since each level of nesting can double them


class TracedLoop(OpenBlock):
    is_plain = False

    def __init__(
        self, count: Operand, names: Sequence[Holder], site: Site, is_explicit: bool
    ) -> None:
        """`names` are sure to be assigned in the body, so they need no iteration to be found."""
        trace = self._trace = current()
        self.site, self.location = site, here()
        self.is_explicit = is_explicit  # written as `arange` or `while_`
        sourceless.note_frames(trace)
        trace.count_statement()
        self.step = self.exit = Region(trace)
        self._start, self.snapshot = trace.cursor(), trace.state.snapshot()
        self.node = Repeat(count)
        self._is_firm = False
        # What each carried name has been seen to hold, starting with its value before the loop.
        self._samples: dict[Place, list[Any]] = {}
        for holder in names:
            value = holder.read().get(holder.name, MISSING)
            if value is MISSING or (is_number(value) and type(value) is not Variable):
                self._samples[holder, holder.name] = [value]

    def iterations(self) -> Iterator[Value]:
        trace, node = self._trace, self.node
        trace.scope.items.append(node)
        homes, undo = dict(trace.homes), trace.checkpoint()
        for _ in range(_MAX_ITERATIONS):
            layouts = self._layouts()
            trace.homes = dict(homes)
            slots = self._enter(layouts)
            head = trace.state.snapshot()
            self.step = Region(trace)
            yield node.index
            self.step.end()
            trace.expect_innermost(self)
            back = None if trace.scope.is_dead else Edge.here(trace)
            changes = self._changes(head, back) if back else {}
            trace.state.forget(born_after=self.time)
            trace.close(self)
            if self._has_settled(layouts, changes):
                self._leave(slots, back, changes)
                return self.exit.end()
            trace.state.restore(self.snapshot)
            self._start.items.clear()
            if undo(self.time) > _MAX_DISCARDED:
                break
        raise TooLargeError("the types of the names in this loop do not settle.", self.location)

    def _before(self, place: Place) -> Any:
        holder, key = place
        return self.snapshot.get(holder, holder.initial).get(key, MISSING)

    def _layouts(self) -> dict[Place, Layout | Unset]:
        layouts: dict[Place, Layout | Unset] = {}
        for place, samples in self._samples.items():
            # Until the body shows what a name becomes, only a number is known to need a variable.
            scope = self._start.scope if len(samples) > 1 and not is_number(samples[0]) else None
            try:
                if samples[0] is MISSING:
                    raise UnjoinableError("no value before the first iteration")
                layouts[place] = layout_of(samples, self._is_firm, scope, is_loop=True)
            except UnjoinableError as error:
                layouts[place] = unset(place, error, self)
        return layouts

    def _enter(self, layouts: dict[Place, Layout | Unset]) -> dict[Place, Slot]:
        trace, slots = self._trace, {}
        for place, layout in layouts.items():
            if not isinstance(layout, Unset):
                slot = slots[place] = Slot(trace, layout, place, self)
                if slot.allocate(self._start, [self._before(place)]) is MISSING:
                    slot.store(self._before(place), self._start)
                trace.homes.update(slot.variables)
        self.node.body = Scope(trace.scope)
        trace.open(self, self.node.body)
        trace.define(self.node.index, trace.scope, [self.site] if self.site else ())
        for place, layout in layouts.items():
            trace.state.watch(place[0])
            _assign(place, slots[place].load(self._samples[place]) if place in slots else layout)
        return slots

    def _changes(self, head: dict[Holder, Any], back: Edge) -> dict[Place, Any]:
        """What the iteration has assigned."""
        changes = {}
        for holder, new in back.snapshot.items():
            old = head.get(holder, holder.initial)
            if holder.born < self.time and not are_identical(old, new):
                can_join(self._trace, holder, [old, new], self)
                for key in {**old, **new}:
                    if not is_same(old.get(key, MISSING), value := new.get(key, MISSING)):
                        changes[holder, key] = value
        return changes

    def _has_settled(self, layouts: dict[Place, Layout | Unset], changes: dict[Place, Any]) -> bool:
        def is_as_traced() -> bool:
            for place, layout in self._layouts().items():
                traced = layouts.get(place, self._before(place))
                if isinstance(layout, Unset):  # the iteration must not have been able to read it
                    if traced is not MISSING and type(traced) is not Unset:
                        return False
                elif place not in layouts or traced != layout:
                    return False
            return True

        for place, value in changes.items():
            self._samples.setdefault(place, [self._before(place)]).append(value)
            sourceless.refuse_losing_none(self._trace, self._before(place), place, self)
        if not is_as_traced():
            return False
        self._is_firm = True
        return is_as_traced()

    def _leave(
        self, slots: dict[Place, Slot], back: Edge | None, changes: dict[Place, Any]
    ) -> None:
        trace, count = self._trace, self.node.count
        for place, slot in slots.items() if back else ():
            slot.store(back.snapshot[place[0]].get(place[1]), back.end)  # type: ignore[union-attr]
        trace.state.restore(self.snapshot)
        if count is ENDLESS:
            if not any(block.since > self.time for block in trace.blocks):
                trace.refuse("this loop never ends.", self.location, self.site)
            trace.scope.is_dead = True
            return
        for place in self._samples:
            before, last = self._before(place), changes.get(place, MISSING)
            if last is not MISSING and not is_same(before, last):
                is_carried = place in slots
                value = (
                    slots[place].load(self._samples[place])
                    if is_carried
                    else self._last(place, last, back)
                )
                _assign(place, value)
            elif before is MISSING:
                _assign(place, unset(place, UnjoinableError("a value on some paths only"), self))

    def _last(self, place: Place, value: Any, back: Any) -> Any:
        """What the last iteration gave a name that had no value, or one of another type, before."""
        trace, count = self._trace, self.node.count
        try:
            slot = Slot(trace, layout_of([value], scope=trace.scope), place, self)
        except UnjoinableError as error:
            return unset(place, error, self)
        slot.allocate(self._start, [], is_own=True)
        slot.store(value, back.end)
        value = slot.load([value])
        if type(value) is Unset or (isinstance(count, Const) and count.value > 0):
            return value
        with trace.at(trace.cursor()):
            has_run = operate(p.LESS, 0, TracedTerm(count, int64))
            if type(value) is Maybe:
                value, has_run = value.value, operate(p.AND, has_run, value.is_set)
        name = place[0].describe(place[1])
        return Maybe(
            value, has_run, f"{name} is read, but the loop that assigns it made no iteration"
        )


def _assign(place: Place, value: Any) -> None:
    holder, key = place
    holder.put({**holder.read(), key: value})
