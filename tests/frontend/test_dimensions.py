"""Unknown sizes, and eager calls that settle on them."""

import math

import numpy as np
import pytest
from support.symbolic import unknown

import ovl_tf as ovl


def ramp(*shape):
    return np.arange(math.prod(shape), dtype=np.float64).reshape(shape)


def filled_with(value):
    @ovl.operator
    def fill(x):
        y = ovl.output_like(x)
        pos = ovl.position_in(x.shape)
        y[pos] = value(x, pos)
        return y

    return fill


def sources(operator, arrays):
    return {ovl.explain(operator(array)).kernels[0].cpp for array in arrays}


@pytest.mark.parametrize("target", ["python", "cpp"])
def test_equality_becomes_a_check_at_launch(target):
    @ovl.operator
    def add(a, b):
        assert a.tensor_type == b.tensor_type
        assert not a.shape != b.shape
        pos, y = ovl.position_in(a.shape), ovl.output_like(a)
        y[pos] = a[pos] + b[pos]
        return y

    line = add.function.__code__.co_firstlineno + 2
    assert ovl.evaluate(add(unknown(ramp(2, 3)), unknown(ramp(2, 3))), target)[1, 2] == 10
    assert add(unknown(ramp(2, 3)), ramp(2, 3)).shape == [2, 3]
    with pytest.raises(ValueError, match=rf"test_dimensions.py:{line}.*\(2, 3\), \(2, 4\)"):
        ovl.evaluate(add(unknown(ramp(2, 3)), unknown(ramp(2, 4))), target)


@pytest.mark.parametrize("target", ["python", "cpp"])
def test_uneven_division_and_negative_sizes_fail_at_launch(target):
    @ovl.operator
    def shrink(x):
        ovl.position_in(1)
        return ovl.output(3 * x.shape[0] / 4 - 3, x.dtype)

    assert ovl.evaluate(shrink(unknown(ramp(8))), target).shape == (3,)
    with pytest.raises(ValueError, match="divide evenly"):
        ovl.evaluate(shrink(unknown(ramp(6))), target)
    with pytest.raises(ValueError, match="cannot be negative"):
        ovl.evaluate(shrink(unknown(ramp(0))), target)


def test_comparisons_in_the_kernel_assume_nothing():
    choose = filled_with(lambda x, _: ovl.where(x.shape[0] == 1, 7, 1 + (x.shape[0] > 2)))
    results = [ovl.evaluate(choose(unknown(ramp(n))), "python")[0] for n in (1, 2, 3)]
    assert results == [7, 1, 2]


@pytest.mark.parametrize("use", [lambda n: [0] * n, lambda n: list(range(n)), hash, np.arange])
def test_what_python_cannot_be_told(use):
    with pytest.raises((TypeError, ValueError), match=r"(?s)ovl.arange.*test_dimensions.py"):
        filled_with(lambda x, _: use(x.shape[0]))(unknown(ramp(3)))


def test_a_hundred_lengths_need_three_builds():
    mean = filled_with(lambda x, pos: x[pos] * (1.0 / x.shape[0]) / x.shape[1] ** 0.5)
    arrays = [ramp(n, 4) for n in range(1, 101)] + [ramp(n, n) for n in range(1, 20)]
    assert len(sources(mean, arrays)) == 3
    for x in arrays:
        np.testing.assert_array_equal(ovl.evaluate(mean(x)), x * (1.0 / len(x)) / x.shape[1] ** 0.5)


@pytest.mark.parametrize(
    "value",
    [
        lambda n: 1 if n < 5 else 2,
        lambda n: n % 2 == 0,
        lambda n: sum(range(n)),
        lambda n: len(str(n)) + {3: 1}.get(n, 0),
        lambda n: 3 if isinstance(n, int) else 4,
        lambda n: float(np.sqrt(n)),
        lambda n: max(n, 6) / 4 + (n / 2 > 3),
        lambda n: 2**n + round(n / 3),
        lambda n: 12 / (n - 6) if n != 6 else 0,
    ],
)
def test_settling_keeps_results(value):
    fill = filled_with(lambda x, _: value(x.shape[0]))
    for n in [*range(1, 12), 3, 2]:
        assert ovl.evaluate(fill(ramp(n)), "python")[0] == value(n)


