"""Finds the nests of loops that only add up, or take an extreme of, terms that are pure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ovl_tf.analysis.cost import extent
from ovl_tf.analysis.dependence import Accumulator
from ovl_tf.analysis.loop_bounds import loop_bounds, settled_loads
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    Check,
    Compute,
    Const,
    If,
    Kernel,
    Load,
    Loop,
    Operand,
    Role,
    Statement,
    Store,
    Value,
    blocks,
    operand_dim,
    operands,
)
from ovl_tf.ir.primitives import Primitive

_MAX_STATEMENTS = 200  # behind one term


class Guard(NamedTuple):
    """That `value` is true or, with a `limit`, below that. Unless it `holds`, the opposite."""

    value: Operand
    holds: bool = True
    limit: Operand | None = None

    @property
    def operands(self) -> tuple[Operand, ...]:
        return (self.value,) if self.limit is None else (self.value, self.limit)


class Place(NamedTuple):
    order: int
    loops: tuple[Loop, ...]
    guards: tuple[Guard, ...]  # under which it would run if each loop went up to its bound


@dataclass(frozen=True, eq=False)
class Reduction:
    """`target[index]` is combined with `term`, wherever the guards hold, in the loops of `nest`."""

    store: Store
    primitive: Primitive
    term: Operand
    is_negated: bool
    around: tuple[Loop, ...]
    nest: tuple[Loop, ...]
    guards: tuple[Guard, ...]

    @property
    def target(self) -> Buffer:
        return self.store.buffer

    @property
    def summed(self) -> list[Value]:
        return [loop.index for loop in self.nest if loop.index not in self.store.index]

    @property
    def kept(self) -> list[Value]:
        """The loop indices that tell one result from another."""
        own = (loop.index for loop in self.nest if loop.index in self.store.index)
        return [*(loop.index for loop in self.around), *own]

    @property
    def operands(self) -> list[Operand]:
        return [self.term, *(operand for guard in self.guards for operand in guard.operands)]

    def identity(self) -> Const:
        return Accumulator(self.primitive).identity(self.target.dtype)


class Listing:
    """Where a kernel's statements are, and which counters each value depends on."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.counts: dict[Value, Dim] = dict(zip(kernel.position, kernel.grid, strict=True))
        self.places: dict[Statement, Place] = {}
        self.definitions: dict[Operand, Compute | Load] = {}
        self.checks: list[Check] = []
        self.uses: dict[Buffer, list[Allocate | Load | Store]] = defaultdict(list)
        self._users: dict[Operand, set[Statement]] = defaultdict(set)
        self._counters: dict[Operand, frozenset[Value]] = {}
        self._bounds, self.settled = loop_bounds(kernel), settled_loads(kernel.body)
        self._visit(kernel.body, (), ())

    def _visit(self, block: Block, loops: tuple[Loop, ...], guards: tuple[Guard, ...]) -> None:
        for s in block:
            self.places[s] = Place(len(self.places), loops, guards)
            for operand in operands(s):
                self._users[operand].add(s)
            if isinstance(s, (Allocate, Load, Store)):
                self.uses[s.buffer].append(s)
            if isinstance(s, (Compute, Load)):
                is_own = isinstance(s, Load) and s.buffer.role is Role.LOCAL
                own = self.kernel.position if is_own else ()
                self.definitions[s.result] = s
                self._counters[s.result] = self.counters(*operands(s), *own)
                if isinstance(s, Load) and is_own and (choice := self._choice(s, block)):
                    self.definitions[s.result], self.places[choice] = choice, self.places[s]
                    self._counters[s.result] = self.counters(*choice.arguments)
            elif isinstance(s, Check):
                self.checks.append(s)
            elif isinstance(s, If):
                for arm, holds in ((s.then, True), (s.otherwise, False)):
                    self._visit(arm, loops, (*guards, *self._guards(s.condition, holds)))
            elif isinstance(s, Loop):
                if s.running is None and s in self._bounds:
                    exact = operand_dim(s.count)
                    self.counts[s.index] = self._bounds[s] if exact is None else exact
                own_guard = [Guard(s.index, limit=s.count)] * (operand_dim(s.count) is None)
                self._visit(s.body, (*loops, s), (*guards, *own_guard))

    def _choice(self, load: Load, block: Block) -> Compute | None:
        """A variable that only carries a value out of one branch stands for a `where`.

        What is behind that is still under the branch's condition, as its place says.
        """
        start, *others, _ = self.uses[load.buffer]
        stores = [s for s in others if isinstance(s, Store)]
        if not load.buffer.is_variable or not isinstance(start, Allocate) or start not in block:
            return None
        for branch in (s for s in block if isinstance(s, If) and stores):
            arms = [[s.value for s in stores if s in arm] for arm in blocks(branch)]
            if sum(map(len, arms)) == len(others):
                choices = (values[-1] if values else start.fill for values in arms)
                return Compute(load.result, p.WHERE, (branch.condition, *choices))
        return None

    def _guards(self, condition: Operand, holds: bool, depth: int = 8) -> list[Guard]:
        """Each part of a conjunction is a guard of its own, since it may depend on less."""
        s = self.definitions.get(condition)
        if depth and isinstance(s, Compute) and s.primitive is p.INVERT:
            return self._guards(s.arguments[0], not holds, depth - 1)
        if depth and isinstance(s, Compute) and s.primitive is (p.AND if holds else p.OR):
            return [guard for x in s.arguments for guard in self._guards(x, holds, depth - 1)]
        return [Guard(condition, holds)]

    def counters(self, *items: Operand) -> frozenset[Value]:
        values = (item for item in items if isinstance(item, Value))
        return frozenset().union(*(self._counters.get(value, (value,)) for value in values))

    def size(self, axes: Iterable[Value]) -> int:
        """Roughly how many values these counters take together."""
        return extent(dims.product(self.counts[axis] for axis in axes))

    def behind(self, items: Iterable[Operand]) -> list[Compute | Load]:
        """The statements that these are computed by, in order."""
        found, pending = set[Compute | Load](), list(items)
        while pending:
            s = self.definitions.get(pending.pop())
            if s is not None and s not in found:
                found.add(s)
                pending += operands(s)
        return sorted(found, key=lambda s: self.places[s].order)

    def local_loads(self, reduction: Reduction) -> list[Load]:
        behind = self.behind(reduction.operands)
        return [s for s in behind if isinstance(s, Load) and s.buffer.role is Role.LOCAL]

    def reductions(self) -> Iterator[Reduction]:
        """Those whose terms read only shared buffers, and local ones that no longer change."""
        parts: set[Buffer] = set()
        stores = (s for s in reversed(self.places) if isinstance(s, Store))
        for store in stores:
            found = None if store.buffer in parts else self._reduction(store, parts)
            if found is not None and len(self.behind(found.operands)) <= _MAX_STATEMENTS:
                is_counted = all(index in self.counts for index in found.kept)
                if is_counted and self.settled.issuperset(self.local_loads(found)):
                    yield found

    def _reduction(self, store: Store, parts: set[Buffer]) -> Reduction | None:
        """`parts` collects the variables that only hold a part of another's result."""
        place, value, guards = self.places[store], store.value, list[Guard]()
        steps: list[Compute] = []  # from the old value to the new
        if store.buffer.role is not Role.LOCAL or not store.buffer.dtype.is_float:
            return None
        while isinstance(s := self.definitions.get(value), Compute) and s.primitive is p.WHERE:
            holds = not self._is_old(s.arguments[1], store)
            if holds and not self._is_old(s.arguments[2], store):
                return None
            guards += self._guards(s.arguments[0], holds)
            steps.append(s)
            value = s.arguments[1 if holds else 2]
        if not isinstance(s, Compute) or s.primitive not in _COMBINING:
            return None
        old, term = s.arguments
        if s.primitive is not p.SUBTRACT and self._is_old(term, store):
            old, term = term, old
        nest = self._nest(store, old) if self._is_old(old, store) else ()
        running = old, s.result, *(step.result for step in steps)
        if not nest or any(self._users[value] - {store, s, *steps} for value in running):
            return None
        is_negated = s.primitive is p.SUBTRACT
        primitive = p.ADD if is_negated else s.primitive
        around = place.loops[: -len(nest)]
        whole = Reduction(
            store, primitive, term, is_negated, around, nest, (*place.guards, *guards)
        )
        whole = self._with_inner_part(whole, parts)
        return whole if whole.summed else None

    def _is_old(self, operand: Operand, store: Store) -> bool:
        s = self.definitions.get(operand)
        is_element = isinstance(s, Load) and (s.buffer, s.index) == (store.buffer, store.index)
        return is_element and self.places[s].loops == self.places[store].loops  # type: ignore[index]

    def _nest(self, store: Store, old: Operand) -> tuple[Loop, ...]:
        """As many of the loops around the update as use the buffer for nothing else.

        They do not load the update's index either.
        """
        others = [s for s in self.uses[store.buffer] if s not in (store, self.definitions[old])]
        loops, nest = self.places[store].loops, tuple[Loop, ...]()
        others += (s for s in self.behind(store.index) if isinstance(s, Load))
        for loop in reversed(loops):
            if loop.index not in self.counts or any(loop in self.places[s].loops for s in others):
                break
            for component, size in zip(store.index, store.buffer.shape, strict=True):
                is_whole_axis = component is loop.index and operand_dim(loop.count) == size
                if loop.index in self.counters(component) and not is_whole_axis:
                    return nest
            if store.index.count(loop.index) > 1:
                break
            nest = loop, *nest
        return nest

    def _with_inner_part(self, whole: Reduction, parts: set[Buffer]) -> Reduction:
        """`total += sum(...)` is one reduction."""
        load = self.definitions.get(whole.term)
        if not isinstance(load, Load) or not load.buffer.is_variable:
            return whole
        match self.uses[load.buffer]:
            case [Allocate(fill=Const() as fill) as start, Load(), Store() as store, last]:
                places = self.places[start], self.places[load], self.places[whole.store]
                is_beside = last is load and len({(x.loops, x.guards) for x in places}) == 1
                inner = self._reduction(store, parts) if is_beside else None
            case _:
                return whole
        if inner is None or inner.primitive is not whole.primitive:
            return whole
        if fill.value != inner.identity().value or inner.around != places[0].loops:
            return whole
        parts.add(load.buffer)
        return replace(
            whole,
            term=inner.term,
            is_negated=whole.is_negated != inner.is_negated,
            nest=whole.nest + inner.nest,
            guards=tuple(dict.fromkeys(inner.guards + whole.guards)),
        )


_COMBINING = p.ADD, p.SUBTRACT, p.MINIMUM, p.MAXIMUM
