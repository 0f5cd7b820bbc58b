"""Collects the ops of an export, with the ops and the wiring of their first-order gradients."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from ovl_tf.errors import without_folders
from ovl_tf.hosts.tensorflow import ops, registry
from ovl_tf.hosts.tensorflow.export.units import NamedOp
from ovl_tf.hosts.tensorflow.export.wrapper import NamedGradient
from ovl_tf.hosts.tensorflow.recurrent import fused
from ovl_tf.ir.graph import Argument, Literal, Result, Source
from ovl_tf.ir.ops import Op, ProgramOp, RecurrenceOp
from ovl_tf.ir.recurrence import SWITCHES
from ovl_tf.recurrent.printer import emit_recurrence
from ovl_tf.targets.cpu.unit import emit_cpu_unit
from ovl_tf.targets.cuda.unit import emit_cuda_unit

logger = logging.getLogger("ovl_tf")


class ExportedOps:
    """The given ops keep their names. Those of their gradients follow them."""

    def __init__(self, given: Mapping[str, Op]) -> None:
        self.ops: dict[str, NamedOp] = {}
        self.gradients: dict[str, NamedGradient | str] = {}
        self._unit_names: dict[str, str] = {}  # by source
        for name, op in given.items():
            self._add(name, op)
        for name, op in given.items():
            try:
                if isinstance(op, ProgramOp):
                    self.gradients[name] = self._program_gradient(op)
                elif op.direction == "forward":
                    self.gradients[name] = self._recurrence_gradient(op)
            except Exception as error:  # a paired gradient is the user's code: it raises anything
                logger.warning("%s is exported with no gradient: %s", name, error)
                self.gradients[name] = without_folders(str(error)) or type(error).__name__

    def _add(self, name: str, op: Op) -> str:
        if name in self.ops:
            return name
        if isinstance(op, ProgramOp):
            cpu = emit_cpu_unit(op.program, op.opt_level)
            gpu = emit_cuda_unit(op.program, op.opt_level)
            self.ops[name] = NamedOp(name, op.program, cpu, gpu, name)
        else:
            # With no GPU kernel, TensorFlow places it on the CPU of any machine.
            unit = emit_recurrence(op)
            unit_name = self._unit_names.setdefault(unit.source, name)
            self.ops[name] = NamedOp(name, unit.signature, unit, None, unit_name)
        return name

    def _step(self, op: Op, inputs: Sequence[Source]) -> tuple[str, Sequence[Source]]:
        return self._add(registry.name_of(op), op), inputs

    def _program_gradient(self, op: ProgramOp) -> NamedGradient:
        wanted, given = (True,) * len(op.program.inputs), (True,) * len(op.program.outputs)
        graph = ops.gradient_graph(*op, wanted, given)
        steps = [
            self._step(ProgramOp(step.program, step.rule(), op.opt_level), step.inputs)
            for step in graph.steps
        ]
        return NamedGradient(steps, graph.outputs)

    def _recurrence_gradient(self, op: RecurrenceOp) -> NamedGradient:
        call, signature = op.call, emit_recurrence(op).signature
        backward = fused.backward_op(call, wants_x=True)
        inputs, outputs = len(signature.inputs), len(signature.outputs)
        seeds = [Argument(inputs + number) for number in range(1 + call.recurrence.states)]
        shared: list[Source] = [*map(Argument, range(call.input_count))]
        shared[SWITCHES] = Literal(np.zeros((int(call.options.return_sequences), 1), bool))

        def step(each: RecurrenceOp, *more: Source) -> tuple[str, Sequence[Source]]:
            literals = map(Literal, emit_recurrence(each).literals)
            return self._step(each, [*shared, *literals, *more])

        # An op that was saved for inference kept no tapes, so it runs again.
        steps = [] if op.extra else [step(op._replace(extra=True))]
        tapes = (
            Argument(inputs + outputs + number) if op.extra else Result(0, number)
            for number in range(outputs - 2, outputs)
        )
        steps.append(step(backward, *tapes, *seeds))
        results = {place: Result(len(steps) - 1, k) for k, place in enumerate(call.differentiable)}
        return NamedGradient(steps, [results.get(place) for place in range(inputs)])
