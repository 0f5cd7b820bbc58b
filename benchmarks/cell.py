"""The LSTM cell, forward plus gradient, in tf.function. Sizes are those of `c`."""

from typing import Any

import tensorflow as tf

import ovl_tf as ovl
from benchmarks.timing import compare, forward_and_gradient, normal

SIZES = ((256, 1024), (2048, 1024))


def paired(concat: Any, c: Any) -> Any:
    return ovl.as_tensorflow(ovl.stdops.lstm(concat, c, forget_bias=1.0))


def stock(concat: Any, c: Any) -> Any:
    i, j, f, o = tf.split(concat, 4, axis=1)
    new_c = c * tf.sigmoid(f + 1.0) + tf.sigmoid(i) * tf.tanh(j)
    return new_c, tf.tanh(new_c) * tf.sigmoid(o)


def tensors(rows: int, units: int) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    concat, c, *seeds = normal([rows, 4 * units], *[[rows, units]] * 3)
    return [concat, c], seeds


def main() -> None:
    for rows, units in SIZES:
        inputs, seeds = tensors(rows, units)
        runs = {
            "ovl_tf": forward_and_gradient(paired, inputs, seeds),
            "stock ops": forward_and_gradient(stock, inputs, seeds),
            "stock ops under XLA": forward_and_gradient(stock, inputs, seeds, True),
        }
        compare(f"{rows} x {units}", runs)
