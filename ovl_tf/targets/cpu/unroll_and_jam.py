"""Runs the workers of several rows in one loop, so that they share the loads they have in common.

In a matrix product, or a table of distances, that is half of the loads and most of the memory.
"""

from __future__ import annotations

from collections.abc import Sequence

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.ir import dims
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Compute,
    Kernel,
    Load,
    Loop,
    Role,
    Statement,
    Store,
    Value,
    dim_operand,
    operand_dim,
    walk,
)
from ovl_tf.ir.types import int64
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.terms import Term, repeat

ROWS = 4
_MAX_STATEMENTS = 40
_FEWEST_ITERATIONS = 8


def unroll_and_jam(kernel: Kernel) -> Kernel:
    statements = list(walk(kernel.body))
    if not (
        len(kernel.grid) > 1
        and dims.typical(kernel.grid[-2]) >= 2 * ROWS
        and len(statements) <= _MAX_STATEMENTS
        and all(map(_can_run_twice, statements))
        and _shares_loads(kernel)
    ):
        return kernel
    builder, row, rows = Builder(), kernel.position[-2], kernel.grid[-2]
    group, copies = Value(int64, row.name), [KernelRewriter() for _ in range(ROWS)]
    with builder.block() as body:
        for number, copy in enumerate(copies):
            copy.builder = builder
            copy.values.update((index, index) for index in kernel.position)
            # The last group makes up its number by running the last row again.
            own = Term(builder, group) * ROWS + number
            copy.values[row] = own.minimum(dim_operand(rows - 1)).operand
        _copy_together(kernel.body, copies, builder)
    grid = *kernel.grid[:-2], dims.floor_divide(rows + ROWS - 1, ROWS), kernel.grid[-1]
    position = *kernel.position[:-2], group, kernel.position[-1]
    return Kernel(kernel.name, grid, position, tuple(body))


def _can_run_twice(statement: Statement) -> bool:
    """And in step with any other worker."""
    if isinstance(statement, Loop):
        is_fixed = statement.running is None and operand_dim(statement.count) is not None
        stored = (s.buffer for s in walk(statement.body) if isinstance(s, Store))
        return is_fixed and all(buffer.is_variable for buffer in stored)
    if isinstance(statement, Allocate):
        return statement.buffer.is_variable
    return isinstance(statement, (Compute, Load)) or (
        isinstance(statement, Store) and not statement.accumulate
    )


def _shares_loads(kernel: Kernel) -> bool:
    forms = Forms(kernel.body)
    for loop in kernel.body:
        if isinstance(loop, Loop) and dims.typical(forms.of(loop.count)) >= _FEWEST_ITERATIONS:
            for load in loop.body:
                if isinstance(load, Load) and load.buffer.role is not Role.LOCAL:
                    used = set(values_in(forms.of(load.index[0])))
                    known = {*kernel.position, loop.index} - {kernel.position[-2]}
                    if {loop.index, kernel.position[-1]} <= used <= known:
                        return True
    return False


def _copy_together(block: Block, copies: Sequence[KernelRewriter], builder: Builder) -> None:
    for statement in block:
        if isinstance(statement, Loop):
            with repeat(builder, statement.count, statement.index.name) as index:
                for copy in copies:
                    copy.values[statement.index] = index
                _copy_together(statement.body, copies, builder)
        else:
            for copy in copies:
                copy.statement(statement)
