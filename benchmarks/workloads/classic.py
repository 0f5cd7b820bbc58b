"""Seven kernels, each written plainly three times: in ovl_tf, in stock TensorFlow and in Numba."""

import math

import numba
import numpy as np
import tensorflow as tf

import ovl_tf as ovl
from benchmarks.limits import Cost
from benchmarks.workloads.workload import Workload, allocating, parallel, random

RATE = 0.2
BINS = 256


# One step of heat diffusion, which leaves the border as it is.


@ovl.operator
def diffuse(x):
    rows, columns = x.shape
    i, j = ovl.position_in(x.shape)
    y = ovl.output_like(x)
    if 0 < i < rows - 1 and 0 < j < columns - 1:
        around = x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1]
        y[i, j] = x[i, j] + RATE * (around - 4 * x[i, j])
    else:
        y[i, j] = x[i, j]
    return y


def diffuse_by_slices(x):
    around = x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]
    return x + tf.pad(RATE * (around - 4 * x[1:-1, 1:-1]), [[1, 1], [1, 1]])


def diffuse_by_convolution(x):
    weights = RATE * np.float32([[0, 1, 0], [1, -4, 1], [0, 1, 0]]).reshape(3, 3, 1, 1)
    change = tf.nn.conv2d(tf.reshape(x, [1, *x.shape, 1]), weights, 1, "VALID")
    return x + tf.pad(tf.squeeze(change, [0, 3]), [[1, 1], [1, 1]])


@parallel
def diffuse_in_numba(x, y):
    rows, columns = x.shape
    y[0], y[-1] = x[0], x[-1]
    for i in numba.prange(1, rows - 1):
        above, row, below, result = x[i - 1], x[i], x[i + 1], y[i]
        result[0], result[-1] = row[0], row[-1]
        for j in range(columns - 2):
            around = above[j + 1] + below[j + 1] + row[j] + row[j + 2]
            result[j + 1] = row[j + 1] + np.float32(RATE) * (around - np.float32(4) * row[j + 1])


