"""Makes bounds checks explicit: later stages take every load and store to be in range.

An index that is proved in range gets no check. One that is in range given a relation between
sizes gets a check that a launch can switch off. Any other is checked at each access.
"""

from __future__ import annotations

from collections.abc import Sequence

from ovl_tf.analysis.ranges import Ranges
from ovl_tf.errors import Location
from ovl_tf.ir import faults
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    FALSE,
    TRUE,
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
    operand_dim,
)
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.rewriter import Rewriter


def check_bounds(program: Program) -> Program:
    return _Checker().program(program)


def decide_ranges(program: Program) -> Program:
    """Replaces the comparisons of integers whose outcome is certain."""
    return RangeRewriter().program(program)


def check_as_accessed(builder: Builder, access: Load | Store, index: Sequence[Operand]) -> None:
    """An access that a pass removes must still fail where it would have."""
    for axis, size in enumerate(access.buffer.shape):
        reported = index[axis], dim_operand(size)
        condition = builder.compute(p.IN_RANGE, *reported)
        message = faults.axis_description(access.buffer, axis)
        builder.check(Check(condition, Fault.INDEX, message, access.location, reported))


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
        is_ordering = statement.primitive in (p.LESS, p.LESS_EQUAL, p.IN_RANGE)
        if is_ordering and statement.arguments[0].dtype.is_integer:
            outcome = self.ranges.decide(statement.primitive, *self.operands(statement.arguments))
            if outcome is not None:
                return TRUE if outcome else FALSE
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
            self._check_index(
                component, size, faults.axis_description(buffer, axis), access.location
            )
        return buffer, index

    def check(self, check: Check) -> None:
        """Passes leave checks on indices where they remove accesses."""
        size = operand_dim(self.operand(check.reported[1])) if check.fault is Fault.INDEX else None
        if size is None:
            super().check(check)
        else:
            self._check_index(self.operand(check.reported[0]), size, check.message, check.location)

    def _check_index(self, index: Operand, size: Dim, message: str, location: Location) -> None:
        form = self.ranges.form(index)
        unproved = [goal for goal in (form, size - 1 - form) if not self.ranges.proves(goal)]
        if not unproved:
            return
        found = [self.ranges.launch_condition(goal) for goal in unproved]
        needless_if = () if None in found else tuple(dim for dim in found if dim is not None)
        reported = index, dim_operand(size)
        condition = self.builder.compute(p.IN_RANGE, *reported)
        self.builder.check(Check(condition, Fault.INDEX, message, location, reported, needless_if))
        self.ranges.assume(condition, True)
