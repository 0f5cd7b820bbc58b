"""How often a loop can run, and which local buffers have stopped changing."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.ranges import Ranges
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Compute,
    If,
    Kernel,
    Load,
    Loop,
    Operand,
    Role,
    Store,
    Value,
    dim_operand,
    operand_dim,
    stored_buffers,
    walk,
)

_MAX_SPARE_ITERATIONS = 4096  # a larger constant limit, on a loop that may end early, is just a cap


def loop_bounds(kernel: Kernel, has_succeeded: bool = False) -> dict[Loop, Dim]:
    """The most iterations that a loop makes, for the loops where a launch knows that.

    If the kernel `has_succeeded` already, its loads were in range, which bounds more loops.
    """
    definitions: dict[Operand, Compute] = {
        s.result: s for s in walk(kernel.body) if isinstance(s, Compute)
    }
    ranges, forms, bounds = Ranges(definitions.get), Forms(kernel.body), {}

    def visit(block: Block) -> None:
        for statement in block:
            if isinstance(statement, Compute):
                ranges.define(statement.result)
            elif isinstance(statement, If):
                for arm, holds in ((statement.then, True), (statement.otherwise, False)):
                    with ranges.scope():
                        ranges.assume(statement.condition, holds)
                        visit(arm)
            elif isinstance(statement, Loop):
                with ranges.scope():
                    ranges.count_up(statement.index, statement.count)
                    count = operand_dim(statement.count)
                    bound = ranges.limit(statement.index) if count is None else count
                    if bound is None and has_succeeded:
                        bound = _implied(statement, forms, kernel.position)
                    is_exact = count is not None and statement.running is None
                    is_cap = isinstance(bound, int) and bound > _MAX_SPARE_ITERATIONS
                    if bound is not None and (is_exact or not is_cap):
                        bounds[statement] = dims.maximum(bound, 0)
                    visit(statement.body)

    for index, extent in zip(kernel.position, kernel.grid, strict=True):
        ranges.count_up(index, dim_operand(extent), is_exact=True)
    visit(kernel.body)
    return bounds


def _implied(loop: Loop, forms: Forms, position: Collection[Value]) -> Dim | None:
    """A loop that walks along the worker's own row of a tensor ends with that, or the op fails.

    An axis that all workers share would bound it too, but may be far longer than their loops.
    """

    def sizes(block: Block) -> Iterator[Dim]:
        for s in block:
            if isinstance(s, (Load, Store)) and s.buffer.role is not Role.LOCAL:
                index = [forms.of(component) for component in s.index]
                is_own = any(value in position for form in index for value in values_in(form))
                for form, size in zip(index, s.buffer.shape, strict=True):
                    step, rest = dims.split(form, loop.index) or (0, 0)
                    if is_own and isinstance(step, int) and step and not values_in(rest):
                        yield size
            elif isinstance(s, Loop) and s.running is None:
                count = operand_dim(s.count)
                if count is not None and dims.is_nonnegative(count - 1):
                    yield from sizes(s.body)

    return min(sizes(loop.body), key=dims.typical, default=None)


def settled_loads(body: Block) -> set[Load]:
    """The loads from local buffers that nothing writes afterwards, which can simply be repeated."""
    outermost = {statement.buffer for statement in body if isinstance(statement, Allocate)}
    settled: set[Load] = set()
    for statement in reversed(body):
        outermost -= stored_buffers((statement,)).keys()
        settled.update(
            s for s in walk((statement,)) if isinstance(s, Load) and s.buffer in outermost
        )
    return settled
