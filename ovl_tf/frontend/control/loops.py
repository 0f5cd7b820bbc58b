"""Loops: Python's `for` and `while`, and `arange`, `while_`, `break_` and `continue_`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from types import GeneratorType
from typing import Any, NoReturn

from ovl_tf.errors import OperatorSyntaxError, OperatorTypeError, OperatorValueError
from ovl_tf.frontend.context import Site, Trace, active, current
from ovl_tf.frontend.control import sourceless
from ovl_tf.frontend.control.branches import Branch, WithBlock, branch, is_traced
from ovl_tf.frontend.control.carrying import TracedLoop
from ovl_tf.frontend.control.jumps import Frame, Names, Region
from ovl_tf.frontend.frames import here, is_generator, location_of, stack
from ovl_tf.frontend.python_state import Holder
from ovl_tf.frontend.values.magnitudes import UNKNOWN_SIZE, magnitude
from ovl_tf.frontend.values.scalars import Arithmetic, Scalar
from ovl_tf.frontend.values.sizes import Size
from ovl_tf.frontend.values.tensors import Tensor
from ovl_tf.frontend.values.typing_rules import Kind, TracedTerm, adapt, as_term, compute
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import ENDLESS, Check, Const, Fault, Operand
from ovl_tf.ir.types import int64

_ZERO, _ONE = Const(0, int64), Const(1, int64)
_MAX_UNROLLED_EXITS = 8  # more iterations than this, each of which workers may leave, become a loop
_MAX_ROLLED = 1024


class Range(Sequence[Any]):
    """`range` of sizes or traced values. Only a `for` statement makes a loop of it."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return range

    def __init__(self, start: Any, stop: Any, step: Any, is_reversed: bool = False) -> None:
        self.bounds, self._is_reversed = (start, stop, step), is_reversed

    def _unrolled(self) -> range:
        numbers = range(*self.bounds)
        return numbers[::-1] if self._is_reversed else numbers

    def __iter__(self) -> Iterator[Any]:
        return iter(self._unrolled())

    def __len__(self) -> int:
        return len(self._unrolled())

    def __getitem__(self, key: Any) -> Any:
        return reversed(self) if key == slice(None, None, -1) else self._unrolled()[key]

    def __reversed__(self) -> Any:
        return type(self)(*self.bounds, not self._is_reversed)

    def __eq__(self, other: object) -> bool:
        return self._unrolled() == other

    def __hash__(self) -> int:
        return hash(self._unrolled())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._unrolled() if hasattr(range, name) else range, name)

    def indices(self, carried: Sequence[Holder] = ()) -> Iterator[Any]:
        if any(map(is_traced, self.bounds)):
            return self.traced(carried, None)
        is_empty = all(getattr(n, "is_known", True) for n in self.bounds) and not self._unrolled()
        site = None if is_empty else current().guess()
        return iter(self) if site is None else self.traced(carried, site)

    def _is_short(self) -> bool:
        hints = current().hints or ()
        bounds = (int(x.value(hints)) if type(x) is Size else x for x in self.bounds)
        return len(range(*bounds)) <= current().most_unrolled

    def traced(self, carried: Sequence[Holder], site: Site) -> Iterator[Scalar]:
        start, stop, step = (adapt(as_term(x), int64, widen=True) for x in self.bounds)
        message = "the step of a range must not be zero"
        if step == _ZERO:
            raise OperatorValueError(f"{message}.", here())
        if not isinstance(step, Const):
            current().emit(Check(compute(p.NOT_EQUAL, step, _ZERO), Fault.VALUE, message, here()))
        is_simple = step == _ONE and start == _ZERO
        count = stop if is_simple else compute(p.RANGE_LENGTH, start, stop, step)
        if all(isinstance(bound, Const) for bound in (start, stop, step)) and not is_simple:
            count = Const(len(range(start.value, stop.value, step.value)), int64)  # type: ignore[union-attr]
        index: Operand
        trace, is_explicit = current(), type(self) is _Arange
        if site is not None and self._is_short():
            trace.short.add(site)
        for index in TracedLoop(count, carried, site, is_explicit).iterations():
            if not is_explicit:
                trace.magnitudes[index] = magnitude(count) or UNKNOWN_SIZE
            if self._is_reversed:
                index = compute(p.SUBTRACT, compute(p.SUBTRACT, count, _ONE), index)
            index = index if step == _ONE else compute(p.MULTIPLY, index, step)
            index = index if start == _ZERO else compute(p.ADD, start, index)
            yield Scalar(TracedTerm(index, int64, Kind.INDEX))


