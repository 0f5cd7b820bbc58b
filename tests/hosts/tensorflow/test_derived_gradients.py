import numpy as np
import pytest
import tensorflow as tf
from support import programs
from support.differentiable import doubles, gated_scan
from support.programs import outputs

import ovl_tf as ovl
from ovl_tf import stdops


def gradients(function, *xs):
    xs = [tf.convert_to_tensor(x) for x in xs]
    with tf.GradientTape() as tape:
        tape.watch(xs[0])
        y = function(*xs)
        y = y if tf.is_tensor(y) else ovl.as_tensorflow(y)
    return tape.gradient(y, xs[0])


def folded(start, step, finish=lambda v: v):
    @ovl.operator
    def fold(x):
        pos, v = ovl.position_in([]), ovl.variable(start, x.dtype)
        for i in ovl.arange(x.shape[0]):
            v <<= step(v, x[i])
        return outputs(pos, [], finish(v))

    return fold


def test_accumulators():
    assert (
        gradients(folded(5, lambda v, x: v + x, lambda v: v * v), [1.0, 2, 3]).numpy().tolist()
        == [22] * 3
    )
    assert gradients(folded(1, lambda v, x: v * x), [2.0, 0, 3]).numpy().tolist() == [0, 6, 0]


def test_shares_of_tied_maxima_sum_to_one():
    shares = gradients(folded(-np.inf, ovl.maximum), [3.0, 1, 3, 3]).numpy()
    assert shares.sum() == 1 and shares[1] == 0


def test_untaken_side_gives_zero_rather_than_nan():
    @ovl.operator
    def inverses(x):
        pos = ovl.position_in(x.shape)
        early, overwritten, y = 1 / x[pos], ovl.variable(ovl.log(x[pos])), ovl.output_like(x)
        with ovl.if_(x[pos] > 1):
            y[pos] = 1 / x[pos] + early
        with ovl.else_():
            overwritten <<= 0
        return y, *outputs(pos, x.shape, ovl.where(x[pos] > 1, 1 / x[pos], 0), overwritten)

    x = tf.constant([0.0, 2.0])
    with tf.GradientTape() as outer:
        outer.watch(x)
        first = gradients(inverses, x)
    assert first.numpy().tolist() == [0, -0.25]
    assert outer.gradient(first, x).numpy().tolist() == [0, 0.5]


def test_stop_gradient():
    fold = folded(0, lambda v, x: v + x * ovl.stop_gradient(x))
    assert gradients(lambda x: fold(stdops.neg(x)), [2.0, 3.0]).numpy().tolist() == [2, 3]


def test_broadcast_scalar_persistent_tape_and_second_order():
    scalar, vector = tf.constant(2.0), tf.constant([1.0, 2, 3])
    with tf.GradientTape() as outer:
        outer.watch(scalar)
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(scalar)
            spread = ovl.as_tensorflow(stdops.mul(scalar, vector))
            cube = ovl.as_tensorflow(stdops.power(scalar, 3))
        slope = tape.gradient(cube, scalar)
    assert [tape.gradient(spread, scalar) for _ in range(2)] == [6, 6]
    assert (slope, outer.gradient(slope, scalar)) == (12, 12)


def test_scan_with_unknown_sizes_against_tf_scan():
    def reference(x, decay, start):
        def step(h, item):
            gate = tf.sigmoid(item + decay)
            return gate * h + (1 - gate) * tf.tanh(item)

        return tf.scan(step, x, start)

    def all_gradients(function, *xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            loss = tf.reduce_sum(tf.sin(function(*xs)))
        return tape.gradient(loss, xs)

    xs = [tf.constant(x) for x in (doubles(300, 3, 37), doubles(37), doubles(3, 37))]
    signature = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in xs]
    ours = tf.function(lambda *xs: all_gradients(gated_scan, *xs), input_signature=signature)
    for found, expected in zip(ours(*xs), all_gradients(reference, *xs), strict=True):
        np.testing.assert_allclose(found, expected, 1e-9, 1e-12)


