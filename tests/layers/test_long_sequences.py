"""The recurrent engine's sums over the batch and the steps do not drift."""

import numpy as np
import pytest
import tensorflow as tf

import ovl_tf as ovl
from ovl_tf.layers import Recurrent


@ovl.operator
def shifted(zx, zh, h, shift):
    (row, unit), new_h = ovl.position_in(h.shape), ovl.output_like(h)
    new_h[row, unit] = zx[row, unit] + zh[row, unit] + shift[unit]
    return new_h


@pytest.mark.parametrize(("batch", "steps"), [(1, 200_000), (37, 9001), (2100, 300)])
def test_weight_gradients_over_many_rows(batch, steps):
    initializers = {"kernel_initializer": "ones", "recurrent_initializer": "zeros"}
    layer = Recurrent(shifted, 3, params={"shift": 3}, return_sequences=True, **initializers)
    with tf.GradientTape() as tape:
        y = layer(tf.ones([batch, steps, 1]))
    gradients = tape.gradient(y, layer.trainable_variables, tf.fill(y.shape, 0.1))
    # The first step's state is zero, so the recurrent kernel gets nothing from it.
    for gradient, used in zip(gradients, (steps, steps - 1, steps, steps), strict=True):
        np.testing.assert_allclose(gradient, batch * used * float(np.float32(0.1)), rtol=1e-5)
