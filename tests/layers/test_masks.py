"""A mask passes where steps stay in place, ends where they are gone, and else needs a rule."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ovl_tf as ovl
from ovl_tf import stdops
from ovl_tf.layers import OperatorLayer, bound

NEEDS_A_RULE = r"(?s)time step.*compute_mask"


def at_each_step(value):
    """The operator whose step t is `value(step, t, length)`, where `step(k)` reads step k."""

    @ovl.operator()
    def stepwise(x):
        b, t, f = ovl.position_in(x.shape)
        y = ovl.output_like(x)
        y[b, t, f] = value(lambda k: x[b, k, f], t, x.shape[1])
        return y

    return stepwise


def along_each_line(body):
    @ovl.operator()
    def linewise(x):
        b, f = ovl.position_in([x.shape[0], x.shape[2]])
        y = ovl.output_like(x)
        body(lambda k: x[b, k, f], lambda k, value: y.__setitem__((b, k, f), value), x.shape[1])
        return y

    return linewise


def total(term, *bounds, only_if=lambda k: k == k):
    result = ovl.variable(0, ovl.float32)
    for k in ovl.arange(*bounds):
        with ovl.if_(only_if(k)):
            result += term(k)
    return result


def padded(step, k, length):
    result = ovl.variable(0, ovl.float32)
    with ovl.if_((0 <= k) & (k < length)):
        result <<= step(k)
    return result


def scan(step, store, length, is_exclusive=False, backwards=False):
    state = ovl.variable(0, ovl.float32)
    for t in ovl.arange(length - 1, -1, -1) if backwards else ovl.arange(length):
        if is_exclusive:
            store(t, state)
        state <<= state / 2 + step(t)
        if not is_exclusive:
            store(t, state)


def delay(step, store, length):
    last = ovl.variable(0, ovl.float32)
    for t in ovl.arange(length):
        store(t, last)
        last <<= step(t)


def slopes(step, store, length):
    store(0, step(1) - step(0))
    for t in ovl.arange(1, length - 1):
        store(t, (step(t + 1) - step(t - 1)) / 2)
    store(length - 1, step(length - 1) - step(length - 2))


def through_a_copy(place, shuffle=lambda copy, length: None):
    def body(step, store, length):
        copy = ovl.zeros(length, ovl.float32)
        for t in ovl.arange(length):
            copy[t] = ovl.exp(step(t))
        shuffle(copy, length)
        for t in ovl.arange(length):
            store(t, copy[place(t, length)] / total(copy.__getitem__, length))

    return along_each_line(body)


def bubble_sort(copy, length):
    for _ in ovl.arange(length):
        for k in ovl.arange(length - 1):
            low, high = ovl.minimum(copy[k], copy[k + 1]), ovl.maximum(copy[k], copy[k + 1])
            copy[k], copy[k + 1] = low, high


def swap_ends(copy, length):
    for k in ovl.arange(length // 2):
        copy[k], copy[length - 1 - k] = copy[length - 1 - k], copy[k]


def rank_of(step, t, length):
    return ovl.cast(total(lambda k: ovl.cast(step(k) < step(t), ovl.float32), length), ovl.int64)


def sort(step, store, length):
    for t in ovl.arange(length):
        store(rank_of(step, t, length), step(t))


def store_backwards(step, store, length):
    for t in ovl.arange(length):
        store(length - 1 - t, step(t))


def halvings(step, t, length):
    count, left = ovl.variable(0, ovl.float32), ovl.variable(step(t))
    with ovl.while_(lambda: left > 1):
        left /= 2
        count += 1
    return count


@ovl.operator()
def look_up(x, table):
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    y[pos] = table[ovl.cast(x[pos], ovl.int64)]
    return y


@ovl.operator()
def by_flat_number(x):
    (k,), y = ovl.position_in(x.size), ovl.output_like(x)
    index = k // (x.shape[1] * x.shape[2]), k // x.shape[2] % x.shape[1], k % x.shape[2]
    y[index] = 2 * x[index]
    return y


def backwards(x):
    return stdops.reverse(x, axis=1)


def swapped(x):
    return stdops.transpose(x, axes=(0, 2, 1))


IN_PLACE = {
    "elementwise": stdops.tanh,
    "flat workers": by_flat_number,
    "table": lambda x: look_up(x, np.float32([1, 2])),
    "while": at_each_step(halvings),
    "position": at_each_step(lambda s, t, n: ovl.cast(t, ovl.float32)),
    "cumsum": lambda x: stdops.cumsum(x, axis=1),
    "scan": along_each_line(scan),
    "exclusive scan": along_each_line(lambda *a: scan(*a, is_exclusive=True)),
    "backward scan": along_each_line(lambda *a: scan(*a, backwards=True)),
    "reversed twice": lambda x: backwards(stdops.cumsum(backwards(x), axis=1)),
    "transposed twice": lambda x: swapped(stdops.exp(swapped(x))),
    "prefix": at_each_step(lambda s, t, n: total(s, t + 1)),
    "guarded prefix": at_each_step(lambda s, t, n: total(s, n, only_if=lambda k: k <= t)),
    "causal": at_each_step(lambda s, t, n: total(lambda k: padded(s, t - k, n), 3)),
    "clamped": at_each_step(lambda s, t, n: total(lambda k: s(ovl.maximum(t - k, 0)), 3)),
    "window": at_each_step(lambda s, t, n: total(s, ovl.maximum(t - 1, 0), ovl.minimum(t + 2, n))),
    "circular": at_each_step(lambda s, t, n: total(lambda k: s((t + k) % n), -1, 2)),
    "difference": at_each_step(lambda s, t, n: s(t) - padded(s, t - 1, n)),
    "central": at_each_step(lambda s, t, n: padded(s, t + 1, n) - padded(s, t - 1, n)),
    "slopes": along_each_line(slopes),
    "softmax": lambda x: stdops.exp(x) / stdops.reduce_sum(stdops.exp(x), axis=1, keepdims=True),
    "softmax of a copy": through_a_copy(lambda t, n: t),
    "sum of features": lambda x: stdops.reduce_sum(x, axis=2),
    "dense": lambda x: stdops.dot(x, np.ones((4, 7), np.float32)),
    "features reversed": lambda x: stdops.reverse(x, axis=2),
    "features joined": lambda x: stdops.concat(x, stdops.exp(x), concat_dim=2),
    "features repeated": lambda x: stdops.repeat(x, repeats=2, axis=2),
    "heads": lambda x: stdops.reshape(x, shape=(0, 0, 2, 2)),
    "heads joined": lambda x: stdops.reshape(IN_PLACE["heads"](x), shape=(0, 0, -3)),
}
MOVED = {
    "reversed": backwards,
    "stored backwards": along_each_line(store_backwards),
    "reversed copy": through_a_copy(lambda t, n: n - 1 - t),
    "swapped in a copy": through_a_copy(lambda t, n: t, swap_ends),
    "sorted in a copy": through_a_copy(lambda t, n: t, bubble_sort),
    "reversed by a search": at_each_step(lambda s, t, n: total(s, n, only_if=lambda k: k + t == n)),
    "mirrored": at_each_step(lambda s, t, n: s(t) + s(n - 1 - t)),
    "half reversed": lambda x: stdops.concat(x, backwards(x), concat_dim=2),
    "batch reversed": lambda x: stdops.reverse(x, axis=0),
    "shifted": at_each_step(lambda s, t, n: padded(s, t - 1, n)),
    "shifted to an edge": at_each_step(
        lambda s, t, n: ovl.where(t > 0, s(ovl.maximum(t - 1, 0)), s(t))
    ),
    "rolled": at_each_step(lambda s, t, n: s((t + 1) % n)),
    "delayed": along_each_line(delay),
    "sorted": along_each_line(sort),
    "gathered": at_each_step(lambda s, t, n: s(rank_of(s, t, n))),
    "mixed": at_each_step(
        lambda s, t, n: total(lambda k: s(k) * ovl.cast(k + t == n - 1, ovl.float32), n)
    ),
    "transposed": swapped,
    "time first": lambda x: stdops.transpose(x, axes=(1, 0, 2)),
    "head": lambda x: stdops.slice_axis(x, axis=1, begin=0, end=-1),
    "first two": lambda x: stdops.slice_axis(x, axis=1, begin=0, end=2),
    "repeated": lambda x: stdops.repeat(x, repeats=2, axis=1),
    "twice": lambda x: stdops.concat(x, x, concat_dim=1),
    "flat": stdops.flatten,
}
GONE = {
    "sum": lambda x: stdops.reduce_sum(x, axis=1),
    "mean with its axis": lambda x: stdops.reduce_mean(x, axis=1, keepdims=True),
    "sum of all": stdops.reduce_sum,
    "last": lambda x: stdops.slice_axis(x, axis=1, begin=-1, end=None),
    "maximum of reversed": lambda x: stdops.reduce_max(backwards(x), axis=1),
    "sum of flat": lambda x: stdops.reduce_sum(stdops.flatten(x), axis=1),
}


@pytest.fixture(params=[(None, None, 4), (None, 5, 4), (4, 4, 4)], ids=str)
def shape(request):
    return request.param


def masks_of(op, shape):
    """The input's mask, and the output's from the layer and from a copy that has only its IR."""
    x, mask = keras.KerasTensor(shape), keras.KerasTensor(shape[:2], "bool")
    layer = OperatorLayer(op)
    layer(x)
    config = {**json.loads(json.dumps(layer.get_config())), "reference": None}
    layers = layer, OperatorLayer.from_config(config)
    return mask, [lambda each=each: each.compute_mask(x, mask) for each in layers]


@pytest.mark.parametrize("name", IN_PLACE)
def test_a_mask_passes_where_steps_stay_in_place(name, shape):
    mask, results = masks_of(IN_PLACE[name], shape)
    assert all(result() is mask for result in results)


@pytest.mark.parametrize("name", MOVED)
def test_moved_steps_need_a_rule(name, shape):
    for result in masks_of(MOVED[name], shape)[1]:
        with pytest.raises(ovl.OperatorError, match=NEEDS_A_RULE):
            result()


@pytest.mark.parametrize("name", GONE)
def test_an_output_without_steps_has_no_mask(name, shape):
    assert all(result() is None for result in masks_of(GONE[name], shape)[1])


@pytest.mark.parametrize("shape", [(1, 1, 4), (2, 2, 4), (3, 0, 4)])
def test_a_mask_passes_on_the_shortest_sequences(shape):
    x, mask = tf.ones(shape), tf.ones(shape[:2], tf.bool)
    for name in "elementwise", "causal", "window", "circular", "central", "cumsum", "heads":
        assert OperatorLayer(IN_PLACE[name]).compute_mask(x, mask) is mask


X = np.float32([[[1], [3], [0]], [[2], [0], [0]]])


def pooled(layer):
    layers = keras.layers.Masking(), layer, keras.layers.GlobalAveragePooling1D()
    return keras.Sequential([keras.Input((None, 1)), *layers])


def test_reversing_after_masking_is_refused_in_a_model_and_eagerly():
    with pytest.raises(ovl.OperatorError, match=NEEDS_A_RULE):
        pooled(OperatorLayer(stdops.reverse, axis=1))
    with pytest.raises(ovl.OperatorError, match=NEEDS_A_RULE):
        OperatorLayer(stdops.reverse, axis=1)(keras.layers.Masking()(X))


class Reversing(OperatorLayer):
    def compute_mask(self, inputs, mask):
        return keras.ops.flip(mask, 1)


class ReversingTheInherited(OperatorLayer):
    def compute_mask(self, inputs, mask):
        return keras.ops.flip(super().compute_mask(inputs, mask), 1)


@pytest.mark.parametrize("kind", [Reversing, ReversingTheInherited])
def test_a_rule_gives_the_mask(kind, tmp_path, monkeypatch):
    model = pooled(kind(stdops.reverse, axis=1))
    model.save(tmp_path / "model.keras")
    monkeypatch.setattr(bound, "_referenced", {})
    loaded = keras.saving.load_model(tmp_path / "model.keras", {kind.__name__: kind})
    assert_allclose([model(X), loaded(X)], [[[2], [2]]] * 2)


def test_what_tensorflow_did_before_the_operator_cannot_be_followed():
    layer = OperatorLayer(lambda x: stdops.neg(tf.reverse(x, [1])))
    with pytest.raises(ovl.OperatorError, match=NEEDS_A_RULE):
        layer.compute_mask(tf.constant(X), tf.constant(X[..., 0] != 0))


def attend(queries, keys):
    return stdops.batch_dot(stdops.batch_dot(queries, keys, transpose_b=True), keys)


def test_each_output_gets_the_masks_of_the_inputs_whose_steps_it_has(shape):
    inputs = [keras.KerasTensor(shape) for _ in "ab"]
    one, other = masks = [keras.KerasTensor(shape[:2], "bool") for _ in "ab"]
    assert OperatorLayer(attend).compute_mask(inputs, masks) is one
    assert OperatorLayer(attend).compute_mask(inputs, [None, other]) is None
    apart = OperatorLayer(lambda a, b: [stdops.exp(a), stdops.exp(b)])
    assert [*map(id, apart.compute_mask(inputs, masks))] == [id(one), id(other)]
    assert OperatorLayer(lambda a, b: stdops.exp(a)).compute_mask(inputs, [None, other]) is other
    for op in (lambda a, b: a + backwards(b)), (lambda a, b: backwards(a)):
        with pytest.raises(ovl.OperatorError, match=NEEDS_A_RULE):
            OperatorLayer(lambda a, b, op=op: op(stdops.neg(a), b)).compute_mask(
                inputs, [None, one]
            )


def test_a_mask_of_rows_joins_one_of_steps():
    layer = OperatorLayer(lambda row, x: stdops.expand_dims(row, axis=1) + x)
    masks = [tf.constant([True, False]), tf.constant(X[..., 0] != 0)]
    found = layer.compute_mask([tf.ones([2, 1]), tf.constant(X)], masks)
    assert_array_equal(found, [[True, True, False], [False] * 3])