def test_while_loop_has_no_cap_on_its_length():
    @ovl.operator
    def decay(x, steps):
        pos = ovl.position_in([])
        v, left = ovl.variable(1, x.dtype), ovl.variable(steps[()])
        with ovl.while_(lambda: left > 0):
            v *= x
            left -= 1
        return outputs(pos, [], v)

    n, x = 300_001, np.float64(1 - 1e-6)
    np.testing.assert_allclose(gradients(decay, x, n), n * x ** (n - 1), 1e-9)


def test_only_wanted_gradients_are_computed():
    a, b = (tf.TensorSpec(shape, tf.float64) for shape in ([3, 4], [4, 9]))
    function = tf.function(lambda a, b: gradients(programs.matmul, a, b))
    operations = function.get_concrete_function(a, b).graph.get_operations()
    (op,) = (op for op in operations if op.type.startswith("OvlMatmulGrad"))
    assert [output.shape for output in op.outputs] == [(3, 4)]


def test_scattered_gradient_repeats_exactly():
    rng = np.random.default_rng(0)
    ids, weights = tf.zeros(100_000, tf.int32), rng.normal(size=100_000).astype(np.float32)

    def weighted(table):
        return ovl.as_tensorflow(programs.gather(table, ids)[0]) * weights

    first, *others = (gradients(weighted, tf.ones([2, 3])).numpy() for _ in range(4))
    np.testing.assert_allclose(first[0, 2], weights.sum(dtype=np.float64), atol=0.02)
    assert all(first.tobytes() == other.tobytes() for other in others)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_gradients_accumulate_in_float32(dtype):
    table, ids = tf.ones([1, 3], dtype), tf.zeros(4096, tf.int32)
    assert gradients(lambda t: programs.gather(t, ids)[0], table).numpy().tolist() == [[0, 0, 4096]]


@pytest.mark.parametrize("opt_level", [2, 3])
def test_fused_graph_with_a_paired_member(opt_level):
    c = tf.constant(doubles(3, 5))

    def ours(x):
        _, new_h = stdops.lstm(stdops.sin(x), c, forget_bias=1.0)
        return ovl.as_tensorflow(new_h * c, opt_level)

    def reference(x):
        i, j, f, o = tf.split(tf.sin(x), 4, 1)
        return tf.tanh(c * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)) * tf.sigmoid(o) * c

    x = doubles(3, 20)
    np.testing.assert_allclose(gradients(ours, x), gradients(reference, x), 1e-12, 1e-14)


@ovl.operator
def dense(x, w, bias, unused):
    i, j = ovl.position_in([x.shape[0], w.shape[1]])
    y = ovl.output([x.shape[0], w.shape[1]], x.dtype)
    y[i, j] = ovl.tanh(bias[j] + sum(x[i, k] * w[k, j] for k in range(x.shape[1])) / 9)
    return y


@pytest.mark.parametrize("in_function", [False, True])
def test_a_contraction_under_tapes_to_second_order(in_function):
    inputs = [tf.constant(doubles(*shape)) for shape in [(20, 16), (16, 18), (18,), (2,)]]

    def both_orders(function):
        with tf.GradientTape() as outer:
            outer.watch(inputs)
            with tf.GradientTape() as inner:
                inner.watch(inputs)
                y = function(*inputs)
            first = inner.gradient(y, inputs, unconnected_gradients="zero")
            loss = sum(tf.reduce_sum(g * g) for g in first)
        return y, *first, *outer.gradient(loss, inputs[:3])

    run = tf.function(both_orders) if in_function else both_orders
    found = run(lambda *xs: ovl.as_tensorflow(dense(*xs)))
    expected = both_orders(lambda x, w, bias, _: tf.tanh(bias + x @ w / 9))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, 1e-10, 1e-12)


def test_a_tape_keeps_a_contraction_that_inference_fuses_with_what_follows():
    inputs = [tf.constant(doubles(*shape)) for shape in [(20, 16), (16, 18), (18,), (2,)]]

    def forward():
        return ovl.as_tensorflow(dense(*inputs))

    def under_a_tape():
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            return forward()

    graphs = (tf.function(f).get_concrete_function().graph for f in (forward, under_a_tape))
    counts = [sum(op.type.startswith("Ovl") for op in g.get_operations()) for g in graphs]
    assert counts == [1, 2]
