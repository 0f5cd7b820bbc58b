"""Prints a recurrence's forward and backward ops: the cell's units around cc/ovl/recurrence."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from ovl_tf.ir import graph as graphs
from ovl_tf.ir.dims import Dim, Shape
from ovl_tf.ir.faults import Site
from ovl_tf.ir.graph import Argument, Graph, Result
from ovl_tf.ir.nodes import Buffer, Program, Role
from ovl_tf.ir.ops import RecurrenceOp
from ovl_tf.ir.recurrence import CellForm, Recurrence, Signature
from ovl_tf.ir.types import DType
from ovl_tf.lowering.pipeline import Lowered
from ovl_tf.recurrent.cells import running_cell
from ovl_tf.targets.common.op import OpPrinter, library_source
from ovl_tf.targets.common.spelling import c_type
from ovl_tf.targets.common.statements import Source
from ovl_tf.targets.cpu.unit import INCLUDES, emit_cpu_unit


@dataclass(frozen=True, eq=False)
class RecurrenceUnit:
    signature: Program
    source: str
    sites: Sequence[Site]
    literals: Sequence[NDArray[Any]]  # the inputs that follow the noises


def emit_recurrence(op: RecurrenceOp) -> RecurrenceUnit:
    """Ops that differ only in their options share a unit."""
    if op.cell_gradient is None:
        return _emit_forward(op.call.recurrence, op.call.form)
    return _emit_backward(op.call.recurrence, op.call.form, op.cell_gradient)


@functools.lru_cache(maxsize=128)
def _emit_forward(recurrence: Recurrence, form: CellForm) -> RecurrenceUnit:
    """It gives the layer's output, the final states, and two tapes that may have no steps."""
    printer = _Printer(recurrence, form, running_cell(recurrence, form), recurrence.arguments)
    signature, state = printer.signature, ("state", printer.state_shape)
    tapes = printer.tapes(signature.steps * signature.extra)

    def call(names: list[str]) -> str:
        output, *states, gates, history = names
        printer.array("Element* const", "states", states)
        fields = f"{output}, states, {gates}, {history}"
        return f"forward<Element>(launch, kLayout, kCell, inputs, {{{fields}}})"

    outputs = [("output", printer.output_shape), *[state] * recurrence.states, *tapes]
    return printer.unit("forward", outputs, call)


@functools.lru_cache(maxsize=128)
def _emit_backward(recurrence: Recurrence, form: CellForm, gradient: Graph) -> RecurrenceUnit:
    """It takes the forward op's inputs, its tapes and its other outputs' gradients. It gives those
    of the kernels, the bias, the states, the parameters and x; the last may have no steps."""
    r = recurrence
    printer = _Printer(r, form, gradient, r.arguments + r.states)
    signature, state = printer.signature, ("d_state", printer.state_shape)
    seeds = ("d_output", printer.output_shape), *[state] * r.states
    for name, shape in (*printer.tapes(signature.steps), *seeds):
        signature.take(name, *shape)
    outputs = [
        ("d_kernel", (signature.features, r.width)),
        ("d_recurrent_kernel", (r.units, r.width)),
        ("d_bias", (signature.biases, r.width)),
        *[state] * r.states,
        *(("d_parameter", shape) for shape in r.parameters),
        ("d_x", (signature.batch, signature.steps * signature.extra, signature.features)),
    ]

    def call(names: list[str]) -> str:
        printer.array("Element* const", "states", names[3 : 3 + r.states])
        printer.array("Element* const", "parameters", names[3 + r.states : -1])
        printer.array("const int64_t", "sizes", map(math.prod, r.parameters))
        fields = ", ".join([*names[:3], "states, parameters, sizes", names[-1]])
        return f"backward<Element>(launch, kLayout, kCell, inputs, {{{fields}}})"

    return printer.unit("backward", outputs, call)


