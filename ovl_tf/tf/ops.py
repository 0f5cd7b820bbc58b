"""Registers each program as a named TensorFlow op, with its gradient, and calls it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import tensorflow as tf

from ovl_tf.codegen.unit import emit_cpu_unit
from ovl_tf.ir import text
from ovl_tf.ir.faults import Site
from ovl_tf.ir.graph import Graph, Rule, Step
from ovl_tf.ir.names import identifier
from ovl_tf.ir.nodes import Program
from ovl_tf.passes.fusion.fuse import fuse
from ovl_tf.passes.gradient.chain import Flags, gradient_of, needs_every_seed
from ovl_tf.runtime import build
from ovl_tf.tf import host, private

_lock = threading.Lock()
_messages_of: dict[str, list[str]] = {}  # by op name: the default of its `messages` attribute


class Unit(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def sites(self) -> Sequence[Site]: ...


def hashed_name(name: str, meaning: str) -> str:
    """Gradients register once per name, so `meaning` has to cover the gradient too."""
    title = "".join(word[:1].upper() + word[1:] for word in identifier(name).split("_"))
    return f"Ovl{title}_{hashlib.sha256(meaning.encode()).hexdigest()[:16]}"


def op_name(program: Program, rule: Rule | None, opt_level: int) -> str:
    return hashed_name(program.name, f"{text.digest(program)} {rule and rule.digest} {opt_level}")


def op_definition(name: str, program: Program, unit: Unit) -> Any:
    definition = private.OpDef(name=name)
    for role, buffers in (("input", program.inputs), ("output", program.outputs)):
        for number, buffer in enumerate(buffers):
            dtype = tf.as_dtype(buffer.dtype.dtype).as_datatype_enum
            getattr(definition, f"{role}_arg").add(name=f"{role}{number}", type=dtype)
    default = definition.attr.add(name="messages", type="list(string)").default_value.list
    default.SetInParent()
    default.s.extend(site.template.encode() for site in unit.sites)
    return definition


def register(
    name: str, program: Program, unit: Unit, gradient: Callable[..., Any], gpu: int | None = None
) -> tuple[str, dict[str, Any]]:
    """The op's name, and the attributes that a call of this unit needs."""
    messages = [site.template for site in unit.sites]
    if name not in _messages_of:
        library = build.build_unit(unit.source, f"operator {program.name!r}")
        with _lock:
            if name not in _messages_of:
                host.register_op(op_definition(name, program, unit), library, gpu)
                with contextlib.suppress(KeyError):  # an exported wrapper has registered it
                    tf.RegisterGradient(name)(gradient)
                _messages_of[name] = messages
    # The same op may have been written on other lines before.
    return name, {} if messages == _messages_of[name] else {"messages": messages}


@functools.lru_cache(maxsize=4096)
def _registered(program: Program, rule: Rule | None, opt_level: int) -> tuple[str, dict[str, Any]]:
    name, unit = op_name(program, rule, opt_level), emit_cpu_unit(program, opt_level)
    gradient = functools.partial(_gradient, program, rule, opt_level)
    gpu = None if name in _messages_of else host.gpu_op(program, opt_level)
    return register(name, program, unit, gradient, gpu)


def call_step(step: Step, inputs: Sequence[Any], opt_level: int) -> list[Any]:
    # An eager call that no tape sees is never differentiated, so its gradient is not traced.
    is_plain = not private.is_recording() and tf.executing_eagerly()
    name, attributes = _registered(step.program, None if is_plain else step.rule(), opt_level)
    return private.call_op(name, inputs, attributes)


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
    seeds = [None if g is None else tf.convert_to_tensor(g) for g in gradients]
    if needs_every_seed(rule):
        seeds = [tf.zeros_like(op.outputs[k]) if g is None else g for k, g in enumerate(seeds)]
    graph = gradient_graph(program, rule, opt_level, wanted, tuple(g is not None for g in seeds))
    return run_graph(graph, [*op.inputs, *seeds], opt_level)
