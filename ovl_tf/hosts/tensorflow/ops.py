"""Calls each program as a named TensorFlow op, and gives that op its gradient."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import compress
from typing import Any

import tensorflow as tf

from ovl_tf.hosts.tensorflow import private, registry
from ovl_tf.hosts.tensorflow.seeds import seeds_of
from ovl_tf.ir.graph import Graph, Rule, Step
from ovl_tf.ir.nodes import Program
from ovl_tf.ir.ops import ProgramOp
from ovl_tf.targets.cpu.unit import emit_cpu_unit
from ovl_tf.transforms.autodiff.chain import Flags, gradient_of, needs_every_seed
from ovl_tf.transforms.fission import as_steps
from ovl_tf.transforms.fusion.fuse import fuse
from ovl_tf.transforms.signatures import inputs_read


def implementation(op: ProgramOp) -> registry.Implementation:
    unit = emit_cpu_unit(op.program, op.opt_level)
    return registry.Implementation(op, op.program, unit, functools.partial(_gradient, *op))


@functools.lru_cache(maxsize=4096)
def registered(program: Program, rule: Rule | None, opt_level: int) -> registry.Registered:
    return registry.register(implementation(ProgramOp(program, rule, opt_level)))


def call_step(step: Step, inputs: Sequence[Any], opt_level: int) -> list[Any]:
    # An eager call that no tape sees is never differentiated, so its gradient is not traced.
    is_plain = private.has_no_tapes() and private.is_eager()
    return call_program(step.program, None if is_plain else step.rule(), inputs, opt_level)


def call_program(
    program: Program, rule: Rule | None, inputs: Sequence[Any], opt_level: int
) -> list[Any]:
    if rule is None and opt_level >= 2 and private.is_recording():
        steps = as_steps(program)
        if steps is not None:
            return _run_for_tapes(steps, inputs, opt_level)
    op = registered(program, rule, opt_level)
    return private.call_op(op.name, inputs, op.attributes, op.notes)


def _run_for_tapes(steps: Graph, inputs: Sequence[Any], opt_level: int) -> list[Any]:
    """The tapes keep each contraction's result, so the gradient need not compute it again."""
    read = {s for step in steps.steps for s in compress(step.inputs, inputs_read(step.program))}

    def call(step: Step, tensors: list[Any]) -> list[Any]:
        # An input that only lends its sizes to a step would get zeros from that, to be added.
        for place, is_read in enumerate(inputs_read(step.program)):
            if step.inputs[place] in read and not is_read:
                tensors[place] = tf.stop_gradient(tensors[place])
        op = registered(step.program, None, opt_level)
        return private.call_op(op.name, tensors, op.attributes, op.notes)

    return steps.run(inputs, call, tf.constant)


def run_graph(graph: Graph, arguments: Sequence[Any], opt_level: int) -> list[Any]:
    call = functools.partial(call_step, opt_level=opt_level)
    return graph.run(arguments, call, tf.constant)


@functools.lru_cache(maxsize=1024)
def gradient_graph(
    program: Program, rule: Rule | None, opt_level: int, wanted: Flags, given: Flags
) -> Graph:
    return fuse(gradient_of(program, rule, wanted, given), opt_level).graph


def _gradient(
    program: Program, rule: Rule | None, opt_level: int, op: Any, *gradients: Any
) -> list[Any]:
    skipped = getattr(op, "skip_input_indices", None) or ()
    wanted = tuple(number not in skipped for number in range(len(program.inputs)))
    seeds = seeds_of(op, gradients)
    if needs_every_seed(rule):
        seeds = [tf.zeros_like(op.outputs[k]) if g is None else g for k, g in enumerate(seeds)]
    graph = gradient_graph(program, rule, opt_level, wanted, tuple(g is not None for g in seeds))
    return run_graph(graph, [*op.inputs, *seeds], opt_level)