@pytest.mark.parametrize(
    ("value", "error"),
    [
        (lambda x, _: x[2], IndexError),
        (lambda x, _: x[x.shape[0] - 3], IndexError),
        (lambda x, _: x[x.shape[0] / 4], ValueError),
        (lambda x, _: 1 / (x.shape[0] - 2), ZeroDivisionError),
        (lambda x, _: 1 // (x.shape[0] - 2), ZeroDivisionError),
    ],
)
def test_settling_keeps_errors(value, error):
    fill = filled_with(value)
    for n in (4, 8, 12, 16):
        fill(ramp(n))
    with pytest.raises(error):
        fill(ramp(2))


def test_only_the_sizes_that_python_needs_stay_specialised():
    row_sum = filled_with(lambda x, pos: sum(x[pos[0], k] for k in range(x.shape[1])))
    arrays = [ramp(rows, columns) for columns in (2, 3) for rows in range(1, 30)]
    assert len(sources(row_sum, arrays)) == 3
    assert ovl.evaluate(row_sum(ramp(2, 3)), "python").tolist() == [[3] * 3, [12] * 3]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (lambda n, i: ovl.where(~(n == 5), 1, 0), lambda n: n != 5),
        (lambda n, i: ~((n > 4) & (6 >= n)) | (i < 0), lambda n: not 4 < n <= 6),
        (lambda n, i: ~(n / 2 > 2.5) ^ (n >= 0), lambda n: n > 5),
        (lambda n, i: (n >> 1) + (n << 2), lambda n: n // 2 + 4 * n),
        (lambda n, i: sum(divmod(n, 3)), lambda n: n // 3 + n % 3),
        (lambda n, i: ovl.variable(n * 0.5), lambda n: n / 2),
        (lambda n, i: (n * 2**30) ** 3 / 2**90, lambda n: n**3),
        (lambda n, i: ovl.cast(1, ovl.float64) * (n * 2**30) ** 3, lambda n: n**3 * 2**90),
    ],
)
def test_known_settled_and_unknown_sizes_compute_alike(value, expected):
    fill = filled_with(lambda x, pos: value(x.shape[0], pos))
    for n in (5, 4, 6, 7):
        for x in (ramp(n), unknown(ramp(n))):
            assert ovl.evaluate(fill(x), "python").tolist() == [expected(n)] * n


def test_a_quotient_of_sizes_is_compared_at_launch():
    @ovl.operator
    def quarter(z, c):
        assert c.shape[1] == z.shape[1] / 4, "four gates"
        assert len(z) >= len(c) > 0
        pos, y = ovl.position_in(c.shape), ovl.output_like(c)
        y[pos] = z[pos[0], pos[1] + z.shape[1] / 4]
        return y

    def run(*shapes):
        return ovl.evaluate(quarter(*(unknown(ramp(*shape)) for shape in shapes)))

    assert run((1, 8), (1, 2)).tolist() == [[2, 3]]
    for shapes in ([(1, 8), (1, 3)], [(1, 9), (1, 2)], [(1, 8), (0, 3)]):
        with pytest.raises(ValueError, match="four gates"):
            run(*shapes)
    with pytest.raises(ValueError, match=r"len\(z\) >= len\(c\) > 0"):
        run((1, 8), (0, 2))


def test_a_size_has_one_type_in_every_call():
    @ovl.operator
    def offset(x):
        pos, y = ovl.position_in(x.shape), ovl.output(x.shape, ovl.int64)
        y[pos] = x[pos] + (x.shape[0] & 7)
        return y

    for n in (3, 4, 5, 3):
        assert ovl.evaluate(offset(np.full(n, 255, np.uint8)), "python")[0] == 255 + n
