"""How values differ between the lanes of a vector, when one index counts up across them."""

from __future__ import annotations

from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    Compute,
    If,
    Load,
    Loop,
    Operand,
    Store,
    Value,
    operand_dim,
)
from ovl_tf.ir.types import int64


class Lanes:
    """Sorts values into uniform (stride 0), linear (another stride) and varying (no stride).

    Uniform and linear values stay scalars, which hold lane 0. A local buffer whose contents vary
    has a copy for each lane.
    """

    def __init__(self, body: Block, index: Value, carried: tuple[Buffer, ...] = ()) -> None:
        self.private: set[Buffer] = set(carried)
        self._strides: dict[Value, Dim | None] = {index: 1}
        self._levels: dict[Buffer, int] = {}  # how many masks enclose each local's allocation
        known = -1
        while known != len(self.private):
            known = len(self.private)
            self._block(body, 0)

    def stride(self, operand: Operand) -> Dim | None:
        return self._strides.get(operand, 0) if isinstance(operand, Value) else 0

    def is_uniform(self, *operands: Operand) -> bool:
        return all(self.stride(operand) == 0 for operand in operands)

    def is_masked(self, statement: If | Loop) -> bool:
        """Whether lanes may disagree on entering, or staying in, the statement's blocks."""
        if isinstance(statement, If):
            return not self.is_uniform(statement.condition)
        return not self.is_uniform(statement.count) or statement.running in self.private

    def _block(self, block: Block, level: int) -> None:
        for statement in block:
            match statement:
                case Compute(result):
                    self._strides[result] = self._computed_stride(statement)
                case Load(result, buffer, index):
                    is_shared = buffer not in self.private and self.is_uniform(*index)
                    self._strides[result] = 0 if is_shared else None
                case Allocate(buffer, fill):
                    self._levels[buffer] = level
                    if not self.is_uniform(fill):
                        self.private.add(buffer)
                case Store(buffer, index, value) if buffer in self._levels:
                    if level > self._levels[buffer] or not self.is_uniform(value, *index):
                        self.private.add(buffer)
                case If(_, then, otherwise):
                    self._block(then + otherwise, level + self.is_masked(statement))
                case Loop(_, _, body):
                    self._block(body, level + self.is_masked(statement))

    def _computed_stride(self, statement: Compute) -> Dim | None:
        primitive, arguments = statement.primitive, statement.arguments
        if self.is_uniform(*arguments):
            return 0
        a, b = self.stride(arguments[0]), self.stride(arguments[-1])
        if statement.result.dtype is not int64 or a is None or b is None:
            return None
        stride: Dim | None = None
        if primitive is p.NEGATIVE:
            stride = -a
        elif primitive in (p.ADD, p.SUBTRACT):
            stride = a + b if primitive is p.ADD else a - b
        elif primitive is p.MULTIPLY and 0 in (a, b):
            factor = arguments[a != 0]
            scale = dims.of(factor) if isinstance(factor, Value) else operand_dim(factor)
            assert scale is not None
            stride = scale * (a + b)
        terms = dims.terms(stride or 0)
        is_simple = len(terms) <= 4 and all(len(m) <= 6 and abs(k) < 1 << 48 for m, k in terms)
        return stride if is_simple else None
