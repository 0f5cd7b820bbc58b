"""Prints the Python module that calls exported ops and registers their gradients."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ovl_tf.hosts.tensorflow.export.units import NamedOp, describe_type
from ovl_tf.ir.graph import Argument, Result, Source
from ovl_tf.ir.names import Names, identifier
from ovl_tf.targets.cpu.unit import CpuUnit

_HEAD = '''\
"""TensorFlow ops exported by ovl_tf, with their gradients. It needs only TensorFlow."""

import contextlib
import functools
import os

import tensorflow as tf

_library = tf.load_op_library(os.path.join(os.path.dirname(os.path.abspath(__file__)), {library!r}))


@tf.autograph.experimental.do_not_convert
def _call(op_type, *inputs):
    input_types, output_types, attributes = _SIGNATURES[op_type]
    tensors = [tf.convert_to_tensor(x, dtype) for x, dtype in zip(inputs, input_types)]
    if not hasattr(_library, op_type):
        return _registered_elsewhere(op_type)(tensors)
    named = {{f"input{{number}}": tensor for number, tensor in enumerate(tensors)}}
    outputs = getattr(_library, op_type)(**named, **attributes)
    return [outputs] if len(output_types) == 1 else [*outputs]


@functools.cache
def _registered_elsewhere(op_type):
    """`tf.load_op_library` leaves out the ops that the process had already."""

    @tf.function(autograph=False, reduce_retracing=True)
    def call(tensors):
        graph = tf.compat.v1.get_default_graph()
        return [*graph.create_op(op_type, tensors, _SIGNATURES[op_type][1]).outputs]

    return call


def _gradient_of(op_type):
    def register(function):
        with contextlib.suppress(KeyError):  # an op of this name has this same gradient
            tf.RegisterGradient(op_type)(function)

    return register


def _dense(gradient, output):
    return tf.zeros_like(output) if gradient is None else tf.convert_to_tensor(gradient)
'''

# What an operator or a parameter of the same name would hide.
_RESERVED = {
    *keyword.kwlist,
    *re.findall(r"^import (?:\w+ as )?(\w+)", _HEAD, re.MULTILINE),
    *set(re.findall(r"(\w+)\(", _HEAD)).intersection(dir(builtins)),
    "float",  # spells NaN and infinity in a gradient
}


class NamedGradient(NamedTuple):
    """Its arguments are an op's inputs, then its outputs' gradients, then its outputs."""

    steps: Sequence[tuple[str, Sequence[Source]]]  # each an op's name and its inputs
    outputs: Sequence[Source | None]


def emit_op_wrapper(
    ops: Sequence[NamedOp], gradients: Mapping[str, NamedGradient | str], library: str
) -> str:
    """`gradients` is by op name, with the reason in place of one that could not be made.

    An op that is not there gets no registration, so that ovl_tf or another export can give it one,
    and TensorFlow raises LookupError meanwhile. `library` is the name of a file beside the module.
    """
    names = Names()
    parts = [_HEAD.format(library=library), _signatures(ops)]
    # A recurrence's inputs are an arrangement between its layer and the engine.
    public = (op for op in ops if isinstance(op.cpu, CpuUnit))
    parts += [_function(op, _fresh(names, op.program.name)) for op in public]
    parts += [_gradient(op, gradients[op.name]) for op in ops if op.name in gradients]
    return "\n\n".join(parts)


def _fresh(names: Names, wish: str) -> str:
    name = names.fresh(wish)
    return f"{name}_" if name in _RESERVED else name


def _signatures(ops: Sequence[NamedOp]) -> str:
    lines = ["# Input types, output types and attributes.", "_SIGNATURES = {"]
    for op in ops:
        inputs, outputs = (
            ", ".join(f"tf.{buffer.dtype.name}" for buffer in buffers)
            for buffers in (op.program.inputs, op.program.outputs)
        )
        # TensorFlow's own wrappers garble a default that is not ASCII.
        attributes = {} if all(map(str.isascii, op.messages)) else {"messages": op.messages}
        lines.append(f'    "{op.name}": ([{inputs}], [{outputs}], {attributes!a}),')
    return "\n".join([*lines, "}\n"])


def _function(op: NamedOp, name: str) -> str:
    names, program = Names(), op.program
    parameters = [_fresh(names, buffer.name) for buffer in program.inputs]
    taken = [f"{p}: {describe_type(b)}" for p, b in zip(parameters, program.inputs, strict=True)]
    given = [f"{identifier(b.name) or 'output'}: {describe_type(b)}" for b in program.outputs]
    call = _call(op.name, parameters) + ("[0]" if len(program.outputs) == 1 else "")
    return (
        f"def {name}({', '.join(parameters)}):\n"
        f'    """({", ".join(taken)})\n'
        f'    -> ({", ".join(given)})"""\n'
        f"    return {call}\n"
    )


def _gradient(op: NamedOp, gradient: NamedGradient | str) -> str:
    outputs = [f"op.outputs[{number}]" for number in range(len(op.program.outputs))]
    seeds = [f"d_output{number}" for number in range(len(outputs))]
    lines = [f'@_gradient_of("{op.name}")', f"def _({', '.join(['op', *seeds])}):"]
    if isinstance(gradient, str):
        message = f"{op.name} was exported with no gradient: {gradient}"
        return "\n".join([*lines, f"    raise RuntimeError({message!a})\n"])
    arguments = [*(f"op.inputs[{k}]" for k in range(len(op.program.inputs))), *seeds, *outputs]

    def spell(source: Source) -> str:
        if isinstance(source, Argument):
            return arguments[source.number]
        if isinstance(source, Result):
            return f"step{source.step}[{source.output}]"
        array = source.array
        values = re.sub(r"nan|inf", r'float("\g<0>")', repr(array.ravel().tolist()))
        return f"tf.constant({values}, tf.{array.dtype.name}, {list(array.shape)})"

    sources = [*(source for _, inputs in gradient.steps for source in inputs), *gradient.outputs]
    used = {arguments[source.number] for source in sources if isinstance(source, Argument)}
    for seed, output in zip(seeds, outputs, strict=True):
        if seed in used:
            lines.append(f"    {seed} = _dense({seed}, {output})")
    for number, (name, inputs) in enumerate(gradient.steps):
        lines.append(f"    step{number} = {_call(name, [spell(source) for source in inputs])}")
    results = (
        spell(source) if source is not None and buffer.dtype.is_float else "None"
        for source, buffer in zip(gradient.outputs, op.program.inputs, strict=True)
    )
    return "\n".join([*lines, f"    return [{', '.join(results)}]\n"])


def _call(op_name: str, arguments: Sequence[str]) -> str:
    return "_call(" + ", ".join([f'"{op_name}"', *arguments]) + ")"
