"""Adds up a long sum's terms in float32 a block at a time, and only the blocks in float64.

Widening every term would halve the lanes and add a conversion to each iteration.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ovl_tf.analysis.cost import Bounded
from ovl_tf.analysis.dependence import Accumulator, reduction_of
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    Compute,
    Const,
    If,
    Kernel,
    Load,
    Loop,
    Operand,
    Role,
    Statement,
    Store,
    Value,
    dim_operand,
    operand_dim,
    stored_buffers,
    walk,
)
from ovl_tf.ir.types import float32, float64, int64
from ovl_tf.lowering.long_sums import Widened
from ovl_tf.transforms.simplify.dead_code import prune

# The iterations in a block: where one variable takes all of them, and where lanes share them.
ALONE, IN_LANES = 256, 1024


class Blocked(NamedTuple):
    kernel: Kernel
    indices: set[Value]  # of the loops over one block


def in_blocks(kernel: Kernel, iterations: int) -> Blocked:
    if not any(isinstance(buffer, Widened) for buffer in stored_buffers(kernel.body)):
        return Blocked(kernel, set())
    blocker = _Blocker(kernel, iterations)
    return Blocked(prune(replace(kernel, body=blocker.block(kernel.body))), blocker.indices)


def _totals_of(loop: Loop) -> list[Buffer]:
    """The widened variables that an innermost loop only adds to."""
    statements = list(walk(loop.body))
    if loop.running or any(isinstance(s, Loop) for s in statements):
        return []
    if any(isinstance(s, Load) and s.index and s.result.dtype is float64 for s in statements):
        return []  # such as the totals of a spread loop's chunks, which must not be rounded again
    own = {s.buffer for s in statements if isinstance(s, Allocate)}
    return [
        buffer
        for buffer in stored_buffers(loop.body)
        if isinstance(buffer, Widened) and buffer.is_variable and buffer not in own
        if reduction_of(buffer, statements) == Accumulator(p.ADD)
    ]


class _Blocker:
    def __init__(self, kernel: Kernel, iterations: int) -> None:
        self.indices: set[Value] = set()
        self._iterations = iterations
        self._parts: dict[Buffer, Buffer] = {}  # for the loop in hand
        self._partials: dict[Operand, Operand] = {}
        self._terms: dict[Operand, Operand] = {
            s.result: s.arguments[0]
            for s in walk(kernel.body)
            if isinstance(s, Compute) and s.primitive is p.CAST and s.arguments[0].dtype is float32
        }

    def block(self, block: Block) -> Block:
        result: list[Statement] = []
        for s in block:
            if isinstance(s, Loop):
                s = self._loop(s)
            elif isinstance(s, If):
                s = If(s.condition, self.block(s.then), self.block(s.otherwise))
            elif isinstance(s, Load) and s.buffer in self._parts:
                s = Load(self._partial(s.result), self._parts[s.buffer], ())
            elif isinstance(s, Store) and s.buffer in self._parts:
                s = Store(self._parts[s.buffer], (), self._partials[s.value])
            elif isinstance(s, Compute) and not self._partials.keys().isdisjoint(s.arguments):
                arguments = tuple(self._narrow(argument, result) for argument in s.arguments)
                s = Compute(self._partial(s.result), s.primitive, arguments)
            result.append(s)
        return tuple(result)

    def _partial(self, wide: Value) -> Value:
        self._partials[wide] = narrow = Value(float32, wide.name)
        return narrow

    def _narrow(self, operand: Operand, before: list[Statement]) -> Operand:
        if operand.dtype is not float64:
            return operand
        narrow = self._partials.get(operand) or self._terms.get(operand)
        if narrow is None:
            narrow = Value(float32)
            before.append(Compute(narrow, p.CAST, (operand,)))
        return narrow

    def _loop(self, loop: Loop) -> Loop:
        count, totals = operand_dim(loop.count), _totals_of(loop)
        if count is None or not totals:
            return replace(loop, body=self.block(loop.body))
        parts = self._parts = {t: Buffer(f"{t.name}_part", float32, (), Role.LOCAL) for t in totals}
        body, self._parts = self.block(loop.body), {}
        number, start, left, index = (Value(int64, n) for n in ("block", "", "", loop.index.name))
        length = Bounded(
            min(self._iterations, count) if isinstance(count, int) else self._iterations
        )
        self.indices.add(index)
        block: list[Statement] = [
            Compute(start, p.MULTIPLY, (number, dim_operand(self._iterations))),
            Compute(left, p.SUBTRACT, (loop.count, start)),
            Compute(length, p.MINIMUM, (left, dim_operand(self._iterations))),
            *(Allocate(part, Const(-0.0, float32)) for part in parts.values()),
            Loop(index, length, (Compute(loop.index, p.ADD, (start, index)), *body)),
        ]
        for total, part in parts.items():
            narrow, wide, old, new = Value(float32), Value(float64), Value(float64), Value(float64)
            block += Load(narrow, part, ()), Compute(wide, p.CAST, (narrow,)), Load(old, total, ())
            block += Compute(new, p.ADD, (old, wide)), Store(total, (), new)
        blocks = dims.divide_up(count, self._iterations)
        return Loop(number, dim_operand(blocks), tuple(block))
