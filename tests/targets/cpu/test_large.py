"""Sizes at which threads, 64-bit offsets and every kind of last vector come into play."""

import numpy as np
import pytest
from support import programs
from support.differentiable import gated_scan
from support.programs import floats, integers
from support.symbolic import unknown

import ovl_tf as ovl


def test_more_than_two_billion_elements():
    @ovl.operator
    def fill():
        pos, y = ovl.position_in(2**31 + 8), ovl.output(2**31 + 8, ovl.uint8)
        y[pos] = pos
        return y

    y = ovl.evaluate(fill())
    assert y[-9:].tolist() == [255, *range(8)] and y[2**30 + 77] == 77


def test_every_length_around_the_vector_widths():
    for n in range(70):
        x = integers(-9, 9, 3, n).astype(np.float32)
        shrunk = np.where(abs(x) <= 0.5, 0, x - np.sign(x) / 2)
        np.testing.assert_array_equal(ovl.evaluate(programs.softshrink(unknown(x))), shrunk)
        np.testing.assert_array_equal(
            ovl.evaluate(programs.row_statistics(unknown(x))[0]), x.sum(1)
        )


def test_threads_share_rows_of_odd_length():
    x = floats(701, 1003)
    transposed, turned = ovl.evaluate(programs.transpose_and_reverse(unknown(x)))
    np.testing.assert_array_equal(transposed, x.T)
    np.testing.assert_array_equal(turned, x[::-1, ::-1])


def test_threaded_sums_are_right_and_repeat_exactly():
    ids, weights = integers(0, 9, 1_000_003), floats(1_000_003)
    handle = programs.histogram(unknown(ids), unknown(weights))
    counts, sums, _ = first = ovl.evaluate(handle)
    np.testing.assert_array_equal(counts, np.bincount(ids))
    np.testing.assert_allclose(sums, np.bincount(ids, weights), atol=0.05)
    for _ in range(5):
        np.testing.assert_equal(ovl.evaluate(handle), first)


def test_the_first_bad_index_is_reported_whichever_thread_finds_one():
    ids = np.zeros(1_000_000, np.int32)
    ids[400_000], ids[500_001:] = 77, 88
    with pytest.raises(IndexError, match="index 77"):
        ovl.evaluate(programs.gather(unknown(floats(11, 5)), unknown(ids)))


def test_impossible_allocations_are_errors():
    @ovl.operator
    def greedy(x, power=None):
        pos, local = ovl.position_in(1), ovl.zeros([x.shape[0]] * power, ovl.int64)
        local[[x[0]] * power] = 1
        return programs.outputs(pos, 1, local[[x[1]] * power])

    with pytest.raises(MemoryError):
        ovl.evaluate(greedy(unknown(np.zeros(2**17, np.int64)), power=3))
    with pytest.raises(OverflowError):
        ovl.evaluate(greedy(unknown(np.zeros(2**17, np.int64)), power=4))


def test_long_recurrence():
    x, decay, h = floats(2000, 3, 70), floats(70), floats(3, 70)
    y = ovl.evaluate(gated_scan(*map(unknown, (x, decay, h))))
    for step in x:
        gate = 1 / (1 + np.exp(-step - decay))
        h = gate * h + (1 - gate) * np.tanh(step)
    np.testing.assert_allclose(y[-1], h, atol=1e-5)
