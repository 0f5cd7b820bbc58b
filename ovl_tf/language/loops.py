"""`arange`, `while_`, `break_` and `continue_`.

The IR has no jumps. Leaving a pass early clears a flag, and the rest of the pass is put under a
branch.
"""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from ovl_tf.errors import Location, OperatorSyntaxError, OperatorTypeError, OperatorValueError
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    ENDLESS,
    FALSE,
    TRUE,
    Allocate,
    Block,
    Buffer,
    Check,
    Const,
    Fault,
    If,
    Load,
    Loop,
    Operand,
    Role,
    Statement,
    Store,
    Value,
    stored_buffers,
)
from ovl_tf.ir.types import bool_, int64
from ovl_tf.language import frames
from ovl_tf.language.bindings import Watch
from ovl_tf.language.branches import WithBlock
from ovl_tf.language.bytecode import flow_of
from ovl_tf.language.frames import here
from ovl_tf.language.scalars import Scalar
from ovl_tf.language.trace import Scope, Trace, check_depth, current
from ovl_tf.language.typing_rules import Kind, TracedTerm, adapt, as_term, compute, truth

_ZERO, _ONE = Const(0, int64), Const(1, int64)
# What these give depends on how many items came before.
_COUNTING = (enumerate, zip, itertools.accumulate, itertools.islice, itertools.zip_longest)


def _flag(name: str) -> Buffer:
    return Buffer(name, bool_, (), Role.LOCAL)


@dataclass(eq=False)
class _LoopScope(Scope):
    index: Value = field(default_factory=lambda: Value(int64))
    running: Buffer = field(default_factory=lambda: _flag("running"))  # cleared by break_
    passing: Buffer = field(default_factory=lambda: _flag("passing"))  # and by continue_

    def leave(self, for_good: bool) -> Block:
        flags = (self.running, self.passing) if for_good else (self.passing,)
        return tuple(Store(flag, (), FALSE) for flag in flags)

    def finish(self, trace: Trace, count: Operand) -> None:
        body = trace.close()
        trace.visible.discard(self.index)
        stored = stored_buffers(body)
        if self.passing in stored:
            body = (Allocate(self.passing, TRUE), *self._skip_after_exits(body, 0))
        running = self.running if self.running in stored else None
        if running is not None:
            trace.emit(Allocate(running, TRUE))
        trace.emit(Loop(self.index, count, body, running))

    def _may_leave(self, block: Block) -> bool:
        return self.passing in stored_buffers(block)

    def _always_leaves(self, block: Block) -> bool:
        return any(isinstance(s, Store) and s.buffer is self.passing for s in block)

    def _skip_after_exits(self, block: Block, depth: int) -> Block:
        check_depth(depth)
        place = next((k for k, s in enumerate(block) if self._may_leave((s,))), None)
        if place is None:
            return block
        head, statement, rest = block[:place], block[place], block[place + 1 :]
        if not isinstance(statement, If):
            return *head, statement
        then, otherwise = statement.then, statement.otherwise
        after: tuple[Statement, ...] = ()
        if self._always_leaves(then):
            otherwise += rest
        elif self._always_leaves(otherwise):
            then += rest
        elif rest:
            passing = Value(bool_)
            after = (
                Load(passing, self.passing, ()),
                If(passing, self._skip_after_exits(rest, depth + 1)),
            )
        then, otherwise = (self._skip_after_exits(b, depth + 1) for b in (then, otherwise))
        return *head, replace(statement, then=then, otherwise=otherwise), *after


def _not_a_for_statement(location: Location) -> OperatorSyntaxError:
    return OperatorSyntaxError(
        "`arange` is traced once rather than unrolled, so it cannot go into `enumerate`, `zip`, "
        "`sum`, `list` or the like. Write `for i in ovl.arange(...)`, compute any other index from "
        "`i`, and sum in a variable.",
        location,
    )


