"""Sums over a shared index, with an activation or a distance inside."""

import math

import numba
import tensorflow as tf
import torch

import ovl_tf as ovl
from benchmarks.workloads.workload import Workload, allocating, normal, parallel


@ovl.operator
def dense_tanh(x, w, bias):
    i, j = ovl.position_in([x.shape[0], w.shape[1]])
    y = ovl.output([x.shape[0], w.shape[1]], x.dtype)
    total = bias[j]
    for k in range(x.shape[1]):
        total += x[i, k] * w[k, j]
    y[i, j] = math.tanh(total)
    return y


def dense(shrink: int) -> Workload:
    rows = 1024 // shrink
    return Workload(
        f"a dense layer with tanh, {rows} x 512 x 512",
        normal((rows, 512), (512, 512), (512,), scale=0.2),
        dense_tanh,
        [lambda x, w, bias: tf.tanh(tf.nn.bias_add(x @ w, bias))],
        [lambda x, w, bias: torch.addmm(bias, x, w).tanh()],
        has_gradient=True,
    )


@ovl.operator
def gaussian_kernel(a, b):
    i, j = ovl.position_in([a.shape[0], b.shape[0]])
    y = ovl.output([a.shape[0], b.shape[0]], a.dtype)
    distance = 0
    for k in range(a.shape[1]):
        distance += (a[i, k] - b[j, k]) ** 2
    y[i, j] = math.exp(-0.5 * distance)
    return y


def gaussian_by_product(a, b):
    squares = tf.reduce_sum(a * a, 1)[:, None] + tf.reduce_sum(b * b, 1)
    return tf.exp(tf.matmul(a, b, transpose_b=True) - 0.5 * squares)


def gaussian_in_torch(a, b):
    squares = (a * a).sum(1)[:, None] + (b * b).sum(1)
    return torch.addmm(squares, a, b.T, beta=-0.5).exp()


def rbf(shrink: int) -> Workload:
    rows = 2048 // shrink
    return Workload(
        f"a Gaussian kernel between {rows} and 1024 points in 64 dimensions",
        normal((rows, 64), (1024, 64), scale=0.1),
        gaussian_kernel,
        [gaussian_by_product],
        [gaussian_in_torch],
        has_gradient=True,
    )


@ovl.operator
def manhattan(a, b):
    i, j = ovl.position_in([a.shape[0], b.shape[0]])
    y = ovl.output([a.shape[0], b.shape[0]], a.dtype)
    y[i, j] = sum(abs(a[i, k] - b[j, k]) for k in range(a.shape[1]))
    return y


def adder(shrink: int) -> Workload:
    rows = 512 // shrink
    return Workload(
        f"the L1 distances of an adder network, {rows} x 256 x 128",
        normal((rows, 128), (256, 128)),
        manhattan,
        [lambda a, b: tf.reduce_sum(abs(a[:, None] - b), 2)],
        [lambda a, b: torch.cdist(a, b, p=1)],
        has_gradient=True,
    )


@ovl.operator
def additive_scores(queries, keys, v):
    batch, targets, width = queries.shape
    b, i, j = ovl.position_in([batch, targets, keys.shape[1]])
    y = ovl.output([batch, targets, keys.shape[1]], v.dtype)
    y[b, i, j] = sum(v[k] * math.tanh(queries[b, i, k] + keys[b, j, k]) for k in range(width))
    return y


def bahdanau(shrink: int) -> Workload:
    batch = max(16 // shrink, 1)
    return Workload(
        f"the scores of additive attention, {batch} x 50 x 60 x 256",
        normal((batch, 50, 256), (batch, 60, 256), (256,), scale=0.5),
        additive_scores,
        [lambda q, k, v: tf.tensordot(tf.tanh(q[:, :, None] + k[:, None]), v, 1)],
        [lambda q, k, v: (q[:, :, None] + k[:, None]).tanh_() @ v],
        has_gradient=True,
    )


@ovl.operator
def nearest_eight(points):
    batch, count, width = points.shape
    b, i = ovl.position_in([batch, count])
    y, best = ovl.output([batch, count, 8], points.dtype), ovl.zeros(8, points.dtype)
    for k in range(8):
        best[k] = math.inf
    for j in range(count):
        distance = sum((points[b, i, d] - points[b, j, d]) ** 2 for d in range(width))
        if distance < best[7]:
            place = 7
            while place > 0 and best[place - 1] > distance:
                best[place] = best[place - 1]
                place -= 1
            best[place] = distance
    for k in range(8):
        y[b, i, k] = best[k]
    return y


def nearest_by_top_k(points):
    distances = tf.reduce_sum(tf.square(points[:, :, None] - points[:, None]), 3)
    return -tf.math.top_k(-distances, 8).values


@parallel
def nearest_in_numba(points, y):
    y[:] = 1e30
    for b in numba.prange(len(points)):
        for i in range(points.shape[1]):
            best, (px, py, pz) = y[b, i], points[b, i]
            for j in range(points.shape[1]):
                dx, dy, dz = px - points[b, j, 0], py - points[b, j, 1], pz - points[b, j, 2]
                distance, place = dx * dx + dy * dy + dz * dz, 7
                if distance < best[7]:
                    while place > 0 and best[place - 1] > distance:
                        best[place] = best[place - 1]
                        place -= 1
                    best[place] = distance


def knn(shrink: int) -> Workload:
    batch = max(8 // shrink, 1)
    return Workload(
        f"the eight nearest neighbours in {batch} clouds of 1024 points",
        normal((batch, 1024, 3), scale=0.3),
        nearest_eight,
        [nearest_by_top_k],
        [lambda p: torch.cdist(p, p).topk(8, largest=False).values.square()],
        allocating(nearest_in_numba, ((batch, 1024, 8), "f4")),
    )


ALL = dense, rbf, adder, bahdanau, knn
