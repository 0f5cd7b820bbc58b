"""Follows an element of a graph's tensor back to those of one argument that it is made of."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ovl_tf.analysis.affine import values_in
from ovl_tf.analysis.index_forms import Cause, Unknowns, solved
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim, Poly, Symbol
from ovl_tf.ir.graph import Argument, Graph, Result, Source
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    Compute,
    Const,
    If,
    Kernel,
    Load,
    Loop,
    Operand,
    Program,
    Role,
    Statement,
    Store,
)
from ovl_tf.ir.types import int64

_MAX_STORES = 20_000  # followed for one element

Index = tuple[Dim, ...]
# Each way in which a value may be made, as the bits that `judge` gave to the reads behind it.
Ways = frozenset[int]


class TooIntricate(Exception):
    """The way back is too long, or elements are shuffled about in a local tensor."""


class Given(NamedTuple):
    """What the branches and stores on the way say about the unknowns."""

    zeros: tuple[Dim, ...] = ()
    bounds: tuple[Dim, ...] = ()  # at least zero


class _Place(NamedTuple):
    kernel: Kernel
    loops: tuple[Loop, ...]
    arms: tuple[tuple[Operand, bool], ...]
    order: int = 0


class _Listing:
    """Where a program's statements are."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.places: dict[Statement | Buffer, _Place] = {}
        self.definitions: dict[Operand, Compute | Load] = {}
        self.stores: dict[Buffer, list[Store]] = defaultdict(list)
        for kernel in program.kernels:
            self._visit(kernel.body, _Place(kernel, (), ()))

    def _visit(self, block: Block, place: _Place) -> None:
        for s in block:
            here = place._replace(order=len(self.places))
            self.places[s.buffer if isinstance(s, Allocate) else s] = here
            if isinstance(s, (Compute, Load)):
                self.definitions[s.result] = s
            elif isinstance(s, Store):
                self.stores[s.buffer].append(s)
            elif isinstance(s, Allocate):
                self.stores[s.buffer].append(fill := Store(s.buffer, (), s.fill))
                self.places[fill] = here
            elif isinstance(s, Loop):
                self._visit(s.body, place._replace(loops=(*place.loops, s)))
            elif isinstance(s, If):
                for inner, holds in (s.then, True), (s.otherwise, False):
                    self._visit(inner, place._replace(arms=(*place.arms, (s.condition, holds))))

    def behind(self, operands: Iterable[Operand], past_choices: bool = True) -> list[Operand]:
        """The operands, and all that they are computed from."""
        found, pending = dict[Operand, None](), list(operands)
        while pending:
            if (operand := pending.pop()) not in found:
                found[operand], s = None, self.definitions.get(operand)
                if isinstance(s, Compute) and (past_choices or s.primitive is not p.WHERE):
                    pending += s.arguments
        return list(found)

    def is_update(self, store: Store) -> bool:
        """Whether it builds on what the element held, rather than replacing that."""
        deciding = (condition for condition, _ in self.places[store].arms)
        loads = map(self.definitions.get, self.behind([store.value, *deciding]))
        return store.accumulate or any(
            isinstance(s, Load) and (s.buffer, s.index) == (store.buffer, store.index)
            for s in loads
        )


_listing = functools.lru_cache(maxsize=256)(_Listing)


@dataclass(frozen=True)
class _Run:
    """One run of a statement."""

    step: int
    counters: Mapping[Operand, Dim]
    given: Given
    through: tuple[Store, ...]  # the stores to local buffers that led here
    forms: dict[Operand, Dim] = field(default_factory=dict, compare=False)


def _together(parts: Iterable[Ways]) -> Ways:
    ways: Ways = frozenset()
    for part in parts:
        ways = frozenset(a | b for a in ways for b in part) or ways or part
    return ways


