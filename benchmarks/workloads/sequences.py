"""Attention, dynamic programmes and scans."""

import functools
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


@ovl.operator
def attend_to_the_past(q, k, v):
    heads, length, width = q.shape
    h, i = ovl.position_in([heads, length])
    y, scores = ovl.output_like(q), ovl.zeros(length, q.dtype)
    top = -math.inf
    for j in range(i + 1):
        scores[j] = sum(q[h, i, d] * k[h, j, d] for d in range(width)) / math.sqrt(width)
        top = max(top, scores[j])
    total = 0
    for j in range(i + 1):
        scores[j] = math.exp(scores[j] - top)
        total += scores[j]
    for d in range(width):
        y[h, i, d] = sum(scores[j] * v[h, j, d] for j in range(i + 1)) / total
    return y


def attend_with_a_mask(q, k, v):
    mask = np.triu(np.full([q.shape[1]] * 2, -1e30, np.float32), 1)
    return tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / math.sqrt(q.shape[2]) + mask) @ v


def causal_in_torch(*inputs):
    return functional.scaled_dot_product_attention(*(x[None] for x in inputs), is_causal=True)[0]


def causal_attention(shrink: int) -> Workload:
    shape = max(24 // shrink, 1), 200, 48
    return Workload(
        f"causal attention in three passes, {shape[0]} heads of 200 x 48",
        normal(shape, shape, shape),
        attend_to_the_past,
        [attend_with_a_mask],
        [causal_in_torch],
        has_gradient=True,
    )


@ovl.operator
def selective_scan(x, delta, a, b, c):
    batch, steps, channels = x.shape
    row, d = ovl.position_in([batch, channels])
    y, state = ovl.output_like(x), ovl.zeros(a.shape[1], x.dtype)
    for t in range(steps):
        total = 0
        for n in range(a.shape[1]):
            fade = math.exp(delta[row, t, d] * a[d, n])
            state[n] = fade * state[n] + delta[row, t, d] * b[row, t, n] * x[row, t, d]
            total += c[row, t, n] * state[n]
        y[row, t, d] = total
    return y


def selective_by_scan(x, delta, a, b, c):
    def step(carried, item):
        x, delta, b, c = item
        state = tf.exp(delta[..., None] * a) * carried[0] + (delta * x)[..., None] * b[:, None]
        return state, tf.reduce_sum(c[:, None] * state, 2)

    items = tuple(tf.transpose(each, [1, 0, 2]) for each in (x, delta, b, c))
    start = tf.zeros([len(x), *a.shape]), tf.zeros([len(x), len(a)])
    return tf.transpose(tf.scan(step, items, start)[1], [1, 0, 2])


def selective_in_torch(xs, deltas, a, bs, cs):
    state, outputs = 0, []
    for x, delta, b, c in zip(*(each.unbind(1) for each in (xs, deltas, bs, cs)), strict=True):
        state = (delta[..., None] * a).exp() * state + (delta * x)[..., None] * b[:, None]
        outputs.append((state @ c[..., None])[..., 0])
    return torch.stack(outputs, 1)


def mamba(shrink: int) -> Workload:
    shape = max(4 // shrink, 1), 256, 256
    x, delta, a, b, c = normal(shape, shape, (256, 16), (*shape[:2], 16), (*shape[:2], 16))
    return Workload(
        f"a selective scan, {shape[0]} x 256 steps of 256 channels with 16 states",
        [x, abs(delta) / 10, -abs(a), b, c],
        selective_scan,
        [selective_by_scan],
        [selective_in_torch],
        has_gradient=True,
    )


def log_add(a, b):
    top = max(a, b)
    return top + math.log(math.exp(a - top) + math.exp(b - top))


@ovl.operator
def ctc_loss(logits, labels, lengths):
    batch, _, classes = logits.shape
    b, places = ovl.position_in(batch), 2 * labels.shape[1] + 1
    y, alpha = ovl.output(batch, logits.dtype), ovl.zeros(places, logits.dtype)
    for s in range(1, places):
        alpha[s] = -1e30
    for t in range(lengths[b]):
        top = max(logits[b, t, c] for c in range(classes))
        scale = top + math.log(sum(math.exp(logits[b, t, c] - top) for c in range(classes)))
        for s in reversed(range(places)):
            label = labels[b, s // 2] if s % 2 == 1 else 0
            total = alpha[s]
            if s >= 1:
                total = log_add(total, alpha[s - 1])
            if s >= 3 and s % 2 == 1 and label != labels[b, s // 2 - 1]:
                total = log_add(total, alpha[s - 2])
            alpha[s] = total + logits[b, t, label] - scale
    y[b] = -log_add(alpha[places - 1], alpha[places - 2])
    return y


def ctc_in_tensorflow(logits, labels, lengths, is_sparse=False):
    counts = tf.fill([len(labels)], labels.shape[1])
    labels = tf.sparse.from_dense(labels) if is_sparse else labels
    return tf.nn.ctc_loss(labels, logits, counts, lengths, logits_time_major=False, blank_index=0)


def ctc_in_torch(logits, labels, lengths):
    scores, counts = logits.log_softmax(2).transpose(0, 1), [labels.shape[1]] * len(labels)
    return functional.ctc_loss(scores, labels, lengths, torch.tensor(counts), reduction="none")


def ctc(shrink: int) -> Workload:
    batch, rng = max(128 // shrink, 2), random()
    labels, lengths = rng.integers(1, 30, (batch, 12), np.int32), rng.integers(30, 51, batch, "i4")
    return Workload(
        f"the CTC loss of {batch} sequences of up to 50, with 12 labels among 30",
        [*normal((batch, 50, 30)), labels, lengths],
        ctc_loss,
        [ctc_in_tensorflow, functools.partial(ctc_in_tensorflow, is_sparse=True)],
        [ctc_in_torch],
        has_gradient=True,
    )


ALL = attention, crf, linear_attention, causal_attention, mamba, ctc