def _refuse_counting(frame: FrameType) -> None:
    """For a loop in a user's generator, which must not be in `enumerate` or the like either."""
    while frame.f_code.co_flags & inspect.CO_GENERATOR and frame.f_back is not None:
        frame = frame.f_back
        names = flow_of(frame.f_code).iterated_name(frame.f_lasti)
        if names:
            scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
            thing = next((scope[names[0]] for scope in scopes if names[0] in scope), None)
            for name in names[1:]:
                thing = inspect.getattr_static(thing, name, None)
            if any(thing is kind or type(thing) is kind for kind in _COUNTING):
                raise _not_a_for_statement(frames.location_of(frame))


class _Range:
    def __init__(self, start: Operand, stop: Operand, step: Operand) -> None:
        self._bounds = start, stop, step

    def __iter__(self) -> Iterator[Scalar]:
        frame = sys._getframe(1)
        if not flow_of(frame.f_code).is_starting_iteration(frame.f_lasti):
            raise _not_a_for_statement(here())
        return self._trace_body(current(), here())

    def _trace_body(self, trace: Trace, location: Location) -> Iterator[Scalar]:
        if sys._getframe(1).f_code.co_name == "<genexpr>":
            raise _not_a_for_statement(here())
        _refuse_counting(sys._getframe(1))
        start, stop, step = self._bounds
        for bound in self._bounds:
            trace.use(bound)
        if step == _ONE and start == _ZERO:
            count = stop
        else:
            count = compute(p.RANGE_LENGTH, start, stop, step)
        scope, watch = _LoopScope(), Watch(trace, location, is_loop=True)
        trace.open(scope)
        trace.visible.add(scope.index)
        index = scope.index if step == _ONE else compute(p.MULTIPLY, scope.index, step)
        index = index if start == _ZERO else compute(p.ADD, start, index)
        try:
            yield Scalar(TracedTerm(index, int64, Kind.INDEX))
        except GeneratorExit:
            trace.mistake = trace.mistake or OperatorSyntaxError(
                "Python's `break` or `return` cannot leave an `arange` loop. Call `ovl.break_()`, "
                "under `with ovl.if_(condition):`.",
                location,
            )
            raise
        scope.finish(trace, count)
        watch.finish()


def arange(start: Any, stop: Any = None, step: Any = 1) -> _Range:
    """A loop in the kernel: `for i in arange(...)`, with the arguments of `range`."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = (adapt(as_term(x), int64, widen=True) for x in (start, stop, step))
    message = "the step of `arange` must not be zero"
    if step == _ZERO:
        raise OperatorValueError(f"{message}.", here())
    if not isinstance(step, Const):
        current().emit(Check(compute(p.NOT_EQUAL, step, _ZERO), Fault.VALUE, message, here()))
    return _Range(start, stop, step)


class _While(WithBlock):
    is_loop = True

    def __init__(self, condition: Callable[[], Any]) -> None:
        super().__init__()
        self._condition = condition
        self._scope = _LoopScope()

    def _begin(self, frame: FrameType) -> None:
        self._trace.open(self._scope)
        self._trace.emit(If(truth(self._condition()), (), self._scope.leave(for_good=True)))

    def _end(self) -> None:
        self._scope.finish(self._trace, ENDLESS)
        code = getattr(self._condition, "__code__", None)
        self._watch.finish(also_read=code.co_freevars if code else ())


def while_(condition: Callable[[], Any]) -> WithBlock:
    """`with while_(lambda: c):` repeats its block for as long as `c` is nonzero."""
    if not callable(condition):
        raise OperatorTypeError(
            "the condition of `while_` is evaluated before every pass, so it must be a function: "
            "write `with ovl.while_(lambda: condition):`.",
            here(),
        )
    return _While(condition)


def _leave(name: str, for_good: bool) -> None:
    trace = current()
    loop = next((s for s in reversed(trace.scopes) if isinstance(s, _LoopScope)), None)
    if loop is None:
        raise OperatorSyntaxError(
            f"`{name}` must be inside an `ovl.arange` or `ovl.while_` loop. A Python loop is "
            "unrolled, and cannot be left on a traced condition.",
            here(),
        )
    for statement in loop.leave(for_good):
        trace.emit(statement)


def break_() -> None:
    """Leaves the innermost `arange` or `while_` loop."""
    _leave("break_", for_good=True)


def continue_() -> None:
    """Goes on with the next pass of the innermost `arange` or `while_` loop."""
    _leave("continue_", for_good=False)