def make_range(*arguments: Any) -> Any:
    if not 1 <= len(arguments) <= 3 or not any(isinstance(x, Arithmetic) for x in arguments):
        return range(*arguments)
    start, stop, step = (0, *arguments, 1)[len(arguments) > 1 :][:3]
    return Range(start, stop, step)


class _Arange(Range):
    def _unrolled(self) -> range:
        _refuse_consumer(current())

    def indices(self, carried: Sequence[Holder] = ()) -> Iterator[Any]:
        return self.traced(carried, None)

    def __iter__(self) -> Iterator[Scalar]:
        """For a function that has no source."""
        frame = sys._getframe(1)
        if not sourceless.starts_for_statement(frame):
            _refuse_consumer(current())
        return self._checked(frame)

    def _checked(self, frame: Any) -> Iterator[Scalar]:
        for index in self.indices():
            check_consumer(current(), frame, 0)
            yield index


def arange(start: Any, stop: Any = None, step: Any = 1) -> Range:
    """`for i in arange(...)` is a loop in the kernel, also where `range` would be unrolled.

    >>> @ovl.operator
    ... def power_of_four(x):
    ...     pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    ...     product = 1
    ...     for _ in ovl.arange(4):
    ...         product *= x[pos]
    ...     y[pos] = product
    ...     return y
    >>> ovl.evaluate(power_of_four([2, 3])).tolist()
    [16, 81]
    """
    start, stop = (0, start) if stop is None else (start, stop)
    bounds = [adapt(as_term(x), int64, widen=True) for x in (start, stop, step)]
    if bounds[2] == _ZERO:
        raise OperatorValueError("the step of a range must not be zero.", here())
    start, stop, step = (Scalar(TracedTerm(bound, int64, Kind.INDEX)) for bound in bounds)
    return _Arange(start, stop, step)


def _refuse_consumer(trace: Trace) -> NoReturn:
    trace.refuse(
        "a loop or a branch of the kernel is traced once, so its items cannot go into a list, "
        "`zip` or the like. Use it in a `for` statement, or in `sum`, `min`, `max`, `any` or "
        "`all`, and compute any other index from the loop's own.",
        next(location_of(frame) for frame in stack() if not is_generator(frame)),
        trace.blocks[-1].site if trace.blocks else None,
    )


def check_consumer(trace: Trace, frame: Any, since: int) -> None:
    """A generator that yields inside a traced block needs its consumer to run inside it too."""
    if any(block.time > since for block in trace.blocks):
        if not sourceless.is_consumed_in_place(frame, trace.pulled):
            _refuse_consumer(trace)


def _iterator(iterable: Any, carried: Sequence[Holder]) -> Iterator[Any]:
    if isinstance(iterable, Range):
        return iterable.indices(carried)
    if isinstance(iterable, Tensor) and iterable.rank:
        return (iterable[k] for k in Range(0, iterable.shape[0], 1).indices(carried))
    return iter(iterable)  # type: ignore[no-any-return]


def _rolled(trace: Trace, iterable: Any) -> Any:
    """A short constant range as one of sizes, in a trace that tries those as loops."""
    if type(iterable) is not range or not iterable[1:] or iterable[_MAX_ROLLED:]:
        return iterable
    trace.has_constant_loops = True
    return Range(iterable.start, iterable.stop, iterable.step) if trace.rolls else iterable


def _pull(trace: Trace, iterator: Iterator[Any]) -> Iterator[Any]:
    start = trace.state.tick()
    while True:
        if any(block.since > start > block.time for block in trace.blocks):
            message = f"this iterator was left at {here()} by some workers, and not by others."
            trace.state.spoilt[id(iterator)] = iterator, message
        trace.pulled.append(iterator.gi_frame if type(iterator) is GeneratorType else None)
        try:
            item = next(iterator)
        except StopIteration:
            return
        finally:
            trace.pulled.pop()
        yield item


