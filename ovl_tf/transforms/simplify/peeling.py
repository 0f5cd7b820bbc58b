"""Takes the first iteration out of a loop that has a flag to tell it from the others.

Python's `max` of a generator is such a loop. What is left of it is a plain reduction.
"""

from __future__ import annotations

from collections import Counter

from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    Allocate,
    Buffer,
    Const,
    Load,
    Loop,
    Operand,
    Program,
    Store,
    dim_operand,
    walk,
)
from ovl_tf.ir.types import bool_
from ovl_tf.transforms.rewriter import Rewriter
from ovl_tf.transforms.terms import Term, repeat, when

_MAX_STATEMENTS = 60


def peel_first_iterations(program: Program) -> Program:
    loops = (s for kernel in program.kernels for s in walk(kernel.body) if isinstance(s, Loop))
    return _Peeler().program(program) if any(map(_flags_of, loops)) else program


def _flags_of(loop: Loop) -> dict[Buffer, Const]:
    """The variables that the loop reads, and that every iteration sets to the same constant."""
    flags = {
        s.buffer: s.value
        for s in loop.body
        if isinstance(s, Store) and s.buffer.is_variable and isinstance(s.value, Const)
        if s.buffer.dtype is bool_
    }
    statements = list(walk(loop.body)) if flags and loop.running is None else []
    if len(statements) > _MAX_STATEMENTS:
        return {}
    writes = Counter(s.buffer for s in statements if isinstance(s, (Allocate, Store)))
    read = {s.buffer for s in statements if isinstance(s, Load)}
    return {flag: value for flag, value in flags.items() if writes[flag] == 1 and flag in read}


class _Peeler(Rewriter):
    def __init__(self) -> None:
        super().__init__()
        self._settled: dict[Buffer, Const] = {}

    def load(self, load: Load) -> Operand:
        return self._settled.get(load.buffer) or super().load(load)

    def store(self, store: Store) -> None:
        if store.buffer not in self._settled:
            super().store(store)

    def loop(self, loop: Loop) -> None:
        flags, builder = _flags_of(loop), self.builder
        if not flags:
            return super().loop(loop)
        count = Term(builder, self.operand(loop.count))
        runs = builder.compute(p.LESS, dim_operand(0), count.operand)
        before = {flag: builder.load(self.buffers[flag]) for flag in flags}
        with when(builder, runs):
            self.values[loop.index] = dim_operand(0)
            self.block(loop.body)
            self._settled, outer = self._settled | flags, self._settled
            with repeat(builder, (count - 1).operand, loop.index.name) as index:
                self.values[loop.index] = (Term(builder, index) + 1).operand
                self.block(loop.body)
            self._settled = outer
        # So that a later test of the flag is a test of the count.
        for flag, value in flags.items():
            builder.store(
                self.buffers[flag], (), builder.compute(p.WHERE, runs, value, before[flag])
            )
        return None
