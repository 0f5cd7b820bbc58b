"""Turns integer division by a power of two into bit operations, which vectors have."""

from __future__ import annotations

from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import Compute, Const, Operand, Program, walk
from ovl_tf.transforms.rewriter import Rewriter


def divide_by_shifting(program: Program) -> Program:
    statements = (s for kernel in program.kernels for s in walk(kernel.body))
    return _Shifter().program(program) if any(map(_power_of_two, statements)) else program


def _power_of_two(statement: object) -> int | None:
    """The divisor of a floored division, if it is one."""
    if isinstance(statement, Compute) and statement.primitive in (p.FLOOR_DIVIDE, p.MOD):
        divisor = statement.arguments[1]
        if isinstance(divisor, Const) and divisor.dtype.is_integer and divisor.value > 0:
            return int(divisor.value) if int(divisor.value).bit_count() == 1 else None
    return None


class _Shifter(Rewriter):
    def compute(self, statement: Compute) -> Operand:
        divisor = _power_of_two(statement)
        if divisor is None:
            return super().compute(statement)
        is_remainder, result = statement.primitive is p.MOD, statement.result
        bits = Const(divisor - 1 if is_remainder else divisor.bit_length() - 1, result.dtype)
        dividend = self.operand(statement.arguments[0])
        primitive = p.AND if is_remainder else p.RIGHT_SHIFT
        return self.builder.compute(primitive, dividend, bits, name=result.name)
