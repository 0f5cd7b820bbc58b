"""What `stdops` compares. Each family takes `n`, and its largest tensors hold about n x n."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import ovl_tf as ovl
from benchmarks import stock
from ovl_tf import stdops as ops

Shape = tuple[int, ...]


class Row(NamedTuple):
    operator: Callable[..., Any]
    stock: Callable[..., Any]
    inputs: Callable[[], list[Any]]  # made only when the row runs
    csr_columns: int | None = None  # if set, the first three inputs are one sparse matrix


@functools.cache
def _pool(seed: int, size: int) -> tf.Tensor:
    return tf.random.stateless_normal([size], seed=[0, seed])


def normal(shape: Shape, seed: int = 0) -> tf.Tensor:
    """A view of numbers that the rows share, since drawing them takes longer than most rows."""
    size = math.prod(shape)
    return tf.reshape(_pool(seed, 1 << (size - 1).bit_length())[:size], shape)


def row(
    operator: Callable[..., Any],
    peer: Callable[..., Any],
    *inputs: Shape | Callable[[], Any],
    **constants: Any,
) -> Row:
    """An input is the shape of normal numbers, or makes itself. `constants` go to the operator."""
    return Row(
        functools.partial(operator, **constants),
        peer,
        lambda: [tf.constant(x()) if callable(x) else normal(x, k) for k, x in enumerate(inputs)],
    )


def positive(shape: Shape) -> Callable[[], Any]:
    return lambda: abs(normal(shape, 1)) + 0.5


def elementwise(n: int) -> dict[str, Row]:
    x = n, n
    return {
        "add": row(ops.add, tf.add, x, x),
        "mul_by_row": row(ops.mul, tf.multiply, x, (1, n)),
        "sub_column": row(ops.sub, tf.subtract, x, (n, 1)),
        "maximum_outer": row(ops.maximum, tf.maximum, (n, 1), (1, n)),
        "less": row(ops.less, tf.less, x, x),
        "where": row(ops.where, tf.where, lambda: normal(x) > 0, x, x),
        "sigmoid": row(ops.sigmoid, tf.sigmoid, x),
        "log": row(ops.log, tf.math.log, positive(x)),
        "cast": row(ops.cast, lambda x: tf.cast(x, tf.int32), x, dtype=ovl.int32),
        "clip": row(ops.clip, lambda x: tf.clip_by_value(x, -1, 1), x, a_min=-1, a_max=1),
    }


def reductions(n: int) -> dict[str, Row]:
    return {
        f"{name}_{place}": row(
            getattr(ops, name), functools.partial(getattr(tf, name), axis=axis), (n, n), axis=axis
        )
        for name, places in (
            ("reduce_sum", {"all": None, "first": 0, "last": 1}),
            ("reduce_max", {"all": None, "first": 0, "last": 1}),
            ("reduce_mean", {"first": 0}),
            ("reduce_min", {"last": 1}),
        )
        for place, axis in places.items()
    }


def scans(n: int) -> dict[str, Row]:
    def near_one() -> Any:
        return 1 + normal((n, n)) / 100

    return {
        "cumsum_first": row(ops.cumsum, lambda x: tf.cumsum(x, 0), (n, n), axis=0),
        "cumsum_last": row(ops.cumsum, lambda x: tf.cumsum(x, 1), (n, n), axis=1),
        "cumprod_first": row(ops.cumprod, lambda x: tf.math.cumprod(x, 0), near_one, axis=0),
        "cumprod_last": row(ops.cumprod, lambda x: tf.math.cumprod(x, 1), near_one, axis=1),
    }


def transposes(n: int) -> dict[str, Row]:
    def permuted(shape: Shape, *axes: int) -> Row:
        return row(ops.transpose, lambda x: tf.transpose(x, axes), shape, axes=axes)

    power = 1 << n.bit_length()  # such rows compete for the same lines of the cache
    return {
        "transpose": permuted((n, n), 1, 0),
        "transpose_power_of_2": permuted((power, power), 1, 0),
        "transpose_channels": permuted((n // 40, 50, 50, n // 62), 0, 3, 1, 2),
        "transpose_heads": permuted((n // 40, n // 16, 10, 64), 0, 2, 1, 3),
        "transpose_reversed": permuted((n // 16, 256, n // 16), 2, 1, 0),
        "batch_transpose": row(
            ops.batch_transpose, tf.linalg.matrix_transpose, (n // 10, 200, 200)
        ),
    }


def reshapes(n: int) -> dict[str, Row]:
    x = n, n // 10, 10
    return {
        "reshape": row(ops.reshape, lambda x: tf.reshape(x, [-1, 10]), x, shape=(-3, 0)),
        "flatten": row(ops.flatten, lambda x: tf.reshape(x, [n, -1]), x),
        "expand_dims": row(ops.expand_dims, lambda x: tf.expand_dims(x, 1), x, axis=1),
        "resize": row(ops.resize, lambda x: tf.reshape(x, [-1, 100]), x, size=100),
    }


def slices(n: int) -> dict[str, Row]:
    x, half, box = (n, n), (n, n // 2), {"begin": (10, 10), "end": (n - 10, n - 10)}
    return {
        "slice": row(ops.slice, lambda x: x[10:-10, 10:-10], x, **box),
        # For this one TensorFlow gives a view, and copies nothing.
        "slice_axis_first": row(ops.slice_axis, lambda x: x[10:], x, axis=0, begin=10, end=n),
        "slice_axis_last": row(ops.slice_axis, lambda x: x[:, 10:], x, axis=1, begin=10, end=n),
        "slice_assign": row(
            ops.slice_assign, functools.partial(stock.slice_assign, **box), x, (n - 20,) * 2, **box
        ),
        "slice_assign_scalar": row(
            ops.slice_assign_scalar, lambda x: stock.slice_assign(x, 2.0, **box), x, scalar=2, **box
        ),
        "split": row(ops.split, lambda x: tf.split(x, 4, 1), x, split_dim=1, num_split=4),
        "concat_first": row(ops.concat, lambda *x: tf.concat(x, 0), half, half, concat_dim=0),
        "concat_last": row(
            ops.concat, lambda *x: tf.concat(x, 1), (n, n // 4), (n, 3 * n // 4), concat_dim=1
        ),
        "repeat_first": row(ops.repeat, lambda x: tf.repeat(x, 2, 0), half, repeats=2, axis=0),
        "repeat_last": row(ops.repeat, lambda x: tf.repeat(x, 2, 1), half, repeats=2, axis=1),
        "tile": row(ops.tile, lambda x: tf.tile(x, [2, 2]), (n // 2, n // 2), reps=(2, 2)),
        "reverse_first": row(ops.reverse, lambda x: tf.reverse(x, [0]), x, axis=0),
        "reverse_last": row(ops.reverse, lambda x: tf.reverse(x, [1]), x, axis=1),
    }


def layers(n: int) -> dict[str, Row]:
    x, column, images = (n, n), (n, 1), (n // 40, 64, 50, 50)

    def boxes() -> Any:
        bounds = np.random.default_rng(0).integers(1, 51, (images[0], 3, 2), np.int32)
        return np.sort(bounds).reshape(-1, 6)

    def ids() -> Any:
        return np.random.default_rng(0).integers(0, 3, n, np.int32)

    return {
        "row_power": row(ops.row_power, lambda p, x: x**p, column, positive(x)),
        "interpolate": row(ops.interpolate, lambda w, x, y: y + w * (x - y), column, x, x),
        "slope_intercept": row(ops.slope_intercept, lambda x: 2 * x + 3, x, slope=2, intercept=3),
        "scale_sub_region": row(
            ops.scale_sub_region, lambda *x: stock.scale_sub_region(*x, 2), images, boxes, value=2
        ),
        "multiplex": row(ops.multiplex, stock.multiplex, ids, x, x, x),
        "cos_sim_vec_mat": row(ops.cos_sim_vec_mat, stock.cos_sim_vec_mat, (n, n // 20), x),
        "maxout": row(ops.maxout, lambda x: stock.maxout(x, 4), images, groups=4),
        "bias_add_last": row(ops.bias_add, tf.nn.bias_add, x, (n,)),
        "bias_add_channels": row(ops.bias_add, lambda x, b: x + b[:, None, None], images, (64,)),
    }


def sequences(n: int) -> dict[str, Row]:
    count, steps, width = n // 2, 60, n // 20
    lengths = np.random.default_rng(0).integers(20, steps + 1, count)
    packed = int(lengths.sum()), width

    def starts() -> Any:
        return np.cumsum([0, *lengths], dtype=np.int32)

    to_batch = functools.partial(stock.sequence_to_batch, steps=steps)
    return {
        "sequence_expand": row(
            ops.sequence_expand, stock.sequence_expand, (count, width), starts, packed
        ),
        "sequence_to_batch": row(ops.sequence_to_batch, to_batch, packed, starts, steps=steps),
        "batch_to_sequence": row(
            ops.batch_to_sequence, stock.batch_to_sequence, (count, steps, width), starts, packed
        ),
    }


def sparse(n: int) -> dict[str, Row]:
    def csr_row(name: str, side: int, per_row: int, *dense: Shape, **constants: Any) -> Row:
        """A square matrix, with one entry in each of `per_row` equal parts of every row."""

        def inputs() -> list[Any]:
            part = side // per_row
            offsets = np.random.default_rng(0).integers(0, part, (side, per_row), np.int32)
            indices = (offsets + part * np.arange(per_row, dtype=np.int32)).ravel()
            indptr = tf.range(side + 1) * per_row
            return [indptr, tf.constant(indices), *map(normal, [indices.shape, *dense], [1, 0])]

        operator = functools.partial(getattr(ops, name), **constants)
        return Row(operator, getattr(stock, name), inputs, csr_columns=side)

    nodes, documents = n * n // 64, 10 * n
    return {
        "csr_matmul": csr_row("csr_matmul", nodes, 8, (nodes, 64)),
        "csr_to_dense": csr_row("csr_to_dense", n, n // 100, columns=n),
        "csr_transpose": csr_row("csr_transpose", documents, n // 20, columns=documents),
    }


def products(n: int) -> dict[str, Row]:
    def product(shape: Shape, turned: str = "") -> Row:
        flags = {"transpose_a": "a" in turned, "transpose_b": "b" in turned}
        operator = ops.dot if len(shape) == 2 else ops.batch_dot
        return row(operator, functools.partial(tf.matmul, **flags), shape, shape, **flags)

    large, batched = (n // 4, n // 4), (n // 40, 128, 128)
    return {
        "dot_64": product((64, 64)),
        "dot_128": product((128, 128)),
        "dot_256": product((256, 256)),
        "dot_512": product((512, 512)),
        "dot_2048": product((n * 512 // 1000,) * 2),
        "dot_large": product(large),
        "dot_large_ta": product(large, "a"),
        "dot_large_tb": product(large, "b"),
        "dot_large_ta_tb": product(large, "ab"),
        "dot_vector": row(ops.dot, tf.linalg.matvec, (n, n), (n,)),
        "batch_dot_16": product((4 * n, 16, 16)),
        "batch_dot_128": product(batched),
        "batch_dot_128_ta": product(batched, "a"),
        "batch_dot_128_tb": product(batched, "b"),
    }


def cells(n: int) -> dict[str, Row]:
    child = n, n // 5
    return {
        "tree_lstm": row(ops.tree_lstm, stock.tree_lstm, child, child, (n, n)),
        "interleaved_lstm": row(ops.interleaved_lstm, stock.interleaved_lstm, (n, n // 4), (n, n)),
    }


MEMORY_BOUND = (
    elementwise,
    reductions,
    scans,
    transposes,
    reshapes,
    slices,
    layers,
    sequences,
    sparse,
)
