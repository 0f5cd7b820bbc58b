"""Attention, dynamic programmes and scans."""

import math

import numpy as np
import tensorflow as tf
import torch
from torch.nn import functional

import ovl_tf as ovl
from benchmarks.workloads.workload import Workload, normal, random


@ovl.operator
def attend(q, k, v):
    heads, length, width = q.shape
    h, i = ovl.position_in([heads, length])
    y, mixed = ovl.output_like(q), ovl.zeros(width, q.dtype)
    top, total = -math.inf, 0
    for j in range(k.shape[1]):
        score = sum(q[h, i, d] * k[h, j, d] for d in range(width)) / math.sqrt(width)
        new_top = max(top, score)
        fade, weight = math.exp(top - new_top), math.exp(score - new_top)
        total = total * fade + weight
        for d in range(width):
            mixed[d] = mixed[d] * fade + weight * v[h, j, d]
        top = new_top
    for d in range(width):
        y[h, i, d] = mixed[d] / total
    return y


def attend_by_products(q, k, v):
    return tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / math.sqrt(q.shape[2])) @ v


def attention(shrink: int) -> Workload:
    shape = max(16 // shrink, 1), 256, 64
    return Workload(
        f"attention with a running softmax, {shape[0]} heads of 256 x 64",
        normal(shape, shape, shape),
        attend,
        [attend_by_products],
        [lambda *xs: functional.scaled_dot_product_attention(*(x[None] for x in xs))[0]],
        has_gradient=True,
    )


@ovl.operator
def log_partition(scores, transitions, lengths):
    batch, _, tags = scores.shape
    b = ovl.position_in(batch)
    y = ovl.output(batch, scores.dtype)
    alpha, following = ovl.zeros(tags, scores.dtype), ovl.zeros(tags, scores.dtype)
    for j in range(tags):
        alpha[j] = scores[b, 0, j]
    for t in range(1, lengths[b]):
        top = max(alpha[i] for i in range(tags))
        for j in range(tags):
            total = sum(math.exp(alpha[i] - top + transitions[i, j]) for i in range(tags))
            following[j] = top + math.log(total) + scores[b, t, j]
        for j in range(tags):
            alpha[j] = following[j]
    top = max(alpha[j] for j in range(tags))
    y[b] = top + math.log(sum(math.exp(alpha[j] - top) for j in range(tags)))
    return y


def partition_by_scan(scores, transitions, lengths):
    def step(alpha, item):
        t, score = item
        following = tf.reduce_logsumexp(alpha[:, :, None] + transitions, 1) + score
        return tf.where((t < lengths)[:, None], following, alpha)

    items = tf.range(1, scores.shape[1]), tf.transpose(scores, [1, 0, 2])[1:]
    return tf.reduce_logsumexp(tf.scan(step, items, scores[:, 0])[-1], 1)


def partition_in_torch(scores, transitions, lengths):
    alpha, *others = scores.unbind(1)
    for t, score in enumerate(others, 1):
        following = (alpha[:, :, None] + transitions).logsumexp(1) + score
        alpha = torch.where((t < lengths)[:, None], following, alpha)
    return alpha.logsumexp(1)


def crf(shrink: int) -> Workload:
    batch = max(64 // shrink, 2)
    return Workload(
        f"the partition function of a CRF, {batch} sequences of up to 100, with 32 tags",
        [*normal((batch, 100, 32), (32, 32)), random().integers(50, 101, batch, np.int32)],
        log_partition,
        [partition_by_scan],
        [partition_in_torch],
        has_gradient=True,
    )


@ovl.operator
def gated_linear_attention(q, k, v, decay):
    heads, steps, width = q.shape
    h = ovl.position_in(heads)
    y, state = ovl.output_like(v), ovl.zeros([width, width], q.dtype)
    for t in range(steps):
        for i in range(width):
            for j in range(width):
                state[i, j] = state[i, j] * decay[h, t, i] + k[h, t, i] * v[h, t, j]
        for j in range(width):
            y[h, t, j] = sum(q[h, t, i] * state[i, j] for i in range(width))
    return y


def linear_attention_by_scan(q, k, v, decay):
    def step(carried, item):
        q, k, v, decay = item
        state = carried[0] * decay[:, :, None] + k[:, :, None] * v[:, None]
        return state, tf.reduce_sum(q[:, :, None] * state, 1)

    heads, _, width = q.shape
    items = tuple(tf.transpose(x, [1, 0, 2]) for x in (q, k, v, decay))
    start = tf.zeros([heads, width, width]), tf.zeros([heads, width])
    return tf.transpose(tf.scan(step, items, start)[1], [1, 0, 2])


def linear_attention_in_torch(*inputs):
    state, outputs = 0, []
    for q, k, v, decay in zip(*(x.unbind(1) for x in inputs), strict=True):
        state = state * decay[:, :, None] + k[:, :, None] * v[:, None]
        outputs.append((q[:, None] @ state)[:, 0])
    return torch.stack(outputs, 1)


def linear_attention(shrink: int) -> Workload:
    shape = max(32 // shrink, 1), 256, 32
    return Workload(
        f"gated linear attention, {shape[0]} heads of 256 steps with a 32 x 32 state",
        [*normal(shape, shape, shape, scale=0.3), random().uniform(0.8, 1, shape).astype("f4")],
        gated_linear_attention,
        [linear_attention_by_scan],
        [linear_attention_in_torch],
        has_gradient=True,
    )


ALL = attention, crf, linear_attention
