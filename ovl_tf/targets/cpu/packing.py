"""Copies what a worker reads again and again into a local tensor, whose lanes lie side by side.

Each worker's own row is far from its neighbour's, so a vector of them loads one lane at a time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.cost import trip_count
from ovl_tf.analysis.uniformity import Lanes
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Block,
    Buffer,
    Const,
    Kernel,
    Load,
    Loop,
    Operand,
    Role,
    Statement,
    dim_operand,
    operand_dim,
)
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.terms import all_in_range, emit_form, repeat, when

_FEWEST_READS = 3
_LONGEST_ROW = 1 << 12


def pack_rows(kernel: Kernel) -> Kernel:
    """For lanes along the grid's last axis."""
    lanes, forms = Lanes(kernel.body, kernel.position[-1]), Forms(kernel.body)
    builder = Builder()
    rows: dict[tuple[Buffer, Dim], Buffer] = {}
    packed: dict[Statement, Statement] = {}
    with builder.block() as filling:
        for load, loops in _loads_in_loops(kernel.body, ()):
            form = forms.of(load.index[0])
            along = _reread_along(form, loops, kernel)
            if along is not None and lanes.stride(load.index[0]) not in (0, 1, -1):
                if (load.buffer, form) not in rows:
                    rows[load.buffer, form] = _fill(builder, kernel, load.buffer, form, along)
                packed[load] = replace(load, buffer=rows[load.buffer, form], index=(along.index,))
    return replace(kernel, body=(*filling, *_replaced(kernel.body, packed))) if rows else kernel


def _loads_in_loops(
    block: Block, loops: tuple[Loop, ...]
) -> Iterator[tuple[Load, tuple[Loop, ...]]]:
    for statement in block:
        if isinstance(statement, Loop):
            yield from _loads_in_loops(statement.body, (*loops, statement))
        elif isinstance(statement, Load) and statement.buffer.role is Role.INPUT:
            yield statement, loops


def _reread_along(form: Dim, loops: tuple[Loop, ...], kernel: Kernel) -> Loop | None:
    """The one loop that walks the row, if others repeat that walk."""
    used = set(values_in(form)) - set(kernel.position)
    along = next((loop for loop in loops if used == {loop.index}), None)
    length = None if along is None or along.running else operand_dim(along.count)
    if length is None or not 0 < dims.typical(length) <= _LONGEST_ROW:
        return None
    reads = dims.product(trip_count(loop) for loop in loops if loop is not along)
    return along if dims.typical(reads) >= _FEWEST_READS else None


def _fill(builder: Builder, kernel: Kernel, source: Buffer, form: Dim, along: Loop) -> Buffer:
    length = dims.maximum(trip_count(along), 0)
    row = Buffer(f"{source.name}_row", source.dtype.computed, (length,), Role.LOCAL)
    builder.allocate(row, Const(0, row.dtype))
    with repeat(builder, dim_operand(length), along.index.name) as index:
        values: dict[Operand, Operand] = {component: component for component in kernel.position}
        offset = (emit_form(builder, form, {**values, along.index: index}),)
        # The load now comes before whatever showed it to be in range.
        with when(builder, all_in_range(builder, offset, source.shape)):
            builder.store(row, (index,), builder.load(source, offset))
    return row


def _replaced(block: Block, packed: dict[Statement, Statement]) -> Block:
    return tuple(
        replace(s, body=_replaced(s.body, packed)) if isinstance(s, Loop) else packed.get(s, s)
        for s in block
    )
