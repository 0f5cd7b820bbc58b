"""Small local tensors become variables, even where loops and data choose their elements."""

import numpy as np
import pytest
from support import plans
from support.differentiable import assert_gradient_is_right, doubles
from support.programs import floats, integers

import ovl_tf as ovl
from ovl_tf.runtime.evaluate import run_graph


@ovl.operator
def sorted_rows(x, lowest=0):
    i, n = ovl.position_in(x.shape[0]), x.shape[1]
    y, row = ovl.output_like(x), ovl.zeros(n, x.dtype)
    for k in range(n):
        place = k
        while place > lowest and row[place - 1] > x[i, k]:
            row[place] = row[place - 1]
            place -= 1
        row[place] = x[i, k]
    for k in range(n):
        y[i, k] = row[k]
    return y


@pytest.mark.parametrize(("length", "is_in_registers"), [(5, True), (8, True), (40, False)])
def test_an_insertion_sort(length, is_in_registers):
    x = floats(67, length)
    handle = ovl.operator(name=f"sort{length}")(sorted_rows.function)(x)  # with known sizes
    tensors = {tensor.name for tensor in plans.local_tensors(plans.cpu_plan(handle))}
    assert ("row" not in tensors) == is_in_registers
    np.testing.assert_array_equal(ovl.evaluate(handle), np.sort(x))


def test_its_gradient():
    assert_gradient_is_right(
        ovl.operator(name="sort")(sorted_rows.function)(doubles(11, 5)), run=run_graph
    )


def test_an_unrolled_index_that_is_out_of_range_is_still_reported():
    with pytest.raises(IndexError, match=r"index -1 .*'row'"):
        ovl.evaluate(sorted_rows(floats(9, 5), lowest=-1))


def test_an_index_from_data_chooses_among_the_variables_and_is_checked():
    @ovl.operator
    def pick(x, ids):
        i, y, table = ovl.position_in(x.shape), ovl.output_like(x), ovl.zeros(3, x.dtype)
        table[0], table[1], table[2] = x[i], -x[i], 2 * x[i]
        y[i] = table[ids[i]]
        return y

    x, ids = floats(50), integers(0, 3, 50).astype(np.int64)
    assert not plans.local_tensors(plans.cpu_plan(pick(x, ids)))
    np.testing.assert_array_equal(ovl.evaluate(pick(x, ids)), x * np.float32([1, -1, 2])[ids])
    ids[20] = 1 << 32
    with pytest.raises(IndexError, match=r"index 4294967296 .*'table'"):
        ovl.evaluate(pick(x, ids))
