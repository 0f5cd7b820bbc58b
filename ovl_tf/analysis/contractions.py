"""Finds the reductions whose operands each ignore some axis, as those of a matrix product do."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.reductions import Listing, Reduction
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import Kernel, Load, Value, has_loop

# With fewer rows, columns or terms than this, copying the operands costs more than it saves.
_FEWEST = 8
_LEAST_WORK = 1 << 12


class Contraction(NamedTuple):
    """No operand depends both on a row and on a column. Any other axis is a batch."""

    reduction: Reduction
    rows: list[Value]
    columns: list[Value]


def contractions_in(
    kernel: Kernel, with_windows: bool = False
) -> tuple[Listing | None, list[Contraction]]:
    """In the order of their loops.

    A sum over a sliding window may have no rows or columns. It cannot be blocked, but its gradient
    is best derived as a contraction's is.
    """
    if not has_loop(kernel.body):
        return None, []
    listing, found = Listing(kernel), []
    for reduction in listing.reductions():
        if contraction := _contraction(listing, reduction):
            found.append(contraction)
        elif with_windows and _slides(listing, reduction):
            found.append(Contraction(reduction, [], []))
    return listing, found[::-1]


def repeated_along(listing: Listing, reduction: Reduction) -> list[Value]:
    """The axes along which its result does not change, if it pays to compute that just once."""
    used = listing.counters(*reduction.operands)
    ignored = [k for k in (*listing.kernel.position, *reduction.kept) if k not in used]
    copies, terms = listing.size(ignored), listing.size(reduction.summed)
    return ignored if min(copies, terms) >= _FEWEST else []


def _slides(listing: Listing, reduction: Reduction) -> bool:
    """Whether it is a sum that reads `x[i + k]` or the like, for a worker `i` and a term `k`."""
    loads = [s for s in listing.behind([reduction.term]) if isinstance(s, Load)]
    if reduction.primitive is not p.ADD or listing.size(reduction.summed) < _FEWEST:
        return False
    forms, position = Forms(listing.kernel.body), listing.kernel.position
    used = [set(values_in(forms.of(component))) for load in loads for component in load.index]
    return all(each <= listing.counts.keys() for each in used) and any(
        not each.isdisjoint(position) and not each.isdisjoint(reduction.summed) for each in used
    )


def _contraction(listing: Listing, reduction: Reduction) -> Contraction | None:
    size = listing.size
    summed = set(reduction.summed)
    loads = (s for s in listing.behind(reduction.operands) if isinstance(s, Load))
    reads = [used for load in loads if (used := listing.counters(load.result)) & summed]
    groups: dict[frozenset[int], list[Value]] = defaultdict(list)
    for axis in (*listing.kernel.position, *reduction.kept):
        groups[frozenset(k for k, used in enumerate(reads) if axis in used)].append(axis)
    groups.pop(frozenset(), None)
    pairs = [(groups[a], groups[b]) for a in groups for b in groups if a.isdisjoint(b)]
    if not pairs:
        return None
    rows, columns = max(pairs, key=lambda pair: size(pair[0]) * size(pair[1]))
    sizes = size(rows), size(columns), size(summed)
    is_worth_it = min(sizes) >= _FEWEST and sizes[0] * sizes[1] * sizes[2] >= _LEAST_WORK
    return Contraction(reduction, rows, columns) if is_worth_it else None
