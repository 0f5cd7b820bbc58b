"""The adjoint of each computation, from the partial derivatives in the primitives' records."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import Compute, Const, Operand
from ovl_tf.transforms.terms import Term


class Adjoint(NamedTuple):
    """The gradient so far with respect to one value."""

    operand: Operand
    # Whether it may be zero because the value went unused. That zero must survive an infinite or
    # NaN partial derivative, as with `where(x > 1, 1 / x, 0)` at 0.
    may_be_unused: bool


def is_differentiable(statement: Compute) -> bool:
    """False where the derivative is zero: `floor`, comparisons, integers, `stop_gradient`."""
    is_float = statement.result.dtype.is_float and statement.arguments[-1].dtype.is_float
    return is_float and statement.primitive.partials is not p.FLAT


def pull_back(
    statement: Compute, seed: Term, may_be_unused: bool, result: Term, arguments: Sequence[Term]
) -> list[Adjoint | None]:
    """What each argument receives of the result's adjoint, `seed`."""
    primitive, builder = statement.primitive, seed.builder
    if primitive is p.CAST:
        narrowed = builder.compute(p.CAST, seed.operand, dtype=arguments[0].operand.dtype)
        return [Adjoint(narrowed, may_be_unused)]
    if primitive is p.WHERE:
        return [None, *_choose(seed, arguments[0])]
    if primitive in (p.MINIMUM, p.MAXIMUM):  # a tie goes to the first, as in TensorFlow
        low, high = arguments if primitive is p.MINIMUM else arguments[::-1]
        return [*_choose(seed, low.less_equal(high))]
    if primitive is p.SCALE:
        first, second = arguments
        return [Adjoint(seed.scale(second).operand, True), Adjoint(first.scale(seed).operand, True)]
    if primitive is p.MULTIPLY and statement.arguments[0] is statement.arguments[1]:
        return [
            Adjoint(_times(seed + seed, arguments[0].operand, may_be_unused), may_be_unused),
            None,
        ]
    assert primitive.partials is not None, primitive
    partials = primitive.partials(result, *arguments)
    return [
        Adjoint(_times(seed, seed.like(partial), may_be_unused), may_be_unused)
        for partial in (partials if isinstance(partials, tuple) else (partials,))
    ]


def _choose(seed: Term, condition: Term) -> tuple[Adjoint, Adjoint]:
    first, second = seed.only_if(condition), seed.only_if(condition.invert())
    return Adjoint(first.operand, True), Adjoint(second.operand, True)


def _times(seed: Term, partial: Operand, keep_zero: bool) -> Operand:
    if partial == Const(-1, partial.dtype):
        return (-seed).operand
    is_finite = isinstance(partial, Const) and abs(partial.value) < float("inf")
    return (seed.scale(partial) if keep_zero and not is_finite else seed * partial).operand
