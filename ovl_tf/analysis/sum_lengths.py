"""Finds a worker's float32 sums, and bounds the number of terms in each."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from ovl_tf.analysis.accesses import determined
from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.known_ranges import walk_with_ranges
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    ENDLESS,
    Allocate,
    Block,
    Buffer,
    Compute,
    Kernel,
    Load,
    Loop,
    Operand,
    Role,
    Store,
    Value,
    blocks,
    operand_dim,
    walk,
)
from ovl_tf.ir.types import float32

SHORT = 4096  # the most terms that are added up in float32
_MAX_WEIGHT = 256

Length: TypeAlias = Dim | None  # None where no size bounds it

# The arguments that a running total passes through.
_TOTALS = {p.ADD: slice(0, 2), p.SUBTRACT: slice(0, 1), p.WHERE: slice(1, 3)}


def is_short(length: Length) -> bool:
    """In every launch."""
    return length is not None and dims.interval(length)[1] <= SHORT


def launch_decides(length: Length) -> bool:
    return length is not None and dims.interval(length)[0] <= SHORT < dims.interval(length)[1]


def margin(length: Length) -> Dim:
    """At least zero in a launch where the sum is short."""
    return -1 if length is None else SHORT - length


def total(lengths: Iterable[Length]) -> Length:
    result: Dim = 0
    for length in lengths:
        if length is None:
            return None
        result += length
    return result


def product(counts: Iterable[Length]) -> Length:
    result: Dim = 1
    for count in counts:
        if count is None or dims.weight(result) > _MAX_WEIGHT:
            return None
        result *= dims.maximum(count, 0)
    return result


def is_counted_by_data(loop: Loop) -> bool:
    return loop.count == ENDLESS or operand_dim(loop.count) is None


def most_iterations(kernel: Kernel) -> dict[Value, Length]:
    """For each component of the position, and each loop's index."""
    loops = [s for s in walk(kernel.body) if isinstance(s, Loop)]
    most: dict[Value, Length] = dict(zip(kernel.position, kernel.grid, strict=True))
    most.update((s.index, None if s.count == ENDLESS else operand_dim(s.count)) for s in loops)
    if any(isinstance(loop.count, Value) for loop in loops):
        for statement, ranges in walk_with_ranges(kernel):
            if isinstance(statement, Loop) and isinstance(statement.count, Value):
                most[statement.index] = ranges.limit(statement.index)
    return most


@dataclass(eq=False)
class LocalSum:
    """Variables, or local tensors, among which a total goes round."""

    buffers: frozenset[Buffer]
    partials: set[Value] = field(default_factory=set)  # the total, on its way back to a buffer
    # The terms of each store, by the outermost loop that repeats it: in all, and in one iteration.
    terms: dict[Loop, list[tuple[Length, Length]]] = field(default_factory=dict)

    def length(self, apart_from: Iterable[Loop] = ()) -> Length:
        skipped = set(apart_from)
        return total(n for loop, own in self.terms.items() if loop not in skipped for n, _ in own)

    def per_iteration(self, loop: Loop) -> Length:
        return total(each for _, each in self.terms[loop])


def local_sums(kernel: Kernel) -> list[LocalSum]:
    """Those that may be long."""
    return [found for found in _Finder(kernel).sums.values() if not is_short(found.length())]


