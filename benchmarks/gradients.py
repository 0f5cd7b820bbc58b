"""Derived gradients and fusion, in tf.function."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

import ovl_tf as ovl
from benchmarks import cell
from benchmarks.timing import Run, compare, forward_and_gradient, normal
from ovl_tf import stdops

unpaired_lstm = ovl.operator(stdops.lstm.function)


def derived(concat: Any, c: Any) -> Any:
    return ovl.as_tensorflow(unpaired_lstm(concat, c, forget_bias=1.0))


def composed(concat: Any, c: Any) -> Any:
    i, j, f, o = stdops.split(concat, split_dim=1, num_split=4)
    new_c = stdops.sigmoid(f + 1.0) * c + stdops.sigmoid(i) * stdops.tanh(j)
    return ovl.as_tensorflow([new_c, stdops.tanh(new_c) * stdops.sigmoid(o)])


def gradient_alone(function: Callable[..., Any], inputs: Any, seeds: Any) -> Run:
    """Nothing uses the forward op's results, so TensorFlow does not run it."""

    @tf.function
    def run(inputs: Any, seeds: Any) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            outputs = function(*inputs)
        return tape.gradient(outputs, inputs, output_gradients=seeds)

    return lambda: run(inputs, seeds)


@ovl.operator
def gated_scan(gates: Any, values: Any) -> Any:
    steps, batch, channels = values.shape
    row, channel = ovl.position_in([batch, channels])
    states, h = ovl.output_like(values), 0
    for t in range(steps):
        gate = ovl.sigmoid(gates[t, row, channel])
        h = gate * h + (1 - gate) * values[t, row, channel]
        states[t, row, channel] = h
    return states


def stock_scan(gates: Any, values: Any) -> Any:
    def step(h: Any, item: Any) -> Any:
        gate = tf.sigmoid(item[0])
        return gate * h + (1 - gate) * item[1]

    return tf.scan(step, (gates, values), tf.zeros(values.shape[1:]))


def main() -> None:
    for rows, units in cell.SIZES:
        inputs, seeds = cell.tensors(rows, units)
        runs = {
            "lstm_grad": gradient_alone(cell.paired, inputs, seeds),
            "derived": gradient_alone(derived, inputs, seeds),
        }
        compare(f"the gradient of lstm, {rows} x {units}", runs)
        runs = {
            "hand-written": forward_and_gradient(cell.paired, inputs, seeds),
            "composed": forward_and_gradient(composed, inputs, seeds),
        }
        compare(f"the cell, forward plus gradient, {rows} x {units}", runs)
    *inputs, seed = normal(*[[1000, 16, 256]] * 3)
    runs = {
        "ovl_tf": forward_and_gradient(
            lambda *x: ovl.as_tensorflow(gated_scan(*x)), inputs, [seed]
        ),
        "tf.scan": forward_and_gradient(stock_scan, inputs, [seed]),
        "tf.scan under XLA": forward_and_gradient(stock_scan, inputs, [seed], True),
    }
    compare("a gated scan, forward plus gradient, 1000 x 16 x 256", runs)
