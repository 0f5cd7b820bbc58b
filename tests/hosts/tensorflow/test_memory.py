"""Outputs that share an input's memory, and large ones whose memory is used again."""

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from support.processes import run_python
from support.programs import floats

import ovl_tf as ovl
from ovl_tf import stdops


def view(tensor):
    return np.asarray(memoryview(tensor))


@pytest.mark.parametrize(("begin", "is_shared"), [(0, True), (4, True), (1, False), (9, False)])
def test_a_slice_of_rows_shares_memory_where_it_is_aligned(begin, is_shared):
    x = tf.constant(floats(9, 4))

    @tf.function(input_signature=[tf.TensorSpec([None, 4])])
    def cut(x):
        return ovl.as_tensorflow(stdops.slice_axis(x, axis=0, begin=begin, end=None))

    y = cut(x)
    assert_array_equal(y + 0, x[begin:])
    assert (y.shape[0] > 0 and np.shares_memory(view(y), view(x))) == is_shared


def test_the_parts_of_a_split_and_a_reshape_share_memory():
    x = tf.constant(floats(4, 8))
    for handle, expected in (
        (stdops.split(x, split_dim=0, num_split=2), np.split(x.numpy(), 2)),
        (stdops.reshape(x, shape=(2, -1, 2)), [x.numpy().reshape(2, 8, 2)]),
    ):
        found = tf.nest.flatten(ovl.as_tensorflow(handle))
        assert_array_equal(found, expected)
        assert all(np.shares_memory(view(y), view(x)) for y in found)


@ovl.operator
def first_half(x):
    k, y = ovl.position_in(x.shape[0] // 2), ovl.output_like(x)
    y[k] = x[k]
    return y


def test_a_large_block_is_used_again_once_nothing_holds_it():
    x = tf.ones(3_333_333)
    first, second = (ovl.as_tensorflow(stdops.add(x, k)) for k in (1, 2))
    address = view(first).ctypes.data
    assert view(second).ctypes.data != address
    del first
    third = ovl.as_tensorflow(first_half(x))
    assert view(third).ctypes.data == address
    assert_array_equal(third, np.arange(x.shape[0]) < x.shape[0] // 2)
    assert_array_equal(second, x + 2)


def with_pool(setting, call):
    """The limit is read once, so each setting needs a process."""
    return run_python(f"from support import pool; pool.{call}", OVL_TF_POOL_MB=setting)


@pytest.mark.parametrize(
    ("setting", "from_the_pool", "kept"),
    [("", 3, 3), (" 20 ", 3, 2), ("0", 0, 0)],
    ids=["default", "limited", "off"],
)
def test_the_pool_keeps_no_more_than_its_limit(setting, from_the_pool, kept):
    assert with_pool(setting, "use_blocks(3, mib=8)").split() == [str(from_the_pool), str(kept)]


@pytest.mark.parametrize("setting", ["1G\udcff", "-1"], ids=["text", "negative"])
def test_a_bad_limit_is_an_error_that_names_the_variable(setting):
    eagerly, in_a_graph = with_pool(setting, "show_errors()").splitlines()
    for message in (eagerly, in_a_graph):
        assert f"OVL_TF_POOL_MB is '{setting[:2]}" in message
        assert "whole number of MiB" in message