def each(iterable: Any) -> Any:
    """What a `for` clause of a generator expression runs over."""
    trace = active.get()
    if trace is None:
        return iterable
    iterable = _rolled(trace, iterable)
    is_lazy = isinstance(iterable, (Range, Tensor))  # the first clause is evaluated at once
    return _yielding(trace, iterable if is_lazy else iter(iterable))


def _yielding(trace: Trace, iterable: Any) -> Iterator[Any]:
    since = trace.state.tick()
    for item in _pull(trace, _iterator(iterable, ())):
        check_consumer(trace, sys._getframe(1), since)
        yield item


def when(test: Any) -> Iterator[None]:
    """An `if` clause of a generator expression, as a `for` clause with one item or none."""
    fork = branch(test)
    if isinstance(fork, Branch):
        check_consumer(current(), sys._getframe(1), 0)
    if fork.holds:
        yield None
    fork.otherwise()
    fork.join()


class _Statement:
    """A `for` or `while` statement. `break` leaves `exit`, and `continue` leaves `step`."""

    def __init__(self, frame: Frame, names: Names) -> None:
        self._frame, self._trace, self._carried = frame, frame.trace, frame.holders(names)
        self.step = self.exit = Region(frame.trace)
        self._trace.loops.append(self)

    def _iteration(self, item: Any) -> Iterator[Any]:
        self.step = Region(self._trace)
        yield item
        self._frame.end(self.step)

    def _some_have_left(self) -> bool:
        return any(block.since > self.exit.time >= block.time for block in self._trace.blocks)

    def finish(self) -> None:
        self._frame.end(self.exit)
        self._trace.loops.remove(self)


class For(_Statement):
    def __init__(self, frame: Frame, iterable: Any, names: Names) -> None:
        super().__init__(frame, names)
        self._iterable = iterable

    def __iter__(self) -> Iterator[Any]:
        trace, frame, iterable = self._trace, self._frame, _rolled(self._trace, self._iterable)
        items = self._constants(iterable) if type(iterable) is range else iterable
        iterator = _iterator(items, self._carried)
        for item in _pull(trace, iterator):
            if frame.is_running:
                yield from self._iteration(item)
            # The blocks that the iterator has open end when it is asked for more.
            if not frame.is_running and not any(b.time > self.exit.time for b in trace.blocks):
                break

    def _constants(self, numbers: range) -> Iterator[Any]:
        for place, number in enumerate(numbers):
            rest = numbers[place:] if self._some_have_left() else range(0)
            if rest[_MAX_UNROLLED_EXITS:] and (site := self._trace.guess()):
                yield from Range(rest.start, rest.stop, rest.step).traced(self._carried, site)
                return
            yield number


class While(_Statement):
    """Python runs the iterations for as long as it can tell the outcome of the test."""

    def __init__(self, frame: Frame, names: Names) -> None:
        super().__init__(frame, names)
        self._ended = Region(frame.trace)  # left when the test fails
        self._loop: TracedLoop | None = None
        self._site: Site = None
        self._is_traced = self._is_over = False
        self._effects = 0, 0  # the stores and changes that were made before the test

    def __iter__(self) -> Iterator[None]:
        trace, frame = self._trace, self._frame
        while not self._is_traced:
            self._effects = trace.stores, trace.state.changes
            yield from self._iteration(None)
            if self._is_over or not frame.is_running:
                return self._ended.end()
            if self._some_have_left() and not self._is_traced:
                self._site = trace.guess()
                self._is_traced = self._site is not None
        if self._site is not None and trace.most_unrolled:
            trace.short.add(self._site)
        self._loop = TracedLoop(ENDLESS, self._carried, self._site, False)
        for _ in self._loop.iterations():
            yield from self._iteration(None)
        return self._ended.end()

    def test(self, value: Any) -> bool:
        trace = self._trace
        if self._loop is None:
            if type(value) is Size and value.has_value and (not value.is_known or value):
                self._site = trace.guess()
            if self._site is None and not is_traced(value):
                self._is_over = not value
                return not self._is_over
            self._is_traced = True
            if self._effects == (trace.stores, trace.state.changes):
                return False  # it can simply be computed again, in the loop
        if isinstance(value, Arithmetic):
            leave_unless(value, self._ended)
        elif not value:
            leave_unless(False, self._ended)
        return True


