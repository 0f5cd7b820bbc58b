"""Prepares a recurrent cell, and its gradient, to run on any few rows of a batch."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import replace

from ovl_tf.analysis.accesses import accesses_of
from ovl_tf.analysis.affine import Forms
from ovl_tf.errors import NOWHERE, OperatorValueError
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Poly
from ovl_tf.ir.graph import Argument, Graph, Step
from ovl_tf.ir.nodes import (
    Allocate,
    Buffer,
    Compute,
    Const,
    Load,
    Operand,
    Program,
    Requirement,
    Statement,
    Store,
    operands,
    walk,
)
from ovl_tf.ir.recurrence import CellForm, Recurrence
from ovl_tf.ir.wiring import check_cell_wiring
from ovl_tf.transforms.autodiff.chain import backward
from ovl_tf.transforms.bounds_checks import decide_ranges
from ovl_tf.transforms.fusion.fuse import fuse
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.simplify.canonical import simplify
from ovl_tf.transforms.simplify.dead_code import remove_dead_code


@functools.lru_cache(maxsize=256)
def form_of(recurrence: Recurrence) -> CellForm:
    r, cell = recurrence, recurrence.cell
    (step, *others) = cell.steps or (None,)
    returns_a_product = {Argument(0), Argument(1)} & set(cell.outputs)
    is_plain = not (step is None or others or step.rule() is not None or returns_a_product)
    summed = _summed(cell.steps[0]) if is_plain else None
    reads_noise = tuple(is_read(r, number) for number in range(r.first_noise, r.arguments))
    return CellForm(summed and replace(cell, steps=(summed,)), reads_noise)


def running_cell(recurrence: Recurrence, form: CellForm) -> Graph:
    """The graph that the engine runs at each step."""
    return _with_equal_rows(form.summed or recurrence.cell)


@functools.lru_cache(maxsize=256)
def cell_gradient(recurrence: Recurrence, form: CellForm) -> Graph:
    """From the cell's arguments and its states' gradients, to those of all but the noises."""
    cell = running_cell(recurrence, form)
    wanted = tuple(
        k < recurrence.first_noise and not (k == 1 and form.summed)
        for k in range(recurrence.arguments)
    )
    gradient = backward(cell, wanted, (True,) * recurrence.states, is_serial=True)
    gradient = fuse(replace(gradient, outputs=gradient.outputs[: recurrence.first_noise]), 3).graph
    if any(step.rule() is not None for step in cell.steps):
        for step in gradient.steps:
            _check_rows(step.program, is_gradient=True)
    check_cell_wiring(recurrence, gradient, is_gradient=True)
    return _with_equal_rows(gradient)


def is_read(recurrence: Recurrence, argument: int) -> bool:
    return recurrence.cell.uses(argument)


def _has_rows(buffer: Buffer) -> bool:
    """The batch is the only size that is unknown while a cell is traced."""
    return any(isinstance(size, Poly) for size in buffer.shape)


def _with_equal_rows(graph: Graph) -> Graph:
    return replace(
        graph, steps=tuple(s._replace(program=_tie_rows(s.program)) for s in graph.steps)
    )


def _tie_rows(program: Program) -> Program:
    sizes = [b.shape[0] for b in program.inputs if b.shape and isinstance(b.shape[0], Poly)]
    ties = (Requirement(size, "==", sizes[0], "the batch must be the same") for size in sizes[1:])
    return replace(program, requirements=(*program.requirements, *ties))


def check_cell(cell: Graph) -> None:
    """Raises unless a row's new states depend on that row alone, wherever it is in the batch."""
    for step in cell.steps:
        _check_rows(step.program, is_gradient=False)


def _check_rows(source: Program, is_gradient: bool) -> None:
    program = remove_dead_code(decide_ranges(simplify(_tie_rows(source))))

    def refuse(complaint: str, statement: Statement | None = None) -> OperatorValueError:
        location = getattr(statement, "location", NOWHERE)
        return OperatorValueError(
            f"the cell's operator '{program.name}' {complaint}. A cell may read across units, but "
            "never across rows: take `row` from `position_in`, and use it only as the first "
            "component of an index.",
            None if location == NOWHERE else location,
        )

    for kernel in program.kernels:
        rows = set()
        for buffer, accesses in accesses_of(kernel).items():
            for access in accesses if _has_rows(buffer) else ():
                counted = (c for c, n in access.counters.items() if n == buffer.shape[0])
                row = next((c for c in counted if dims.of(c) == access.index[0]), None)
                rows.add(row)
                if row is None or not (is_gradient or rows == {row} <= {*kernel.position}):
                    raise refuse(f"mixes rows of `{buffer.name}`", access.statement)
        if is_gradient:  # which also sums over the rows, for the parameters
            continue
        for statement in walk(kernel.body):
            used = operands(statement)
            if isinstance(statement, (Load, Store)) and _has_rows(statement.buffer):
                used = used[1:]
            sized = isinstance(statement, Allocate) and _has_rows(statement.buffer)
            if sized or any(isinstance(operand, Poly) or operand in rows for operand in used):
                raise refuse("depends on the batch size or on the row's number", statement)
        extents = [extent for extent in kernel.grid if isinstance(extent, Poly)]
        if len(extents) != len(rows) or (rows and not all(map(_has_rows, program.outputs))):
            raise refuse("does not keep the rows apart")


def _summed(step: Step) -> Step | None:
    """The step with zx in place of zx + zh, if that sum is all that it uses of them."""
    program, pair = step.program, (Argument(0), Argument(1))
    if len(program.kernels) != 1 or any(step.inputs.count(source) != 1 for source in pair):
        return None
    zx, zh = (program.inputs[step.inputs.index(source)] for source in pair)
    kernel = KernelRewriter().kernel(program.kernels[0])
    forms = Forms(kernel.body)
    loads: dict[Operand, tuple[Buffer, tuple[object, ...]]] = {}
    users: dict[Operand, list[Statement]] = defaultdict(list)
    for statement in walk(kernel.body):
        if isinstance(statement, Load) and statement.buffer in (zx, zh):
            loads[statement.result] = statement.buffer, tuple(map(forms.of, statement.index))
        for operand in operands(statement):
            users[operand].append(statement)
    for value, (_, index) in loads.items():
        for user in users[value]:
            if not isinstance(user, Compute) or user.primitive is not p.ADD:
                return None
            if {loads.get(argument) for argument in user.arguments} != {(zx, index), (zh, index)}:
                return None
    return step._replace(program=replace(program, kernels=(_Without(zh).kernel(kernel),)))


class _Without(KernelRewriter):
    def __init__(self, buffer: Buffer) -> None:
        super().__init__()
        self._buffer = buffer

    def load(self, load: Load) -> Operand:
        return Const(-0.0, load.result.dtype) if load.buffer is self._buffer else super().load(load)
