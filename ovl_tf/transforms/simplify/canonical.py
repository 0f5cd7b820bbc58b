"""Folds constants, shares repeated work, and writes sizes that must be equal alike."""

from __future__ import annotations

from dataclasses import replace

from ovl_tf.ir import equalities
from ovl_tf.ir.nodes import Program
from ovl_tf.transforms.rewriter import KernelRewriter, Rewriter
from ovl_tf.transforms.simplify.dead_code import prune
from ovl_tf.transforms.simplify.peeling import peel_first_iterations


def simplify(program: Program) -> Program:
    return peel_first_iterations(Rewriter(equalities.solve(program.requirements)).program(program))


def tidied(program: Program) -> Program:
    """Simplified, with the same inputs and with every access that could fail."""
    simple = with_signature_of(program, simplify(program))
    return replace(simple, kernels=tuple(prune(k, keep_accesses=True) for k in simple.kernels))


def with_signature_of(source: Program, program: Program) -> Program:
    """A simplified program with the inputs of `source`, whose unknown sizes are plain symbols."""
    copy = KernelRewriter()
    copy.buffers.update(zip(program.inputs, source.inputs, strict=True))
    return replace(program, inputs=source.inputs, kernels=tuple(map(copy.kernel, program.kernels)))
