"""Registers each program as a named TensorFlow op, with its gradient, and calls it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import threading
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ovl_tf.codegen.unit import emit_cpu_unit
from ovl_tf.errors import GradientError
from ovl_tf.ir import text
from ovl_tf.ir.graph import Graph, Paired, Step
from ovl_tf.ir.names import identifier
from ovl_tf.ir.nodes import Program
from ovl_tf.runtime import build
from ovl_tf.tf import host, private

_lock = threading.Lock()
_messages_of: dict[str, list[str]] = {}  # by op name: the default of its `messages` attribute


def op_name(program: Program, paired: Paired | None, opt_level: int) -> str:
    """Gradients register once per name, so the name covers the gradient too."""
    meaning = f"{text.digest(program)} {paired and paired.digest} {opt_level}"
    title = "".join(word[:1].upper() + word[1:] for word in identifier(program.name).split("_"))
    return f"Ovl{title}_{hashlib.sha256(meaning.encode()).hexdigest()[:16]}"


def messages(program: Program, opt_level: int) -> list[str]:
    return [site.template for site in emit_cpu_unit(program, opt_level).sites]


def op_definition(name: str, program: Program, opt_level: int) -> Any:
    definition = private.OpDef(name=name)
    for role, buffers in (("input", program.inputs), ("output", program.outputs)):
        for number, buffer in enumerate(buffers):
            dtype = tf.as_dtype(buffer.dtype.dtype).as_datatype_enum
            getattr(definition, f"{role}_arg").add(name=f"{role}{number}", type=dtype)
    default = definition.attr.add(name="messages", type="list(string)").default_value.list
    default.SetInParent()
    default.s.extend(message.encode() for message in messages(program, opt_level))
    return definition


@functools.lru_cache(maxsize=4096)
def _registered(
    program: Program, paired: Paired | None, opt_level: int
) -> tuple[str, dict[str, Any]]:
    """The op's name, and the attributes that a call of this program needs."""
    name, own_messages = op_name(program, paired, opt_level), messages(program, opt_level)
    if name not in _messages_of:
        source = emit_cpu_unit(program, opt_level).source
        library = build.build_unit(source, f"operator {program.name!r}")
        gpu = host.gpu_op(program, opt_level)
        with _lock:
            if name not in _messages_of:
                host.register_op(op_definition(name, program, opt_level), library, gpu)
                gradient = functools.partial(_gradient, program, paired, opt_level)
                with contextlib.suppress(KeyError):  # an exported wrapper has registered it
                    tf.RegisterGradient(name)(gradient)
                _messages_of[name] = own_messages
    # The same op may have been written on other lines before.
    return name, {} if own_messages == _messages_of[name] else {"messages": own_messages}


def call_step(step: Step, inputs: Sequence[Any], opt_level: int) -> list[Any]:
    # An eager call that no tape sees is never differentiated, so its gradient is not traced.
    is_plain = not private.is_recording() and tf.executing_eagerly()
    name, attributes = _registered(step.program, None if is_plain else step.paired(), opt_level)
    return private.call_op(name, inputs, attributes)


def run_graph(graph: Graph, arguments: Sequence[Any], opt_level: int) -> list[Any]:
    call = functools.partial(call_step, opt_level=opt_level)
    return graph.run(arguments, call, tf.constant)


def _gradient(
    program: Program, paired: Paired | None, opt_level: int, op: Any, *gradients: Any
) -> list[Any]:
    if not any(buffer.dtype.is_float for buffer in program.outputs):
        return [None] * len(program.inputs)
    if paired is None:
        raise GradientError(
            f"operator '{program.name}' has no gradient. Pair one with `@ovl.gradient("
            f"{program.name})`, or put `tf.stop_gradient` around its result."
        )
    if isinstance(paired.graph, Exception):
        raise paired.graph
    dense = [
        tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
        for output, gradient in zip(op.outputs, gradients, strict=True)
    ]
    results = run_graph(paired.graph, [*op.inputs, *dense], opt_level)
    return [
        result if buffer.dtype.is_float else None
        for buffer, result in zip(program.inputs, results, strict=True)
    ]