def stencil(shrink: int) -> Workload:
    x = random().standard_normal((4000 // shrink, 5000), np.float32)
    return Workload(
        f"a five-point stencil on {x.shape[0]} x {x.shape[1]}",
        [x],
        diffuse,
        [diffuse_by_slices, diffuse_by_convolution],
        numba=allocating(diffuse_in_numba, (x.shape, x.dtype)),
        cost=Cost(x.nbytes, x.nbytes, 7 * x.size, "float32"),
    )


@ovl.operator
def row_softmax(x):
    rows, columns = x.shape
    row, y = ovl.position_in(rows), ovl.output_like(x)
    top, total = -math.inf, 0
    for k in range(columns):
        top = max(top, x[row, k])
    for k in range(columns):
        total += math.exp(x[row, k] - top)
    for k in range(columns):
        y[row, k] = math.exp(x[row, k] - top) / total
    return y


@parallel
def softmax_in_numba(x, y):
    rows, columns = x.shape
    for row in numba.prange(rows):
        top, total = x[row, 0], np.float32(0)
        for k in range(columns):
            top = max(top, x[row, k])
        for k in range(columns):
            y[row, k] = np.exp(x[row, k] - top)
            total += y[row, k]
        for k in range(columns):
            y[row, k] /= total


def softmax(shrink: int) -> Workload:
    x = 3 * random().standard_normal((20_000 // shrink, 1000), np.float32)
    # A maximum, a difference, a sum, a product, and 16 for a polynomial exponential.
    return Workload(
        f"the softmax of {x.shape[0]} rows of {x.shape[1]}",
        [x],
        row_softmax,
        [tf.nn.softmax],
        numba=allocating(softmax_in_numba, (x.shape, x.dtype)),
        cost=Cost(x.nbytes, x.nbytes, 20 * x.size, "float32"),
    )


@ovl.operator
def running_sums(x):
    rows, columns = x.shape
    row, y = ovl.position_in(rows), ovl.output_like(x)
    total = 0
    for k in range(columns):
        total += x[row, k]
        y[row, k] = total
    return y


@parallel
def running_sums_in_numba(x, y):
    rows, columns = x.shape
    for row in numba.prange(rows):
        total = np.float32(0)
        for k in range(columns):
            total += x[row, k]
            y[row, k] = total


def scan(shrink: int) -> Workload:
    x = random().standard_normal((20_000 // shrink, 1000), np.float32)
    return Workload(
        f"running sums along {x.shape[0]} rows of {x.shape[1]}",
        [x],
        running_sums,
        [lambda x: tf.cumsum(x, axis=1)],
        numba=allocating(running_sums_in_numba, (x.shape, x.dtype)),
        cost=Cost(x.nbytes, x.nbytes, x.size, "float32"),
    )


# Each query's nearest point, and its squared distance.


@ovl.operator
def nearest_point(queries, points):
    count, dimensions = queries.shape
    q = ovl.position_in(count)
    best, where = math.inf, 0
    for p in range(len(points)):
        distance = sum((queries[q, k] - points[p, k]) ** 2 for k in range(dimensions))
        if distance < best:
            best, where = distance, p
    indices, distances = ovl.output(count, ovl.int64), ovl.output(count, queries.dtype)
    indices[q], distances[q] = where, best
    return indices, distances


def nearest_by_product(queries, points):
    scores = tf.matmul(-2 * queries, points, transpose_b=True) + tf.reduce_sum(points**2, 1)
    indices = tf.argmin(scores, axis=1)
    return indices, tf.reduce_sum((queries - tf.gather(points, indices)) ** 2, 1)


@parallel
def nearest_in_numba(queries, points, indices, distances):
    for q in numba.prange(len(queries)):
        best, where = np.finfo(np.float32).max, 0
        for p in range(len(points)):
            distance = np.float32(0)
            for k in range(queries.shape[1]):
                distance += (queries[q, k] - points[p, k]) ** 2
            if distance < best:
                best, where = distance, p
        indices[q], distances[q] = where, best


def nearest(shrink: int) -> Workload:
    count, candidates, dimensions = 3000 // shrink, 10_000, 16
    # Whole coordinates make every peer's distances exact, so that all choose the same point.
    both = random().integers(0, 256, (count + candidates, dimensions)).astype(np.float32)
    # As a matrix product, a pair takes one multiply-add a dimension, and then a comparison.
    return Workload(
        f"the nearest of {candidates} points to each of {count}, in {dimensions} dimensions",
        [both[:count], both[count:]],
        nearest_point,
        [nearest_by_product],
        numba=allocating(nearest_in_numba, (count, np.int64), (count, np.float32)),
        cost=Cost(both.nbytes, 12 * count, count * candidates * (2 * dimensions + 1), "float32"),
    )


# Equal bins from 0 to 1. The outer two also take what lies beyond them.


@ovl.operator
def count_in_bins(x):
    i, counts = ovl.position_in(x.shape), ovl.output(BINS, ovl.int32)
    index = ovl.cast(x[i] * BINS, ovl.int32)
    ovl.scatter_add(counts, min(max(index, 0), BINS - 1), 1)
    return counts


def count_by_histogram(x):
    return tf.histogram_fixed_width(x, [0.0, 1.0], BINS)


def count_by_bincount(x):
    indices = tf.clip_by_value(tf.cast(x * BINS, tf.int32), 0, BINS - 1)
    return tf.raw_ops.DenseBincount(input=indices, size=BINS, weights=tf.zeros([0], tf.int32))


@parallel
def count_in_numba(x, counts):
    threads = numba.get_num_threads()
    partial = np.zeros((threads, BINS), np.int32)
    for t in numba.prange(threads):
        for value in x[len(x) * t // threads : len(x) * (t + 1) // threads]:
            partial[t, min(max(np.int32(value * np.float32(BINS)), 0), BINS - 1)] += 1
    counts[:] = partial.sum(axis=0)


def histogram(shrink: int) -> Workload:
    x = 0.5 + 0.15 * random().standard_normal(40_000_000 // shrink, np.float32)
    # A product, a conversion, two bounds and an increment.
    return Workload(
        f"a histogram of {x.size:,} values in {BINS} bins",
        [x],
        count_in_bins,
        [count_by_histogram, count_by_bincount],
        numba=allocating(count_in_numba, (BINS, np.int32)),
        cost=Cost(x.nbytes, 4 * BINS, 5 * x.size, "int32"),
    )


# Levenshtein's distance between row k of `a` and row k of `b`.


@ovl.operator
def edit_distances(a, b):
    pairs, length = b.shape
    pair = ovl.position_in(pairs)
    row = ovl.zeros(length + 1, ovl.int32)
    for j in range(length + 1):
        row[j] = j
    for i in range(a.shape[1]):
        diagonal, row[0] = row[0], i + 1
        for j in range(length):
            replaced = diagonal + (a[pair, i] != b[pair, j])
            diagonal = row[j + 1]
            row[j + 1] = min(replaced, min(row[j], row[j + 1]) + 1)
    distances = ovl.output(pairs, ovl.int32)
    distances[pair] = row[length]
    return distances


def edits_by_stock_op(a, b):
    sparse = [tf.RaggedTensor.from_tensor(x).to_sparse() for x in (a, b)]
    return tf.cast(tf.edit_distance(*sparse, normalize=False), tf.int32)


def edits_by_diagonals(a, b):
    """Entry i of diagonal d is cell (i, d - i) of the table, for all pairs at once."""
    (pairs, n), m = a.shape, b.shape[1]
    far = n + m  # stands for the cells before the table's first column
    a, backwards = tf.transpose(a), tf.pad(tf.transpose(b)[::-1], [[n, n], [0, 0]])

    def step(d, before, last):
        differs = tf.cast(a != tf.slice(backwards, [n + m + 1 - d, 0], [n, pairs]), tf.int32)
        cells = tf.minimum(before[:-1] + differs, tf.minimum(last[:-1], last[1:]) + 1)
        return d + 1, last, tf.concat([tf.fill([1, pairs], d), cells], 0)

    first = tf.pad(tf.zeros([1, pairs], tf.int32), [[0, n], [0, 0]], constant_values=far)
    start = 1, tf.fill([n + 1, pairs], far), first
    return tf.while_loop(lambda d, *_: d <= n + m, step, start)[2][n]


@parallel
def edits_in_numba(a, b, distances):
    pairs, length = b.shape
    for pair in numba.prange(pairs):
        row = np.empty(length + 1, np.int32)
        for j in range(length + 1):
            row[j] = j
        for i in range(a.shape[1]):
            diagonal, left = row[0], i + 1
            row[0] = left
            for j in range(length):
                above = row[j + 1]
                left = min(diagonal + (a[pair, i] != b[pair, j]), min(left, above) + 1)
                diagonal, row[j + 1] = above, left
        distances[pair] = row[length]


def edits(shrink: int) -> Workload:
    pairs, length = 8000 // shrink, 100
    a, b = random().integers(0, 4, (2, pairs, length), np.int32)
    # A cell takes a comparison, two additions and two minima.
    return Workload(
        f"the edit distances of {pairs} pairs of length {length}",
        [a, b],
        edit_distances,
        [edits_by_stock_op, edits_by_diagonals],
        numba=allocating(edits_in_numba, (pairs, np.int32)),
        cost=Cost(a.nbytes + b.nbytes, 4 * pairs, 5 * pairs * length**2, "int32"),
    )


@ovl.operator
def collatz_steps(starts):
    i = ovl.position_in(starts.shape)
    n, count = starts[i], 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        count += 1
    steps = ovl.output(starts.shape, ovl.int32)
    steps[i] = count
    return steps


def collatz_by_masks(starts):
    def step(n, count):
        is_even = tf.bitwise.bitwise_and(n, 1) == 0
        following = tf.where(is_even, tf.bitwise.right_shift(n, 1), 3 * n + 1)
        return tf.where(n != 1, following, n), count + tf.cast(n != 1, tf.int32)

    start = starts, tf.zeros(starts.shape, tf.int32)
    return tf.while_loop(lambda n, _: tf.reduce_any(n != 1), step, start)[1]


@parallel
def collatz_in_numba(starts, steps):
    for i in numba.prange(len(starts)):
        n, count = starts[i], 0
        while n != 1:
            n = n // 2 if n % 2 == 0 else 3 * n + 1
            count += 1
        steps[i] = count


def collatz(shrink: int) -> Workload:
    starts = np.arange(1, 300_000 // shrink + 1, dtype=np.int64)
    in_numba = allocating(collatz_in_numba, (starts.shape, np.int32))
    steps = int(in_numba(starts)[0].sum())
    # A step takes two tests, a count, and at least one operation for the next number.
    return Workload(
        f"the Collatz steps of 1 to {starts.size:,}",
        [starts],
        collatz_steps,
        [collatz_by_masks],
        numba=in_numba,
        cost=Cost(starts.nbytes, 4 * starts.size, 4 * steps, "int64"),
    )


ALL = stencil, softmax, scan, nearest, histogram, edits, collatz
