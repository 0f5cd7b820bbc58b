"""Sums over a shared index, with an activation or a distance inside."""

import math

import tensorflow as tf
import torch

import ovl_tf as ovl
from benchmarks.workloads.workload import Workload, normal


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


ALL = dense, rbf, adder
