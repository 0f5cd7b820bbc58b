"""Every standard operator, with inputs of any size and NumPy's answer.

It imports neither TensorFlow nor SciPy, which a GPU test machine may lack.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from support.differentiable import gradient_graph, graph_of
from support.programs import Case

import ovl_tf as ovl
from ovl_tf import stdops
from ovl_tf.dispatch.pairing import Placeholder

WIDTH = 19  # two whole vectors of float32, and part of one
_rng = np.random.default_rng()


def normal(*shape):
    return _rng.normal(size=shape)


def positive(*shape):
    return _rng.uniform(0.6, 1.4, shape)


def below(limit, *shape):
    return _rng.integers(0, limit, shape, np.int32)


def starts_of(count):
    """Sequences of 2, 0, 4, 1, 2, 0, ... rows."""
    return np.int32([0, *np.cumsum(np.resize([2, 0, 4, 1], count))])


def rows_of(count):
    return starts_of(count)[-1]


def sparse(rows, columns):
    """The columns come in any order, and some repeat."""
    return starts_of(rows), below(columns, rows_of(rows)), normal(rows_of(rows))


def as_tuple(results):
    return tuple(results) if isinstance(results, (tuple, list)) else (results,)


def floats_as(dtype, arrays):
    arrays = map(np.asarray, arrays)
    return tuple(array.astype(dtype) if array.dtype.kind == "f" else array for array in arrays)


@dataclass
class Entry:
    name: str
    operators: list
    apply: Callable
    make: Callable  # of a batch size and a width: the inputs
    reference: Callable

    def inputs(self, batch, width=WIDTH, dtype=np.float32):
        _rng.bit_generator.state = np.random.default_rng([batch, width]).bit_generator.state
        return floats_as(dtype, self.make(batch, width))

    def expected(self, *inputs):
        return as_tuple(self.reference(*floats_as(np.float64, inputs)))

    def case(self, batch, width=WIDTH, dtype=np.float32):
        def expected(*inputs):
            return floats_as(dtype, self.expected(*inputs))

        return Case(self.apply, self.inputs(batch, width, dtype), expected, False, self.name)

    @functools.cached_property
    def shapes(self):
        """Those of the inputs, with None for each size that changes with the batch."""
        return [
            tuple(n if n == m else None for n, m in zip(few.shape, many.shape, strict=True))
            for few, many in zip(self.inputs(0), self.inputs(5), strict=True)
        ]

    def with_unknown_batch(self, inputs):
        pairs = zip(inputs, self.shapes, strict=True)
        return self.apply(*(Placeholder(x, ovl.DType(x.dtype), shape, True) for x, shape in pairs))

    def graphs(self, inputs):
        """The operator and its gradient, for an unknown batch. Both take the inputs in order."""
        forward, arrays = graph_of(self.with_unknown_batch(inputs))
        return forward, gradient_graph(
            forward, arrays, floats_as(np.float32, self.expected(*inputs))
        )

    def seeds(self, inputs):
        """A gradient for each output."""
        outputs = floats_as(np.float32, self.expected(*inputs))
        seeds = (normal(*y.shape) if y.dtype.kind == "f" else y for y in outputs)
        return floats_as(np.float32, seeds)

    def verify_gradients(self, inputs, seeds, gradients):
        """Against finite differences of the reference, along a random direction in each input."""
        inputs = floats_as(np.float64, inputs)
        for number, (x, gradient) in enumerate(zip(inputs, gradients, strict=True)):
            if x.dtype.kind != "f":
                continue
            direction = normal(*x.shape)
            after, before = (
                self.expected(*inputs[:number], x + step * direction, *inputs[number + 1 :])
                for step in (1e-7, -1e-7)
            )
            changes = zip(after, before, seeds, strict=True)
            slope = sum(np.sum((a - b) * s) for a, b, s in changes if s.dtype.kind == "f") / 2e-7
            assert gradient is None or gradient.shape == x.shape
            terms = direction * (0 if gradient is None else np.asarray(gradient))
            tolerance = 1e-5 * (1 + np.sum(np.abs(terms)))
            assert abs(np.sum(terms) - slope) <= tolerance, f"input {number}"


TABLE = []


def entry(title, make, reference, **constants):
    """`title` is the operator's name, and then anything that tells its entries apart."""
    operator = getattr(stdops, title.split()[0])
    apply = functools.partial(operator, **constants)
    TABLE.append(Entry(title.replace(" ", "-"), [operator], apply, make, reference))