class _Printer:
    def __init__(
        self, recurrence: Recurrence, form: CellForm, graph: Graph, arguments: int
    ) -> None:
        self._recurrence, self._graph = r, _ = recurrence, graph
        self._is_summed = form.summed is not None
        self._literals = graph.literals
        self._arguments: list[graphs.Source] = [*map(Argument, range(arguments)), *self._literals]
        buffers = [
            Buffer("", DType(s.array.dtype), s.array.shape, Role.INPUT) for s in self._literals
        ]
        self._products = 1 if self._is_summed else 2
        self.signature = signature = Signature(r, self._products, buffers)
        batch, steps = signature.batch, signature.steps
        for size, is_read in zip(signature.noise_steps, form.reads_noise, strict=True):
            signature.require(size, steps if is_read else 0)
        self.state_shape = batch, r.units
        self.output_shape = batch, signature.output_steps, r.units

    def tapes(self, steps: Dim) -> list[tuple[str, Shape]]:
        """They cannot change: saved graphs record their shapes, and the forward op of one release's
        export may feed the backward op of another's."""
        r, batch = self._recurrence, self.signature.batch
        return [
            ("gates", (self._products, steps, batch, r.width)),
            ("history", (r.states, steps, batch, r.units)),
        ]

    def array(self, element: str, name: str, items: Iterable[object]) -> None:
        """C++ has no empty arrays, so those get one zero."""
        self._writer.line(f"{element} {name}[] = {{{', '.join(map(str, items)) or '0'}}};")

    def unit(
        self, direction: str, outputs: Sequence[tuple[str, Shape]], call: Callable[[list[str]], str]
    ) -> RecurrenceUnit:
        program = self.signature.program(f"{self._recurrence.name}_{direction}", outputs)
        source = Source(program)
        self._writer = source.writer
        self._print_cell(source)

        def print_launch() -> None:
            text = call([source.spelling.name(buffer) for buffer in program.outputs])
            self._writer.line(f"if (!ovl::recurrence::{text}) return false;")

        launches = {Lowered(program, program, [], set()): [print_launch]}
        OpPrinter(source, program).print_unit("ovl::Launch", launches)
        includes = f'{INCLUDES}#include "ovl/recurrence/{direction}.h"\n'
        arrays = [literal.array for literal in self._literals]
        return RecurrenceUnit(
            program, library_source(includes, self._writer.text()), source.sites, arrays
        )

    def _print_cell(self, source: Source) -> None:
        r, graph, writer = self._recurrence, self._graph, self._writer
        numbers: dict[graphs.Source, int] = {item: k for k, item in enumerate(self._arguments)}
        steps = []
        for number, step in enumerate(graph.steps):
            unit = emit_cpu_unit(step.program, 3)
            writer.line(f"namespace cell{number} {{\n\n{unit.definitions}")
            self.array("constexpr int", "kWiring", (numbers[item] for item in step.inputs))
            writer.line(f"\n}}  // namespace cell{number}\n")
            steps.append(f"{{cell{number}::GetOp, cell{number}::kWiring, {len(source.sites)}}}")
            source.sites += unit.sites
            for output in range(len(step.program.outputs)):
                numbers[Result(number, output)] = len(numbers)
        results = ("ovl::recurrence::kZeros" if s is None else numbers[s] for s in graph.outputs)
        self.array("constexpr ovl::recurrence::CellStep", "kSteps", steps or ["{}"])
        self.array("constexpr int", "kResults", results)
        most_inputs = max((len(step.inputs) for step in graph.steps), default=0)
        rank = max([2, *(len(b.shape) for step in graph.steps for b in step.program.outputs)])
        kind = f"ovl::recurrence::CellGraph<{max(len(numbers), most_inputs)}, {rank}>"
        fields = f"{len(self._arguments)}, kSteps, {len(steps)}, kResults, {len(graph.outputs)}"
        writer.line(f"constexpr {kind} kCell = {{{fields}}};")
        sizes = r.units, r.width, r.states, len(r.parameters), r.noises, len(self._literals)
        layout = ", ".join(map(str, (*sizes, self._is_summed))).lower()
        writer.line(f"constexpr ovl::recurrence::Layout kLayout = {{{layout}}};")
        writer.line(f"using Element = {c_type(r.dtype)};\n")
