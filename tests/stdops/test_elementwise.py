import doctest

import numpy as np
import pytest
from differentiable import assert_gradient_is_right
from symbolic import unknown

import ovl_tf as ovl
from ovl_tf import stdops

NUMPY_NAMES = {"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"}
BINARY = "add sub mul div mod equal not_equal less less_equal greater greater_equal".split()
BINARY += ["minimum", "maximum", "power"]
UNARY = "neg tanh sin cos tan exp log sqrt expm1 log1p".split()


@pytest.mark.parametrize("name", stdops.__all__)
def test_docstring(name):
    operator = getattr(stdops, name)
    test = doctest.DocTestParser().get_doctest(
        operator.__doc__, {"ovl": ovl, name: operator}, name, None, 0
    )
    assert doctest.DocTestRunner().run(test).failed == 0 and test.examples


@pytest.mark.parametrize("name", BINARY + UNARY)
def test_against_numpy_with_broadcasting(rng, name):
    arrays = [rng.uniform(0.2, 1.4, shape) for shape in ((2, 1, 3), (4, 1))][: 1 + (name in BINARY)]
    handle = getattr(stdops, name)(*arrays)
    expected = getattr(np, NUMPY_NAMES.get(name, name))(*arrays)
    np.testing.assert_allclose(ovl.evaluate(handle, "python"), expected, 1e-15, strict=True)
    assert_gradient_is_right(handle)


def test_unknown_sizes_do_not_broadcast():
    with pytest.raises(ValueError, match="must be equal"):
        ovl.evaluate(stdops.add(unknown(np.ones(1)), unknown(np.ones(3))), "python")


def test_settled_calls_still_broadcast():
    for n, m in ((2, 2), (3, 3), (4, 4), (4, 1), (1, 5), (0, 1)):
        result = ovl.evaluate(stdops.sub(np.arange(n), np.arange(m)), "python")
        np.testing.assert_array_equal(result, np.arange(n) - np.arange(m))


def test_split_and_concat(rng):
    x, y = rng.normal(size=(2, 6)), rng.normal(size=(2, 0))
    parts = ovl.evaluate(stdops.split(unknown(x), split_dim=-1, num_split=3), "python")
    np.testing.assert_array_equal(parts, np.split(x, 3, axis=-1))
    arrays = [x, y, x[:, :1]]
    joined = ovl.evaluate(stdops.concat(*map(unknown, arrays), concat_dim=1))
    np.testing.assert_array_equal(joined, np.concatenate(arrays, axis=1))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda x: stdops.add(x, x.T), r"broadcast, but `a` is \[2, 3\], `b` is \[3, 2\]"),
        (lambda x: stdops.split(x, split_dim=1, num_split=2), "`num_split`=2 must divide"),
        (lambda x: stdops.split(x, split_dim=2, num_split=2), "`split_dim`=2 must be an axis"),
        (lambda x: stdops.split(x, split_dim=0, num_split=0), "`num_split` must be positive"),
        (lambda x: stdops.concat(x, x.T, concat_dim=0), r"`xs\[1\]` is \[3, 2\]"),
        (lambda x: stdops.concat(concat_dim=0), "at least one"),
        (lambda x: stdops.cast(x), "`dtype`"),
    ],
)
def test_bad_arguments(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call(np.ones((2, 3)))


def test_numpy_scalars_and_sizes_take_the_tensors_dtype():
    x = np.float32([1, 2, 3, 4])
    handle = -stdops.neg(x)
    result = ovl.evaluate(np.sqrt(9) * handle / handle.shape[0], "python")
    np.testing.assert_array_equal(result, x * 3 / 4, strict=True)
    assert stdops.add(np.float32(1), 2).dtype == ovl.float32
