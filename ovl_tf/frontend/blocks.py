"""The nested blocks that a trace grows, and how they become IR.

Unlike the IR's, these blocks can be added to after they have closed, and can be left by a jump.
In the IR a jump clears a flag, and what it would skip goes under a branch on that flag.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ovl_tf.errors import Location, OperatorValueError
from ovl_tf.frontend.frames import here
from ovl_tf.ir.nodes import (
    FALSE,
    MAX_DEPTH,
    TRUE,
    Allocate,
    Block,
    Buffer,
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

Items = list[Any]  # statements, the nodes below, and further lists that stand for their items


class TooLargeError(OperatorValueError):
    """An operator is past a limit on its length or its depth."""


class Flag(Buffer):
    """A variable that a jump clears."""

    @staticmethod
    def named(name: str) -> Flag:
        return Flag(name, bool_, (), Role.LOCAL)


class Scope:
    def __init__(self, outer: Scope | None = None) -> None:
        self.items: Items = []
        self.sees: set[Scope] = {self, *(outer.sees if outer else ())}  # whose values it may use
        self.arms: list[Any] = []  # the `if_` blocks in it that an `else_` could follow
        self.is_dead = False  # every worker that got here has jumped away or failed


class Fork(NamedTuple):
    condition: Operand
    then: Scope
    otherwise: Scope


class Repeat:
    def __init__(self, count: Operand) -> None:
        self.count, self.index, self.body = count, Value(int64), Scope()
        self.running = Flag.named("running")
        self.iterating = Flag.named("iterating")  # the rest of this iteration is still to be run


class Span:
    """Statements that a jump can skip to the end of."""

    def __init__(self, body: Scope) -> None:
        self.body, self.staying = body, Flag.named("staying")


class Jump(NamedTuple):
    flags: tuple[Flag, ...]


def flattened(items: Items) -> Iterator[Any]:
    pending = [iter(items)]
    while pending:
        for item in pending[-1]:
            if isinstance(item, list):
                pending.append(iter(item))
                break
            yield item
        else:
            pending.pop()


def freeze(scope: Scope, location: Location) -> Block:
    block: list[Statement] = []
    for item in flattened(scope.items):
        match item:
            case Fork(condition, then, otherwise):
                block.append(If(condition, freeze(then, location), freeze(otherwise, location)))
            case Span(body=body, staying=staying):
                block += _skipping(freeze(body, location), staying, location)
            case Repeat(count=count, body=body, index=index, running=running, iterating=iterating):
                inner = _skipping(freeze(body, location), iterating, location)
                if running in stored_buffers(inner):
                    block += Allocate(running, TRUE), Loop(index, count, inner, running)
                else:
                    block.append(Loop(index, count, inner))
            case Jump(flags):
                return *block, *(Store(flag, (), FALSE) for flag in flags)
            case _:
                block.append(item)
    return tuple(block)


def _skipping(block: Block, flag: Flag, location: Location) -> Block:
    """The block, in which nothing runs once `flag` is cleared."""

    def clears(statement: Statement) -> bool:
        if isinstance(statement, If):
            return all(any(map(clears, arm)) for arm in (statement.then, statement.otherwise))
        return isinstance(statement, Store) and statement.buffer is flag

    def guarded(block: Block, depth: int) -> Block:
        check_depth(depth, location)
        place = next((k for k, s in enumerate(block) if flag in stored_buffers((s,))), None)
        if place is None:
            return block
        head, statement, rest = block[:place], block[place], block[place + 1 :]
        if isinstance(statement, Store):
            return *head, *itertools.takewhile(_is_part_of_jump, block[place:])
        if isinstance(statement, If):
            then, otherwise = statement.then, statement.otherwise
            if any(map(clears, then)):
                otherwise, rest = otherwise + rest, ()
            elif any(map(clears, otherwise)):
                then, rest = then + rest, ()
            then, otherwise = guarded(then, depth + 1), guarded(otherwise, depth + 1)
            statement = replace(statement, then=then, otherwise=otherwise)
        if not rest:
            return *head, statement
        is_set = Value(bool_)
        return *head, statement, Load(is_set, flag, ()), If(is_set, guarded(rest, depth + 1))

    return (Allocate(flag, TRUE), *guarded(block, 0)) if flag in stored_buffers(block) else block


def _is_part_of_jump(statement: Statement) -> bool:
    return isinstance(statement, Store) and isinstance(statement.buffer, Flag)


def check_depth(depth: int, location: Location | None = None) -> None:
    if depth > MAX_DEPTH:
        raise TooLargeError(
            f"blocks nest more than {MAX_DEPTH} deep, counting each `elif` and each early exit "
            "as a level. Use a loop over `ovl.arange`, or separate `if` statements.",
            location or here(),
        )
