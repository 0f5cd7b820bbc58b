"""A repeated eager call takes a short cut, which must not show."""

import numpy as np
import pytest
import tensorflow as tf

import ovl_tf as ovl
from ovl_tf.dispatch.handles import Repeated

FACTOR = 2


@ovl.operator
def scaled(x, shift=0):
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    y[pos] = FACTOR * x[pos] + shift
    return y


def repeated(x, **constants):
    handle = [scaled(x, **constants) for _ in range(3)][-1]
    assert type(handle._application) is Repeated
    return handle


def test_it_follows_tensors_constants_and_globals(monkeypatch):
    for factor in (2, 3):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        for x in (np.float32([1, 2]), np.float32([3, 4]), np.int32([1, 2]), np.float32([[5]])):
            for shift in (0, 1):
                found = ovl.as_tensorflow(repeated(tf.constant(x), shift=shift))
                np.testing.assert_array_equal(found, factor * x + shift, strict=True)


@pytest.mark.parametrize("is_converted", [False, True])
def test_its_handle_does_all_that_others_do(is_converted):
    x = tf.constant([1.0, 2.0])
    handle = repeated(x)
    first = ovl.as_tensorflow(handle) if is_converted else None
    assert handle.shape == (2,) and "scaled" in ovl.explain(handle)
    assert ovl.as_tensorflow(handle + 1).numpy().tolist() == [3, 5]
    assert ovl.evaluate(handle).tolist() == [2, 4]
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = ovl.as_tensorflow(handle)
    assert tape.gradient(y, x) is None and (y is first or not is_converted)


def test_a_tape_still_sees_the_next_call():
    x = tf.constant([1.0, 2.0])
    repeated(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = ovl.as_tensorflow(scaled(x))
    assert tape.gradient(y, x).numpy().tolist() == [2, 2]


def test_a_tensor_that_is_passed_by_keyword():
    for _ in range(4):
        assert ovl.as_tensorflow(scaled(x=1.5)).numpy() == 3
