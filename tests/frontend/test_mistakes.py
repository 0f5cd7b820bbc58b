"""Each mistake raises the right class, at the line marked `# here`, and says what to write."""

import inspect
import traceback
from types import SimpleNamespace

import numpy as np
import pytest
from support.mistakes import MISTAKES, X, assert_reported

import ovl_tf as ovl


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.body.__name__)
def test_mistake(mistake):
    assert_reported(mistake, lambda operator: operator(X))


def test_traceback_has_none_of_the_tracers_frames():
    @ovl.operator
    def tests_a_value(x):
        return sorted([x[0], x[1]])

    with pytest.raises(SyntaxError) as caught:
        tests_a_value(X)
    frames = [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert frames[-1] == "tests_a_value"


def test_users_exception_passes_through_every_block():
    error = KeyError("mine")

    @ovl.operator
    def fails(x):
        for i in ovl.arange(3):
            with ovl.if_(x[i] > 0):
                raise error

    with pytest.raises(KeyError) as caught:
        fails(X)
    assert caught.value is error


def test_harmless_python_in_blocks_is_accepted():
    def clipped(value):
        result = ovl.variable(value)
        with ovl.if_(value > 2):
            result <<= 2
        return result

    @ovl.operator
    def harmless(x):
        pos = ovl.position_in(x.shape)
        y, total = ovl.output_like(x), ovl.variable(0, x.dtype)
        parts = [ovl.variable(0, x.dtype) for _ in range(2)]
        t = k = 0
        for _ in range(2):
            for i in ovl.arange(3):
                t = x[i]
                for k in range(2):
                    if k == 1:
                        continue
                    parts[k] += t
        for k in range(3):
            with ovl.if_(pos == k):
                t = x[k] * 100
                total += t
            with ovl.elif_(clipped(x[k]) == 2):
                t = 1000
                total += t
        y[pos] = total + parts[0]
        return y

    assert ovl.evaluate(harmless(X), "python").tolist() == [2112, 1212, 1312]


def test_unrolling_has_a_stated_limit():
    @ovl.operator
    def chain(x, length=None):
        pos = ovl.position_in(x.shape)
        y, value = ovl.output_like(x), x[pos]
        for _ in range(length):
            value = value + 1
        y[pos] = value
        return y

    np.testing.assert_array_equal(ovl.evaluate(chain(X, length=5000)), X + 5000)
    with pytest.raises(ValueError, match=r"20,000 operations.*arange"):
        chain(X, length=100_000)


def test_nesting_has_a_stated_limit():
    @ovl.operator
    def ladder(x, rungs=None):
        pos = ovl.position_in(x.shape)
        y = ovl.output_like(x)
        for rung in range(rungs):
            with (ovl.elif_ if rung else ovl.if_)(x[pos] * 30 == rung):
                y[pos] = rung
        return y

    assert ovl.evaluate(ladder(X, rungs=100)).tolist() == [30, 60, 90]
    with pytest.raises(ValueError, match="more than 100 deep"):
        ladder(X, rungs=2000)


def test_language_outside_an_operator():
    with pytest.raises(SyntaxError, match="inside an operator") as caught:
        ovl.position_in([3])
    assert f"line {inspect.currentframe().f_lineno - 1}" in str(caught.value)


def test_a_member_that_is_assigned_before_it_is_read_carries_nothing():
    @ovl.operator
    def sums(x, axis=0):
        pos = ovl.position_in(x.shape)
        y, total = ovl.output_like(x), ovl.variable(0, x.dtype)
        index, cursor = list(pos), SimpleNamespace(row=0)
        for k in ovl.arange(x.shape[axis]):
            index[axis] = k
            total += x[index]
        other = list(pos)
        for k in ovl.arange(2):
            other[-1] = k
            cursor.row = k
            total += 10 * x[other] + 100 * x[cursor.row, 0]
        y[pos] = total
        return y

    x = np.arange(6.0).reshape(3, 2)
    expected = x.sum(0) + 10 * x.sum(1, keepdims=True) + 100 * x[:2, 0].sum()
    np.testing.assert_array_equal(ovl.evaluate(sums(x), "python"), expected)


@pytest.mark.parametrize(
    ("apply", "error", "pattern"),
    [
        (lambda a: a + np.float64([1, 2, 3]), TypeError, r"float32 and float64.*stdops\.cast"),
        (lambda a: a * np.float32([1, 2]), ValueError, "must broadcast"),
        (lambda a: ovl.stdops.cast(a, dtype=ovl.int32) * 0.5, TypeError, "fractional"),
        (lambda a: ovl.stdops.reduce_sum(a, axis=2), ValueError, "must be an axis"),
        (lambda a: ovl.stdops.dot(a, np.int32([1, 2, 3])), TypeError, "float32 and int32"),
    ],
)
def test_a_standard_operator_names_the_line_that_applied_it(apply, error, pattern):
    with pytest.raises(error, match=pattern) as caught:
        apply(ovl.stdops.neg(X))
    assert caught.value.location == (__file__, apply.__code__.co_firstlineno)
    assert str(caught.value).count("File ") == 1
    assert str(caught.value).endswith(caught.value.location.excerpt())


def test_a_function_given_to_a_standard_operator_keeps_its_own_line():
    def larger(a, b):
        return sorted([a, b])[1]

    with pytest.raises(SyntaxError) as caught:
        ovl.stdops.accumulate(X, inner_fcn=larger, axis=0)
    assert caught.value.location == (__file__, larger.__code__.co_firstlineno + 1)
