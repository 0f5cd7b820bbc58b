"""Finds the ops whose outputs are only runs of their inputs' elements, as a reshape's is."""

from __future__ import annotations

from typing import NamedTuple

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import Compute, Load, Operand, Program, Role, Store


class Alias(NamedTuple):
    input: int
    start: Dim  # in elements


def aliases_of(program: Program) -> list[Alias]:
    """One for each output, or none. The program is flat, with merged axes."""
    if len(program.kernels) != 1 or len(program.kernels[0].grid) > 1:
        return []
    (kernel,) = program.kernels
    forms, worker = Forms(kernel.body), dims.of(kernel.position[0]) if kernel.grid else 0
    loads: dict[Operand, Load] = {}
    found = {}
    for statement in kernel.body:
        match statement:
            case Load(value, source) if source.role is Role.INPUT:
                loads[value] = statement
            case Store(target, (offset,), value, accumulate=False) if value in loads:
                source, start = loads[value].buffer, forms.of(loads[value].index[0]) - worker
                is_whole = forms.of(offset) == worker and target.shape == (kernel.grid or (1,))
                if values_in(start) or not is_whole or source.dtype is not target.dtype:
                    return []
                found[target] = Alias(program.inputs.index(source), start)
            case _ if not isinstance(statement, Compute):
                return []
    return [found[b] for b in program.outputs] if found.keys() == {*program.outputs} else []
