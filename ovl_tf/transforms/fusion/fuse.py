"""Chooses the steps of a graph that become one op."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from ovl_tf.ir.graph import Argument, Composite, Graph, Literal, Result, Rule, Source, Step
from ovl_tf.ir.nodes import Program
from ovl_tf.transforms.fusion.inverse import Apart, Reason
from ovl_tf.transforms.fusion.merge import Piece, merge

_MAX_MEMBERS = 64


class Fused(NamedTuple):
    graph: Graph
    notes: Sequence[Sequence[str]]  # for each step: what it is made of, and what stayed out
    refusals: Sequence[Sequence[Reason]] = ()  # for each step, if fusion was tried


@dataclass(eq=False)
class _Group:
    members: tuple[int, ...]  # step numbers
    piece: Piece
    refusals: dict[_Group, Apart]  # by producer


def fuse(graph: Graph, opt_level: int, exposed: bool = False) -> Fused:
    """If the results are `exposed` to a framework's gradients, what reads one reads its tensor."""
    if opt_level < 3 or len(graph.steps) < 2:
        note = "not fused with what it reads: opt_level is below 3"
        chained = (any(isinstance(s, Result) for s in step.inputs) for step in graph.steps)
        return Fused(graph, [[note] if is_chained else [] for is_chained in chained])
    # Literals are told apart by identity, so they are numbered to let equal graphs share a plan.
    literals: dict[Source, int] = {}

    def label(source: Source) -> Hashable:
        return literals.setdefault(source, len(literals)) if isinstance(source, Literal) else source

    wiring = tuple((step.program, tuple(map(label, step.inputs))) for step in graph.steps)
    groups = _plan(wiring, frozenset(s for s in graph.outputs if isinstance(s, Result)), exposed)
    old: dict[Hashable, Source] = {number: source for source, number in literals.items()}
    new: dict[Hashable, Source] = dict(old)
    steps = []
    for group in groups:
        program, inputs, outputs = group.piece
        rule = graph.steps[group.members[0]].rule
        if len(group.members) > 1:
            sources = [old.get(item, cast(Source, item)) for item in inputs]
            rule = functools.cache(functools.partial(_rule, graph, group, sources))
        steps.append(
            Step(program, tuple(new.get(item, cast(Source, item)) for item in inputs), rule)
        )
        new.update((item, Result(len(steps) - 1, k)) for k, item in enumerate(outputs))
    results = tuple(None if s is None else new.get(s, s) for s in graph.outputs)
    notes = [_notes(graph, group) for group in groups]
    refusals = [[each.reason for each in group.refusals.values()] for group in groups]
    return Fused(Graph(tuple(steps), results), notes, refusals)


def _rule(graph: Graph, group: _Group, inputs: Sequence[Source]) -> Rule | None:
    """A fused op's gradient is derived like any other, unless a member has its own."""
    if all(graph.steps[member].rule() is None for member in group.members):
        return None
    inside: dict[Hashable, Source] = {source: Argument(k) for k, source in enumerate(inputs)}
    steps = []
    for member in group.members:
        step = graph.steps[member]
        steps.append(step._replace(inputs=tuple(inside[source] for source in step.inputs)))
        for k in range(len(step.program.outputs)):
            inside[Result(member, k)] = Result(len(steps) - 1, k)
    return Composite(Graph(tuple(steps), tuple(inside[item] for item in group.piece.outputs)))


def _notes(graph: Graph, group: _Group) -> list[str]:
    names = ", ".join(graph.steps[member].program.name for member in group.members)
    notes = [f"fused from {names}"] if len(group.members) > 1 else []
    refusals = group.refusals.items()
    return notes + [f"not fused with {other.piece.program.name}: {why}" for other, why in refusals]


_Wiring = tuple[tuple[Program, tuple[Hashable, ...]], ...]


@functools.lru_cache(maxsize=256)
def _plan(wiring: _Wiring, results: frozenset[Result], exposed: bool) -> list[_Group]:
    return _Planner(wiring, results, exposed).groups()


