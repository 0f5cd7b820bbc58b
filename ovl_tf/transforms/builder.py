"""Builds blocks of IR, folding constants and reusing what is already computed on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator

from ovl_tf.analysis.scoped import Scoped
from ovl_tf.errors import NOWHERE, Location
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    FALSE,
    TRUE,
    Allocate,
    Block,
    Buffer,
    Check,
    Compute,
    If,
    Load,
    Loop,
    Operand,
    Role,
    Statement,
    Store,
    Value,
    stored_buffers,
    walk,
)
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import DType
from ovl_tf.transforms.folding import fold


class Builder:
    def __init__(self) -> None:
        self._statements: list[Statement] = []
        # Keyed by a computation, an element of a read-only buffer or a condition.
        self._known: Scoped[Hashable, Operand] = Scoped()
        # Of each local buffer, the element that was last used, and what it holds.
        self._elements: Scoped[Hashable, tuple[tuple[Operand, ...], Operand]] = Scoped()
        self._definitions: dict[Operand, Compute] = {}
        self._iteration = 0  # part of a variable's key; a new one forgets every variable
        # Stores to local buffers that nothing has seen yet, each with the value that it replaced.
        self._unseen: dict[Buffer, tuple[Store, Operand | None]] = {}
        self._withdrawn: set[Statement] = set()

    def _key(self, variable: Buffer) -> Hashable:
        return variable, self._iteration

    def append(self, statement: Statement) -> None:
        """Takes a statement as it is."""
        self._statements.append(statement)
        self._see((statement,))
        self._forget(stored_buffers((statement,)))

    def definition(self, operand: Operand) -> Compute | None:
        return self._definitions.get(operand)

    def compute(
        self, primitive: Primitive, *arguments: Operand, dtype: DType | None = None, name: str = ""
    ) -> Operand:
        dtype = dtype or primitive.result_dtype([argument.dtype for argument in arguments])
        key = primitive, arguments, dtype
        result = self._known.get(key) or fold(self, primitive, arguments, dtype)
        if result is None:
            result = self._known[key] = Value(dtype, name)
            self._definitions[result] = Compute(result, primitive, arguments)
            self._statements.append(self._definitions[result])
        return result

    def load(
        self,
        buffer: Buffer,
        index: tuple[Operand, ...] = (),
        location: Location = NOWHERE,
        name: str = "",
    ) -> Operand:
        is_local = buffer.role is Role.LOCAL
        result = self._held(buffer, index) if is_local else self._known.get((buffer, index))
        if result is None:
            result = Value(buffer.dtype.computed, name)
            self._statements.append(Load(result, buffer, index, location))
            self._unseen.pop(buffer, None)
            if is_local:
                self._elements[self._key(buffer)] = index, result
            else:
                self._known[buffer, index] = result
        return result

    def _held(self, buffer: Buffer, index: tuple[Operand, ...]) -> Operand | None:
        place, value = self._elements.get(self._key(buffer)) or (None, None)
        return value if place == index else None

    def store(
        self,
        buffer: Buffer,
        index: tuple[Operand, ...],
        value: Operand,
        location: Location = NOWHERE,
        accumulate: bool = False,
    ) -> None:
        store = Store(buffer, index, value, location, accumulate)
        if buffer.role is Role.LOCAL:
            old = self._held(buffer, index)
            if buffer in self._unseen and self._unseen[buffer][0].index == index:
                overwritten, old = self._unseen.pop(buffer)
                self._withdrawn.add(overwritten)
            self._elements[self._key(buffer)] = index, value
            if old == value:
                return
            self._unseen[buffer] = store, old
        self._statements.append(store)

    def allocate(self, buffer: Buffer, fill: Operand) -> None:
        if buffer.is_variable:
            self._elements[self._key(buffer)] = (), fill
        self._statements.append(Allocate(buffer, fill))

    def variable(self, initial: Operand, name: str = "") -> Buffer:
        buffer = Buffer(name, initial.dtype, (), Role.LOCAL)
        self.allocate(buffer, initial)
        return buffer

    def check(self, check: Check) -> None:
        if self.decided(check.condition) != TRUE:
            self._statements.append(check)
            self._known[check.condition] = TRUE

    def decided(self, condition: Operand) -> Operand:
        """The condition, or the constant that an enclosing branch or a check makes it."""
        return self._known.get(condition) or condition

    @contextlib.contextmanager
    def block(self, changing: Iterable[Buffer] = ()) -> Iterator[list[Statement]]:
        """Collects statements. A loop's body names the buffers that past iterations may change."""
        outer = self._statements, self._unseen
        self._statements, self._unseen = [], {}
        with self._known.scope(), self._elements.scope():
            self._forget(changing)
            yield self._statements
        self._statements[:] = [s for s in self._statements if s not in self._withdrawn]
        self._statements, self._unseen = outer

    @contextlib.contextmanager
    def loop_body(self) -> Iterator[list[Statement]]:
        """A block for a loop that may change any variable."""
        self._iteration += 1
        with self.block() as statements:
            yield statements
        self._iteration -= 1

    @contextlib.contextmanager
    def arm(self, condition: Operand, holds: bool = True) -> Iterator[list[Statement]]:
        """A block for one side of a branch."""
        with self.block() as statements:
            self._known[condition] = TRUE if holds else FALSE
            yield statements

    def branch(
        self, condition: Operand, then: Iterable[Statement], otherwise: Iterable[Statement] = ()
    ) -> None:
        arms: tuple[Block, Block] = tuple(then), tuple(otherwise)
        if not arms[0] and arms[1]:
            condition, arms = self.compute(p.INVERT, condition), (arms[1], ())
        if arms[0]:
            self.append(If(condition, *arms))

    def loop(
        self, index: Value, count: Operand, body: Iterable[Statement], running: Buffer | None = None
    ) -> None:
        self.append(Loop(index, count, tuple(body), running))

    def _see(self, block: Block) -> None:
        for s in walk(block) if self._unseen else ():
            buffer = s.running if isinstance(s, Loop) else getattr(s, "buffer", None)
            if buffer is not None:
                self._unseen.pop(buffer, None)

    def _forget(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._elements[self._key(buffer)] = None
