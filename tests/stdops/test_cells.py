import numpy as np
import pytest
import tensorflow as tf

import ovl_tf as ovl
from ovl_tf.stdops import lstm, lstm_grad, lstm_jvp


def reference(concat, c):
    i, j, f, o = tf.split(concat, 4, axis=1)
    new_c = c * tf.sigmoid(f + 0.5) + tf.sigmoid(i) * tf.tanh(j)
    return [new_c, tf.tanh(new_c) * tf.sigmoid(o)]


def random_tensors(rng, rows, *widths, dtype=np.float32):
    return [tf.constant(rng.normal(size=(rows, width)).astype(dtype)) for width in widths]


def values_and_gradients(cell, concat, c, *seeds):
    with tf.GradientTape() as tape:
        tape.watch([concat, c])
        results = cell(concat, c)
    return [*results, *tape.gradient(results, [concat, c], list(seeds))]


@tf.function(input_signature=[tf.TensorSpec([None, None])] * 4)
def ours(*tensors):
    return values_and_gradients(lambda *x: ovl.as_tensorflow(lstm(*x, forget_bias=0.5)), *tensors)


@pytest.mark.parametrize(("rows", "units"), [(3, 7), (1, 16), (2, 17), (0, 3), (3, 0), (300, 257)])
def test_lstm_and_its_gradient(rng, rows, units):
    tensors = random_tensors(rng, rows, 4 * units, units, units, units)
    for found, expected in zip(
        ours(*tensors), values_and_gradients(reference, *tensors), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-5, 2e-6)


def test_extreme_gates_stay_finite():
    concat = np.float32(np.meshgrid(*[[-1e4, 1e4]] * 4)).reshape(4, -1).T
    ones = np.ones((16, 1), np.float32)
    results = ours(concat, ones, ones, ones)
    assert all(np.isfinite(result).all() for result in results)
    assert not results[2].numpy().any()


def test_lstm_jvp_against_forward_mode(rng):
    concat, c, d_concat, d_c = random_tensors(rng, 3, 20, 5, 20, 5, dtype=np.float64)
    found = ovl.as_tensorflow(lstm_jvp(concat, c, d_concat, d_c, forget_bias=0.5))
    for cell in (reference, lambda *x: ovl.as_tensorflow(lstm(*x, forget_bias=0.5))):
        with tf.autodiff.ForwardAccumulator([concat, c], [d_concat, d_c]) as accumulator:
            results = cell(concat, c)
        np.testing.assert_allclose(found, accumulator.jvp(results), 1e-12, 1e-14)


def test_lstm_grad_is_differentiable(rng):
    arrays = [tensor.numpy() for tensor in random_tensors(rng, 2, 12, 3, 3, 3)]
    ovl.check_gradient(lstm_grad, *arrays, forget_bias=1.0)


@pytest.mark.parametrize("shapes", [((2, 7), (2, 2)), ((3, 8), (2, 2)), ((8,), (2,))])
def test_bad_shapes(shapes):
    with pytest.raises(ValueError, match=r"`c` is \[2"):
        lstm(*map(np.zeros, shapes), forget_bias=1.0)