def together(name, references, make):
    """Operators of the same inputs, which fuse and so take one build."""
    operators = [getattr(stdops, name) for name in references]

    def apply(*inputs):
        return [operator(*inputs) for operator in operators]

    def reference(*inputs):
        return [function(*inputs) for function in references.values()]

    TABLE.append(Entry(name, operators, apply, make, reference))


def matrix(n, d):
    return [normal(n, d)]


def cube(n, d):
    return [normal(n, 6, d)]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


# Elementwise operators, scans and reductions.

BINARY = {"sub": np.subtract, "mul": np.multiply, "div": np.divide}
BINARY |= {name: getattr(np, name) for name in "add mod minimum maximum power".split()}
BINARY |= {name: getattr(np, name) for name in "equal not_equal less less_equal".split()}
BINARY |= {"greater": np.greater, "greater_equal": np.greater_equal}
UNARY = {"neg": np.negative, "sigmoid": sigmoid}
UNARY |= {name: getattr(np, name) for name in "tanh sin cos tan exp log sqrt expm1 log1p".split()}

together("binary", BINARY, lambda n, d: [positive(n, d), positive(d)])
together("unary", UNARY, lambda n, d: [positive(n, d)])
entry("where", lambda n, d: [normal(n, d) > 0, normal(n, 1), normal(n, d)], np.where)
entry("cast", lambda n, d: [9 * normal(n, d)], lambda x: x.astype(np.int8), dtype=ovl.int8)
entry("clip", matrix, lambda x: np.clip(x, -0.5, 1), a_min=-0.5, a_max=1)
entry("split", cube, lambda x: np.split(x, 3, axis=1), split_dim=-2, num_split=3)
entry(
    "concat",
    lambda n, d: [normal(n, d), normal(n, 0), normal(n, 3)],
    lambda *xs: np.concatenate(xs, axis=1),
    concat_dim=-1,
)
entry(
    "accumulate",
    cube,
    lambda x: np.logaddexp.accumulate(x, axis=1),
    inner_fcn=lambda a, b: ovl.log(ovl.exp(a) + ovl.exp(b)),
    axis=1,
)
entry("cumsum", matrix, lambda x: np.cumsum(x, axis=-1), axis=-1)
entry("cumprod", lambda n, d: [positive(n, d) ** 0.1], lambda x: np.cumprod(x, axis=0), axis=0)
entry("reduce_sum all", lambda n, d: [positive(n, d)], np.sum)
entry(
    "reduce_sum outer",
    lambda n, d: [positive(n, 3, d)],
    lambda x: x.sum((0, 2), keepdims=True),
    axis=(0, -1),
    keepdims=True,
)
entry("reduce_mean", cube, lambda x: x.mean(1), axis=1)
entry("reduce_min", cube, lambda x: x.min(1, keepdims=True), axis=-2, keepdims=True)
entry("reduce_max", lambda n, d: [normal(n, d + 1)], lambda x: x.max(-1), axis=-1)


# Cells.


def lstm(concat, c):
    i, j, f, o = np.split(concat, 4, axis=1)
    new_c = c * sigmoid(f + 1) + sigmoid(i) * np.tanh(j)
    return new_c, np.tanh(new_c) * sigmoid(o)


def lstm_jvp(concat, c, d_concat, d_c):
    """A tiny imaginary step gives a derivative with no cancellation."""
    return [y.imag * 1e30 for y in lstm(concat + 1e-30j * d_concat, c + 1e-30j * d_c)]


def lstm_grad(concat, c, d_new_c, d_new_h):
    """Units are independent, so one tangent serves a whole block."""
    blocks = []
    for unit in np.eye(5):
        tangent = np.repeat(unit[:4], c.shape[1]), unit[4]
        d_c, d_h = lstm_jvp(concat, c, *tangent)
        blocks.append(d_c * d_new_c + d_h * d_new_h)
    return np.concatenate(blocks[:4], axis=1), blocks[4]


def interleaved_lstm(c_prev, x):
    a, i, f, o = (x[:, gate::4] for gate in range(4))
    c = np.tanh(a) * sigmoid(i) + sigmoid(f) * c_prev[: len(x)]
    return np.concatenate([c, c_prev[len(x) :]]), sigmoid(o) * np.tanh(c)


