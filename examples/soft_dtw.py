"""Soft dynamic time warping (Cuturi and Blondel, 2017): a loss that TensorFlow lacks.

It is a dynamic program over a table. Stock TensorFlow has to sweep the table's diagonals in a graph
loop. Here it is two nested loops, and the gradient is derived from them.
"""

import math
import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import ovl_tf as ovl

FAR = 1e9  # the cost of a cell outside the table


@ovl.operator()
def soft_dtw(cost: Any, gamma: float = 1.0) -> Any:
    """`cost[b, i, j]` is the price of matching step i of one sequence with step j of the other."""
    batch, n, m = cost.shape
    b = ovl.position_in(batch)
    row = ovl.zeros(m + 1, cost.dtype)  # of the table; it is overwritten for each i
    for j in range(m):
        row[j + 1] = FAR
    for i in range(n):
        diagonal, row[0] = row[0], FAR
        for j in range(m):
            options = diagonal, row[j], row[j + 1]
            least = ovl.stop_gradient(min(options))
            total = sum(math.exp((least - option) / gamma) for option in options)
            diagonal = row[j + 1]
            row[j + 1] = cost[b, i, j] + least - gamma * math.log(total)
    loss = ovl.output(batch, cost.dtype)
    loss[b] = row[m]
    return loss


def stock_soft_dtw(cost: tf.Tensor, gamma: float = 1.0) -> tf.Tensor:
    batch, n, m = cost.shape
    # diagonals[k, b, i] is cost[b, i, k - i]
    padded = tf.pad(cost, [[0, 0], [0, 0], [0, n]], constant_values=FAR)
    skewed = tf.reshape(tf.reshape(padded, [batch, -1])[:, : n * (n + m - 1)], [batch, n, -1])
    edge = tf.fill([batch, 1], tf.constant(FAR, cost.dtype))

    def step(last_two: Any, diagonal: tf.Tensor) -> Any:
        older, old = last_two
        options = tf.stack([older[:, :-1], old[:, :-1], old[:, 1:]])
        least = -gamma * tf.reduce_logsumexp(-options / gamma, axis=0)
        return old, tf.concat([edge, diagonal + least], axis=1)

    outside = tf.tile(edge, [1, n])
    start = tf.concat([0 * edge, outside], axis=1), tf.concat([edge, outside], axis=1)
    return tf.foldl(step, tf.transpose(skewed, [2, 0, 1]), start)[1][:, -1]


def with_gradient(loss: Callable[..., Any], cost: tf.Tensor, **options: Any) -> Callable[[], Any]:
    @tf.function(**options)
    def run(cost: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(cost)
            values = tf.convert_to_tensor(loss(cost))
        return values, tape.gradient(values, cost)

    return lambda: run(cost)


def main(shape: tuple[int, ...] = (33, 101, 97)) -> None:
    cost = tf.random.stateless_uniform(shape, seed=[0, 0])
    ovl.check_gradient(soft_dtw, cost[:2, :5, :4], gamma=0.5)
    ours, stock = with_gradient(soft_dtw, cost), with_gradient(stock_soft_dtw, cost)
    for found, expected in zip(ours(), stock(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    print(f"Losses and gradients match stock TensorFlow on {shape} costs.")
    for name, run in (("ovl_tf", ours), ("stock TensorFlow", stock)):
        print(f"{name}: {min(timeit.repeat(run, number=1, repeat=5)) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
