"""Estimates how much a worker does."""

from __future__ import annotations

from collections.abc import Iterator

from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    ENDLESS,
    Allocate,
    Block,
    Compute,
    Const,
    If,
    Load,
    Loop,
    Statement,
    Store,
    Value,
    blocks,
    operand_dim,
)
from ovl_tf.ir.types import int64

_UNKNOWN_ITERATIONS = 32

SELDOM = Const(ENDLESS.value, int64)  # ENDLESS, for a loop that few workers enter


class Bounded(Value):
    """A loop's count that is at most, and nearly always, a known number."""

    __slots__ = ("most",)

    def __init__(self, most: int) -> None:
        super().__init__(int64, "count")
        self.most = most


def trip_count(loop: Loop, guess: int = _UNKNOWN_ITERATIONS) -> Dim:
    """The loop's count, or a guess where data decide it."""
    if isinstance(loop.count, Bounded):
        return loop.count.most
    if loop.count is SELDOM:
        return 1
    count = operand_dim(loop.count) if loop.running is None else None
    return guess if count is None else count


def extent(dim: Dim) -> int:
    return min(max(dims.typical(dim), 1), 1 << 20)


def repeats(block: Block, times: int = 1) -> Iterator[tuple[Statement, int]]:
    """Every statement, with roughly how often it runs."""
    for statement in block:
        inner = times * (extent(trip_count(statement)) if isinstance(statement, Loop) else 1)
        yield statement, inner
        for arm in blocks(statement):
            yield from repeats(arm, inner)


def title_of(index: Value, otherwise: str) -> str:
    """How a note names a loop or an axis."""
    return f"`{index.name}`" if index.name else otherwise


def work_per_worker(block: Block) -> Dim:
    """Scalar instructions, roughly: what decides how many threads a launch is worth."""
    total: Dim = 0
    for statement in block:
        if isinstance(statement, Loop):
            total += work_per_worker(statement.body) * trip_count(statement)
        elif isinstance(statement, If):
            total += 1 + work_per_worker(statement.then) + work_per_worker(statement.otherwise)
        elif isinstance(statement, Allocate):
            total += dims.product(statement.buffer.shape)
        elif isinstance(statement, (Load, Store)):
            total += 0 if statement.buffer.is_variable else 4
        else:
            total += statement.primitive.cost if isinstance(statement, Compute) else 1
    return total
