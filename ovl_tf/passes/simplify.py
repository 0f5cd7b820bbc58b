"""Folds constants, shares repeated work, and writes sizes that must be equal alike."""

from __future__ import annotations

from ovl_tf.ir import equalities
from ovl_tf.ir.nodes import Program
from ovl_tf.passes.rewriter import Rewriter


def simplify(program: Program) -> Program:
    return Rewriter(equalities.solve(program.requirements)).program(program)
