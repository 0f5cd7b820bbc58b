import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal

import ovl_tf as ovl
from ovl_tf import stdops

VALUES = np.float32([[1, 2, 3], [4, 5, 6]])
CPU, CUDA = (1, 0), (2, 0)


class OnHost:
    def __dlpack_device__(self):
        return CPU

    def __dlpack__(self, **options):
        return VALUES.__dlpack__(**options)


class OnDevice:
    """Gives its elements only when asked to move them."""

    def __dlpack_device__(self):
        return CUDA

    def __dlpack__(self, dl_device=None, **options):
        assert dl_device == CPU
        return VALUES.copy().__dlpack__(**options)


class Unmovable:
    """Older than DLPack 1.0, so it cannot be asked to."""

    def __dlpack_device__(self):
        return CUDA

    def __dlpack__(self, stream=None):
        raise AssertionError("NumPy cannot read a device's memory")


class MovedByItsOwnMethod(Unmovable):
    def cpu(self):
        return OnHost()


SOURCES = {
    "array": lambda: VALUES,
    "tensor": lambda: tf.constant(VALUES),
    "variable": lambda: tf.Variable(VALUES),
    "keras_variable": lambda: keras.Variable(VALUES),
    "handle": lambda: stdops.neg(-VALUES),
    "output": lambda: stdops.neg(tf.constant(-VALUES))[0],
    "dlpack": OnHost,
    "dlpack_on_a_device": OnDevice,
    "old_dlpack_on_a_device": MovedByItsOwnMethod,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_reaches_every_destination(kind):
    source = SOURCES[kind]()
    assert type(ovl.to_cpu(source)) is np.ndarray
    assert_array_equal(ovl.to_cpu(source), VALUES, strict=True)
    for dtype in (np.float32, np.float64, np.float16):
        zeros = np.zeros((2, 3), dtype)
        for destination in (zeros.copy(), tf.Variable(zeros), keras.Variable(zeros)):
            ovl.copyto(destination, source)
            assert_array_equal(ovl.to_cpu(destination), VALUES.astype(dtype), strict=True)


def test_none_scalars_and_dtypes_that_operators_lack():
    assert ovl.to_cpu(None) is None
    for scalar in (np.complex64(2j), tf.constant(2j, tf.complex64)):
        assert type(ovl.to_cpu(scalar)) is np.ndarray
        assert_array_equal(ovl.to_cpu(scalar), np.array(2j, np.complex64), strict=True)


def test_strides_overlap_and_broadcasting():
    whole = np.zeros((6, 2))
    ovl.copyto(whole[::-2].T, tf.constant(VALUES))
    assert whole.tolist() == [[0, 0], [3, 6], [0, 0], [2, 5], [0, 0], [1, 4]]
    line = np.arange(4)
    ovl.copyto(line[1:], line[:-1])
    assert line.tolist() == [0, 0, 1, 2]
    variable = tf.Variable(tf.zeros((2, 3), tf.bfloat16))
    ovl.copyto(variable, VALUES[1])
    assert variable.numpy().tolist() == [[4, 5, 6]] * 2


def test_a_variable_does_not_share_its_source():
    source, variable = np.ones(4096, np.float32), tf.Variable(tf.zeros(4096))
    ovl.copyto(variable, source)
    source[:] = 2
    ovl.to_cpu(variable)[:] = 3
    assert (variable.numpy() == 1).all()


def test_in_a_graph_a_variable_is_assigned_but_nothing_has_a_value():
    variable = tf.Variable(tf.zeros((2, 3)))
    tf.function(lambda x: ovl.copyto(variable, x + 1))(VALUES)
    assert_array_equal(variable, VALUES + 1)
    with pytest.raises(TypeError, match="in a graph, so it has no value"):
        tf.function(ovl.to_cpu)(tf.constant(VALUES))


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: [1.0], "not list"),
        (lambda: 1.0, "not float"),
        (lambda: tf.sparse.from_dense(VALUES), r"not tensorflow\.SparseTensor"),
        (lambda: keras.Input([3]), r"not keras\.KerasTensor"),
        (lambda: stdops.split(VALUES, split_dim=0, num_split=2), "has 2 outputs"),
        (Unmovable, "Unmovable that NumPy cannot take through DLPack"),
    ],
)
def test_other_sources_are_refused(make, pattern):
    with pytest.raises(TypeError, match=pattern):
        ovl.to_cpu(make())
    with pytest.raises(TypeError, match=pattern):
        ovl.copyto(np.zeros(3), make())


@pytest.mark.parametrize("holder", [np.array, tf.Variable])
@pytest.mark.parametrize(
    ("source", "error", "pattern"),
    [
        (np.ones((3, 2), np.int32), ValueError, r"`src` is \[3, 2\], `dst` is \[2, 3\]"),
        (np.ones((2, 2, 3), np.int32), ValueError, r"`src` is \[2, 2, 3\]"),
        (VALUES, TypeError, "`src` is float32, which `dst`, being int32, cannot hold"),
        (None, TypeError, "not NoneType"),
    ],
)
def test_a_refused_copy_changes_nothing(holder, source, error, pattern):
    destination = holder(np.zeros((2, 3), np.int32))
    with pytest.raises(error, match=pattern):
        ovl.copyto(destination, source)
    assert not ovl.to_cpu(destination).any()


def test_other_destinations_are_refused():
    with pytest.raises(TypeError, match=r"`dst` must be .* not tensorflow\.EagerTensor"):
        ovl.copyto(tf.zeros((2, 3)), VALUES)
    with pytest.raises(ValueError, match="`dst` is read-only"):
        ovl.copyto(np.broadcast_to(0.0, (2, 3)), VALUES)
