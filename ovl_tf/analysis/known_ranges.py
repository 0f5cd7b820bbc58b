"""Walks a kernel without copying it, and keeps track of what is known about its integers."""

from __future__ import annotations

from collections.abc import Iterator

from ovl_tf.analysis.ranges import Ranges
from ovl_tf.ir.nodes import Block, Check, Compute, If, Kernel, Loop, Operand, Statement, dim_operand


def walk_with_ranges(kernel: Kernel) -> Iterator[tuple[Statement, Ranges]]:
    """Each statement, with what holds there. For a loop, that is what holds in its body."""
    definitions: dict[Operand, Compute] = {}
    ranges = Ranges(definitions.get)

    def visit(block: Block) -> Iterator[Statement]:
        for statement in block:
            if isinstance(statement, Loop):
                with ranges.scope():
                    ranges.count_up(statement.index, statement.count)
                    yield statement
                    yield from visit(statement.body)
                continue
            yield statement
            if isinstance(statement, Compute):
                definitions[statement.result] = statement
                ranges.define(statement.result)
            elif isinstance(statement, Check):
                ranges.assume(statement.condition, True)
            elif isinstance(statement, If):
                for arm, holds in ((statement.then, True), (statement.otherwise, False)):
                    with ranges.scope():
                        ranges.assume(statement.condition, holds)
                        yield from visit(arm)

    for index, extent in zip(kernel.position, kernel.grid, strict=True):
        ranges.count_up(index, dim_operand(extent), is_exact=True)
    return ((statement, ranges) for statement in visit(kernel.body))
