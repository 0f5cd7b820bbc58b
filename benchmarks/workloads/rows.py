"""Rows that are scattered, normalised, unpacked or searched."""

import math

import numba
import numpy as np
import tensorflow as tf
import torch
from torch.nn import functional

import ovl_tf as ovl
from benchmarks.workloads.workload import Workload, allocating, normal, parallel, random

SEGMENTS = 2000


@ovl.operator
def sum_by_segment(x, ids):
    i, j = ovl.position_in(x.shape)
    y = ovl.output([SEGMENTS, x.shape[1]], x.dtype)
    ovl.scatter_add(y, (ids[i], j), x[i, j])
    return y


@numba.njit(fastmath=True)
def segments_in_numba(x, ids, y):
    y[:] = 0
    for i in range(len(x)):
        row, target = x[i], y[ids[i]]
        for j in range(len(row)):
            target[j] += row[j]


def segments(shrink: int) -> Workload:
    (x,) = normal((100_000 // shrink, 128))
    return Workload(
        f"{len(x):,} rows of 128 summed into {SEGMENTS} segments",
        [x, random().integers(0, SEGMENTS, len(x), np.int32)],
        sum_by_segment,
        [lambda x, ids: tf.math.unsorted_segment_sum(x, ids, SEGMENTS)],
        [lambda x, ids: torch.zeros(SEGMENTS, 128).index_add_(0, ids, x)],
        allocating(segments_in_numba, ((SEGMENTS, 128), x.dtype)),
    )


@ovl.operator
def normalise(x, scale, shift):
    rows, width = x.shape
    i = ovl.position_in(rows)
    y = ovl.output_like(x)
    mean = sum(x[i, k] for k in range(width)) / width
    variance = sum((x[i, k] - mean) ** 2 for k in range(width)) / width
    for k in range(width):
        y[i, k] = (x[i, k] - mean) / math.sqrt(variance + 1e-5) * scale[k] + shift[k]
    return y


def normalise_by_moments(x, scale, shift):
    mean, variance = tf.nn.moments(x, [1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-5) * scale + shift


def layer_norm(shrink: int) -> Workload:
    rows = 4096 // shrink
    return Workload(
        f"layer normalisation of {rows} x 768",
        normal((rows, 768), (768,), (768,)),
        normalise,
        [normalise_by_moments],
        [lambda x, scale, shift: functional.layer_norm(x, [768], scale, shift)],
        has_gradient=True,
    )


@ovl.operator
def unpack_nibbles(packed, scales):
    rows, width = packed.shape
    i, j = ovl.position_in(packed.shape)
    y = ovl.output([rows, 2, width], scales.dtype)
    y[i, 0, j] = (packed[i, j] % 16 - 8.0) * scales[i]
    y[i, 1, j] = (packed[i, j] // 16 - 8.0) * scales[i]
    return y


def unpack_by_stacking(packed, scales):
    halves = tf.bitwise.bitwise_and(packed, 15), tf.bitwise.right_shift(packed, 4)
    return (tf.cast(tf.stack(halves, 1), tf.float32) - 8) * scales[:, None, None]


def unpack_in_torch(packed, scales):
    return torch.stack([packed & 15, packed >> 4], 1).float().sub_(8).mul_(scales[:, None, None])


@parallel
def unpack_in_numba(packed, scales, y):
    for i in numba.prange(len(packed)):
        row, low, high, scale = packed[i], y[i, 0], y[i, 1], scales[i]
        for j in range(len(row)):
            low[j] = (np.float32(row[j] & 15) - np.float32(8)) * scale
            high[j] = (np.float32(row[j] >> 4) - np.float32(8)) * scale


def dequantise(shrink: int) -> Workload:
    rows = 2048 // shrink
    return Workload(
        f"unpacking {rows} x 2048 weights of four bits",
        [random().integers(0, 256, (rows, 1024), np.uint8), *normal((rows,))],
        unpack_nibbles,
        [unpack_by_stacking],
        [unpack_in_torch],
        allocating(unpack_in_numba, ((rows, 2, 1024), np.float32)),
    )


@ovl.operator
def search_sorted(edges, x):
    i, j = ovl.position_in(x.shape)
    y = ovl.output(x.shape, ovl.int32)
    low, high = 0, edges.shape[1]
    while low < high:
        middle = (low + high) // 2
        if edges[i, middle] < x[i, j]:
            low = middle + 1
        else:
            high = middle
    y[i, j] = low
    return y


@parallel
def search_in_numba(edges, x, y):
    for i in numba.prange(len(x)):
        y[i] = np.searchsorted(edges[i], x[i])


def search(shrink: int) -> Workload:
    rays = 8192 // shrink
    edges, x = normal((rays, 64), (rays, 128))
    return Workload(
        f"a binary search for 128 samples among 64 edges, on each of {rays} rays",
        [np.sort(edges), x],
        search_sorted,
        [tf.searchsorted],
        [lambda edges, x: torch.searchsorted(edges, x, out_int32=True)],
        allocating(search_in_numba, (x.shape, np.int32)),
    )


@ovl.operator
def pass_messages(x, weights, sources, targets):
    edge, j = ovl.position_in([weights.shape[0], x.shape[1]])
    y = ovl.output_like(x)
    ovl.scatter_add(y, (targets[edge], j), weights[edge] * x[sources[edge], j])
    return y


def messages_by_segments(x, weights, sources, targets):
    return tf.math.unsorted_segment_sum(tf.gather(x, sources) * weights[:, None], targets, len(x))


def messages_in_torch(x, weights, sources, targets):
    return torch.zeros_like(x).index_add(0, targets, x.index_select(0, sources) * weights[:, None])


def messages(shrink: int) -> Workload:
    nodes, edges = 10_000 // shrink, 100_000 // shrink
    return Workload(
        f"a graph convolution's messages along {edges:,} edges, 64 wide",
        [*normal((nodes, 64), (edges,)), *random().integers(0, nodes, (2, edges))],
        pass_messages,
        [messages_by_segments],
        [messages_in_torch],
        has_gradient=True,
    )


ALL = segments, layer_norm, dequantise, search, messages
