"""An operator takes its inputs and constants as they are when it is applied."""

import array
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import ovl_tf as ovl
from ovl_tf import stdops
from ovl_tf.dispatch.handles import Arguments, outputs_of, to_graph


@ovl.operator
def double(x):
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    y[pos] = 2 * x[pos]
    return y


class Wrapper:
    def __init__(self, held):
        self.held = held

    def __array__(self, dtype=None, copy=None):
        return self.held


def arguments_of(handle):
    arguments = Arguments()
    to_graph(outputs_of(handle), arguments)
    return [item.value for item in arguments.inputs]


@pytest.mark.parametrize("run", [ovl.evaluate, ovl.as_tensorflow])
@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize(
    "given",
    [
        lambda b: b,
        lambda b: b[::-1],
        lambda b: b.view(np.recarray),
        lambda b: np.broadcast_to(b[:1], b.shape),
        lambda b: [b],
        lambda b: [b, tf.zeros(b.shape)],
        memoryview,
        Wrapper,
        tf.constant,
        tf.convert_to_tensor,
    ],
)
def test_a_buffer_that_is_refilled(given, size, run):
    memory = np.zeros(size + 16, np.float32)
    buffer = memory[-memory.ctypes.data % 64 // 4 :][:size]  # TensorFlow could share this one
    handles, expected = [], []
    for value in range(3):
        buffer[:] = value
        handles.append(double(given(buffer)))
        expected.append(2 * np.array(given(buffer)))
    buffer[:] = 9
    np.testing.assert_array_equal([run(handle) for handle in handles], expected)


def test_lists_and_standard_library_arrays():
    for values in ([1.0], array.array("d", [1.0])):
        handle = double(values)
        values[0] = 5.0
        assert ovl.evaluate(handle).tolist() == [2]


@pytest.mark.parametrize("dtype", ["f4", ">f4"])
def test_an_array_is_one_argument_until_it_changes(dtype):
    x = np.array([0.0, np.nan], dtype)
    handle = stdops.add(double(x), x)
    assert len(arguments_of(handle)) == 1
    x[0] = -0.0
    assert len(arguments_of(stdops.add(stdops.add(handle, x), x))) == 2


def test_equal_arrays_are_different_arguments():
    handle = double(np.ones(2))
    for _ in range(3):
        handle = stdops.add(handle, np.ones(2))
    assert len(arguments_of(handle)) == 4


def test_an_array_is_copied_once():
    x = np.ones((2, 4096), np.float32)
    handle = stdops.reshape(x, shape=(-1,))
    (copy,) = arguments_of(handle)
    y = np.asarray(memoryview(ovl.as_tensorflow(handle)))
    assert np.shares_memory(y, copy) and not np.shares_memory(y, x)
    assert not np.shares_memory(ovl.evaluate(handle), copy)


def paired_with(read):
    @ovl.operator
    def scale(x, factor=None):
        pos, y = ovl.position_in(x.shape), ovl.output_like(x)
        y[pos] = x[pos] * float(read(factor))
        return y

    ovl.gradient(scale)(lambda x, dy, factor: scale(dy, factor=factor))
    return scale


CONSTANTS = [
    ([2.0], lambda c: c[0], lambda c, value: c.__setitem__(0, value)),
    ({"k": (np.ones(1),)}, lambda c: c["k"][0][0], lambda c, value: c["k"][0].fill(value)),
    (SimpleNamespace(k=2.0), lambda c: c.k, lambda c, value: setattr(c, "k", value)),
]


@pytest.mark.parametrize(("constant", "read", "write"), CONSTANTS)
def test_a_constant_that_changes_before_the_gradient_is_traced(constant, read, write):
    scale = paired_with(read)

    def twice(f, x):
        write(constant, 2.0)
        y = f(x, factor=constant)
        write(constant, 3.0)
        y = f(y, factor=constant)
        write(constant, 7.0)
        return y

    def slopes(f, x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                y = tf.square(twice(f, x))
            first = inner.gradient(y, x)
        return [float(first), float(outer.gradient(first, x))]

    x = tf.constant(1.0)
    assert slopes(scale, x) == slopes(lambda x, factor: x * float(read(factor)), x)
    ovl.check_gradient(lambda x: twice(scale, x), np.float32(1))


def test_a_name_that_the_gradient_reads_changes_before_converting():
    factor = 2.0
    scale, x = paired_with(lambda _: factor), tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        handle = scale(x, factor=0)
        factor = 7.0
        y = ovl.as_tensorflow(handle)
    assert (y, tape.gradient(y, x)) == (2, 2)
