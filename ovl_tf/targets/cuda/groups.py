"""Chooses the loops that a warp or a block shares out, when a group of threads runs each worker."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import NamedTuple

from ovl_tf.analysis.affine import Forms
from ovl_tf.analysis.cost import extent, trip_count
from ovl_tf.analysis.dependence import Accumulator, Dependent, unordered_accumulators_of
from ovl_tf.analysis.uniformity import Lanes
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Block,
    Buffer,
    Compute,
    If,
    Load,
    Loop,
    Role,
    Statement,
    Store,
    blocks,
)

WARP = 32
_UNKNOWN_ITERATIONS = 64
_ACCESS_COST = 4
_MAX_WASTE = 8  # a scattered access uses 4 bytes of the 32 that memory delivers
_REDUCTION_COST = 12


class Sharing(NamedTuple):
    loops: dict[Loop, dict[Buffer, Accumulator]]
    cost: float  # for each thread of a warp
    obstacles: dict[Loop, str]  # why a long loop cannot be shared


def thread_cost(block: Block, neighbours: Lanes | None, shared: Container[Loop] = ()) -> float:
    """One thread's instructions, roughly, given how the threads beside it differ."""
    total = 0.0
    for statement in block:
        inner = sum(thread_cost(arm, neighbours, shared) for arm in blocks(statement))
        repeats = _typical_iterations(statement) if isinstance(statement, Loop) else 1
        if statement in shared:
            repeats = math.ceil(repeats / WARP)
        total += repeats * (inner + _own_cost(statement, neighbours))
    return total


def gpu_iterations(loop: Loop) -> Dim:
    """The plan and the launch must guess alike where data decide a count."""
    return trip_count(loop, _UNKNOWN_ITERATIONS)


def _typical_iterations(loop: Loop) -> int:
    return extent(gpu_iterations(loop))


def _own_cost(statement: Statement, neighbours: Lanes | None) -> float:
    if isinstance(statement, Compute):
        return statement.primitive.cost
    if not isinstance(statement, (Load, Store)):
        return 1
    if statement.buffer.role is Role.LOCAL:
        return len(statement.index)
    stride = neighbours.stride(statement.index[0]) if neighbours else 0
    waste = min(max(abs(stride), 1), _MAX_WASTE) if isinstance(stride, int) else _MAX_WASTE
    # Squared, since memory and not arithmetic is what most kernels wait for.
    return _ACCESS_COST * waste**2


def share_loops(block: Block, forms: Forms) -> Sharing:
    """Outside the shared loops, all of a group's threads do the same."""
    found = Sharing({}, 0, {})
    total = 0.0
    for statement in block:
        if isinstance(statement, Loop):
            parts = [_share_loop(statement, forms)]
        elif isinstance(statement, If):
            parts = [share_loops(arm, forms) for arm in blocks(statement)]
        else:
            parts = [Sharing({}, _own_cost(statement, None), {})]
        for part in parts:
            found.loops.update(part.loops)
            found.obstacles.update(part.obstacles)
            total += part.cost
    return found._replace(cost=total)


def _share_loop(loop: Loop, forms: Forms) -> Sharing:
    iterations, inner = _typical_iterations(loop), share_loops(loop.body, forms)
    serial = inner._replace(cost=iterations * (1 + inner.cost))
    if iterations < WARP:
        return serial
    try:
        accumulators = unordered_accumulators_of(loop, forms)
    except Dependent as reason:
        serial.obstacles[loop] = str(reason)
        return serial
    each = 1 + thread_cost(loop.body, Lanes(loop.body, loop.index, tuple(accumulators)))
    cost = math.ceil(iterations / WARP) * each + _REDUCTION_COST * len(accumulators)
    # Even scattered accesses beat idle threads, so cost only chooses between nested loops.
    return serial if inner.loops and serial.cost < cost else Sharing({loop: accumulators}, cost, {})
