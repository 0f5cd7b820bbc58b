"""Makes bounds checks explicit: later stages take every load and store to be in range.

An index that is proved in range gets no check. One that is in range given a relation between
sizes gets a check that a launch can switch off. Any other is checked at each access.
"""

from __future__ import annotations

from ovl_tf.ir import faults
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Block,
    Buffer,
    Check,
    Compute,
    Fault,
    Kernel,
    Load,
    Loop,
    Operand,
    Program,
    Store,
    Value,
    dim_operand,
)
from ovl_tf.passes.ranges import Ranges
from ovl_tf.passes.rewriter import Rewriter


def check_bounds(program: Program) -> Program:
    return _Checker().program(program)


class RangeRewriter(Rewriter):
    """A rewriter that keeps track of what is known about the integers it has copied."""

    def __init__(self) -> None:
        super().__init__()
        self.ranges = Ranges(self.builder.definition)
        self._is_in_grid = False

    def kernel(self, kernel: Kernel) -> Kernel:
        self._is_in_grid = True
        with self.ranges.scope():
            return super().kernel(kernel)

    def counter(self, index: Value, count: Operand) -> Value:
        copy = super().counter(index, count)
        self.ranges.count_up(copy, count, is_exact=self._is_in_grid)
        return copy

    def compute(self, statement: Compute) -> Operand:
        result = super().compute(statement)
        self.ranges.define(result)
        return result

    def check(self, check: Check) -> None:
        super().check(check)
        self.ranges.assume(self.operand(check.condition), True)

    def arm(self, block: Block, condition: Operand, holds: bool) -> Block:
        with self.ranges.scope():
            self.ranges.assume(condition, holds)
            return super().arm(block, condition, holds)

    def loop(self, loop: Loop) -> None:
        self._is_in_grid = False
        with self.ranges.scope():
            super().loop(loop)


class _Checker(RangeRewriter):
    def element(self, access: Load | Store) -> tuple[Buffer, tuple[Operand, ...]]:
        buffer, index = super().element(access)
        for axis, (component, size) in enumerate(zip(index, buffer.shape, strict=True)):
            form = self.ranges.form(component)
            unproved = [goal for goal in (form, size - 1 - form) if not self.ranges.proves(goal)]
            if unproved:
                reported = component, dim_operand(size)
                condition = self.builder.compute(p.IN_RANGE, *reported)
                message = faults.axis_description(buffer, axis)
                needless_if = self._launch_conditions(unproved)
                self.builder.check(
                    Check(condition, Fault.INDEX, message, access.location, reported, needless_if)
                )
                self.ranges.assume(condition, True)
        return buffer, index

    def _launch_conditions(self, goals: list[Dim]) -> tuple[Dim, ...]:
        found = [self.ranges.launch_condition(goal) for goal in goals]
        conditions = tuple(dim for dim in found if dim is not None)
        return conditions if len(conditions) == len(goals) else ()
