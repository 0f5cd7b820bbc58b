"""Runs workers in tiles where they read along one axis and write along another.

A tile's crossing loads are first copied to a local tensor, row by row, so that memory is only ever
walked in runs and the short jumps happen in the first-level cache.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import NamedTuple

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.cost import Bounded
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Buffer,
    Check,
    Compute,
    Const,
    Kernel,
    Load,
    Loop,
    Operand,
    Role,
    Store,
    Value,
    dim_operand,
    has_loop,
    walk,
)
from ovl_tf.ir.types import int64
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.simplify.dead_code import prune
from ovl_tf.transforms.terms import Term, emit_form, repeat

_SIDE = 64
_PADDING = 8  # keeps a staged tile's rows out of each other's cache sets
_SHORTEST_AXIS = 16
_FEWEST_WORKERS = 1 << 14
_MAX_STAGED = 4


class Tiled(NamedTuple):
    kernel: Kernel  # a worker for each tile
    loops: list[Loop]  # whose iterations are independent
    copies: set[Buffer]  # which are only read where they have been written


def with_stores_along_last_axis(kernel: Kernel) -> Kernel:
    """Scattered loads cost less than scattered stores."""
    forms = Forms(kernel.body)
    stores = (s for s in walk(kernel.body) if isinstance(s, Store))
    axes = {_dense_axis(s, kernel, forms) for s in stores if s.buffer.role is not Role.LOCAL}
    axis = axes.pop() if len(axes) == 1 else None
    if axis is None or not _is_plain(kernel) or dims.typical(kernel.grid[axis]) < _SHORTEST_AXIS:
        return kernel
    return kernel.with_axis_last(axis)


def tile(kernel: Kernel) -> Tiled | None:
    if not _is_plain(kernel) or dims.typical(dims.product(kernel.grid)) < _FEWEST_WORKERS:
        return None
    forms, last = Forms(kernel.body), len(kernel.grid) - 1
    crossing = {
        s: axis
        for s in walk(kernel.body)
        if isinstance(s, Load)
        and (axis := _dense_axis(s, kernel, forms)) not in (None, last)
        and kernel.position[last] in values_in(forms.of(s.index[0]))
    }
    if not crossing or dims.typical(kernel.grid[last]) < _SHORTEST_AXIS:
        return None
    across = next(iter(crossing.values()))
    assert across is not None
    # A load can only move up as far as the check that shows it to be in range.
    unchecked = itertools.takewhile(lambda s: not isinstance(s, Check), kernel.body)
    staged = [s for s in unchecked if isinstance(s, Load) and crossing.get(s) == across]
    is_long = dims.typical(kernel.grid[across]) >= _SHORTEST_AXIS
    return _Tiler(kernel, across, forms).tiled(staged[:_MAX_STAGED] if is_long else [])


def _is_plain(kernel: Kernel) -> bool:
    return len(kernel.grid) > 1 and not has_loop(kernel.body)


def _dense_axis(access: Load | Store, kernel: Kernel, forms: Forms) -> int | None:
    """The axis of the grid along which the access goes from one element to the next."""
    if access.buffer.role is Role.LOCAL:
        return None
    form = forms.of(access.index[0])
    if not set(values_in(form)) <= set(kernel.position):
        return None
    strides = [(dims.split(form, index) or (0, 0))[0] for index in kernel.position]
    return next((k for k in reversed(range(len(strides))) if strides[k] in (1, -1)), None)


class _Span:
    """One side of a tile."""

    def __init__(self, index: Value, extent: Dim, side: int) -> None:
        self.index, self.side = index, min(side, extent) if isinstance(extent, int) else side
        self.tile, self.tiles = Value(int64, "tile"), dims.divide_up(extent, side)
        self._extent = extent

    def measure(self, builder: Builder) -> None:
        self.start = (Term(builder, self.tile) * self.side).operand
        left = builder.compute(p.SUBTRACT, dim_operand(self._extent), self.start)
        self.count = Bounded(self.side)
        builder.append(Compute(self.count, p.MINIMUM, (left, dim_operand(self.side))))


class _Tiler:
    def __init__(self, kernel: Kernel, across: int, forms: Forms) -> None:
        self._kernel, self._forms, self._builder = kernel, forms, Builder()
        self._others = [k for k in range(len(kernel.grid) - 1) if k != across]
        self._rows = _Span(kernel.position[across], kernel.grid[across], _SIDE)
        width = _SIDE * max(_SIDE // self._rows.side, 1)
        self._columns = _Span(kernel.position[-1], kernel.grid[-1], width)
        self._pitch = self._rows.side + _PADDING

    def tiled(self, staged: list[Load]) -> Tiled:
        kernel, rows, columns = self._kernel, self._rows, self._columns
        with self._builder.block() as body:
            rows.measure(self._builder)
            columns.measure(self._builder)
            copies = {load: self._stage(load) for load in staged}
            self._run_workers(copies)
        grid = *(kernel.grid[k] for k in self._others), rows.tiles, columns.tiles
        position = *(kernel.position[k] for k in self._others), rows.tile, columns.tile
        pruned = prune(Kernel(kernel.name, grid, position, tuple(body)))
        loops = [s for s in walk(pruned.body) if isinstance(s, Loop)]
        innermost = [s for s in loops if not any(isinstance(t, Loop) for t in s.body)]
        return Tiled(pruned, innermost, set(copies.values()))

    def _slot(self, row: Value, column: Value) -> tuple[Operand]:
        return ((Term(self._builder, column) * self._pitch + row).operand,)

    def _stage(self, load: Load) -> Buffer:
        builder, rows, columns = self._builder, self._rows, self._columns
        size = columns.side * self._pitch
        copy = Buffer(f"{load.buffer.name}_tile", load.result.dtype, (size,), Role.LOCAL)
        builder.allocate(copy, Const(0, copy.dtype))
        with repeat(builder, columns.count) as column, repeat(builder, rows.count) as row:
            values: dict[Operand, Operand] = {index: index for index in self._kernel.position}
            for span, index in ((rows, row), (columns, column)):
                values[span.index] = builder.compute(p.ADD, span.start, index)
            offset = emit_form(builder, self._forms.of(load.index[0]), values)
            builder.store(copy, self._slot(row, column), builder.load(load.buffer, (offset,)))
        return copy

    def _run_workers(self, copies: dict[Load, Buffer]) -> None:
        builder, rows, columns = self._builder, self._rows, self._columns
        with repeat(builder, rows.count) as row, repeat(builder, columns.count) as column:
            for span, index in ((rows, row), (columns, column)):
                builder.append(Compute(span.index, p.ADD, (span.start, index)))
            for s in self._kernel.body:
                if isinstance(s, Load) and s in copies:
                    builder.append(replace(s, buffer=copies[s], index=self._slot(row, column)))
                else:
                    builder.append(s)
