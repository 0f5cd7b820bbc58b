"""Checks the LSTM ops that Bazel built against NumPy, in a process that cannot import ovl_tf."""

import importlib
import sys
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

Array = NDArray[np.float64]


def numpy_lstm(concat: Array, c: Array) -> list[Array]:
    def sigmoid(x: Array) -> Array:
        return 1 / (1 + np.exp(-x))

    i, j, f, o = np.split(concat, 4, axis=1)
    new_c = c * sigmoid(f + 1) + sigmoid(i) * np.tanh(j)
    return [new_c, np.tanh(new_c) * sigmoid(o)]


def finite_differences(loss: Callable[[Array], float], x: Array, step: float = 1e-6) -> Array:
    nudges = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(loss(x + d) - loss(x - d)) / (2 * step) for d in nudges], x.shape)


def check(lstm: Callable[..., list[tf.Tensor]], rows: int, units: int) -> None:
    rng = np.random.default_rng(0)
    concat, c = rng.normal(size=(rows, 4 * units)), rng.normal(size=(rows, units))
    weights = rng.normal(size=(2, rows, units))
    inputs = [tf.constant(concat, tf.float32), tf.constant(c, tf.float32)]
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        outputs = lstm(*inputs)
        loss = tf.reduce_sum(tf.stack(outputs) * weights)
    expected = [
        *numpy_lstm(concat, c),
        finite_differences(lambda x: np.sum(weights * numpy_lstm(x, c)), concat),
        finite_differences(lambda x: np.sum(weights * numpy_lstm(concat, x)), c),
    ]
    for actual, wanted in zip([*outputs, *tape.gradient(loss, inputs)], expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-6)


def main(folder: str) -> None:
    sys.modules["ovl_tf"] = None
    sys.path.insert(0, folder)
    lstm = importlib.import_module("ovl_ops").lstm
    check(lstm, rows=3, units=37)
    check(tf.function(lstm), rows=5, units=1)
    print("The LSTM ops that Bazel built give NumPy's values and gradients.")


if __name__ == "__main__":
    main(sys.argv[1])
