"""Iterators, generators and context managers around traced blocks: reported, or else right."""

import collections
import cProfile
import itertools
import pstats

import numpy as np
import pytest
from support.mistakes import Unless, X, elements, indices, positive

import ovl_tf as ovl

TICKETS = itertools.count()


def doubling():
    value = 1
    while True:
        yield value
        value *= 2


def delegating():
    yield from [1, 1, 2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda: iter(range(9)),
        lambda: reversed([1, 2, 3]),
        lambda: iter({1: 0, 2: 0, 3: 0}),
        lambda: iter(collections.deque([1, 2, 3])),
        lambda: map(abs, [1, 2, 3]),
        lambda: enumerate("abc"),
        lambda: zip("abc", itertools.count(), strict=False),
        lambda: itertools.chain([1], [2, 3]),
        lambda: itertools.cycle([1, -1]),
        lambda: itertools.product("ab", "cd"),
        lambda: (k for k in [1, 1, 2]),
        doubling,
        delegating,
    ],
)
def test_an_iterator_is_refused_only_if_the_block_advances_it(make):
    @ovl.operator
    def takes(x, advance=None):
        pos, y, items = ovl.position_in(x.shape), ovl.output_like(x), make()
        next(items)
        for i in ovl.arange(2):
            y[pos] = x[i]
            if advance:
                next(items)
        next(items)
        return y

    assert ovl.evaluate(takes(X, advance=False), "python").tolist() == [2, 2, 2]
    with pytest.raises(SyntaxError, match="`items` is used inside"):
        takes(X, advance=True)


def test_a_global_iterator():
    @ovl.operator
    def numbered(x):
        _, y = ovl.position_in([]), ovl.output_like(x)
        for i in ovl.arange(3):
            y[i] = next(TICKETS)
        return y

    with pytest.raises(SyntaxError, match="`TICKETS` is used inside"):
        numbered(X)


def test_harmless_iterators_are_accepted():
    @ovl.operator
    def harmless(x):
        pos, y, total = ovl.position_in(x.shape), ovl.output_like(x), ovl.variable(0, x.dtype)
        weights = iter([1000, 1, 2])
        first = next(weights)
        with ovl.if_(pos == 0):
            total += first
        for weight in weights:
            for i in ovl.arange(3):
                fresh = iter([10, 20])
                total += weight * x[i] * next(fresh)
        y[pos] = total
        return y

    assert ovl.evaluate(harmless(X), "python").tolist() == [1180, 180, 180]


def test_generators_around_arange_are_accepted():
    def pairs(sizes):
        ((rows, columns),) = sizes
        for i in indices(rows):
            for j in ovl.arange(columns):
                yield i, j

    @ovl.operator
    def sums(x, is_unrolled=False):
        pos, y, total = ovl.position_in(x.shape), ovl.output_like(x), ovl.variable(0, x.dtype)
        for k, weight in enumerate([1, 10]):
            held = elements(x)
            for element in held:
                total += weight * element + k
        for i, j in pairs(zip([2], [3], strict=True)):
            total += 100 * x[i] * x[j]
        for i, j in pairs([(1, 1)]) if not is_unrolled else enumerate([0]):
            total += x[i] * x[j]
        for element in map(abs, itertools.chain(elements(x), elements(x))):
            total += element
        y[pos] = total
        return y

    assert ovl.evaluate(sums(X), "python").tolist() == [69 + 1800 + 1 + 12] * 3


def test_context_managers_around_if_are_accepted():
    @ovl.operator
    def counts(x):
        pos, y, total = ovl.position_in(x.shape), ovl.output_like(x), ovl.variable(0, x.dtype)
        for i in ovl.arange(3):
            with positive(x[i] - x[pos]):
                ovl.continue_()
            with positive(x[i]), Unless(i == 1):
                for k in range(2):
                    if k:
                        continue
                    total += x[i]
        y[pos] = total
        return y

    assert ovl.evaluate(counts(X), "python").tolist() == [1, 1, 4]


@pytest.mark.parametrize("container", [tuple, list])
def test_tracing_blocks_takes_linear_work(container):
    @ovl.operator
    def steps(x, levels=()):
        pos, y = ovl.position_in(x.shape), ovl.output_like(x)
        for level in levels:
            with ovl.if_(x[pos] > level):
                y[pos] = level
        return y

    def calls(count):
        profile = cProfile.Profile()
        profile.runcall(steps, X, levels=container(np.linspace(0, 1, count).tolist()))
        return pstats.Stats(profile).total_calls

    calls(1)
    assert calls(200) <= 10 * calls(20)
