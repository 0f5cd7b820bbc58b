"""Finds the flat buffers that are written in full, and so need not be zeroed first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import Block, Buffer, If, Load, Loop, Program, Store, Value, operand_dim, walk
from ovl_tf.passes.affine import Forms, values_in


class Lattice(NamedTuple):
    """The offsets `start + sum(k * stride)`, for each k below its stride's count."""

    start: Dim
    steps: frozenset[tuple[Dim, Dim]]  # stride, count


def buffers_to_zero(program: Program) -> list[Buffer]:
    covered: dict[Buffer, bool] = {}  # decided by the first kernel that touches the buffer
    for kernel in program.kernels:
        counts = dict(zip(kernel.position, kernel.grid, strict=True))
        stores = _sure_stores(kernel.body, counts, Forms(kernel.body))
        accesses = [s for s in walk(kernel.body) if isinstance(s, (Load, Store))]
        summed = {s.buffer for s in accesses if isinstance(s, Store) and s.accumulate}
        for buffer in {s.buffer for s in accesses} - covered.keys():
            lattices = [lattice for target, lattice in stores if target is buffer]
            covered[buffer] = buffer not in summed and _fills(lattices, dims.product(buffer.shape))
    written = (*program.outputs, *program.scratch)
    return [buffer for buffer in written if buffer.alias_of is None and not covered.get(buffer)]


def _sure_stores(
    block: Block, counts: Mapping[Value, Dim], forms: Forms
) -> set[tuple[Buffer, Lattice]]:
    found = set()
    for statement in block:
        if isinstance(statement, Store) and statement.index:
            offsets = lattice_of(forms.of(statement.index[0]), counts)
            if offsets is not None:
                found.add((statement.buffer, offsets))
        elif isinstance(statement, If):
            then = _sure_stores(statement.then, counts, forms)
            found |= then & _sure_stores(statement.otherwise, counts, forms)
        elif isinstance(statement, Loop) and statement.running is None:
            count = operand_dim(statement.count)
            if count is not None and dims.is_nonnegative(count):
                found |= _sure_stores(statement.body, {**counts, statement.index: count}, forms)
    return found


def lattice_of(offset: Dim, counts: Mapping[Value, Dim]) -> Lattice | None:
    """The offsets reached as the counters run, unless some counter could make that none at all."""
    steps = []
    for counter, count in counts.items():
        stride, rest = dims.split(offset, counter) or (None, 0)
        if stride is None or values_in(stride):
            return None
        offset = rest
        if stride == 0 or count == 1:
            if not dims.is_nonnegative(count - 1):
                return None
        elif dims.is_nonnegative(stride):
            steps.append((stride, count))
        else:
            offset += stride * (count - 1)
            steps.append((-stride, count))
    is_plain = not values_in(offset) and len(set(steps)) == len(steps)
    return Lattice(offset, frozenset(steps)) if is_plain else None


def _fills(lattices: list[Lattice], size: Dim) -> bool:
    """Grows runs of consecutive offsets, by repeating a run or joining two, until one is all."""
    # Each entry is a run of some length, repeated by the steps that are left.
    pending: list[tuple[Dim, Dim, frozenset[tuple[Dim, Dim]]]]
    pending = [(lattice.start, 1, lattice.steps) for lattice in lattices]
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
