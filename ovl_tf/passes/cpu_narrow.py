"""Runs a `while_` loop's int64 arithmetic in int32 for as long as the numbers are small.

That doubles the lanes, and vectors multiply, shift and divide by constants only at that width.
A worker whose numbers grow too large goes on in the original loop, which follows the narrow one.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    ENDLESS,
    FALSE,
    TRUE,
    Allocate,
    Buffer,
    Check,
    Compute,
    Const,
    Kernel,
    Load,
    Loop,
    Operand,
    Store,
    Value,
    operands,
    walk,
)
from ovl_tf.ir.types import int32, int64, integer_range
from ovl_tf.passes.dead_code import prune
from ovl_tf.passes.lanes import Lanes
from ovl_tf.passes.rewriter import KernelRewriter
from ovl_tf.passes.terms import when
from ovl_tf.passes.work import SELDOM

_TOO_LARGE = 1 << 31
_LIMITS = [(1 << bits) - 1 for bits in range(30, 23, -1)]  # smaller ones would seldom hold
_READERS = (p.EQUAL, p.NOT_EQUAL, p.LESS, p.LESS_EQUAL, p.IN_RANGE, p.CAST)  # they give no int64


def _greatest_result(primitive: p.Primitive, magnitudes: Sequence[int], last: Operand) -> int:
    """In magnitude, from the greatest of each int64 operand."""
    if primitive in (p.ADD, p.SUBTRACT):
        return sum(magnitudes)
    if primitive is p.MULTIPLY:
        return math.prod(magnitudes)
    if primitive in (p.WHERE, p.MINIMUM, p.MAXIMUM, p.NEGATIVE, p.ABSOLUTE, p.SIGN, *_READERS):
        return max(magnitudes)
    if primitive in (p.DIVIDE, p.FLOOR_DIVIDE, p.RIGHT_SHIFT):
        return magnitudes[0]
    if primitive in (p.MOD, p.FMOD):
        return magnitudes[1]
    if primitive in (p.AND, p.OR, p.XOR, p.INVERT):
        return 1 << max(magnitudes).bit_length()
    if primitive is p.LEFT_SHIFT and isinstance(last, Const) and 0 <= last.value < 31:
        return magnitudes[0] << int(last.value)
    return _TOO_LARGE


class Narrowed(NamedTuple):
    kernel: Kernel
    originals: dict[Check, Check]


def narrow_loops(kernel: Kernel) -> Narrowed | None:
    """For a kernel whose lanes are workers along the last axis. None if no loop would gain."""
    loops = [s for s in walk(kernel.body) if isinstance(s, Loop) and _is_plain_while(s)]
    if not loops:
        return None
    lanes = Lanes(kernel.body, kernel.position[-1])
    found = {loop: _pass_of(loop) for loop in loops if lanes.is_masked(loop)}
    passes = {loop: one for loop, one in found.items() if one is not None}
    if not passes:
        return None
    copier = _Narrower(passes)
    return Narrowed(prune(copier.kernel(kernel)), copier.originals)


def _is_plain_while(loop: Loop) -> bool:
    """Whether another loop can take over between two passes, and every pass is bounded work."""
    return (
        loop.count == ENDLESS
        and loop.running is not None
        and not any(isinstance(s, Loop) or loop.index in operands(s) for s in walk(loop.body))
    )


def _pass_of(loop: Loop) -> _Pass | None:
    candidates = (_Pass(loop, limit) for limit in _LIMITS)
    return next((one for one in candidates if one.keeps_variables_small()), None)


def _is_wide_variable(buffer: Buffer) -> bool:
    return buffer.is_variable and buffer.dtype is int64


class _Pass:
    """What stays within int32 in one pass that starts with no int64 beyond `limit` in magnitude."""

    def __init__(self, loop: Loop, limit: int) -> None:
        self.limit = limit
        self.small: set[Compute] = set()
        self.fixed: dict[Operand, None] = {}  # what those use from outside the loop
        self.carried: dict[Buffer, None] = {}  # variables from outside the loop
        self._variables: dict[Buffer, int] = {}  # the most that each has been so far
        self._values: dict[Operand, int] = {}
        for statement in walk(loop.body):
            match statement:
                case Compute():
                    self._values[statement.result] = self._compute(statement)
                case Load(result, buffer):
                    is_known = _is_wide_variable(buffer)
                    self._values[result] = self._variable(buffer) if is_known else _TOO_LARGE
                case Allocate(buffer, value) if _is_wide_variable(buffer):
                    self._variables[buffer] = self._used(value)
                case Store(buffer, _, value) if _is_wide_variable(buffer):
                    self._variables[buffer] = max(self._variable(buffer), self._used(value))

    def keeps_variables_small(self) -> bool:
        return bool(self.carried) and max(self._variables.values()) < _TOO_LARGE

    def growing(self) -> list[Buffer]:
        return [variable for variable in self.carried if self._variables[variable] > self.limit]

    def _variable(self, variable: Buffer) -> int:
        if variable not in self._variables:
            self.carried[variable], self._variables[variable] = None, self.limit
        return self._variables[variable]

    def _magnitude(self, operand: Operand) -> int:
        if isinstance(operand, Const):
            return abs(int(operand.value))
        return self._values.get(operand, self.limit)

    def _used(self, operand: Operand) -> int:
        if not isinstance(operand, Const) and operand not in self._values:
            self.fixed[operand] = None
        return self._magnitude(operand)

    def _compute(self, statement: Compute) -> int:
        primitive, last = statement.primitive, statement.arguments[-1]
        wide = [argument for argument in statement.arguments if argument.dtype is int64]
        magnitudes = [self._magnitude(argument) for argument in wide]
        if not wide:
            is_widened = primitive is p.CAST and not last.dtype.is_float
            return max(map(abs, integer_range(last.dtype))) if is_widened else _TOO_LARGE
        result = _greatest_result(primitive, magnitudes, last)
        if max(result, *magnitudes) >= _TOO_LARGE:
            return _TOO_LARGE
        self.small.add(statement)
        for argument in wide:
            self._used(argument)
        return result


class _Narrower(KernelRewriter):
    """Values stay int64 between statements: casts there and back fold away."""

    def __init__(self, passes: dict[Loop, _Pass]) -> None:
        super().__init__()
        self._passes = passes
        self._pass: _Pass | None = None  # while its narrow copy is being built

    def loop(self, loop: Loop) -> None:
        if loop not in self._passes:
            return super().loop(loop)
        self._pass = self._passes[loop]
        self._narrow_loop(loop, self._pass)
        self._pass = None
        return super().loop(Loop(loop.index, SELDOM, loop.body, loop.running))

    def _narrow_loop(self, loop: Loop, one: _Pass) -> None:
        assert loop.running is not None
        builder, running = self.builder, self.buffers[loop.running]
        wide = {variable: self.buffers[variable] for variable in one.carried}
        before = {variable: builder.load(copy) for variable, copy in wide.items()}
        low, high = Const(-one.limit, int64), Const(one.limit, int64)
        starts_small = self._all(
            [
                builder.compute(p.LESS_EQUAL, *pair)
                for value in (*before.values(), *self.operands(one.fixed))
                for pair in ((low, value), (value, high))
            ]
        )
        for variable, value in before.items():
            self.buffers[variable] = builder.variable(self._narrow(value), variable.name)
        starts_large = builder.compute(p.INVERT, starts_small)
        resumes = builder.variable(self._all([builder.load(running), starts_large]), "resumes")
        builder.store(running, (), self._all([builder.load(running), starts_small]))
        with builder.block([*self.changed_by(loop.body), running, resumes]) as body:
            builder.assume(running, TRUE)
            self.block(loop.body)
            goes_on = builder.load(running)
            grown = (self._if_so(goes_on, builder.load(self.buffers[v])) for v in one.growing())
            is_large: Operand = FALSE
            for value in grown:
                is_large = builder.compute(p.OR, is_large, self._is_beyond(value, one.limit))
            with when(builder, is_large):
                builder.store(running, (), FALSE)
                builder.store(resumes, (), goes_on)
        builder.loop(Value(int64), ENDLESS, body, running)
        builder.store(running, (), builder.load(resumes))
        for variable, copy in wide.items():
            after = self._widen(builder.load(self.buffers[variable]))
            builder.store(copy, (), builder.compute(p.WHERE, starts_small, after, before[variable]))
            self.buffers[variable] = copy

    def _if_so(self, condition: Operand, value: Operand) -> Operand:
        """The value, for use only where the condition holds."""
        choice = self.builder.definition(value)
        is_decided = choice and choice.primitive is p.WHERE and choice.arguments[0] == condition
        return choice.arguments[1] if choice and is_decided else value

    def _is_beyond(self, value: Operand, limit: int) -> Operand:
        """Moves the range to the bottom of int32's, so that one comparison tests both ends."""
        offset = limit - _TOO_LARGE
        moved = self.builder.compute(p.ADD, value, Const(offset, int32))
        return self.builder.compute(p.LESS, Const(offset + limit, int32), moved)

    def _all(self, conditions: Sequence[Operand]) -> Operand:
        return functools.reduce(functools.partial(self.builder.compute, p.AND), conditions)

    def _narrow(self, value: Operand) -> Operand:
        return self.builder.compute(p.CAST, value, dtype=int32) if value.dtype is int64 else value

    def _widen(self, value: Operand) -> Operand:
        return self.builder.compute(p.CAST, value, dtype=int64)

    def _is_narrowed(self, buffer: Buffer) -> bool:
        return self._pass is not None and _is_wide_variable(buffer)

    def compute(self, statement: Compute) -> Operand:
        if self._pass is None or statement not in self._pass.small:
            return super().compute(statement)
        compute, primitive, result = self.builder.compute, statement.primitive, statement.result
        arguments = [self._narrow(argument) for argument in self.operands(statement.arguments)]
        if primitive is p.IN_RANGE:
            is_natural = compute(p.LESS_EQUAL, Const(0, int32), arguments[0])
            return self._all([is_natural, compute(p.LESS, *arguments)])
        if primitive in _READERS:
            return compute(primitive, *arguments, dtype=result.dtype, name=result.name)
        return self._widen(compute(primitive, *arguments, name=result.name))

    def load(self, load: Load) -> Operand:
        value = super().load(load)
        return self._widen(value) if self._is_narrowed(load.buffer) else value

    def store(self, store: Store) -> None:
        if not self._is_narrowed(store.buffer):
            return super().store(store)
        value = self._narrow(self.operand(store.value))
        return self.builder.store(self.buffers[store.buffer], (), value)

    def allocate(self, allocate: Allocate) -> None:
        if not self._is_narrowed(allocate.buffer):
            return super().allocate(allocate)
        fill = self._narrow(self.operand(allocate.fill))
        self.buffers[allocate.buffer] = self.builder.variable(fill, allocate.buffer.name)
        return None
