"""Finds the flat buffers that are written in full, and so need not be filled first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Call, Dim, Symbol
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    Compute,
    If,
    Kernel,
    Load,
    Loop,
    Operand,
    Program,
    Role,
    Statement,
    Store,
    Value,
    blocks,
    operand_dim,
    walk,
)

_ZEROED = (Role.OUTPUT, Role.SCRATCH)


class _Lattice(NamedTuple):
    """The offsets `start + sum(k * stride)`, for each k below its stride's count.

    Two sides of a branch only make up for each other if each counter moves both alike, so `y[i, j]`
    and `y[j, i]` are different lattices.
    """

    start: Dim
    steps: tuple[tuple[Dim, Dim], ...]  # each counter's stride and count, outermost first


# Consecutive offsets: their start, their length, and the steps that repeat them.
_Run = tuple[Dim, Dim, frozenset[tuple[Dim, Dim]]]


def buffers_to_zero(program: Program) -> list[Buffer]:
    covered: dict[Buffer, bool] = {}  # decided by the first kernel that touches the buffer
    for kernel in program.kernels:
        forms = Forms(kernel.body)
        accesses = [s for s in walk(kernel.body) if isinstance(s, (Load, Store))]
        summed = {s.buffer for s in accesses if isinstance(s, Store) and s.accumulate}
        found: dict[Dim, set[tuple[Buffer, _Lattice]]] = {}
        for buffer in {s.buffer for s in accesses if s.buffer.role in _ZEROED} - covered.keys():
            size = dims.product(buffer.shape)
            view = _NotEmpty(size, forms)
            if size not in found:
                counts = dict(zip(kernel.position, map(view.dim, kernel.grid), strict=True))
                found[size] = _sure_stores(kernel.body, counts, view)
            lattices = [lattice for target, lattice in found[size] if target is buffer]
            covered[buffer] = buffer not in summed and _fills(lattices, view.dim(size))
    written = (*program.outputs, *program.scratch)
    return [buffer for buffer in written if not covered.get(buffer)]


def overwritten_locals(kernel: Kernel) -> set[Buffer]:
    """The local tensors that the first statement to touch them writes in full, without reading."""
    forms, overwritten = Forms(kernel.body), set()
    for statement, buffers in _first_writers(kernel.body):
        found: dict[Dim, set[tuple[Buffer, _Lattice]]] = {}
        for buffer in buffers:
            size = dims.product(buffer.shape)
            view = _NotEmpty(size, forms)
            if size not in found:
                found[size] = _sure_stores((statement,), {}, view)
            lattices = [lattice for target, lattice in found[size] if target is buffer]
            if _fills(lattices, view.dim(size)):
                overwritten.add(buffer)
    return overwritten


def _first_writers(block: Block) -> Iterator[tuple[Statement, set[Buffer]]]:
    """Each statement that is the first to touch some local tensors, with those it only stores."""
    untouched: set[Buffer] = set()
    for statement in block:
        for inner in blocks(statement):
            yield from _first_writers(inner)
        if isinstance(statement, Allocate) and statement.buffer.shape:
            untouched.add(statement.buffer)
        elif untouched:
            accesses = [s for s in walk((statement,)) if isinstance(s, (Load, Store))]
            touched = untouched & {s.buffer for s in accesses}
            untouched -= touched
            read = {s.buffer for s in accesses if isinstance(s, Load) or s.accumulate}
            if touched - read:
                yield statement, touched - read


class _NotEmpty:
    """Sizes as they are where a buffer has elements: each of its factors is one plus a symbol."""

    def __init__(self, size: Dim, forms: Forms) -> None:
        shared = [set(monomial) for monomial, _ in dims.terms(size)] or [set()]
        factors = (atom for atom in set.intersection(*shared) if isinstance(atom, Symbol))
        self._shifted, self._forms = {atom: dims.of(atom) + 1 for atom in factors}, forms

    def dim(self, dim: Dim) -> Dim:
        return dims.substitute(dim, self._shifted)

    def form(self, operand: Operand) -> Dim:
        return self.dim(self._forms.of(operand))


def _sure_stores(
    block: Block, counts: Mapping[Value, Dim], view: _NotEmpty
) -> set[tuple[Buffer, _Lattice]]:
    found = set()
    limits: dict[Operand, dict[Value, Dim]] = {}  # by the condition that a counter is below one
    for s in block:
        if isinstance(s, Store) and s.index:
            offsets = _lattice_of(view.form(s.index[0]), counts)
            if offsets is not None:
                found.add((s.buffer, offsets))
        elif isinstance(s, Compute) and s.primitive in (p.LESS, p.IN_RANGE):
            counter, limit = s.arguments[0], _count(s.arguments[1], view)
            if (
                isinstance(counter, Value)
                and counter in counts
                and limit is not None
                and _is_at_most(limit, counts[counter])
            ):
                limits[s.result] = {counter: limit}
        elif isinstance(s, Compute) and s.primitive is p.AND and limits.keys() >= {*s.arguments}:
            first, second = (limits[argument] for argument in s.arguments)
            if first.keys().isdisjoint(second):
                limits[s.result] = first | second
        elif isinstance(s, If) and s.condition in limits and not s.otherwise:
            found |= _sure_stores(s.then, {**counts, **limits[s.condition]}, view)
        elif isinstance(s, If):
            found |= _sure_stores(s.then, counts, view) & _sure_stores(s.otherwise, counts, view)
        elif isinstance(s, Loop) and s.running is None:
            count = _count(s.count, view)
            if count is not None:
                found |= _sure_stores(s.body, {**counts, s.index: count}, view)
    return found


def _count(operand: Operand, view: _NotEmpty) -> Dim | None:
    count = None if operand_dim(operand) is None else view.form(operand)
    return count if count is not None and dims.is_nonnegative(count) else None


def _is_at_most(lesser: Dim, greater: Dim) -> bool:
    for atom in dims.atoms(greater):
        if isinstance(atom, Call) and atom.function == "maximum" and greater == dims.of(atom):
            return _is_at_most(lesser, atom.left) or _is_at_most(lesser, atom.right)
    return dims.is_nonnegative(greater - lesser)


def _lattice_of(offset: Dim, counts: Mapping[Value, Dim]) -> _Lattice | None:
    steps = []
    for counter, count in counts.items():
        stride, offset = dims.split(offset, counter) or (None, 0)
        if stride is None or values_in(stride):
            return None
        steps.append((stride, count))
    return None if values_in(offset) else _Lattice(offset, tuple(steps))


def _as_run(lattice: _Lattice) -> _Run | None:
    """With steps that go upwards, unless some counter could mean no offset at all."""
    start, steps = lattice.start, []
    for stride, count in lattice.steps:
        if stride == 0 or count == 1:
            if not dims.is_nonnegative(count - 1):
                return None
        elif dims.is_nonnegative(stride):
            steps.append((stride, count))
        else:
            start += stride * (count - 1)
            steps.append((-stride, count))
    return (start, 1, frozenset(steps)) if len(set(steps)) == len(steps) else None


def _fills(lattices: list[_Lattice], size: Dim) -> bool:
    """Grows runs of consecutive offsets, by repeating a run or joining two, until one is all."""
    pending = list(filter(None, map(_as_run, lattices)))
    seen = set(pending)
    starting: dict[object, list[Dim]] = defaultdict(list)
    ending: dict[object, list[Dim]] = defaultdict(list)
    for _ in range(4096):
        if not pending:
            break
        start, length, steps = pending.pop()
        if start == 0 and length == size and not steps:
            return True
        starting[start, steps].append(length)
        ending[start + length, steps].append(length)
        grown = [(start, length * n, steps - {(k, n)}) for k, n in steps if k == length]
        grown += [(start, length + other, steps) for other in starting[start + length, steps]]
        grown += [(start - other, length + other, steps) for other in ending[start, steps]]
        pending += [run for run in grown if run not in seen]
        seen.update(grown)
    return False
