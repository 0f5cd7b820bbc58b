"""Random operators over large grids, of the kinds that are planned in some special way."""

import numpy as np
from fuzz.draws import Draws

import ovl_tf as ovl

SIZES = [0, 1, 2, 5, 17, 33, 64, 70, 131]
TYPES = [np.float64, np.float32, np.int32, np.float64, np.float16, np.int64, np.uint8]


def _known_sizes(seed):
    """By axis. The operator asserts them, which makes them constants to the passes."""
    rng = Draws(seed)
    sizes = rng.choice([1, 2, 5, 17]), rng.choice([2, 33, 64, 70])
    return dict(zip(rng.sample(range(3), 2), sizes, strict=True)) if seed % 5 == 4 else {}


def _sizes(rng, seed, number):
    """Number 0 is small enough to interpret. In every third, one size is long."""
    known = _known_sizes(seed)
    sizes = rng.choice(SIZES if number else SIZES[: 2 if known else 4], 3)
    if number % 3 == 2:
        sizes = rng.permutation([rng.integers(4000, 40000), *rng.integers(1, 4, 2)])
    return [known.get(axis, min(n, 2000) if known else n) for axis, n in enumerate(sizes)]


def shaped_inputs(seed, number):
    rng = np.random.default_rng([seed, number])
    a, b, c = _sizes(rng, seed, number)
    if seed % 2:  # small whole numbers add up exactly in any order
        dtype = TYPES[seed // 2 % len(TYPES)]
        return [rng.integers(0, 4, shape).astype(dtype) for shape in ((a, b), (b, c))]
    return [rng.integers(-99, 99, shape, np.int32) for shape in ((a, b, c), (c, b, a))]


def shaped_operator(x, y, seed=0):
    sizes = [*x.shape, y.shape[1]] if seed % 2 else x.shape
    assert all(sizes[axis] == size for axis, size in _known_sizes(seed).items())
    return (_rows_with_columns if seed % 2 else _neighbours)(x, y, seed)


def _moved(rng, index, size):
    """An index near `index`, in range or not."""
    step = rng.randint(-2, 2)
    return rng.choice(
        [
            *[lambda: index] * 6,
            lambda: size - 1 - index,
            lambda: (index + step) % size,
            lambda: (index + size - 1) % size,
            lambda: ovl.minimum(ovl.maximum(index + step, 0), size - 1),
            lambda: ovl.minimum(index + 1, size - 1),
            lambda: index // 2,
            lambda: index + (step if rng.random() < 0.1 else 0),
        ]
    )()


def _near_an_edge(rng, index, shape):
    axis, other = rng.randrange(3), rng.randrange(3)
    i, n, step = index[axis], shape[axis], rng.randint(0, 2)
    tests = [i > step, i < n - step, i == step, i != n - 1, n - i >= step, i <= index[other] + step]
    return rng.choice(tests)


def _term(rng, x, y, index):
    moved = [_moved(rng, i, n) for i, n in zip(index, x.shape, strict=True)]
    if rng.random() < 0.1:
        flat = (moved[0] * x.shape[1] + moved[1]) * x.shape[2] + moved[2]
        return y[
            flat // y.shape[2] // y.shape[1], flat // y.shape[2] % y.shape[1], flat % y.shape[2]
        ]
    return x[moved] if rng.random() < 0.6 else y[moved[::-1]]


def _value(rng, x, y, index):
    value = ovl.variable(_term(rng, x, y, index))
    for _ in range(rng.randint(0, 2)):
        if rng.random() < 0.5:
            value += _term(rng, x, y, index)
            continue
        with ovl.if_(_near_an_edge(rng, index, x.shape) & _near_an_edge(rng, index, x.shape)):
            value -= _term(rng, x, y, index)
    return value


def _nest(axes, shape, index, visit):
    if not axes:
        return visit([index[axis] for axis in range(3)])
    for k in ovl.arange(shape[axes[0]]):
        _nest(axes[1:], shape, {**index, axes[0]: k}, visit)
    return None


def _neighbours(x, y, seed):
    """`x` is [a, b, c] and `y` is [c, b, a]."""
    rng = Draws(seed)
    assert y.shape == x.shape[::-1]
    crosses = seed % 3 == 0  # a plain transposed load, which only tiles serve well
    order = rng.sample(range(3), 3) if rng.random() < 0.5 else [0, 1, 2]
    workers = [3, 0, 2, 3, 0, 3, 1][seed // 2 % 7]
    grid = [x.shape[axis] for axis in order[:workers]]
    position = ovl.position_in(grid)
    index, looped = dict(zip(order, position, strict=False)), order[workers:]
    each, totals = ovl.output_like(x), ovl.output(grid, x.dtype)
    total = ovl.variable(1, x.dtype)

    def combine(at):
        nonlocal total
        total <<= how(total, _value(rng, x, y, at))

    def store(at):
        across = y[at[::-1]] if crosses else 0
        is_written = _near_an_edge(rng, at, x.shape) if rng.random() < 0.3 else True
        with ovl.if_(is_written):
            each[at] = _value(rng, x, y, at) + total + across

    for _ in range(rng.randint(0 if workers else 1, 2)):
        how = rng.choice([ovl.maximum, lambda a, b: a + b, lambda a, b: a ^ b])
        if rng.random() < 0.3:
            for _again in ovl.arange(3):
                _nest(looped, x.shape, index, combine)
        else:
            _nest(looped, x.shape, index, combine)
    _nest(looped, x.shape, index, store)
    totals[position] = total
    return each, totals


def _rows_with_columns(x, y, seed):
    """`x` is [a, b] and `y` is [b, c], as in a product, a search or a softmax."""
    rng = Draws(seed)
    (rows, length), columns = x.shape, y.shape[1]
    assert y.shape[0] == length
    kind = ["table", "search", "rows"][seed // 2 % 3]
    if kind == "search" and rng.random() < 0.8:
        length = ovl.minimum(length, rng.choice([3, 5, 7]))  # too short for vectors of its own
    pos = ovl.position_in([rows, columns] if kind == "table" else [rows])
    totals, flags = ovl.output([rows, columns], x.dtype), ovl.output([rows, columns], ovl.bool_)
    each = ovl.output_like(x)
    costly = ovl.exp if x.dtype is ovl.float64 else lambda v: v // (v % 2 + 2)
    near = (lambda k: k) if rng.random() < 0.75 else lambda k: _moved(rng, k, length)

    def entry(j):
        total, flag = ovl.variable(1, x.dtype), ovl.variable(rng.random() < 0.5, ovl.bool_)
        how = rng.choice([ovl.maximum, lambda a, b: a + b, lambda a, b: a + b])
        logic = rng.choice([ovl.logical_and, ovl.logical_or, lambda a, b: a ^ b, lambda a, b: a])
        for k in ovl.arange(length):
            a, b = x[pos[0], near(k)], y[near(k), j]
            total <<= how(total, a * b)
            with ovl.if_(a < b if rng.random() < 0.3 else True):
                flag <<= logic(flag, a + b < 6)
        return total, flag

    if kind == "table":
        totals[pos], flags[pos] = entry(pos[1])
    elif kind == "search":
        best, place = ovl.variable(0, x.dtype), ovl.variable(-1, ovl.int64)
        for j in ovl.arange(columns):
            total, flag = entry(j)
            with ovl.if_((total > best) | flag):
                best <<= total
                place <<= j
        with ovl.if_(place >= 0):
            totals[pos[0], place] = best
    else:
        shift, total = ovl.variable(0, x.dtype), ovl.variable(0, x.dtype)
        for k in ovl.arange(length):
            total <<= ovl.maximum(total, costly(x[pos[0], near(k)] + shift))
        shift += rng.choice([0, 0, 1]) if rng.random() < 0.8 else ovl.minimum(total, 2)
        for k in ovl.arange(length):
            value = costly(x[pos[0], near(k)] + shift) + total
            if rng.random() < 0.2:
                ovl.scatter_add(each, (pos[0] // 2, k), value)
            else:
                each[pos[0], k] = value
    return totals, flags, each
