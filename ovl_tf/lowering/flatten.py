"""Replaces indices by offsets into flat buffers, and merges grid axes that only walk them."""

from __future__ import annotations

from dataclasses import replace

from ovl_tf.analysis.affine import Forms
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Block,
    Buffer,
    Compute,
    Kernel,
    Load,
    Loop,
    Operand,
    Program,
    Store,
    Value,
    dim_operand,
    operand_dim,
    operands,
    walk,
)
from ovl_tf.ir.types import int64
from ovl_tf.transforms.rewriter import Rewriter


def flatten_buffers(program: Program) -> Program:
    return _Flattener().program(program)


class _Flattener(Rewriter):
    def define(self, buffer: Buffer) -> Buffer:
        shape = () if buffer.is_variable else (dims.product(buffer.shape),)
        self.buffers[buffer] = replace(buffer, shape=shape)
        return self.buffers[buffer]

    def element(self, access: Load | Store) -> tuple[Buffer, tuple[Operand, ...]]:
        buffer, index = super().element(access)
        offset = dim_operand(0)
        for component, size in zip(index, access.buffer.shape, strict=True):
            rows = self.builder.compute(p.MULTIPLY, offset, dim_operand(size))
            offset = self.builder.compute(p.ADD, rows, component)
        return buffer, () if buffer.is_variable else (offset,)


def merge_axes(program: Program) -> Program:
    """Longer last axes, and longer loops, leave fewer partly filled vectors."""
    return _Merger().program(program)


class _Merger(Rewriter):
    def kernel(self, kernel: Kernel) -> Kernel:
        forms = Forms(kernel.body)
        self._forms, used = forms, _used_forms(kernel.body, forms)
        axes: list[tuple[Value, Dim]] = []
        for index, extent in reversed(list(zip(kernel.position, kernel.grid, strict=True))):
            if extent == 1:
                self.values[index] = dim_operand(0)
            elif axes and all(_only_sees_sum(form, index, *axes[0]) for form in used):
                # The inner index now runs on through the rows, so this one stays at the first.
                self.values[index] = dim_operand(0)
                axes[0] = axes[0][0], axes[0][1] * extent
            else:
                axes.insert(0, (index, extent))
        position, grid = tuple(index for index, _ in axes), tuple(extent for _, extent in axes)
        return super().kernel(Kernel(kernel.name, grid, position, kernel.body))

    def loop(self, loop: Loop) -> None:
        while (inner := self._only_continues(loop)) is not None:
            self.values[loop.index] = dim_operand(0)
            count = self._forms.of(loop.count) * self._forms.of(inner.count)
            loop = Loop(inner.index, dim_operand(count), loop.body[:-1] + inner.body)
        super().loop(loop)

    def _only_continues(self, loop: Loop) -> Loop | None:
        """The loop inside this one, if each run of it goes on where the last one stopped."""
        *before, inner = loop.body or (None,)
        if not isinstance(inner, Loop) or not all(isinstance(s, Compute) for s in before):
            return None
        outer_count, count = operand_dim(loop.count), operand_dim(inner.count)
        if outer_count is None or count is None or loop.running or inner.running:
            return None
        if not (dims.is_nonnegative(outer_count) and dims.is_nonnegative(count)):
            return None
        if dims.typical(outer_count * count) >= 1 << 62:
            return None
        used = _used_forms(loop.body, self._forms)
        is_merged = all(_only_sees_sum(form, loop.index, inner.index, count) for form in used)
        return inner if is_merged else None


def _used_forms(block: Block, forms: Forms) -> set[Dim]:
    """Those of the integers that are used for more than computing other forms."""
    return {
        forms.of(operand)
        for statement in walk(block)
        if not (isinstance(statement, Compute) and statement.result in forms.known)
        for operand in operands(statement)
        if operand.dtype is int64
    }


def _only_sees_sum(form: Dim, outer: Value, inner: Value, inner_extent: Dim) -> bool:
    """Whether the form depends on the two only through `outer * inner_extent + inner`."""
    by_outer, by_inner = dims.split(form, outer), dims.split(form, inner)
    if by_outer is None or by_inner is None:
        return False
    return by_outer[0] == by_inner[0] * inner_extent and outer not in dims.atoms(by_inner[0])
