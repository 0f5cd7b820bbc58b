"""Turns small local tensors into separate variables, which can live in registers.

That needs constant indices, so the loops that walk such a tensor are unrolled. A few accesses may
remain whose index is data: each of those chooses among the variables.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.cost import repeats
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    TRUE,
    Allocate,
    Block,
    Buffer,
    Const,
    Load,
    Loop,
    Operand,
    Program,
    Store,
    operand_dim,
    walk,
)
from ovl_tf.ir.types import int32
from ovl_tf.transforms.bounds_checks import check_as_accessed
from ovl_tf.transforms.rewriter import Rewriter
from ovl_tf.transforms.simplify.unrolling import unroll_over

_MAX_ELEMENTS = 64
_MAX_VARYING_ELEMENTS = 32  # of a tensor with an index that is not a constant
_VECTOR = 8  # elements; loops along whole vectors are better vectorised than unrolled
# How many statements to unroll. An index that is a variable is much the slower one to leave.
_ROOM_FOR_COUNTERS, _ROOM_FOR_VARIABLES = 600, 6000


def replace_with_scalars(program: Program) -> Program:
    program = _split(program)
    if rooms := _worth_unrolling(program):
        unrolled = unroll_over(program, rooms, max(rooms.values()))
        split = _split(unrolled)
        program = program if split is unrolled else split
    return program


def _body(program: Program) -> Block:
    return tuple(s for kernel in program.kernels for s in kernel.body)


def _is_within(buffer: Buffer, most: int) -> bool:
    size = dims.product(buffer.shape)
    return bool(buffer.shape) and isinstance(size, int) and 0 < size <= most


def _worth_unrolling(program: Program) -> dict[Buffer, int]:
    statements, rooms = list(walk(_body(program))), dict[Buffer, int]()
    allocated = (s.buffer for s in statements if isinstance(s, Allocate))
    small = {buffer for buffer in allocated if _is_within(buffer, _MAX_VARYING_ELEMENTS)}
    forms = Forms(_body(program) if small else ())
    counters = {s.index for s in statements if isinstance(s, Loop)}
    for s in statements:
        if isinstance(s, (Load, Store)) and s.buffer in small:
            if not all(counters.issuperset(values_in(forms.of(x))) for x in s.index):
                rooms[s.buffer] = _ROOM_FOR_VARIABLES
            elif dims.typical(s.buffer.shape[-1]) % _VECTOR:
                rooms.setdefault(s.buffer, _ROOM_FOR_COUNTERS)
    return rooms


def _split(program: Program) -> Program:
    small, fixed, varying = set[Buffer](), Counter[Buffer](), Counter[Buffer]()
    for s, times in repeats(_body(program)):
        if isinstance(s, Allocate) and _is_within(s.buffer, _MAX_ELEMENTS):
            small.add(s.buffer)
        elif isinstance(s, (Load, Store)) and s.buffer in small:
            (fixed if _is_fixed_and_in_range(s) else varying)[s.buffer] += times
    chosen = {
        buffer
        for buffer in small
        if varying[buffer] <= fixed[buffer] * _is_within(buffer, _MAX_VARYING_ELEMENTS)
    }
    return _Splitter(chosen).program(program) if chosen else program


def _is_fixed_and_in_range(access: Load | Store) -> bool:
    pairs = zip(map(operand_dim, access.index), access.buffer.shape, strict=True)
    return all(isinstance(i, int) and isinstance(n, int) and 0 <= i < n for i, n in pairs)


class _Splitter(Rewriter):
    def __init__(self, chosen: set[Buffer]) -> None:
        super().__init__()
        self._chosen = chosen
        self._variables: dict[Buffer, dict[tuple[int, ...], Buffer]] = {}

    def allocate(self, allocate: Allocate) -> None:
        buffer = allocate.buffer
        if buffer not in self._chosen:
            return super().allocate(allocate)
        self._variables[buffer] = {
            index: self.builder.variable(self.operand(allocate.fill), buffer.name)
            for index in itertools.product(*(range(dims.typical(n)) for n in buffer.shape))
        }

    def _possible(self, access: Load | Store) -> Iterator[tuple[Buffer, tuple[int, ...]]]:
        """The variables that an access may mean, with their places."""
        known = [x.value if isinstance(x, Const) else None for x in access.index]
        for place, variable in self._variables[access.buffer].items():
            if all(k is None or k == own for k, own in zip(known, place, strict=True)):
                yield variable, place

    def _choices(self, access: Load | Store) -> Iterator[tuple[Buffer, Operand]]:
        """The same, each with whether it is meant."""
        builder, index = self.builder, self.operands(access.index)
        check_as_accessed(builder, access, index)
        # More of them fit in a vector.
        narrow = [builder.compute(p.CAST, component, dtype=int32) for component in index]
        for variable, place in self._possible(access):
            is_meant: Operand = TRUE
            for component, k in zip(narrow, place, strict=True):
                is_equal = builder.compute(p.EQUAL, component, Const(k, int32))
                is_meant = builder.compute(p.AND, is_meant, is_equal)
            yield variable, is_meant

    def load(self, load: Load) -> Operand:
        if load.buffer not in self._chosen:
            return super().load(load)
        value: Operand = Const(0, load.result.dtype)
        for variable, is_meant in self._choices(load):
            own = self.builder.load(variable, name=load.result.name)
            value = self.builder.compute(p.WHERE, is_meant, own, value)
        return value

    def store(self, store: Store) -> None:
        if store.buffer not in self._chosen:
            return super().store(store)
        builder, value = self.builder, self.operand(store.value)
        for variable, is_meant in self._choices(store):
            old = value if is_meant == TRUE else builder.load(variable)
            builder.store(variable, (), builder.compute(p.WHERE, is_meant, value, old))
        return None

    def changed_by(self, block: Block) -> list[Buffer]:
        stores = (s for s in walk(block) if isinstance(s, Store) and s.buffer in self._variables)
        return super().changed_by(block) + [v for s in stores for v, _ in self._possible(s)]
