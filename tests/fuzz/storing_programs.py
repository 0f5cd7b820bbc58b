"""Random stores, some of which reach an element twice. NumPy can run the same description."""

import itertools
import random

import numpy as np

import ovl_tf as ovl

ITERATIONS = 3


def _component(rng):
    """A function of the worker (i, j), the iteration k, the grid sizes and an integer table."""
    a, b = rng.randrange(3), rng.randrange(1, 4)
    return rng.choice(
        [
            *[lambda i, j, k, n, m, ids: i + a] * 3,
            *[lambda i, j, k, n, m, ids: j] * 3,
            lambda i, j, k, n, m, ids: k,
            lambda i, j, k, n, m, ids: i * b + k + a,
            lambda i, j, k, n, m, ids: j * b + a,
            lambda i, j, k, n, m, ids: k * m + j + a * (b - 1),
            lambda i, j, k, n, m, ids: i + j,
            lambda i, j, k, n, m, ids: j // b,
            lambda i, j, k, n, m, ids: j % b,
            lambda i, j, k, n, m, ids: (j * b + a) % m,
            lambda i, j, k, n, m, ids: (i + ids(0, 0)) % n,
            lambda i, j, k, n, m, ids: j ^ b,
            lambda i, j, k, n, m, ids: ids(i, j),
            lambda i, j, k, n, m, ids: ids(i, 0) + j,
            lambda i, j, k, n, m, ids: ids(0, j) * b + a,
        ]
    )


def _guard(rng):
    return rng.choice(
        [
            *[lambda i, j: i >= 0] * 4,
            lambda i, j: j == 1,
            lambda i, j: (i == 0) & (j > 1),
            lambda i, j: (i == 0) | (j == 0),
            lambda i, j: i == j,
            lambda i, j: j < 2,
        ]
    )


def _stores(seed):
    """Each store's index, its guard, and whether it is in a loop."""
    rng = random.Random(seed)
    index, stores = (_component(rng), _component(rng)), []
    for _ in range(rng.randint(1, 3)):
        stores.append((index, _guard(rng), rng.random() < 0.3))
        index = tuple(_component(rng) if rng.random() < 0.3 else old for old in index)
    return stores


def _side(n, m):
    return 3 * (n + m) + 20


def storing_inputs(seed, shape):
    ids = np.random.default_rng(seed).integers(0, 4, shape)
    return np.arange(1, ids.size + 1, dtype=np.int32).reshape(shape), ids


def storing_operator(x, ids, seed=0):
    assert x.shape == ids.shape
    (i, j), y = ovl.position_in(x.shape), ovl.output([_side(*x.shape)] * 2, x.dtype)
    for number, (index, guard, is_looped) in enumerate(_stores(seed)):
        with ovl.if_(guard(i, j)):
            for k in ovl.arange(ITERATIONS) if is_looped else [0]:
                at = [f(i, j, k, *x.shape, lambda a, b: ids[a, b]) for f in index]
                y[at] = x[i, j] * 4 + number
    return y


def stored_in_order(x, ids, seed):
    """The output, and the workers that store to each element."""
    y, workers, stores = np.zeros([_side(*x.shape)] * 2, x.dtype), {}, _stores(seed)
    for i, j in itertools.product(*map(range, x.shape)):
        for number, (index, guard, is_looped) in enumerate(stores):
            for k in range(ITERATIONS if is_looped else 1) if guard(i, j) else ():
                at = tuple(int(f(i, j, k, *x.shape, lambda a, b: ids[a, b])) for f in index)
                y[at] = x[i, j] * 4 + number
                workers.setdefault(at, set()).add((i, j))
    return y, workers