def tree_lstm(*inputs):
    *children, x = inputs
    a, i, o, *forget = np.split(x, 3 + len(children), axis=1)
    c = np.tanh(a) * sigmoid(i) + np.sum(sigmoid(np.array(forget)) * children, axis=0)
    return c, sigmoid(o) * np.tanh(c)


def gru(zx, zh, h):
    (xz, xr, xh), (hz, hr, hh) = np.split(zx, 3, axis=1), np.split(zh, 3, axis=1)
    z = sigmoid(xz + hz)
    return z * h + (1 - z) * np.tanh(xh + sigmoid(xr + hr) * hh)


def blocks(*counts, trailing=()):
    return lambda n, d: [normal(n, count * d, *trailing) for count in counts]


entry("lstm", blocks(4, 1), lstm, forget_bias=1.0)
entry("lstm_grad", blocks(4, 1, 1, 1), lstm_grad, forget_bias=1.0)
entry("lstm_jvp", blocks(4, 1, 4, 1), lstm_jvp, forget_bias=1.0)
entry("interleaved_lstm", lambda n, d: [normal(n, d), normal(n // 2, 4 * d)], interleaved_lstm)
entry("interleaved_lstm trailing", blocks(1, 4, trailing=[2]), interleaved_lstm)
entry("tree_lstm", blocks(1, 1, 5), tree_lstm)
entry("tree_lstm trailing", blocks(1, 1, 1, 6, trailing=[2]), tree_lstm)
entry("gru", blocks(3, 3, 1), gru)


# Shapes and products.


def assigned(x, index, value):
    x = x.copy()
    x[index] = value
    return x


entry("reshape", cube, lambda x: x.reshape(len(x), 2, 3 * x.shape[2]), shape=(0, 2, -1))
entry("flatten", cube, lambda x: x.reshape(len(x), 6 * x.shape[2]))
entry("expand_dims", matrix, lambda x: x[:, None], axis=-2)
entry("resize", cube, lambda x: x.reshape(x.size // 3, 3), size=3)
entry("transpose", matrix, np.transpose)
entry("transpose axes", cube, lambda x: x.transpose(2, 0, 1), axes=(-1, 0, 1))
entry("batch_transpose", cube, lambda x: x.swapaxes(1, 2))
entry("dot", lambda n, d: [normal(n, 7), normal(7, d)], np.dot)
entry(
    "dot transposed",
    lambda n, d: [normal(d, n), normal(2, 3, d)],
    lambda a, b: np.einsum("ki,jlk->ijl", a, b),
    transpose_a=True,
    transpose_b=True,
)
entry(
    "dot vectors", lambda n, d: [positive(n * d), positive(n * d)], lambda a, b: np.array([a @ b])
)
entry("batch_dot", lambda n, d: [normal(n, 2, 3), normal(n, 3, d)], np.matmul)
entry(
    "batch_dot transposed",
    lambda n, d: [normal(n, d, 2), normal(n, 3, d)],
    lambda a, b: np.einsum("nki,njk->nij", a, b),
    transpose_a=True,
    transpose_b=True,
)
entry("slice", cube, lambda x: x[:, 1:-2], begin=(None, 1), end=(None, -2))
entry("slice_axis", lambda n, d: [normal(n + 2, d)], lambda x: x[-2:], axis=0, begin=-2, end=None)
entry(
    "slice_assign",
    lambda n, d: [normal(n + 1, d + 5), normal(n, d)],
    lambda x, value: assigned(x, np.s_[1:, 2:-3], value),
    begin=(1, 2),
    end=(None, -3),
)
entry(
    "slice_assign_scalar",
    lambda n, d: [normal(n + 1, d + 5)],
    lambda x: assigned(x, np.s_[:-1, -4:], 2.5),
    scalar=2.5,
    begin=(0, -4),
    end=(-1, None),
)
entry("repeat flat", matrix, lambda x: np.repeat(x, 3), repeats=3)
entry("repeat axis", matrix, lambda x: np.repeat(x, 2, axis=0), repeats=2, axis=0)
entry("tile", matrix, lambda x: np.tile(x, (2, 3, 2)), reps=(2, 3, 2))
entry("reverse", cube, lambda x: np.flip(x, (0, 2)), axis=(0, -1))


# Layers, sequences and sparse matrices.


def with_boxes(n, d):
    shape = 2, 3, d + 1
    boxes = np.concatenate([np.sort(below(size, n, 2)) + 1 for size in shape], axis=1)
    return normal(n, *shape), boxes


def scale_sub_region(x, boxes):
    x = x.copy()
    for sample, (c0, c1, h0, h1, w0, w1) in zip(x, boxes, strict=True):
        sample[c0 - 1 : c1, h0 - 1 : h1, w0 - 1 : w1] *= -3
    return x


def cosines(v, m):
    m = m.reshape(len(m), 3, v.shape[1])
    norms = np.linalg.norm(v, axis=1, keepdims=True) * np.linalg.norm(m, axis=2)
    return 5 * np.einsum("bd,bkd->bk", v, m) / norms


def to_batch(x, starts, step=1):
    padded = np.zeros((len(starts) - 1, 5, *x.shape[1:]))
    for row, start, end in zip(padded, starts, starts[1:], strict=False):
        row[: end - start] = x[start:end][::step]
    return padded, np.arange(5) < np.diff(starts)[:, None]


def to_sequence(padded, starts, like, step=1):
    parts = (row[:length][::step] for row, length in zip(padded, np.diff(starts), strict=True))
    return np.concatenate([np.zeros((0, *padded.shape[2:])), *parts])


def packed(n, d):
    return normal(rows_of(n), d), starts_of(n)


def padded(n, d):
    return normal(n, 5, d), starts_of(n), normal(rows_of(n))


def entry_rows(indptr):
    return np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))


def to_dense(indptr, indices, values, columns=7):
    dense = np.zeros((len(indptr) - 1, columns))
    np.add.at(dense, (entry_rows(indptr), indices), values)
    return dense


def transposed(indptr, indices, values):
    order = np.argsort(indices, kind="stable")
    new_indptr = np.searchsorted(indices[order], np.arange(8)).astype(indptr.dtype)
    return new_indptr, entry_rows(indptr)[order].astype(indices.dtype), values[order]


def sparse_product(indptr, indices, values, dense):
    return to_dense(indptr, indices, values, len(dense)) @ dense


entry("row_power", lambda n, d: [normal(n, 1), positive(n, d)], lambda p, x: x**p)
entry(
    "interpolate",
    lambda n, d: [normal(n, 1), normal(n, d), normal(n, d)],
    lambda w, x, y: w * x + (1 - w) * y,
)
entry("slope_intercept", matrix, lambda x: 0.3 * x - 2, slope=0.3, intercept=-2)
entry("scale_sub_region", with_boxes, scale_sub_region, value=-3)
entry(
    "multiplex",
    lambda n, d: [below(3, n), *normal(3, n, d)],
    lambda ids, *xs: np.stack(xs)[ids, np.arange(len(ids))],
)
entry("cos_sim_vec_mat", lambda n, d: blocks(1, 3)(n, d + 2), cosines, scale=5)
entry("maxout", cube, lambda x: x.reshape(len(x), 2, 3, x.shape[2]).max(2), groups=3)
entry("bias_add channels", lambda n, d: [*cube(n, d), normal(6)], lambda x, b: x + b[:, None])
entry("bias_add whole", lambda n, d: [*cube(n, d), normal(6, d)], np.add)
entry(
    "sequence_expand",
    lambda n, d: [normal(n, d), starts_of(n), normal(rows_of(n), 2)],
    lambda x, starts, like: np.repeat(x, np.diff(starts), axis=0),
)
entry("sequence_to_batch", packed, to_batch, steps=5)
entry("sequence_to_batch reversed", packed, lambda *x: to_batch(*x, -1), steps=5, reverse=True)
entry("batch_to_sequence", padded, to_sequence)
entry("batch_to_sequence reversed", padded, lambda *x: to_sequence(*x, -1), reverse=True)
entry("csr_matmul", lambda n, d: [*sparse(n, 7), normal(7, d)], sparse_product)
entry("csr_matmul vector", lambda n, d: [*sparse(n, d + 1), normal(d + 1)], sparse_product)
entry("csr_to_dense", lambda n, d: sparse(n, 7), to_dense, columns=7)
entry("csr_transpose", lambda n, d: sparse(n, 7), transposed, columns=7)

ENTRIES = {entry.name: entry for entry in TABLE}
