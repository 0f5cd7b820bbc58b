"""Removes the primitives that only mean something to differentiation."""

from __future__ import annotations

from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import Compute, Operand, Program
from ovl_tf.transforms.rewriter import Rewriter
from ovl_tf.transforms.terms import Term


def desugar(program: Program) -> Program:
    return _Desugarer().program(program)


class _Desugarer(Rewriter):
    def compute(self, statement: Compute) -> Operand:
        if statement.primitive is p.STOP_GRADIENT:
            return self.operand(statement.arguments[0])
        if statement.primitive is p.SCALE:
            a, b = (Term(self.builder, x) for x in self.operands(statement.arguments))
            return (a * b).only_if(a.not_equal(0)).operand
        return super().compute(statement)
