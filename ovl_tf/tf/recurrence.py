"""A recurrence as one CPU op, with one more for its gradient."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from ovl_tf.codegen.recurrence import RecurrenceUnit, emit_backward, emit_forward
from ovl_tf.ir.recurrence import Options, Recurrence
from ovl_tf.tf import ops, private
from ovl_tf.tf.stepped import Tensors, run_stepped

_SWITCHES, _FIRST_STATE = 7, 8  # among the ops' inputs


class _Call(NamedTuple):
    """What a gradient has to know, and cannot read from a graph's tensors."""

    recurrence: Recurrence
    options: Options
    biases: int
    has_mask: bool
    has_keep: bool
    has_noise: tuple[bool, ...]

    @property
    def input_count(self) -> int:
        """Up to the literals."""
        return _FIRST_STATE - 2 + self.recurrence.arguments

    @property
    def differentiable(self) -> list[int]:
        """The inputs' places, in the order of the backward op's outputs."""
        return [1, 2, 3, *range(_FIRST_STATE, self.input_count - self.recurrence.noises), 0]

    def tensors(self, inputs: Sequence[Any]) -> Tensors:
        r = self.recurrence
        x, kernel, recurrent_kernel, bias, mask, keep, _, _, *rest = inputs[: self.input_count]
        first_noise = len(rest) - r.noises
        noises = zip(rest[first_noise:], self.has_noise, strict=True)
        return Tensors(
            *(x, kernel, recurrent_kernel, tf.ensure_shape(bias, [self.biases, None])),
            *(mask if self.has_mask else None, keep if self.has_keep else None),
            *(rest[: r.states], rest[r.states : first_noise]),
            [noise if is_read else tf.zeros([0], x.dtype) for noise, is_read in noises],
        )


def run_fused(
    recurrence: Recurrence, tensors: Tensors, options: Options, training: bool
) -> list[Any]:
    """The output, followed by the final states."""
    x, kernel, recurrent_kernel, bias, mask, keep, states, parameters, noises = tensors
    has_noise = tuple(noise.shape[0] != 0 for noise in noises)
    call = _Call(recurrence, options, bias.shape[0], mask is not None, keep is not None, has_noise)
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
    output, *final_states = _run(call, emit_forward, saves, inputs)[:-2]
    return [output if options.return_sequences else tf.squeeze(output, 1), *final_states]


_Emit = Callable[[Recurrence], RecurrenceUnit]


@functools.lru_cache(maxsize=512)
def _registered(call: _Call, emit: _Emit, extra: bool) -> tuple[str, dict[str, Any]]:
    """Calls that differ share a build, but have their own names for their own gradients."""
    unit = emit(call.recurrence)
    meaning = f"{unit.source} {call.recurrence.cell.digest(3)} {call[1:]} {extra}"
    gradient = functools.partial(
        _first_order if emit is emit_forward else _second_order, call, extra
    )
    return ops.register(
        ops.hashed_name(unit.signature.name, meaning), unit.signature, unit, gradient
    )


def _run(call: _Call, emit: _Emit, extra: bool, inputs: Sequence[Any], *more: Any) -> list[Any]:
    literals = map(tf.constant, emit(call.recurrence).literals)
    arguments = [*inputs[: call.input_count], *literals, *more]
    switches = int(call.options.return_sequences), int(extra)
    arguments[_SWITCHES] = tf.constant(np.zeros(switches, bool))
    name, attributes = _registered(call, emit, extra)
    # A gradient may be taken outside the device scope that chose this path.
    with tf.device("CPU:0") if tf.config.list_logical_devices("GPU") else contextlib.nullcontext():
        return private.call_op(name, arguments, attributes)


def _dense(gradients: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
    pairs = zip(gradients, outputs, strict=False)
    return [tf.zeros_like(y) if g is None else tf.convert_to_tensor(g) for g, y in pairs]


def _placed(gradients: Sequence[Any], places: Sequence[int], op: Any) -> list[Any]:
    by_place = dict(zip(places, gradients, strict=False))
    return [by_place.get(place) for place in range(len(op.inputs))]


def _first_order(call: _Call, has_saved: bool, op: Any, *gradients: Any) -> list[Any]:
    inputs = list(op.inputs)
    tapes = (op.outputs if has_saved else _run(call, emit_forward, True, inputs))[-2:]
    seeds = _dense(gradients[: 1 + call.recurrence.states], op.outputs)
    wants_x = 0 not in (getattr(op, "skip_input_indices", None) or ())
    results = _run(call, emit_backward, wants_x, inputs, *tapes, *seeds)
    return _placed(results if wants_x else results[:-1], call.differentiable, op)


def _second_order(call: _Call, wants_x: bool, op: Any, *gradients: Any) -> list[Any]:
    """Differentiates the stepped path twice. That covers what depends on the tapes, too."""
    count = len(op.inputs)
    seed_places = range(count - 1 - call.recurrence.states, count)
    inputs = [tf.identity(tensor) for tensor in op.inputs]  # so that none is there twice
    sources, seeds = ([inputs[k] for k in places] for places in (call.differentiable, seed_places))
    with tf.GradientTape(watch_accessed_variables=False) as outer:
        outer.watch(sources + seeds)
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(sources)
            results = run_stepped(call.recurrence, call.tensors(inputs), call.options)
            results[0] = tf.reshape(results[0], tf.shape(seeds[0]))
        first = inner.gradient(results, sources if wants_x else sources[:-1], seeds, "zero")
        first = [tf.convert_to_tensor(gradient) for gradient in first]
    second = outer.gradient(first, sources + seeds, _dense(gradients[: len(first)], op.outputs))
    return _placed(second, [*call.differentiable, *seed_places], op)
