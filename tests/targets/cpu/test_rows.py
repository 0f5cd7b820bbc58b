"""Workers that walk a row more than once: what they fill and fetch ahead."""

import numpy as np
import pytest
from support import plans
from support.programs import floats
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl


@ovl.operator
def twice_exponential(x):
    row, y = ovl.position_in(x.shape[0]), ovl.output_like(x)
    shift, total = ovl.variable(0, x.dtype), ovl.variable(0, x.dtype)
    for k in ovl.arange(x.shape[1]):
        shift <<= ovl.maximum(shift, x[row, k])
    for k in ovl.arange(x.shape[1]):
        total += ovl.exp(x[row, k] - shift)
    for k in ovl.arange(x.shape[1]):
        y[row, k] = ovl.exp(x[row, k] - shift) / total
    return y


def test_a_row_is_fetched_during_the_one_before_unless_it_is_short():
    assert not plans.prefetched(plans.cpu_plan(twice_exponential(np.ones((3, 100), np.float64))))
    x = floats(3, 1001)
    handle = twice_exponential(unknown(x))
    assert plans.prefetched(plans.cpu_plan(handle)) == ["x"]
    expected = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    np.testing.assert_allclose(ovl.evaluate(handle), expected, 1e-5)


def copy_all(kept, x, row, k):
    kept[k] = x[row, k]


def copy_on_both_sides(kept, x, row, k):
    with ovl.if_(x[row, k] > 0):
        kept[k] = x[row, k]
    with ovl.else_():
        kept[k] = -x[row, k]


def copy_positives(kept, x, row, k):
    with ovl.if_(x[row, k] > 0):
        kept[k] = x[row, k]


def copy_up_to_a_negative(kept, x, row, k):
    with ovl.if_(x[row, k] < 0):
        ovl.break_()
    kept[k] = x[row, k]


def copy_all_but_negatives(kept, x, row, k):
    with ovl.if_(x[row, k] < 0):
        ovl.continue_()
    kept[k] = x[row, k]


def copy_to_the_first(kept, x, row, k):
    kept[0] = x[row, k]


def add_all(kept, x, row, k):
    kept[k] = kept[k] + x[row, k]


@known_and_unknown
@pytest.mark.parametrize(
    ("write", "is_filled", "expected"),
    [
        (copy_all, False, lambda x: x),
        (copy_on_both_sides, False, abs),
        (copy_positives, True, lambda x: np.where(x > 0, x, 1)),
        (copy_up_to_a_negative, True, lambda x: np.where((x < 0).cumsum(1), 1, x)),
        (copy_all_but_negatives, True, lambda x: np.where(x < 0, 1, x)),
        (copy_to_the_first, True, lambda x: np.where(np.arange(x.shape[1]), 1, x[:, -1:])),
        (add_all, True, lambda x: x + 1),
    ],
)
def test_a_local_tensor_is_filled_unless_it_is_overwritten_first(wrap, write, is_filled, expected):
    @ovl.operator
    def mirrored(x):
        row, y, columns = ovl.position_in(x.shape[0]), ovl.output_like(x), x.shape[1]
        kept = ovl.ones(columns, x.dtype)
        for k in ovl.arange(columns):
            write(kept, x, row, k)
        for k in ovl.arange(columns):
            y[row, k] = kept[columns - 1 - k]
        return y

    x = floats(150, 77)
    handle = mirrored(wrap(x))
    plan = plans.cpu_plan(handle)
    (kept,) = plans.local_tensors(plan)
    assert (kept not in plan.unfilled) == is_filled
    np.testing.assert_array_equal(ovl.evaluate(handle), expected(x)[:, ::-1])