class _Planner:
    """Works back from the results, drawing producers into their consumers."""

    def __init__(self, wiring: _Wiring, results: frozenset[Result], exposed: bool) -> None:
        self._names = [program.name for program, _ in wiring]
        self._results = results
        self._exposed = {
            r for r in results if exposed and wiring[r.step][0].outputs[r.output].dtype.is_float
        }
        self._makers: dict[Hashable, _Group] = {}
        self._readers: dict[Hashable, set[_Group]] = {}
        self._live: dict[_Group, None] = {}
        self._once_refused: set[_Group] = set()  # these are tried last, and alone
        for number, (program, inputs) in enumerate(wiring):
            outputs = tuple(Result(number, k) for k in range(len(program.outputs)))
            self._add(_Group((number,), Piece(program, inputs, outputs), {}))

    def _add(self, group: _Group) -> None:
        self._live[group] = None
        self._makers.update(dict.fromkeys(group.piece.outputs, group))
        for label in group.piece.inputs:
            self._readers.setdefault(label, set()).add(group)

    def _remove(self, group: _Group) -> None:
        del self._live[group]
        for label in group.piece.inputs:
            self._readers[label].discard(group)

    def _producers(self, group: _Group) -> list[_Group]:
        """Latest first."""
        found = {self._makers[label] for label in group.piece.inputs if label in self._makers}
        return sorted(found, key=_last_step, reverse=True)

    def groups(self) -> list[_Group]:
        """In an order in which they can run."""
        before = 0
        while before != len(self._live):
            before = len(self._live)
            for group in sorted(self._live, key=_last_step, reverse=True):
                if group in self._live:
                    self._grow(group)
        ordered: dict[_Group, None] = {}
        pending = sorted(self._live, key=_last_step, reverse=True)
        while pending:
            waiting = [other for other in self._producers(pending[-1]) if other not in ordered]
            if waiting:
                pending += waiting
            else:
                ordered[pending.pop()] = None
        return list(ordered)

    def _grow(self, group: _Group) -> None:
        """A merge copies the whole group, so each success is followed by one of twice as many."""
        count = 1
        while True:
            drawn = self._next_members(group, count) if count > 1 else []
            count = max(len(drawn) - 1, 1)
            try:
                group = self._merge(drawn) if count > 1 else self._with_one_more(group)
            except Apart:
                if count == 1:
                    return
                count //= 2
            else:
                count *= 2

    def _with_one_more(self, consumer: _Group) -> _Group:
        producers, known = self._producers(consumer), consumer.refusals
        consumer.refusals = {other: known[other] for other in producers if other in known}
        untried = (other for other in producers if other not in known)
        for producer in sorted(untried, key=self._once_refused.__contains__):
            try:
                if self._has_detour(producer, {consumer}):
                    raise Apart(Reason.DETOUR)
                return self._merge([producer, consumer])
            except Apart as refusal:
                # The plan is cached, and a traceback would keep its callers' tensors alive.
                consumer.refusals[producer] = Apart(refusal.reason, *refusal.details)
                self._once_refused.add(producer)
        raise Apart(Reason.NO_PRODUCER)

    def _next_members(self, consumer: _Group, count: int) -> list[_Group]:
        """Up to `count` producers and producers' producers, and then the consumer."""
        drawn, room = {consumer: None}, _MAX_MEMBERS - len(consumer.members)
        candidates = set(self._producers(consumer))
        while candidates and len(drawn) <= count:
            producer = max(candidates, key=_last_step)
            candidates.remove(producer)
            is_likely = len(producer.members) <= room and producer not in self._once_refused
            if is_likely and not self._has_detour(producer, drawn):
                drawn[producer], room = None, room - len(producer.members)
                candidates.update(self._producers(producer))
        return list(reversed(drawn))

    def _merge(self, groups: Sequence[_Group]) -> _Group:
        """Replaces the groups, which are in order, by one. Raises Apart."""
        members = tuple(sorted(member for group in groups for member in group.members))
        if len(members) > _MAX_MEMBERS:
            raise Apart(Reason.TOO_LARGE)
        inside = set(groups)
        read = (label for group in groups for label in group.piece.inputs if label in self._exposed)
        if any(self._makers[label] in inside for label in read):
            raise Apart(Reason.EXPOSED)
        needed = {
            label
            for group in groups
            for label in group.piece.outputs
            if label in self._results or not inside.issuperset(self._readers.get(label, ()))
        }
        name = "+".join(dict.fromkeys(self._names[member] for member in members))
        merged = _Group(members, merge([group.piece for group in groups], needed, name), {})
        for group in groups:
            self._remove(group)
        self._add(merged)
        return merged

    def _has_detour(self, producer: _Group, consumers: Collection[_Group]) -> bool:
        def readers(group: _Group) -> set[_Group]:
            return {r for label in group.piece.outputs for r in self._readers.get(label, ())}

        pending = [reader for reader in readers(producer) if reader not in consumers]
        seen = set(pending)
        while pending and pending[-1] not in consumers:
            found = readers(pending.pop()) - seen
            seen |= found
            pending += found
        return bool(pending)


def _last_step(group: _Group) -> int:
    return group.members[-1]
