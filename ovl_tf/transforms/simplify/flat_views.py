"""Finds the tensors that workers walk in flat order under another shape, as a reshape does.

Such a tensor takes the grid's shape, so that its divisions and its bounds checks go.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ovl_tf.analysis.affine import Forms
from ovl_tf.ir import dims, equalities
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim, Shape
from ovl_tf.ir.nodes import (
    Buffer,
    Check,
    Compute,
    Kernel,
    Load,
    Operand,
    Program,
    Role,
    Store,
    dim_operand,
    operand_dim,
    walk,
)
from ovl_tf.transforms.rewriter import Rewriter


def view_flat(program: Program) -> Program:
    if len(program.kernels) != 1:
        return program
    (kernel,) = program.kernels
    digits, indices = _Digits(kernel), dict[Buffer, list[Sequence[Operand]]]()
    for statement in walk(kernel.body):
        if isinstance(statement, (Load, Store)) and statement.buffer.role is not Role.LOCAL:
            indices.setdefault(statement.buffer, []).append(statement.index)
    viewed = {
        buffer
        for buffer, used in indices.items()
        if buffer.shape != kernel.grid
        and all(digits.unravel(index, buffer.shape) for index in used)
        and _are_equal(dims.product(buffer.shape), dims.product(kernel.grid), program)
    }
    return _Viewer(kernel, viewed).program(program) if viewed else program


class _Digit(NamedTuple):
    """`flat // unit % base`, where `flat` is the worker's number."""

    unit: Dim
    base: Dim | None = None


class _Digits:
    def __init__(self, kernel: Kernel) -> None:
        self._forms = forms = Forms(kernel.body)
        # The axes from one up to another, raveled, are a digit.
        self._known: dict[Dim, _Digit] = {}
        for first in range(len(kernel.grid)):
            form: Dim = 0
            for last in range(first, len(kernel.grid)):
                size = kernel.grid[last]
                form = form * size + (0 if size == 1 else dims.of(kernel.position[last]))
                is_top = dims.product(kernel.grid[:first]) == 1
                base = None if is_top else dims.product(kernel.grid[first : last + 1])
                self._known[form] = _Digit(dims.product(kernel.grid[last + 1 :]), base)
        for s in walk(kernel.body):
            if isinstance(s, Compute) and s.primitive in (p.FLOOR_DIVIDE, p.MOD):
                divisor = _size(s.arguments[1])
                if divisor and (digit := self._known.get(forms.of(s.arguments[0]))):
                    self._divide(s, digit, divisor)

    def _divide(self, statement: Compute, digit: _Digit, divisor: Dim) -> None:
        rest = None if digit.base is None else _quotient(digit.base, divisor)
        if digit.base is None or rest is not None:
            quotient, remainder = _Digit(digit.unit * divisor, rest), _Digit(digit.unit, divisor)
            is_remainder = statement.primitive is p.MOD
            self._known[dims.of(statement.result)] = remainder if is_remainder else quotient

    def unravel(self, index: Sequence[Operand], shape: Shape) -> bool:
        """Whether the index is the worker's number in a shape that has as many elements."""
        for axis, (component, size) in enumerate(zip(index, shape, strict=True)):
            unit, form = dims.product(shape[axis + 1 :]), self._forms.of(component)
            accepted = [_Digit(unit, size)]
            if dims.product(shape[:axis]) == 1:
                accepted.append(_Digit(unit))
            if not (size == 1 and form == 0) and self._known.get(form) not in accepted:
                return False
        return True


def _size(operand: Operand) -> Dim | None:
    dim = operand_dim(operand)
    return dim if dim is not None and dims.is_nonnegative(dim) else None


def _quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """If one divides the other as polynomials do, with a quotient of a single term."""
    if 0 in (dividend, divisor):
        return None
    leading = (dims.from_terms(dims.terms(dim)[:1]) for dim in (dividend, divisor))
    quotient = dims.floor_divide(*leading)
    return quotient if quotient * divisor == dividend else None


def _are_equal(left: Dim, right: Dim, program: Program) -> bool:
    """Outright, or by a requirement such as that a size divides evenly."""
    solved = equalities.solve(program.requirements)
    zeros = (r.left - r.right for r in program.requirements if r.relation == "==")
    return left == right or any(_quotient(left - right, dims.substitute(z, solved)) for z in zeros)


class _Viewer(Rewriter):
    def __init__(self, kernel: Kernel, viewed: set[Buffer]) -> None:
        super().__init__()
        self._kernel, self._viewed = kernel, viewed
        self._totals = {dims.product(kernel.grid), *(dims.product(b.shape) for b in viewed)}

    def define(self, buffer: Buffer) -> Buffer:
        shape = self._kernel.grid if buffer in self._viewed else buffer.shape
        self.buffers[buffer] = replace(buffer, shape=shape)
        return self.buffers[buffer]

    def element(self, access: Load | Store) -> tuple[Buffer, tuple[Operand, ...]]:
        buffer, index = super().element(access)
        is_viewed = access.buffer in self._viewed
        return buffer, self.operands(self._kernel.position) if is_viewed else index

    def check(self, check: Check) -> None:
        """Wherever there is a worker, no factor of the grid's size is zero."""
        test = self.builder.definition(self.operand(check.condition))
        if test and test.primitive is p.NOT_EQUAL and dim_operand(0) in test.arguments:
            divisor = _size(test.arguments[test.arguments[0] == dim_operand(0)])
            if divisor and any(_quotient(total, divisor) for total in self._totals):
                return
        super().check(check)
