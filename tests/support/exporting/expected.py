"""What the model of model.py computes, in plain TensorFlow."""

import numpy as np
import tensorflow as tf
from numpy.testing import assert_allclose

AWKWARD = 'naïve "a" \'b\' """ \\ \\n ??/ */ $first {x} \n#error ]") 猫7'
MATRIX = tf.TensorSpec([None, None])
VECTOR = tf.TensorSpec([None])
DECAY = np.linspace(0.1, 0.9, 5, dtype=np.float32)


def one_of_each_dtype():
    names = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 half bfloat16 float32 float64"
    return [np.array([0, 1]).astype(getattr(tf, name).as_numpy_dtype) for name in names.split()]


def stock_lstm(concat, c):
    i, j, f, o = tf.split(concat, 4, axis=1)
    new_c = c * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
    return new_c, tf.tanh(new_c) * tf.sigmoid(o)


def lstm_results(cell, in_graph=False):
    """The outputs, and the gradients of just the second."""

    def results(concat, c):
        with tf.GradientTape() as tape:
            tape.watch([concat, c])
            new_c, new_h = cell(concat, c)
        return tf.concat([new_c, new_h, *tape.gradient(new_h, [concat, c])], axis=1)

    if in_graph:
        results = tf.function(results, input_signature=[MATRIX, MATRIX], autograph=False)
    rng = np.random.default_rng(0)
    return results(*(tf.constant(rng.normal(size=(3, n)), tf.float32) for n in (76, 19)))


def assert_is_lstm(cell, in_graph=False):
    assert_allclose(lstm_results(cell, in_graph), lstm_results(stock_lstm), rtol=1e-5, atol=1e-6)


def stock_leaky(weights, x, h, c):
    """Every step's output, and the last states."""
    kernel, recurrent_kernel, bias, scale = weights
    outputs = []
    for step in tf.unstack(x, axis=1):
        c = DECAY * c + step @ kernel + bias + h @ recurrent_kernel
        h = scale * tf.tanh(c)
        outputs.append(h)
    return [tf.stack(outputs, axis=1), h, c]
