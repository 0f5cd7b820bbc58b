"""Finds the accesses that a GPU thread can make 16 bytes at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from ovl_tf.analysis.affine import Forms
from ovl_tf.analysis.uniformity import Lanes
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim, Monomial
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    If,
    Load,
    Loop,
    Role,
    Store,
    Value,
    blocks,
    walk,
)

_ACCESS_BYTES = 16
_MAX_UNROLLED_STATEMENTS = 2048


@dataclass(frozen=True, eq=False)
class Wide:
    """A block that one thread runs for `width` consecutive values of `index`, its lanes."""

    index: Value
    width: int
    lanes: Lanes
    accesses: tuple[Load | Store, ...]  # each is one instruction for all lanes
    multiples: tuple[Dim, ...]  # their offsets are aligned if these are multiples of `width`


def widen(
    body: Block, index: Value, count: Dim | None, forms: Forms, carried: tuple[Buffer, ...] = ()
) -> Wide | None:
    """`count`, if given, is how far `index` runs, and no lanes may be left over."""
    statements = list(walk(body))
    if any(isinstance(s, Allocate) and s.buffer.shape for s in statements):
        return None
    lanes = Lanes(body, index, carried)
    contiguous = list(_contiguous(body, lanes))
    width = _ACCESS_BYTES // max((a.buffer.dtype.size for a in contiguous), default=_ACCESS_BYTES)
    while width > 1 and width * len(statements) > _MAX_UNROLLED_STATEMENTS:
        width //= 2
    if width == 1 or (count is not None and not _may_divide(width, count)):
        return None
    accesses, multiples = [], [] if count is None else [count]
    for access in contiguous:
        factors = _factors(forms.of(access.index[0]), index)
        if all(_may_divide(width, factor) for factor in factors):
            accesses.append(access)
            multiples += factors
    unsure = (dim for dim in multiples if any(k % width for _, k in dims.terms(dim)))
    if not accesses:
        return None
    return Wide(index, width, lanes, tuple(accesses), tuple(dict.fromkeys(unsure)))


def _contiguous(block: Block, lanes: Lanes) -> Iterator[Load | Store]:
    """The accesses that every lane makes, each to the element after its neighbour's."""
    for statement in block:
        if isinstance(statement, (If, Loop)) and not lanes.is_masked(statement):
            for inner in blocks(statement):
                yield from _contiguous(inner, lanes)
        elif (
            isinstance(statement, (Load, Store))
            and statement.buffer.role is not Role.LOCAL
            and lanes.stride(statement.index[0]) == 1
            and not (isinstance(statement, Store) and statement.accumulate)
        ):
            yield statement


def _factors(offset: Dim, index: Value) -> list[Dim]:
    """What multiplies each value in `offset`, apart from `index`, which is aligned itself."""
    groups: dict[Monomial, list[tuple[Monomial, int]]] = defaultdict(list)
    for monomial, factor in dims.terms(offset):
        if index not in monomial:
            values = tuple(atom for atom in monomial if isinstance(atom, Value))
            groups[values].append((tuple(a for a in monomial if a not in values), factor))
    return [dims.from_terms(terms) for terms in groups.values()]


def _may_divide(width: int, dim: Dim) -> bool:
    """Whether `dim` is a multiple of `width`, at least when all sizes are."""
    return all(monomial or factor % width == 0 for monomial, factor in dims.terms(dim))
