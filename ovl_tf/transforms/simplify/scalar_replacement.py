"""Turns small local tensors that are only indexed by constants into separate variables."""

from __future__ import annotations

import itertools

from ovl_tf.ir import dims
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    Load,
    Operand,
    Program,
    Store,
    operand_dim,
    walk,
)
from ovl_tf.transforms.rewriter import Rewriter

_MAX_ELEMENTS = 64


def replace_with_scalars(program: Program) -> Program:
    candidates: set[Buffer] = set()
    for statement in walk(tuple(s for kernel in program.kernels for s in kernel.body)):
        if isinstance(statement, Allocate) and _is_small(statement.buffer):
            candidates.add(statement.buffer)
        elif isinstance(statement, (Load, Store)) and not _is_fixed_and_in_range(statement):
            candidates.discard(statement.buffer)
    return _Splitter(candidates).program(program) if candidates else program


def _is_small(buffer: Buffer) -> bool:
    size = dims.product(buffer.shape)
    return bool(buffer.shape) and isinstance(size, int) and 0 < size <= _MAX_ELEMENTS


def _is_fixed_and_in_range(access: Load | Store) -> bool:
    pairs = zip(map(operand_dim, access.index), access.buffer.shape, strict=True)
    return all(isinstance(i, int) and isinstance(n, int) and 0 <= i < n for i, n in pairs)


class _Splitter(Rewriter):
    def __init__(self, candidates: set[Buffer]) -> None:
        super().__init__()
        self._candidates = candidates
        self._variables: dict[Buffer, dict[tuple[object, ...], Buffer]] = {}

    def allocate(self, allocate: Allocate) -> None:
        buffer = allocate.buffer
        if buffer not in self._candidates:
            return super().allocate(allocate)
        self._variables[buffer] = {
            index: self.builder.variable(self.operand(allocate.fill), buffer.name)
            for index in itertools.product(*(range(dims.typical(n)) for n in buffer.shape))
        }

    def element(self, access: Load | Store) -> tuple[Buffer, tuple[Operand, ...]]:
        if access.buffer not in self._candidates:
            return super().element(access)
        return self._variables[access.buffer][tuple(map(operand_dim, access.index))], ()

    def changed_by(self, block: Block) -> list[Buffer]:
        stores = (s for s in walk(block) if isinstance(s, Store) and s.buffer in self._variables)
        return super().changed_by(block) + [self.element(store)[0] for store in stores]
