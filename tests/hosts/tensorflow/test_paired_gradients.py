import keras
import numpy as np
import pytest
import tensorflow as tf

import ovl_tf as ovl

X = np.float32([1, 2, 3])


def mapped(function, *xs):
    pos, y = ovl.position_in(xs[0].shape), ovl.output_like(xs[0])
    y[pos] = function(*(x[pos] for x in xs))
    return y


def make_scale():
    """The operator's true derivative is `factor`; tests pair it with something else."""

    @ovl.operator
    def scale(x, factor=2):
        return mapped(lambda v: v * factor, x)

    return scale


scale = make_scale()


@ovl.gradient(scale)
@ovl.operator()
def scale_grad(x, dy, factor=0):
    return mapped(lambda g: g * factor * 10, dy)


def gradients(function, *xs):
    xs = [tf.convert_to_tensor(x) for x in xs]
    with tf.GradientTape() as tape:
        tape.watch([x for x in xs if x.dtype.is_floating])
        y = ovl.as_tensorflow(function(*xs))
    return tape.gradient(y, xs[0] if len(xs) == 1 else xs)


def test_tape_eagerly_and_in_functions():
    assert gradients(scale, X).numpy().tolist() == [20] * 3
    inside = tf.function(lambda x: gradients(scale, x), input_signature=[tf.TensorSpec([None])])
    assert inside(X).numpy().tolist() == [20] * 3
    x = tf.constant(X)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = tf.function(lambda x: ovl.as_tensorflow(scale(x, factor=3)))(x)
    assert [tape.gradient(y, x).numpy()[0] for _ in range(2)] == [30, 30]


def test_tf_gradients_in_a_session():
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32, [None])
        picked = tf.gather(ovl.as_tensorflow(scale(x)), [2, 2])  # whose gradient is IndexedSlices
        with tf.compat.v1.Session() as session:
            assert session.run(tf.gradients(picked, x), {x: X})[0].tolist() == [0, 0, 40]


def test_gradient_stays_callable():
    assert ovl.evaluate(scale_grad(X, X, factor=1)).tolist() == [10, 20, 30]


def test_second_pairing_replaces_the_first_from_then_on():
    f = make_scale()
    ovl.gradient(f)(lambda x, dy: dy)
    old = tf.function(lambda x: ovl.as_tensorflow(f(x))).get_concrete_function(tf.constant(X))
    ovl.gradient(f)(lambda x, dy, factor: scale(dy, factor=factor) + x)
    assert gradients(f, X).numpy().tolist() == [3, 4, 5]
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = old(x)
    assert tape.gradient(y, x).numpy().tolist() == [1, 1, 1]


def test_none_for_one_input_and_zeros_for_unused_outputs():
    class Pair(ovl.Operator):
        def op(self, a, shift, b):
            pos = ovl.position_in(a.shape)
            ys = ovl.output_like(a), ovl.output_like(a), ovl.output(a.shape, ovl.int32)
            ys[0][pos] = a[pos] + b[pos] + shift
            return ys

        def grad(self, a, b, d_first, d_second, d_count, shift):
            def total(first, second, count):
                return first * shift + second + ovl.cast(count, ovl.float32)

            return mapped(total, d_first, d_second, d_count), None

    def both(a, b):
        return gradients(lambda a, b: Pair(a, b, shift=5)[0], a, b)

    for function in (both, tf.function(both)):
        d_a, d_b = function(X, X)
        assert d_a.numpy().tolist() == [5] * 3 and d_b is None


@pytest.mark.parametrize(
    ("gradient", "pattern"),
    [
        (lambda x, dy: (dy, dy), "2 result"),
        (lambda x, dy: x > dy, "bool"),
        (lambda x, dy: scale(np.float32([1, 2])), r"\[2\]"),
        (lambda x, dy: 1.0, "float"),
    ],
)
def test_wrong_gradient_raises_only_when_asked_for(gradient, pattern):
    f = make_scale()
    ovl.gradient(f)(gradient)
    assert tf.function(lambda x: ovl.as_tensorflow(f(x)))(tf.constant(X)).numpy()[0] == 2
    with pytest.raises(TypeError, match=pattern):
        gradients(f, X)


def test_gradient_that_uses_its_own_operator():
    @ovl.operator
    def power(x, n=None):
        return mapped(lambda v: v**n, x)

    ovl.gradient(power)(lambda x, dy, n: power(x, n=n - 1) * dy * n)
    x = tf.constant(2.0)
    with tf.GradientTape() as outer:
        outer.watch(x)
        first = gradients(lambda x: power(x, n=3), x)
    assert (first, outer.gradient(first, x)) == (12, 12)


@pytest.mark.parametrize("persistent", [False, True])
def test_converting_after_a_watching_tape_closed_raises(persistent):
    x = tf.constant(X)
    with tf.GradientTape(persistent=True) as outer:
        outer.watch(x)
        with tf.GradientTape(persistent) as inner:
            inner.watch(x)
            handle = scale(scale(x))
        with pytest.raises(RuntimeError, match="gradient would be lost"):
            ovl.as_tensorflow(handle)
    with tf.GradientTape():
        unwatched = scale(x)
    assert ovl.as_tensorflow(unwatched).numpy()[0] == 2


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
def test_op_is_recorded_on_the_tapes_active_when_it_is_applied(make):
    variable = make(X)
    with tf.GradientTape() as outer:
        handle = scale(variable)
        with tf.GradientTape() as inner:
            y = ovl.as_tensorflow(handle)
    assert outer.gradient(y, [variable])[0].numpy().tolist() == [20] * 3
    assert inner.gradient(y, [variable]) == [None]


def test_gradient_reaches_tensors_in_a_list_and_through_tensorflow_functions():
    x = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.reduce_sum(scale([x, x, 3.0]))
    assert tape.gradient(y, x) == 40
