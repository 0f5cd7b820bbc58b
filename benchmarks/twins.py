"""The seven kernels in plain Python, against the same kernels written with the builder forms."""

import functools

import numpy as np
import tensorflow as tf

import ovl_tf as ovl
from benchmarks.timing import compare
from benchmarks.workloads import classic
from benchmarks.workloads.classic import BINS, RATE


@ovl.operator
def diffuse(x):
    rows, columns = x.shape
    i, j = ovl.position_in(x.shape)
    y = ovl.output_like(x)
    with ovl.if_((i > 0) & (i < rows - 1) & (j > 0) & (j < columns - 1)):
        around = x[i - 1, j] + x[i + 1, j] + x[i, j - 1] + x[i, j + 1]
        y[i, j] = x[i, j] + RATE * (around - 4 * x[i, j])
    with ovl.else_():
        y[i, j] = x[i, j]
    return y


@ovl.operator
def row_softmax(x):
    rows, columns = x.shape
    row, y = ovl.position_in(rows), ovl.output_like(x)
    top, total = ovl.variable(ovl.lowest_value(x.dtype), x.dtype), ovl.variable(0, x.dtype)
    for k in ovl.arange(columns):
        top <<= ovl.maximum(top, x[row, k])
    for k in ovl.arange(columns):
        total += ovl.exp(x[row, k] - top)
    for k in ovl.arange(columns):
        y[row, k] = ovl.exp(x[row, k] - top) / total
    return y


@ovl.operator
def running_sums(x):
    rows, columns = x.shape
    row, y = ovl.position_in(rows), ovl.output_like(x)
    total = ovl.variable(0, x.dtype)
    for k in ovl.arange(columns):
        total += x[row, k]
        y[row, k] = total
    return y


@ovl.operator
def nearest_point(queries, points):
    count, dimensions = queries.shape
    q = ovl.position_in(count)
    best, where = ovl.variable(np.inf, queries.dtype), ovl.variable(0, ovl.int64)
    for p in ovl.arange(points.shape[0]):
        distance = ovl.variable(0, queries.dtype)
        for k in ovl.arange(dimensions):
            distance += (queries[q, k] - points[p, k]) ** 2
        with ovl.if_(distance < best):
            best <<= distance
            where <<= p
    indices, distances = ovl.output(count, ovl.int64), ovl.output(count, queries.dtype)
    indices[q], distances[q] = where, best
    return indices, distances


@ovl.operator
def count_in_bins(x):
    i, counts = ovl.position_in(x.shape), ovl.output(BINS, ovl.int32)
    index = ovl.cast(x[i] * BINS, ovl.int32)
    ovl.scatter_add(counts, ovl.minimum(ovl.maximum(index, 0), BINS - 1), 1)
    return counts


@ovl.operator
def edit_distances(a, b):
    pairs, length = b.shape
    pair = ovl.position_in(pairs)
    row = ovl.zeros(length + 1, ovl.int32)
    for j in ovl.arange(length + 1):
        row[j] = j
    for i in ovl.arange(a.shape[1]):
        diagonal = ovl.variable(row[0])
        row[0] = i + 1
        for j in ovl.arange(length):
            replaced = diagonal + (a[pair, i] != b[pair, j])
            diagonal <<= row[j + 1]
            row[j + 1] = ovl.minimum(replaced, ovl.minimum(row[j], row[j + 1]) + 1)
    distances = ovl.output(pairs, ovl.int32)
    distances[pair] = row[length]
    return distances


@ovl.operator
def collatz_steps(starts):
    i = ovl.position_in(starts.shape)
    n, count = ovl.variable(starts[i]), ovl.variable(0, ovl.int32)
    with ovl.while_(lambda: n != 1):
        with ovl.if_(n % 2 == 0):
            n <<= n // 2
        with ovl.else_():
            n <<= 3 * n + 1
        count += 1
    steps = ovl.output(starts.shape, ovl.int32)
    steps[i] = count
    return steps


def main() -> None:
    for make in classic.ALL:
        workload = make(1)
        tensors = [tf.constant(array) for array in workload.inputs]
        forms = {
            "plain Python": workload.operator,
            "builder": globals()[workload.operator.__name__],
        }
        functions = {name: _in_graph(operator) for name, operator in forms.items()}
        runs = {name: functools.partial(run, *tensors) for name, run in functions.items()}
        compare(workload.title, runs)


def _in_graph(operator):
    return tf.function(lambda *tensors: ovl.as_tensorflow(operator(*tensors)))