def leave_unless(test: Any, region: Region) -> None:
    fork = Branch(test, is_plain=False)
    fork.otherwise()
    region.jump()
    fork.join()


class _While(WithBlock):
    def __init__(self, condition: Callable[[], Any]) -> None:
        super().__init__()
        self._condition = condition

    def iterations(self, carried: Sequence[Holder]) -> Iterator[None]:
        loop = TracedLoop(ENDLESS, carried, None, True)
        for _ in loop.iterations():
            leave_unless(self._condition(), loop.exit)
            yield None

    def _begin(self) -> None:
        self._iterations = self.iterations(())
        next(self._iterations)

    def _end(self) -> None:
        for _ in self._iterations:
            self._trace.refuse(
                "a name from outside is assigned with `=` inside this block, which only works in a "
                "function whose source can be read. Make it an `ovl.variable(initial, dtype)`, and "
                "assign it with `<<=`. If it is only a temporary, give it a new name.",
                self._location,
            )


def while_(condition: Callable[[], Any]) -> WithBlock:
    """`with while_(lambda: c):` repeats its block for as long as `c` is nonzero.

    >>> @ovl.operator
    ... def odd_part(x):
    ...     pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    ...     n = ovl.variable(x[pos])
    ...     with ovl.while_(lambda: n % 2 == 0):
    ...         n <<= n // 2
    ...     y[pos] = n
    ...     return y
    >>> ovl.evaluate(odd_part([12, 7])).tolist()
    [3, 7]
    """
    if not callable(condition):
        raise OperatorTypeError(
            "the condition of `while_` is tested on every iteration, so it must be a function: "
            "write `with ovl.while_(lambda: condition):`, or simply `while condition:`.",
            here(),
        )
    return _While(condition)


def iterations_of(frame: Frame, manager: Any, names: Names) -> Iterator[None]:
    """A `with while_(...)` in translated code, whose block can be traced again."""
    if isinstance(manager, _While):
        manager._claim()
        yield from manager.iterations(frame.holders(names))
    else:
        with manager:
            yield None


def _innermost_loop(name: str) -> TracedLoop | _Statement:
    trace = current()
    loops = [b for b in trace.blocks if isinstance(b, TracedLoop) and b.site is None]
    if loops and loops[-1].is_explicit:
        return loops[-1]
    if any(loop.is_explicit for loop in loops):
        trace.refuse(f"`{name}_` could mean either of two loops here. Write Python's `{name}`.")
    if not trace.loops:
        raise OperatorSyntaxError(f"`{name}_` must be inside a loop.", here())
    return trace.loops[-1]  # type: ignore[no-any-return]


def _leave(region: Region) -> None:
    if not region.jump():  # Python goes on with the next statement, which must not take effect
        leave_unless(False, region)


def break_() -> None:
    """Leaves the innermost `arange` or `while_` loop, or if there is none, the innermost loop.

    >>> @ovl.operator
    ... def whole_root(x):
    ...     pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    ...     for k in ovl.arange(100):
    ...         with ovl.if_(k * k > x[pos]):
    ...             ovl.break_()
    ...         y[pos] = k
    ...     return y
    >>> ovl.evaluate(whole_root([10, 25])).tolist()
    [3, 5]
    """
    _leave(_innermost_loop("break").exit)


def continue_() -> None:
    """Goes on with the next iteration of the loop that `break_` would leave.

    >>> @ovl.operator
    ... def largest_factor(x):
    ...     pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    ...     for k in ovl.arange(1, x[pos]):
    ...         with ovl.if_(x[pos] % k != 0):
    ...             ovl.continue_()
    ...         y[pos] = k
    ...     return y
    >>> ovl.evaluate(largest_factor([12, 7])).tolist()
    [6, 1]
    """
    _leave(_innermost_loop("continue").step)
