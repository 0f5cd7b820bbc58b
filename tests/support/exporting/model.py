"""One model with every kind of op that the tests export, since each library takes long to build."""

import numpy as np
import tensorflow as tf
from support.exporting.expected import AWKWARD, DECAY, MATRIX, VECTOR, one_of_each_dtype

import ovl_tf as ovl


@ovl.operator(name='a"b */\n#error')
def positive(x):
    pos = ovl.position_in(x.shape)
    y = ovl.output_like(x)
    ovl.check(x[pos] > 0, AWKWARD)
    y[pos] = x[pos]
    return y


@ovl.operator(name="lambda")
def triple_and_count(tf, zip):
    pos = ovl.position_in(tf.shape)
    tripled, count = ovl.output_like(tf), ovl.output_like(zip)
    tripled[pos], count[pos] = 3 * tf[pos], zip[pos] + 1
    return tripled, count


@ovl.gradient(triple_and_count)
def triple_gradient(x, count, d_tripled, d_count):
    return d_tripled * 3.0 + d_tripled / np.float32("inf"), count


@ovl.operator()
def copy_each(*xs):
    pos = ovl.position_in([2])
    ys = [ovl.output_like(x) for x in xs]
    for x, y in zip(xs, ys, strict=True):
        y[pos] = x[pos]
    return ys


@ovl.operator()
def broken(x):
    pos = ovl.position_in(x.shape)
    y = ovl.output_like(x)
    y[pos] = -x[pos]
    return y


@ovl.gradient(broken)
def broken_gradient(x, dy):
    return dy, dy


@ovl.operator()
def leaky(zx, zh, c, scale, decay):
    row, unit = ovl.position_in(c.shape)
    new_h, new_c = ovl.output_like(c), ovl.output_like(c)
    total = decay[unit] * c[row, unit] + (zx[row, unit] + zh[row, unit])
    new_h[row, unit], new_c[row, unit] = scale[unit] * ovl.tanh(total), total
    return new_h, new_c


def lstm(concat=MATRIX, c=MATRIX):
    return ovl.stdops.lstm(concat, c, forget_bias=1.0)


OPERATORS = {
    "lstm": (lstm, [MATRIX, MATRIX]),
    "positive": (positive, [VECTOR]),
    "triple": (triple_and_count, [VECTOR, tf.TensorSpec([None], tf.int32)]),
    "copy_each": (copy_each, [tf.TensorSpec([2], x.dtype) for x in one_of_each_dtype()]),
    "broken": (broken, [VECTOR]),
}


def handles():
    return [operator(*specs) for operator, specs in OPERATORS.values()]


def function_of(operator, specs):
    return tf.function(lambda *xs: ovl.as_tensorflow(operator(*xs)), specs, autograph=False)


def save(folder):
    module = tf.Module()
    for name, (operator, specs) in OPERATORS.items():
        setattr(module, name, function_of(operator, specs))

    def cell(zx, zh, h, c, scale):
        return leaky(zx, zh, c, scale, DECAY)

    every, last = (
        ovl.layers.Recurrent(cell, 5, states=2, params={"scale": (5,)}, return_state=True, **each)
        for each in ({"return_sequences": True}, {"go_backwards": True})
    )
    rng = np.random.default_rng(0)
    for layer in (every, last):
        layer.build((None, None, 4))
        layer.set_weights([rng.normal(size=weight.shape) / 2 for weight in layer.weights])
    module.every_weights, module.last_weights = (
        [weight.value for weight in layer.weights] for layer in (every, last)
    )
    specs = [tf.TensorSpec([None, None, 4]), *[tf.TensorSpec([None, 5])] * 2]
    # The op of the second keeps the tapes for its gradient, and that of the first does not.
    module.every = tf.function(lambda x, h, c: every(x, initial_state=[h, c]), specs)
    module.last = tf.function(lambda x, h, c: last(x, initial_state=[h, c], training=True), specs)
    tf.saved_model.save(module, folder)
