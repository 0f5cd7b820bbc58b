"""A recurrence as a TensorFlow loop: its matrix products around the cell's own op.

It runs wherever those do, and can be differentiated any number of times.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ovl_tf.hosts.tensorflow import ops
from ovl_tf.ir.recurrence import Options, Recurrence


class Tensors(NamedTuple):
    """What a recurrence runs on. All floats have its dtype."""

    x: Any  # [batch, steps, features]
    kernel: Any
    recurrent_kernel: Any
    bias: Any  # [0, 1 or 2, width]: zx's, and then zh's
    mask: Any  # [batch, steps], or None
    keep: Any  # [batch, units], which multiplies h before the recurrent product, or None
    states: Sequence[Any]
    parameters: Sequence[Any]
    noises: Sequence[Any]  # each [steps, batch, units], or with no steps if it is never read


# From zx, the states and the step's number, to the new states.
Advance = Callable[[Any, Sequence[Any], Any], Sequence[Any]]


def run_stepped(recurrence: Recurrence, tensors: Tensors, options: Options) -> list[Any]:
    def advance(zx: Any, states: Sequence[Any], step: Any) -> Sequence[Any]:
        h = states[0] if tensors.keep is None else states[0] * tensors.keep
        zh = tf.matmul(h, tensors.recurrent_kernel)
        zh = zh + tensors.bias[1] if tensors.bias.shape[0] == 2 else zh
        noises = (tf.zeros_like(h) if n.shape[0] == 0 else n[step] for n in tensors.noises)
        return ops.run_graph(recurrence.cell, [zx, zh, *states, *tensors.parameters, *noises], 3)

    return run_loop(advance, tensors, options)


def run_loop(advance: Advance, tensors: Tensors, options: Options) -> list[Any]:
    """The output, followed by the final states."""
    x, mask = tf.transpose(tensors.x, [1, 0, 2]), tensors.mask
    if mask is not None:
        # This refuses another length, also under XLA, which clamps indices and drops assertions.
        mask = tf.reshape(tf.transpose(mask), [tf.shape(x)[0], tf.shape(mask)[0], 1])
    if options.go_backwards:
        x, mask = tf.reverse(x, [0]), None if mask is None else tf.reverse(mask, [0])
    zx = tf.matmul(x, tensors.kernel)
    zx = zx + tensors.bias[0] if tensors.bias.shape[0] else zx
    steps, zeros = tf.shape(x)[0], tf.zeros_like(tensors.states[0])
    inputs = tf.TensorArray(zx.dtype, steps, element_shape=zx.shape[1:]).unstack(zx)
    outputs: Any = ()  # XLA cannot differentiate a loop with an array that is never written
    if options.return_sequences:
        outputs = tf.TensorArray(zx.dtype, steps, element_shape=zeros.shape)

    def body(step: Any, output: Any, outputs: Any, states: Sequence[Any]) -> Any:
        new = advance(inputs.read(step), states, step)
        new = [tf.ensure_shape(state, old.shape) for state, old in zip(new, states, strict=True)]
        if mask is None:
            output = new[0]
        else:
            output = tf.where(mask[step], new[0], zeros if options.zero_output_for_mask else output)
            new = [tf.where(mask[step], *pair) for pair in zip(new, states, strict=True)]
        output = tf.ensure_shape(output, zeros.shape)
        outputs = outputs.write(step, output) if options.return_sequences else outputs
        return step + 1, output, outputs, new

    start = tf.constant(0), zeros, outputs, list(tensors.states)
    # XLA needs the maximum, to size what the loop keeps for its gradient.
    _, output, outputs, states = tf.while_loop(
        lambda step, *_: step < steps, body, start, maximum_iterations=steps
    )
    if options.return_sequences:
        output = tf.transpose(outputs.stack(), [1, 0, 2])
    return [output, *states]
