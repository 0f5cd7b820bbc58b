"""Samples images at real-valued points, as spatial transformers and optical flow do.

TensorFlow has no op for this. The stock version makes four gathered copies of the result, and four
scatters in its gradient. The operator reads the four corners in place; its gradient is derived.
"""

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import ovl_tf as ovl


def between(coordinate: Any, size: Any) -> tuple[Any, Any]:
    """The pixel before a coordinate, and the share of the one after. Edges extend outwards."""
    inside = min(max(coordinate, 0), size - 1)
    before = min(int(inside), size - 2)
    return before, inside - before


@ovl.operator()
def sample(images: Any, points: Any) -> Any:
    """`images` is [batch, height, width, channels], and `points` is [batch, count, (y, x)]."""
    batch, height, width, channels = images.shape
    b, point = ovl.position_in([batch, points.shape[1]])
    top, down = between(points[b, point, 0], height)
    left, across = between(points[b, point, 1], width)
    values = ovl.output([batch, points.shape[1], channels], images.dtype)
    for c in range(channels):
        upper, lower = (
            images[b, y, left, c] * (1 - across) + images[b, y, left + 1, c] * across
            for y in (top, top + 1)
        )
        values[b, point, c] = upper * (1 - down) + lower * down
    return values


def stock_sample(images: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    batch, height, width, channels = images.shape
    last = tf.constant([height - 1, width - 1], points.dtype)
    inside = tf.minimum(tf.maximum(points, 0), last)
    before = tf.minimum(tf.floor(inside), last - 1)
    down, across = tf.split(inside - before, 2, axis=-1)
    top, left = tf.unstack(tf.cast(before, tf.int32), axis=-1)
    corner = (tf.range(batch)[:, None] * height + top) * width + left
    pixels = tf.reshape(images, [-1, channels])
    upper, lower = (
        tf.gather(pixels, start) * (1 - across) + tf.gather(pixels, start + 1) * across
        for start in (corner, corner + width)
    )
    return upper * (1 - down) + lower * down


def with_gradients(f: Callable[..., Any], *inputs: tf.Tensor, **options: Any) -> Callable[[], Any]:
    @tf.function(**options)
    def run(*inputs: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            values = tf.convert_to_tensor(f(*inputs))
        return values, *tape.gradient(values, inputs, output_gradients=values)

    return lambda: run(*inputs)


def random_inputs(shape: tuple[int, ...]) -> tuple[tf.Tensor, tf.Tensor]:
    batch, height, width, _ = shape
    points = tf.random.stateless_uniform([batch, height * width, 2], [0, 1], -0.1, 1.1)
    return tf.random.stateless_normal(shape, [0, 0]), points * [height, width]


def main(shape: tuple[int, ...] = (8, 63, 65, 31)) -> None:
    ovl.check_gradient(sample, *random_inputs((2, 3, 4, 2)))
    inputs = random_inputs(shape)
    ours, stock = with_gradients(sample, *inputs), with_gradients(stock_sample, *inputs)
    for found, expected in zip(ours(), stock(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    print(f"Samples and gradients match stock TensorFlow on {shape} images.")
    for name, run in (("ovl_tf", ours), ("stock TensorFlow", stock)):
        print(f"{name}: {min(timeit.repeat(run, number=1, repeat=5)) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
