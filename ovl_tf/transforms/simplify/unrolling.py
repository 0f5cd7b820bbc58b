"""Unrolls the loops that walk some local tensors, so that their indices become constants."""

from __future__ import annotations

from collections.abc import Callable, Collection

from ovl_tf.ir.nodes import (
    ENDLESS,
    FALSE,
    MAX_DEPTH,
    TRUE,
    Block,
    Buffer,
    Compute,
    Const,
    If,
    Load,
    Loop,
    Operand,
    Program,
    Statement,
    Store,
    dim_operand,
    nesting_depth,
    operands,
    stored_buffers,
    walk,
)
from ovl_tf.transforms.rewriter import Rewriter
from ovl_tf.transforms.terms import when

_MAX_ITERATIONS = 32
_MAX_NESTING = 64  # an iteration that may stop takes two levels
_MAX_ATTEMPTS = 4


class _TooLong(Exception):
    """Its argument is the loop to leave as it is."""


def unroll_over(program: Program, tensors: Collection[Buffer], room: int) -> Program:
    """`room` limits the statements that are copied in unrolled loops, though many fold away."""
    loops = (s for kernel in program.kernels for s in walk(kernel.body) if isinstance(s, Loop))
    chosen = {loop for loop in loops if _moves_along(loop, tensors)}
    for _ in range(_MAX_ATTEMPTS if chosen else 0):
        try:
            unrolled = _Unroller(chosen, room).program(program)
        except _TooLong as refusal:
            chosen.remove(refusal.args[0])
        else:
            depth = max(nesting_depth(kernel.body) for kernel in unrolled.kernels)
            return unrolled if depth <= MAX_DEPTH // 2 else program
    return program


def _moves_along(loop: Loop, tensors: Collection[Buffer]) -> bool:
    changed, varying = stored_buffers(loop.body), set[Operand]([loop.index])
    for s in walk(loop.body):
        is_varying = not varying.isdisjoint(s.index if isinstance(s, Store) else operands(s))
        if isinstance(s, (Load, Store)) and s.buffer in tensors and is_varying:
            return True
        if isinstance(s, Load) and s.buffer.is_variable and s.buffer in changed:
            varying.add(s.result)
        elif isinstance(s, Compute) and is_varying:
            varying.add(s.result)
        elif isinstance(s, Loop) and is_varying:
            varying.add(s.index)
    return False


class _Unroller(Rewriter):
    def __init__(self, chosen: Collection[Loop], room: int) -> None:
        super().__init__()
        self._chosen, self._room = chosen, room
        self._open: list[Loop] = []
        self._depth = 0

    def statement(self, statement: Statement) -> None:
        self._room -= bool(self._open)
        if self._open and self._room < 0:
            raise _TooLong(self._open[0])
        super().statement(statement)

    def loop(self, loop: Loop) -> None:
        count = self.operand(loop.count)
        is_short = isinstance(count, Const) and (count.value <= _MAX_ITERATIONS or count == ENDLESS)
        if loop not in self._chosen or not isinstance(count, Const) or not is_short:
            return super().loop(loop)
        self._open.append(loop)
        if loop.running is not None:
            self._while_running(loop, loop.running, 0, int(count.value))
        for number in range(count.value if loop.running is None else 0):
            self.values[loop.index] = dim_operand(number)
            self.block(loop.body)
        self._open.pop()
        return None

    def _while_running(self, loop: Loop, running: Buffer, number: int, count: int) -> None:
        """Each iteration is nested in the one before, where what that has stored is still known."""
        is_running = self.builder.decided(self.builder.load(self.buffers[running]))
        if number >= count or is_running == FALSE:
            return
        with when(self.builder, is_running):
            self.values[loop.index] = dim_operand(number)
            self._follow(
                loop.body, running, lambda: self._while_running(loop, running, number + 1, count)
            )

    def _follow(self, block: Block, running: Buffer, go_on: Callable[[], None]) -> None:
        """Copies the block and then calls `go_on`, on each side of a branch that may stop."""
        self._depth, self._room = self._depth + 1, self._room - 1
        if self._depth > _MAX_NESTING or self._room < 0:
            raise _TooLong(self._open[-1])
        exits = (s for s in block if isinstance(s, If) and running in stored_buffers((s,)))
        if (branch := next(exits, None)) is None:
            self.block(block)
            go_on()
        else:
            place = block.index(branch)
            self.block(block[:place])
            self._fork(branch, lambda arm: self._follow(arm + block[place + 1 :], running, go_on))
        self._depth -= 1

    def _fork(self, branch: If, follow: Callable[[Block], None]) -> None:
        condition = self.builder.decided(self.operand(branch.condition))
        if condition in (TRUE, FALSE):
            return follow(branch.then if condition == TRUE else branch.otherwise)
        arms, before = [], (self.values, self.buffers)
        for arm, holds in ((branch.then, True), (branch.otherwise, False)):
            self.values, self.buffers = dict(before[0]), dict(before[1])
            with self.builder.arm(condition, holds) as statements:
                follow(arm)
            arms.append(statements)
        self.values, self.buffers = before
        return self.builder.branch(condition, *arms)
