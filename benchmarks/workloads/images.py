"""Convolutions and other windows over images."""

import numba
import numpy as np
import tensorflow as tf
import torch
from torch.nn import functional

import ovl_tf as ovl
from benchmarks.workloads.workload import Workload, allocating, normal, parallel


@ovl.operator
def convolve(x, w):
    batch, height, width, channels = x.shape
    b, i, j, f = ovl.position_in([batch, height, width, w.shape[3]])
    y = ovl.output([batch, height, width, w.shape[3]], x.dtype)
    total = 0
    for di in range(w.shape[0]):
        for dj in range(w.shape[1]):
            row, column = i + di - w.shape[0] // 2, j + dj - w.shape[1] // 2
            if 0 <= row < height and 0 <= column < width:
                for c in range(channels):
                    total += x[b, row, column, c] * w[di, dj, c, f]
    y[b, i, j, f] = total
    return y


def convolve_in_torch(x, w):
    y = functional.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1)
    return y.permute(0, 2, 3, 1)


def conv2d(shrink: int) -> Workload:
    batch = max(16 // shrink, 1)
    return Workload(
        f"a 3 x 3 convolution of {batch} x 32 x 32 x 32 to 64 channels",
        normal((batch, 32, 32, 32), (3, 3, 32, 64), scale=0.3),
        convolve,
        [lambda x, w: tf.nn.conv2d(x, w, 1, "SAME")],
        [convolve_in_torch],
        has_gradient=True,
    )


@ovl.operator
def median_filter(x):
    i, j = ovl.position_in([x.shape[0] - 2, x.shape[1] - 2])
    y = ovl.output([x.shape[0] - 2, x.shape[1] - 2], x.dtype)
    window = ovl.zeros(9, x.dtype)
    for k in range(9):
        window[k] = x[i + k // 3, j + k % 3]
    for k in range(1, 9):
        place = k
        while place > 0 and window[place - 1] > window[place]:
            window[place - 1], window[place] = window[place], window[place - 1]
            place -= 1
    y[i, j] = window[4]
    return y


def median_by_network(x, least=tf.minimum, most=tf.maximum):
    """Of the medians of the columns, the largest of their least and the least of their largest."""

    def middle(a, b, c):
        return most(least(a, b), least(most(a, b), c))

    def across(pick, t):
        return pick(t[:, :-2], t[:, 1:-1], t[:, 2:])

    a, b, c = x[:-2], x[1:-1], x[2:]
    low = across(lambda a, b, c: most(most(a, b), c), least(least(a, b), c))
    high = across(lambda a, b, c: least(least(a, b), c), most(most(a, b), c))
    return middle(low, across(middle, middle(a, b, c)), high)


@parallel
def median_in_numba(x, y):
    for i in numba.prange(y.shape[0]):
        window = np.empty(9, x.dtype)
        for j in range(y.shape[1]):
            for k in range(9):
                place, value = k, x[i + k // 3, j + k % 3]
                while place > 0 and window[place - 1] > value:
                    window[place] = window[place - 1]
                    place -= 1
                window[place] = value
            y[i, j] = window[4]


def median(shrink: int) -> Workload:
    (x,) = normal((2000 // shrink, 2000))
    return Workload(
        f"a 3 x 3 median filter by insertion sort, on {len(x)} x 2000",
        [x],
        median_filter,
        [median_by_network],
        [lambda x: median_by_network(x, torch.minimum, torch.maximum)],
        allocating(median_in_numba, ((len(x) - 2, 1998), x.dtype)),
    )


@ovl.operator
def pixel_shuffle(x):
    batch, channels, height, width = x.shape
    shape = [batch, channels // 4, 2 * height, 2 * width]
    b, c, i, j = ovl.position_in(shape)
    y = ovl.output(shape, x.dtype)
    value = x[b, 4 * c + 2 * (i % 2) + j % 2, i // 2, j // 2]
    y[b, c, i, j] = value if value > 0 else 0.2 * value
    return y


def shuffle_by_transpose(x):
    batch, channels, height, width = x.shape
    blocks = tf.reshape(x, [batch, channels // 4, 2, 2, height, width])
    pixels = tf.transpose(blocks, [0, 1, 4, 2, 5, 3])
    return tf.nn.leaky_relu(tf.reshape(pixels, [batch, channels // 4, 2 * height, 2 * width]))


def shuffle(shrink: int) -> Workload:
    batch = max(8 // shrink, 1)
    return Workload(
        f"a pixel shuffle with a leaky ReLU, of {batch} x 64 x 96 x 96",
        normal((batch, 64, 96, 96)),
        pixel_shuffle,
        [shuffle_by_transpose],
        [lambda x: functional.leaky_relu_(functional.pixel_shuffle(x, 2), 0.2)],
    )


@ovl.operator
def downsample(x, w, bias):
    batch, channels, length = x.shape
    shape = [batch, w.shape[0], length // 2]
    b, f, t = ovl.position_in(shape)
    y = ovl.output(shape, x.dtype)
    total = bias[f]
    for c in range(channels):
        for k in range(w.shape[2]):
            source = 2 * t + k - 1
            if 0 <= source < length:
                total += x[b, c, source] * w[f, c, k]
    y[b, f, t] = total * ovl.sigmoid(total)
    return y


def downsample_channels_last(x, w, bias):
    padded = tf.pad(tf.transpose(x, [0, 2, 1]), [[0, 0], [1, 0], [0, 0]])
    y = tf.nn.conv1d(padded, tf.transpose(w), 2, "VALID") + bias
    return tf.transpose(tf.nn.silu(y), [0, 2, 1])


def conv1d(shrink: int) -> Workload:
    batch = max(4 // shrink, 1)
    return Workload(
        f"a convolution with stride 2 and SiLU, of {batch} x 128 x 2000 to 192 channels",
        normal((batch, 128, 2000), (192, 128, 3), (192,), scale=0.2),
        downsample,
        [downsample_channels_last],
        [lambda x, w, bias: functional.silu(functional.conv1d(x, w, bias, 2, 1))],
        has_gradient=True,
    )


@ovl.operator
def convolve_each_channel(x, w):
    b, i, j, c = ovl.position_in(x.shape)
    y, total = ovl.output_like(x), 0
    for di in range(w.shape[0]):
        for dj in range(w.shape[1]):
            row, column = i + di - w.shape[0] // 2, j + dj - w.shape[1] // 2
            if 0 <= row < x.shape[1] and 0 <= column < x.shape[2]:
                total += x[b, row, column, c] * w[di, dj, c]
    y[b, i, j, c] = total
    return y


def depthwise_in_torch(x, w):
    weights = w.permute(2, 0, 1)[:, None]
    y = functional.conv2d(x.permute(0, 3, 1, 2), weights, padding=3, groups=len(weights))
    return y.permute(0, 2, 3, 1)


def depthwise(shrink: int) -> Workload:
    batch = max(8 // shrink, 1)
    return Workload(
        f"a 7 x 7 depthwise convolution of {batch} x 28 x 28 x 192",
        normal((batch, 28, 28, 192), (7, 7, 192), scale=0.3),
        convolve_each_channel,
        [lambda x, w: tf.nn.depthwise_conv2d(x, w[..., None], [1] * 4, "SAME")],
        [depthwise_in_torch],
        has_gradient=True,
    )


ALL = conv2d, median, shuffle, conv1d, depthwise
