"""A recurrence as one CPU op, with one more for its gradient."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ovl_tf.hosts.tensorflow import private, registry
from ovl_tf.hosts.tensorflow.recurrent.stepped import Tensors, run_stepped
from ovl_tf.ir.ops import RecurrenceOp
from ovl_tf.ir.recurrence import SWITCHES, Call, Options, Recurrence
from ovl_tf.recurrent.cells import cell_gradient, form_of
from ovl_tf.recurrent.printer import emit_recurrence


def run_fused(
    recurrence: Recurrence, tensors: Tensors, options: Options, training: bool
) -> list[Any]:
    """The output, followed by the final states."""
    x, kernel, recurrent_kernel, bias, mask, keep, states, parameters, noises = tensors
    has_noise = tuple(noise.shape[0] != 0 for noise in noises)
    given = bias.shape[0], mask is not None, keep is not None, has_noise
    call = Call(recurrence, form_of(recurrence), options, *given)
    inputs = [
        *(x, kernel, recurrent_kernel, bias),
        tf.zeros([tf.shape(x)[0], 0], tf.bool) if mask is None else mask,
        tf.zeros([0, recurrence.units], x.dtype) if keep is None else keep,
        tf.constant([options.go_backwards, options.zero_output_for_mask]),
        None,  # the switches
        *(*states, *parameters, *noises),
    ]
    # If a gradient is asked for after all, the forward op runs again to make the tapes.
    saves = private.is_recording() or (training and not tf.executing_eagerly())
    output, *final_states = _run(RecurrenceOp(call, None, saves), inputs)[:-2]
    return [output if options.return_sequences else tf.squeeze(output, 1), *final_states]


def backward_op(call: Call, wants_x: bool) -> RecurrenceOp:
    return RecurrenceOp(call, cell_gradient(call.recurrence, call.form), wants_x)


def implementation(op: RecurrenceOp) -> registry.Implementation:
    unit = emit_recurrence(op)
    order = _first_order if op.cell_gradient is None else _second_order
    gradient = functools.partial(order, op.call, op.extra)
    return registry.Implementation(op, unit.signature, unit, gradient)


@functools.lru_cache(maxsize=512)
def _registered(op: RecurrenceOp) -> registry.Registered:
    return registry.register(implementation(op))


def _run(op: RecurrenceOp, inputs: Sequence[Any], *more: Any) -> list[Any]:
    literals = map(tf.constant, emit_recurrence(op).literals)
    arguments = [*inputs[: op.call.input_count], *literals, *more]
    switches = int(op.call.options.return_sequences), int(op.extra)
    arguments[SWITCHES] = tf.constant(np.zeros(switches, bool))
    registered = _registered(op)
    # A gradient may be taken outside the device scope that chose this path.
    with tf.device("CPU:0") if tf.config.list_logical_devices("GPU") else contextlib.nullcontext():
        return private.call_op(registered.name, arguments, registered.attributes, registered.notes)


def _tensors(call: Call, inputs: Sequence[Any]) -> Tensors:
    r = call.recurrence
    x, kernel, recurrent_kernel, bias, mask, keep, _, _, *rest = inputs[: call.input_count]
    first_noise = len(rest) - r.noises
    noises = zip(rest[first_noise:], call.has_noise, strict=True)
    return Tensors(
        *(x, kernel, recurrent_kernel, tf.ensure_shape(bias, [call.biases, None])),
        *(mask if call.has_mask else None, keep if call.has_keep else None),
        *(rest[: r.states], rest[r.states : first_noise]),
        [noise if is_read else tf.zeros([0], x.dtype) for noise, is_read in noises],
    )


def _dense(gradients: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    pairs = zip(gradients, outputs, strict=False)
    return [tf.zeros_like(y) if g is None else tf.convert_to_tensor(g) for g, y in pairs]


def _placed(gradients: Sequence[Any], places: Sequence[int], op: Any) -> list[Any]:
    by_place = dict(zip(places, gradients, strict=False))
    return [by_place.get(place) for place in range(len(op.inputs))]


def _first_order(call: Call, has_saved: bool, op: Any, *gradients: Any) -> list[Any]:
    inputs = list(op.inputs)
    tapes = (op.outputs if has_saved else _run(RecurrenceOp(call, None, True), inputs))[-2:]
    seeds = _dense(gradients[: 1 + call.recurrence.states], op.outputs)
    wants_x = 0 not in (getattr(op, "skip_input_indices", None) or ())
    results = _run(backward_op(call, wants_x), inputs, *tapes, *seeds)
    return _placed(results if wants_x else results[:-1], call.differentiable, op)


def _second_order(call: Call, wants_x: bool, op: Any, *gradients: Any) -> list[Any]:
    """Differentiates the stepped path twice. That covers what depends on the tapes, too."""
    count = len(op.inputs)
    seed_places = range(count - 1 - call.recurrence.states, count)
    inputs = [tf.identity(tensor) for tensor in op.inputs]  # so that none is there twice
    sources, seeds = ([inputs[k] for k in places] for places in (call.differentiable, seed_places))
    with tf.GradientTape(watch_accessed_variables=False) as outer:
        outer.watch(sources + seeds)
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(sources)
            results = run_stepped(call.recurrence, _tensors(call, inputs), call.options)
            results[0] = tf.reshape(results[0], tf.shape(seeds[0]))
        first = inner.gradient(results, sources if wants_x else sources[:-1], seeds, "zero")
        first = [tf.convert_to_tensor(gradient) for gradient in first]
    second = outer.gradient(first, sources + seeds, _dense(gradients[: len(first)], op.outputs))
    return _placed(second, [*call.differentiable, *seed_places], op)
