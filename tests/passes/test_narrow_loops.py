"""`while_` loops that run in int32 while they can, against Python's integers."""

import math

import numpy as np
import pytest
from symbolic import unknown

import ovl_tf as ovl


def is_narrowed(handle):
    return any("int32 in place of int64" in note for note in ovl.explain(handle).kernels[0].notes)


@ovl.operator
def hailstone(starts):
    i = ovl.position_in(starts.shape)
    n, steps, peak = ovl.variable(starts[i]), ovl.variable(0, ovl.int64), ovl.variable(starts[i])
    with ovl.while_(lambda: n != 1):
        n <<= ovl.where(n % 2 == 0, n // 2, 3 * n + 1)
        peak <<= ovl.maximum(peak, n)
        steps += 1
    lengths, peaks = ovl.output_like(starts), ovl.output_like(starts)
    lengths[i], peaks[i] = steps, peak
    return lengths, peaks


def hailstone_in_python(n):
    path = [n]
    while path[-1] != 1:
        path.append(3 * path[-1] + 1 if path[-1] % 2 else path[-1] // 2)
    return len(path) - 1, max(path)


def test_numbers_that_start_large_or_grow_large_go_on_in_64_bits():
    near_limits = [(1 << bits) + k for bits in (27, 29, 31, 32, 34) for k in range(-3, 4)]
    starts = [*range(1, 30), 159487, 270271, *near_limits]
    handle = hailstone(unknown(np.array(starts)))
    assert is_narrowed(handle)
    expected = np.array([hailstone_in_python(n) for n in starts]).T
    assert expected[1, 29] > 1 << 32
    np.testing.assert_array_equal(ovl.evaluate(handle), expected)


def test_the_pass_that_breaks_is_not_repeated_when_it_also_outgrows_32_bits():
    @ovl.operator
    def triple(starts):
        i = ovl.position_in(starts.shape)
        n, left = ovl.variable(starts[i]), ovl.variable(i)
        with ovl.while_(lambda: True):
            n *= 3
            left -= 1
            with ovl.if_(left < 0):
                ovl.break_()
        y = ovl.output_like(starts)
        y[i] = n
        return y

    handle = triple(unknown(np.full(37, -2)))
    assert is_narrowed(handle)
    assert ovl.evaluate(handle).tolist() == [-2 * 3 ** (k + 1) for k in range(37)]


def test_a_check_in_either_loop_reports_its_line():
    @ovl.operator
    def gcd(pairs, last):
        i = ovl.position_in(pairs.shape[1])
        a, b = ovl.variable(pairs[0, i]), ovl.variable(pairs[1, i])
        with ovl.while_(lambda: b != last[()]):
            remainder = a % b
            a <<= b
            b <<= remainder
        y = ovl.output(pairs.shape[1], ovl.int64)
        y[i] = a
        return y

    pairs = np.random.default_rng(0).integers(1, 999, (2, 70)) * 5 ** (np.arange(70) % 20)
    handle = gcd(unknown(pairs), np.array(0))
    assert is_narrowed(handle)
    assert ovl.evaluate(handle).tolist() == list(map(math.gcd, *pairs.tolist()))
    for column in (0, 19):
        with pytest.raises(ZeroDivisionError, match=r"loops.py:\d+: integer division by zero"):
            ovl.evaluate(gcd(unknown(pairs[:, [column] * 2]), np.array(-1)))


def test_a_binary_search_indexes_in_32_bits():
    @ovl.operator
    def search(keys, queries):
        i = ovl.position_in(queries.shape)
        low, high = ovl.variable(0, ovl.int64), ovl.variable(keys.shape[0], ovl.int64)
        with ovl.while_(lambda: low < high):
            middle = (low + high) // 2
            with ovl.if_(keys[middle] < queries[i]):
                low <<= middle + 1
            with ovl.else_():
                high <<= middle
        y = ovl.output(queries.shape, ovl.int64)
        y[i] = low
        return y

    keys, queries = np.sort(np.random.default_rng(0).random((2, 300), np.float32))
    handle = search(unknown(keys), unknown(queries[::-1].copy()))
    assert is_narrowed(handle)
    np.testing.assert_array_equal(ovl.evaluate(handle), np.searchsorted(keys, queries[::-1]))