class Origins:
    """`sizes` has those of each step's inputs. `followed` are the unknowns that must not stray."""

    def __init__(
        self,
        graph: Graph,
        sizes: Sequence[Mapping[Symbol, Dim]],
        unknowns: Unknowns,
        argument: Argument,
        judge: Callable[[Index, Given], int],
        followed: Sequence[Dim],
    ) -> None:
        self._steps, self._sizes, self._unknowns = graph.steps, sizes, unknowns
        self._listings = [_listing(step.program) for step in graph.steps]
        self._argument, self._judge = argument, judge
        self._followed = {value for form in followed for value in values_in(form)}
        self._known: dict[object, Ways] = {}

    def of(self, source: Source, index: Index, given: Given) -> Ways:
        if not isinstance(source, Result):
            return frozenset([self._judge(index, given)] if source == self._argument else [])
        listing = self._listings[source.step]
        stores = listing.stores[listing.program.outputs[source.output]]
        return self._stored(stores, index, _Run(source.step, {}, given, ()), None)

    def _stored(self, stores: Iterable[Store], index: Index, at: _Run, load: Load | None) -> Ways:
        listing, alternatives, updates = self._listings[at.step], set[int](), []
        for store in stores:
            if store in at.through:
                if any(self._followed.intersection(values_in(form)) for form in index):
                    raise TooIntricate
            elif (shared := self._shared(store, at, load)) is not None:
                key = at.step, store, index, at.given, *shared.items()
                if key not in self._known:
                    if len(self._known) > _MAX_STORES:
                        raise TooIntricate
                    self._known[key] = self._written(store, self._enter(store, index, shared, at))
                if listing.is_update(store):
                    updates.append(self._known[key])
                else:
                    alternatives |= self._known[key]
        return _together([frozenset(alternatives), *updates])

    def _shared(self, store: Store, at: _Run, load: Load | None) -> dict[Operand, Dim] | None:
        """The counters that a store has in common with a load, or None if it cannot reach that."""
        if load is None:
            return {}
        listing = self._listings[at.step]
        life, own, other = (listing.places[s] for s in (store.buffer, store, load))
        common = [loop.index for loop in own.loops if loop in other.loops]
        inner, indexing = common[len(life.loops) :], listing.behind(store.index)
        kept = (counter for counter in common if counter not in inner or counter not in indexing)
        shared: dict[Operand, Dim] = {c: at.counters[c] for c in (*own.kernel.position, *kept)}
        if own.order > other.order:
            if not inner:
                return None
            # A scan's state belongs to the step that it has come to, but a plain copy is a delay.
            for counter in inner if not listing.is_update(store) else ():
                if counter in shared:
                    shared[counter] -= 1
        return shared

    def _enter(self, store: Store, index: Index, shared: Mapping[Operand, Dim], at: _Run) -> _Run:
        """The run of `store` that writes the element at `index`."""
        place = self._listings[at.step].places[store]
        through = (*at.through, store) if store.buffer.role is Role.LOCAL else ()
        counts: dict[Operand, Operand | Dim] = {
            **dict(zip(place.kernel.position, place.kernel.grid, strict=True)),
            **{loop.index: loop.count for loop in place.loops},
        }

        def run(bound: Mapping[Operand, Dim], tied: Mapping[Operand, Cause]) -> _Run:
            counters: dict[Operand, Dim] = {}
            inside = _Run(at.step, counters, at.given, through)
            for c, count in counts.items():
                key, cause = (at.step, c, len(through)), tied.get(c, Cause.LOOP)
                size = count if isinstance(count, int) else self._form(count, inside)
                counters[c] = bound[c] if c in bound else self._unknowns.new(key, cause, size)
            return inside

        bound, tied, unsolved = dict(shared), dict[Operand, Cause](), []
        for component, wanted in zip(store.index, index, strict=False):
            inside = run(bound, tied)
            zero = self._form(component, inside) - wanted
            mentioned = self._listings[at.step].behind([component])
            free = [c for c in counts if c in mentioned and c not in bound and c not in tied]
            named = {v: c for c in free for v in values_in(inside.counters[c])}
            # With strides, as in `2 * t + k`, no counter says where the others are.
            if all(solved(zero, [value]) for value in named) and (found := solved(zero, named)):
                bound.update((named[value], form) for value, form in found.items())
            else:
                tied.update(dict.fromkeys(free, self._unknowns.cause(zero)))
                unsolved += [] if zero == 0 else [(component, wanted)]
        inside = run(bound, tied)
        zeros = (self._form(component, inside) - wanted for component, wanted in unsolved)
        given = at.given._replace(zeros=(*at.given.zeros, *zeros))
        return functools.reduce(self._assuming, place.arms, replace(inside, given=given))

    def _assuming(self, at: _Run, arm: tuple[Operand, bool]) -> _Run:
        (condition, holds), given = arm, at.given
        test = self._listings[at.step].definitions.get(condition)
        if not isinstance(test, Compute):
            return at
        if test.primitive is (p.AND if holds else p.OR):
            return functools.reduce(self._assuming, ((a, holds) for a in test.arguments), at)
        if test.arguments[0].dtype is int64:
            gap = self._form(test.arguments[-1], at) - self._form(test.arguments[0], at)
            if test.primitive is (p.EQUAL if holds else p.NOT_EQUAL):
                given = given._replace(zeros=(*given.zeros, gap))
            elif test.primitive in (p.LESS, p.LESS_EQUAL) and self._has_loops(gap):
                gap -= int(test.primitive is p.LESS)
                given = given._replace(bounds=(*given.bounds, gap if holds else -gap - 1))
        return replace(at, given=given)

    def _has_loops(self, form: Dim) -> bool:
        return any(self._unknowns.cause(dims.of(v)) is Cause.LOOP for v in values_in(form))

    def _written(self, store: Store, at: _Run) -> Ways:
        listing = self._listings[at.step]
        place = listing.places[store]
        deciding = [*(condition for condition, _ in place.arms), *(s.count for s in place.loops)]
        return self._read([store.value, *deciding], at)

    def _read(self, operands: Iterable[Operand], at: _Run) -> Ways:
        return _together(self._parts(operands, at))

    def _parts(self, operands: Iterable[Operand], at: _Run) -> Iterator[Ways]:
        listing = self._listings[at.step]
        for s in map(listing.definitions.get, listing.behind(operands, past_choices=False)):
            if isinstance(s, Load) or (s is not None and s.primitive is p.WHERE):
                key = at.step, s, at.given, *at.counters.items()
                if key not in self._known:
                    self._known[key] = (
                        self._loaded(s, at) if isinstance(s, Load) else self._chosen(s, at)
                    )
                yield self._known[key]

    def _chosen(self, choice: Compute, at: _Run) -> Ways:
        condition, then, otherwise = choice.arguments
        arms = (
            self._read([arm], self._assuming(at, (condition, holds)))
            for arm, holds in ((then, True), (otherwise, False))
        )
        return _together([self._read([condition], at), frozenset[int]().union(*arms)])

    def _loaded(self, load: Load, at: _Run) -> Ways:
        listing, index = self._listings[at.step], tuple(self._form(i, at) for i in load.index)
        if load.buffer.role is Role.INPUT:
            source = self._steps[at.step].inputs[listing.program.inputs.index(load.buffer)]
            ways = self.of(source, index, at.given)
        elif load.buffer.role is not Role.LOCAL:
            raise TooIntricate
        elif at.through and self._is_own(load, at.through[-1]):
            return frozenset()
        else:
            ways = self._stored(listing.stores[load.buffer], index, at, load)
        return ways or self._read(load.index, at)  # as in a table that the argument indexes

    @staticmethod
    def _is_own(load: Load, store: Store) -> bool:
        """What an update builds on has been counted beside it."""
        return (load.buffer, load.index) == (store.buffer, store.index)

    def _form(self, operand: Operand, at: _Run) -> Dim:
        if isinstance(operand, Const):
            return int(operand.value)
        if isinstance(operand, Poly):
            return dims.substitute(operand, self._sizes[at.step])
        if operand in at.counters:
            return at.counters[operand]
        if operand not in at.forms:
            s = self._listings[at.step].definitions[operand]
            at.forms[operand] = self._computed(s, at)
        return at.forms[operand]

    def _computed(self, s: Compute | Load, at: _Run) -> Dim:
        if isinstance(s, Compute) and all(argument.dtype is int64 for argument in s.arguments):
            return self._unknowns.compute(s.primitive, [self._form(a, at) for a in s.arguments])
        return self._unknowns.new((at.step, s, *at.counters.items()), Cause.DATA)
