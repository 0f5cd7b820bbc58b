"""Fetches the next worker's row during the costliest of the loops that walk this worker's.

A softmax or a normalisation otherwise waits for memory in its first loop, and leaves it idle later.
"""

from __future__ import annotations

from dataclasses import replace

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import Buffer, Compute, Kernel, Load, Loop, Role, Statement
from ovl_tf.targets.cpu.vectorize import Region

_SHORTEST_ROW, _LONGEST_ROW = 1 << 8, 1 << 16


def fetching_next_rows(kernel: Kernel, regions: dict[Loop, Region]) -> dict[Loop, Region]:
    """For the vectorised loops of a scalar worker."""
    loops = [s for s in kernel.body if isinstance(s, Loop) and s in regions]
    if len(loops) < 2 or not kernel.position:
        return regions
    forms, costliest = Forms(kernel.body), max(loops, key=_arithmetic_in)
    region = regions[costliest]
    found: dict[Buffer, tuple[Statement, Dim]] = {}
    for s in costliest.body:
        if isinstance(s, Load) and s.buffer.role is Role.INPUT:
            jump, _ = dims.split(forms.of(s.index[0]), kernel.position[-1]) or (0, 0)
            is_row = not values_in(jump) and _SHORTEST_ROW <= dims.typical(jump) <= _LONGEST_ROW
            if is_row and region.lanes.stride(s.index[0]) == 1:
                found.setdefault(s.buffer, (s, jump))
    return {**regions, costliest: replace(region, ahead={**dict(found.values()), **region.ahead})}


def _arithmetic_in(loop: Loop) -> int:
    return sum(s.primitive.cost for s in loop.body if isinstance(s, Compute))
