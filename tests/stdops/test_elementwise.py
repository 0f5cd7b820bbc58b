import numpy as np
import pytest
from support.differentiable import assert_gradient_is_right
from support.stdops_table import BINARY, UNARY
from support.symbolic import unknown

import ovl_tf as ovl
from ovl_tf import stdops

REFERENCES = BINARY | UNARY


@pytest.mark.parametrize("name", REFERENCES)
def test_against_numpy_with_broadcasting(rng, name):
    arrays = [rng.uniform(0.2, 1.4, shape) for shape in ((2, 1, 3), (4, 1))][: 1 + (name in BINARY)]
    handle = getattr(stdops, name)(*arrays)
    expected = REFERENCES[name](*arrays)
    np.testing.assert_allclose(ovl.evaluate(handle, "python"), expected, 1e-15, strict=True)
    assert_gradient_is_right(handle)


def test_unknown_sizes_do_not_broadcast():
    with pytest.raises(ValueError, match="must broadcast"):
        ovl.evaluate(stdops.add(unknown(np.ones(1)), unknown(np.ones(3))), "python")


def test_settled_calls_still_broadcast():
    for n, m in ((2, 2), (3, 3), (4, 4), (4, 1), (1, 5), (0, 1)):
        result = ovl.evaluate(stdops.sub(np.arange(n), np.arange(m)), "python")
        np.testing.assert_array_equal(result, np.arange(n) - np.arange(m))


def test_numpy_scalars_and_sizes_take_the_tensors_dtype():
    x = np.float32([1, 2, 3, 4])
    handle = -stdops.neg(x)
    result = ovl.evaluate(np.sqrt(9) * handle / handle.shape[0], "python")
    np.testing.assert_array_equal(result, x * 3 / 4, strict=True)
    assert stdops.add(np.float32(1), 2).dtype == ovl.float32


def test_the_condition_of_where_lends_no_dtype():
    assert ovl.evaluate(stdops.where(np.int8([2, 0]), 0.5, 1.5), "python").tolist() == [0.5, 1.5]
    assert ovl.evaluate(stdops.where(0.5, np.int8([1, 2]), 0), "python").tolist() == [1, 2]


@pytest.mark.parametrize(("dtype", "error"), [(np.float32, 3e-7), (np.float64, 5e-16)])
def test_expm1_and_log1p_near_zero_and_at_infinity(dtype, error):
    x = np.array([1e-10, -1e-10, 1e-99, -1e-99, 0, -1, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = [np.expm1(x), np.log1p(x)]
    np.testing.assert_allclose(ovl.evaluate([stdops.expm1(x), stdops.log1p(x)]), expected, error)