class _Finder:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        # The loads that each value is a sum of, with the additions since.
        self._flows: dict[Operand, dict[Load, int]] = {}
        self._definitions: dict[Operand, Compute] = {}
        self._sources: dict[Buffer, set[Buffer]] = defaultdict(set)
        self._targets: dict[Buffer, set[Buffer]] = defaultdict(set)
        self._circles: dict[Buffer, frozenset[Buffer]] = {}
        self.sums: dict[frozenset[Buffer], LocalSum] = {}
        self._follow_totals()
        if self._sources:
            self._visit(kernel.body, (), {})

    @functools.cached_property
    def _forms(self) -> Forms:
        return Forms(self._kernel.body)

    @functools.cached_property
    def _most(self) -> dict[Value, Length]:
        return most_iterations(self._kernel)

    def _follow_totals(self) -> None:
        for s in walk(tuple(s for s in self._kernel.body if blocks(s))):
            if isinstance(s, Load) and s.buffer.role is Role.LOCAL and s.buffer.dtype is float32:
                self._flows[s.result] = {s: 0}
            elif isinstance(s, Compute) and s.primitive in _TOTALS:
                flows: dict[Load, int] = {}
                for argument in s.arguments[_TOTALS[s.primitive]]:
                    for load, adds in self._flows.get(argument, {}).items():
                        flows[load] = max(flows.get(load, 0), adds + (s.primitive is not p.WHERE))
                self._flows[s.result], self._definitions[s.result] = flows, s
            elif isinstance(s, (Store, Allocate)):
                for load in self._flows.get(_stored(s), ()):
                    self._sources[s.buffer].add(load.buffer)
                    self._targets[load.buffer].add(s.buffer)

    def _circle(self, buffer: Buffer) -> frozenset[Buffer]:
        """The buffers that its contents can reach, and come back from."""
        if buffer not in self._circles:
            circle = _reached(buffer, self._sources) & _reached(buffer, self._targets)
            self._circles.update(dict.fromkeys((buffer, *circle), circle))
        return self._circles[buffer]

    def _visit(self, block: Block, loops: tuple[Loop, ...], starts: dict[Buffer, int]) -> None:
        """`starts` tells how many loops are around the place where each buffer last began anew."""
        starts = dict(starts)
        for s in block:
            for inner in blocks(s):
                self._visit(inner, (*loops, s) if isinstance(s, Loop) else loops, starts)
            if not isinstance(s, (Store, Allocate)) or s.buffer not in self._targets:
                continue
            circle = self._circle(s.buffer)
            loads = self._loads(_stored(s), circle)
            if isinstance(s, Allocate) or (s.buffer.is_variable and not loads):
                starts[s.buffer] = len(loops)
            if loads:
                found = self.sums.setdefault(circle, LocalSum(circle))
                self._mark(_stored(s), found)
                repeating = loops[min(starts[b] for b in circle if b in starts) :]
                if repeating and any(loads.values()):
                    terms = self._terms(s, loads, repeating), self._terms(s, loads, repeating[1:])
                    found.terms.setdefault(repeating[0], []).append(terms)

    def _loads(self, value: Operand, circle: frozenset[Buffer]) -> dict[Load, int]:
        return {k: adds for k, adds in self._flows.get(value, {}).items() if k.buffer in circle}

    def _mark(self, stored: Operand, found: LocalSum) -> None:
        pending = [stored]
        while pending:
            step = self._definitions.get(pending.pop())
            if step and step.result not in found.partials:
                if self._loads(step.result, found.buffers):
                    found.partials.add(step.result)
                    pending += step.arguments[_TOTALS[step.primitive]]

    def _terms(
        self, store: Store | Allocate, loads: Mapping[Load, int], loops: tuple[Loop, ...]
    ) -> Length:
        counts = {loop.index: self._most[loop.index] for loop in loops}
        adds = max(loads.values())
        if isinstance(store, Allocate) or not store.index:
            return product((adds, *counts.values()))
        index = [self._forms.of(component) for component in store.index]
        outer = dict.fromkeys(self._most.keys() - counts.keys(), 1)
        fixed = determined(index, {**outer, **counts}) & counts.keys()
        repeats = [adds, *(count for c, count in counts.items() if c not in fixed)]
        if all(
            k.buffer is store.buffer and [*map(self._forms.of, k.index)] == index for k in loads
        ):
            return product(repeats)
        # The total moves from element to element. In a table, its path is as long as the sides.
        is_table = all(len(fixed.intersection(values_in(form))) <= 1 for form in index)
        sides = [product([count]) for c, count in counts.items() if c in fixed]
        return product((*repeats, total(sides)) if is_table and sides else (*repeats, *sides))


def _stored(statement: Store | Allocate) -> Operand:
    return statement.value if isinstance(statement, Store) else statement.fill


def _reached(start: Buffer, edges: Mapping[Buffer, set[Buffer]]) -> frozenset[Buffer]:
    reached: set[Buffer] = set()
    pending = [start]
    while pending:
        new = edges.get(pending.pop(), set()) - reached
        reached |= new
        pending += new
    return frozenset(reached)
