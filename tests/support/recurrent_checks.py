"""Compares two recurrent layers that should be the same function of the same weights."""

import numpy as np
import tensorflow as tf

UNITS = 19  # layers in many tests have this many, so that they share their builds
MASK = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0]], bool)


def randomise(layer):
    rng = np.random.default_rng(1)
    weights = [
        rng.normal(size=w.shape) / np.sqrt(w.shape[0] if w.ndim == 2 else 2)
        for w in layer.get_weights()
    ]
    layer.set_weights(weights)
    return weights


def op_types(layer, x, **options):
    graph = tf.function(lambda x: layer(x, **options)).get_concrete_function(tf.constant(x)).graph
    return {op.type for op in graph.get_operations()}


def assert_same_layers(ours, theirs, x, states=None, mask=None, in_function=False):
    """In their outputs, and in the gradients of the inputs, the states and the weights."""
    x = tf.constant(x, ours.compute_dtype)
    states = states and [tf.constant(state) for state in states]
    mask = None if mask is None else tf.constant(mask)
    ours.build(x.shape), theirs.build(x.shape)
    theirs.set_weights(randomise(ours))

    def results(layer, x):
        with tf.GradientTape() as tape:
            tape.watch([x, *(states or ())])
            outputs = tf.nest.flatten(layer(x, initial_state=states, mask=mask))
            loss = sum(tf.reduce_sum(tf.sin(3 * y + k)) for k, y in enumerate(outputs))
        return *outputs, *tape.gradient(loss, [x, *(states or ()), *layer.trainable_variables])

    def run(layer):
        if not in_function:
            return results(layer, x)
        signature = [tf.TensorSpec([None, None, x.shape[2]], x.dtype)]
        return tf.function(lambda x: results(layer, x), input_signature=signature)(x)

    tolerance = 1e-12 if x.dtype == tf.float64 else 2e-5
    for number, (found, expected) in enumerate(zip(run(ours), run(theirs), strict=True)):
        scale = max(np.abs(expected).max(), 1)
        np.testing.assert_allclose(
            found, expected, 0, tolerance * scale, err_msg=f"result {number}"
        )
