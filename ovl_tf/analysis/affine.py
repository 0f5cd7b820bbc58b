"""Integer values as polynomials over positions, loop indices, sizes and whatever is left."""

from __future__ import annotations

from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim, Poly
from ovl_tf.ir.nodes import Block, Compute, Const, Operand, Value, operands, walk
from ovl_tf.ir.types import int64

_MAX_TERMS = 24
_MAX_DEGREE = 8


class Forms:
    """An int64 value equals its form modulo 2**64, since the arithmetic wraps."""

    def __init__(self, block: Block = ()) -> None:
        self.known: dict[Value, Dim] = {}
        for statement in walk(block):
            if isinstance(statement, Compute) and statement.result.dtype is int64:
                form = self.derive(statement)
                if form is not None:
                    self.known[statement.result] = form

    def of(self, operand: Operand) -> Dim:
        if isinstance(operand, Const):
            return int(operand.value)
        if isinstance(operand, Poly):
            return operand
        return self.known[operand] if operand in self.known else dims.of(operand)

    def derive(self, statement: Compute) -> Dim | None:
        """The form of a sum, difference or product, unless it is too large to be of use."""
        primitive = statement.primitive
        if primitive not in (p.ADD, p.SUBTRACT, p.MULTIPLY, p.NEGATIVE):
            return None
        a, b = self.of(statement.arguments[0]), self.of(statement.arguments[-1])
        if primitive is p.MULTIPLY:
            form = a * b
        else:
            form = a + b if primitive is p.ADD else a - b if primitive is p.SUBTRACT else -a
        terms = dims.terms(form)
        is_small = all(len(atoms) <= _MAX_DEGREE and abs(k) < 1 << 63 for atoms, k in terms)
        return form if is_small and len(terms) <= _MAX_TERMS else None


def values_in(form: Dim) -> list[Value]:
    """The values that a form is over, oldest first."""
    found = {atom for atom in dims.atoms(form) if isinstance(atom, Value)}
    return sorted(found, key=lambda value: value.order)


def sizes_in(block: Block) -> list[Poly]:
    """The operands that are only known at launch."""
    return [item for s in walk(block) for item in operands(s) if isinstance(item, Poly)]
