"""Visits a loop's iterations backwards when nobody knows beforehand how many there are.

A tape would need a size that depends on data, which costs a GPU a wait and XLA a static shape.
Instead the state is kept at the halfway points of what remains, on a stack of 64. Reaching every
iteration takes n·log2(n)/2 extran iterations, for any n that fits in an int64.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ovl_tf.ir.nodes import Buffer, Const, Operand, Role, dim_operand
from ovl_tf.ir.types import int64
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.terms import Term, each_index, repeat, when

_SLOTS = 64


def visit_backwards(
    builder: Builder,
    count: Operand,
    state: Sequence[Buffer],
    advance: Callable[[Operand], None],
    visit: Callable[[Operand], None],
) -> None:
    """Builds `visit(k)` for k from count - 1 down to 0, with `state` as iteration k found it.

    `state` starts as the first iteration found it, and `advance(k)` builds iteration k.
    """
    stacks = [Buffer(f"{b.name}_stack", b.dtype, (_SLOTS, *b.shape), Role.LOCAL) for b in state]
    starts = Buffer("starts", int64, (_SLOTS,), Role.LOCAL)  # the iteration that each slot precedes
    for stack in (*stacks, starts):
        builder.allocate(stack, Const(0, stack.dtype))
    height = builder.variable(dim_operand(0), "top")

    def top() -> Term:
        return Term(builder, builder.load(height))

    def top_start() -> Term:
        return Term(builder, builder.load(starts, (top().operand,)))

    def copy(is_saving: bool) -> None:
        slot = top().operand
        for buffer, stack in zip(state, stacks, strict=True):
            with each_index(builder, buffer.shape) as index:
                if is_saving:
                    builder.store(stack, (slot, *index), builder.load(buffer, index))
                else:
                    builder.store(buffer, index, builder.load(stack, (slot, *index)))

    copy(is_saving=True)
    with repeat(builder, count, "undone") as undone:
        wanted = Term(builder, count) - 1 - undone
        with when(builder, wanted.less(top_start()).operand):
            builder.store(height, (), (top() - 1).operand)
        copy(is_saving=False)
        first = top_start()
        with repeat(builder, (wanted - first).operand, "redone") as redone:
            advance((first + redone).operand)
            reached = first + redone + 1
            with when(builder, (wanted - reached).less_equal(reached - top_start()).operand):
                builder.store(height, (), (top() + 1).operand)
                builder.store(starts, (top().operand,), reached.operand)
                copy(is_saving=True)
        visit(wanted.operand)
