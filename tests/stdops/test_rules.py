"""What the table's random inputs do not reach: codes, corners, ties and other dtypes."""

import keras
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from support.differentiable import assert_gradient_is_right, gradient_graph, graph_of, interpreted
from support.stdops_table import ENTRIES, sparse
from support.symbolic import unknown

import ovl_tf as ovl
from ovl_tf import stdops


def run(handle):
    return ovl.evaluate(handle, "python")


def gradients_of_sum(handle):
    graph, arrays = graph_of(handle)
    results = interpreted(graph, arrays)
    seeds = map(np.ones_like, results)
    return interpreted(gradient_graph(graph, arrays, results), [*arrays, *seeds])


@pytest.mark.parametrize(
    ("before", "shape", "reverse", "after"),
    [
        ((2, 3, 4), (4, 0, 2), False, (4, 3, 2)),
        ((2, 3, 4), (6, 1, -1), False, (6, 1, 4)),
        ((2, 3, 4), (2, -2, 1), False, (2, 3, 4, 1)),
        ((2, 3, 4), (-3, 4), False, (6, 4)),
        ((2, 3, 4), (-4, 1, 2, -2), False, (1, 2, 3, 4)),
        ((2, 3, 4), (2, -4, -1, 3, -2), False, (2, 1, 3, 4)),
        ((2, 3, 4), -1, False, (24,)),
        ((2, 3, 2, 2), (-3, -3), False, (6, 4)),
        ((10, 5, 4), (-1, 0), False, (40, 5)),
        ((10, 5, 4), (-1, 0), True, (50, 4)),
        ((2, 3, 8), (-2, -1, 4, -4), True, (2, 3, 2, 4)),
        ((0, 3, 4), (0, -1), False, (0, 12)),
        ((1, 1), (), False, ()),
        ((), np.array([1, -1]), False, (1, 1)),
    ],
)
def test_reshape_codes(rng, before, shape, reverse, after):
    x = rng.normal(size=before)
    for given in (x, unknown(x)):
        result = run(stdops.reshape(given, shape=shape, reverse=reverse))
        assert_array_equal(result, x.reshape(after), strict=True)


@pytest.mark.parametrize(
    ("name", "shape", "constants", "reference"),
    [
        ("flatten", (), {}, lambda x: x.reshape(1, 1)),
        ("flatten", (3,), {}, lambda x: x[:, None]),
        ("expand_dims", (), {"axis": 0}, lambda x: x[None]),
        ("transpose", (), {}, np.transpose),
        ("transpose", (2, 1, 3, 2, 2, 3), {}, np.transpose),
        ("batch_transpose", (2, 3), {}, np.transpose),
        ("slice", (4, 3), {"begin": 2, "end": 2}, lambda x: x[2:2]),
        ("slice", (4, 3), {"begin": (), "end": ()}, np.copy),
        ("slice_axis", (4, 3), {"axis": -1, "begin": None, "end": -1}, lambda x: x[:, :-1]),
        ("repeat", (), {"repeats": 3}, lambda x: np.repeat(x, 3)),
        ("repeat", (2, 3), {"repeats": 0}, lambda x: np.repeat(x, 0)),
        ("repeat", (2, 3), {"repeats": 0, "axis": -1}, lambda x: x[:, :0]),
        ("repeat", (2, 3), {"repeats": [2, 0, 1], "axis": 1}, lambda x: x[:, [0, 0, 2]]),
        ("repeat", (2, 2), {"repeats": [1, 0, 3, 1]}, lambda x: np.repeat(x, [1, 0, 3, 1])),
        ("tile", (), {"reps": (2, 2)}, lambda x: np.tile(x, (2, 2))),
        ("tile", (2, 3), {"reps": 2}, lambda x: np.tile(x, 2)),
        ("tile", (2, 3), {"reps": (0, 2)}, lambda x: np.tile(x, (0, 2))),
        ("reverse", (2, 3), {"axis": 1}, np.fliplr),
        ("maxout", (2, 40), {"groups": 20}, lambda x: x.reshape(2, 2, 20).max(2)),
        ("maxout", (2, 3), {"groups": 1}, np.copy),
        ("reduce_sum", (), {}, np.copy),
        ("reduce_max", (2, 3), {"axis": ()}, np.copy),
        ("reduce_min", (2, 3), {"keepdims": True}, lambda x: x.min(keepdims=True)),
    ],
)
def test_corners(rng, name, shape, constants, reference):
    x = np.asarray(rng.normal(size=shape))
    for given in (x, unknown(x)):
        handle = getattr(stdops, name)(given, **constants)
        assert_array_equal(run(handle), reference(x), strict=True)
        assert_gradient_is_right(handle)


def test_bias_add_along_any_axis(rng):
    x, bias = rng.normal(size=(3, 3, 3)), rng.normal(size=3)
    assert_array_equal(run(stdops.bias_add(x, bias, axis=0)), x + bias[:, None, None])
    assert_array_equal(run(stdops.bias_add(x, bias, axis=-1)), x + bias)
    assert_array_equal(run(stdops.bias_add(bias, 2.0)), bias + 2)


@pytest.mark.parametrize(
    ("name", "x", "constants", "expected"),
    [
        ("clip", [-2, -1, 0, 1, 2], {"a_min": -1, "a_max": 1}, [0, 1, 1, 1, 0]),
        ("clip", [0, 1, 2], {"a_min": 1, "a_max": 1}, [0, 1, 0]),
        ("maxout", [[1, 3, 3, 2, 2, 2]], {"groups": 3}, [[0, 1, 0, 1, 0, 0]]),
        ("maxout", [[0] + [1] * 19], {"groups": 20}, [[0, 1] + [0] * 18]),
        ("reduce_max", [1, 3, 3], {}, [0, 0.5, 0.5]),
        ("reduce_min", [[2, 2], [1, 3]], {"axis": 1}, [[0.5, 0.5], [1, 0]]),
        ("cumprod", [2, 0, 3], {"axis": 0}, [1, 8, 0]),
    ],
)
def test_gradients_at_ties_and_bounds(name, x, constants, expected):
    (gradient,) = gradients_of_sum(getattr(stdops, name)(np.float64(x), **constants))
    assert gradient.tolist() == expected


def test_row_power_has_a_gradient_at_zero():
    d_p, d_x = gradients_of_sum(stdops.row_power([[2.0]], [[0.0, 3.0]]))
    assert_allclose(d_p, [[9 * np.log(3)]])
    assert_allclose(d_x, [[0, 6]])


@pytest.mark.parametrize("name", ["interleaved_lstm", "tree_lstm", "gru"])
def test_cells_stay_finite_at_extreme_gates(name):
    inputs = [1e4 * np.sign(x) for x in ENTRIES[name].inputs(4, 3)]
    handle = ENTRIES[name].apply(*inputs)
    assert all(np.isfinite(x).all() for x in (*run(handle), *gradients_of_sum(handle)))


@pytest.mark.parametrize(
    "name",
    "flatten reduce_max sequence_expand sequence_to_batch batch_to_sequence csr_transpose".split(),
)
def test_paired_gradients_have_gradients(name):
    entry = ENTRIES[name]
    assert_gradient_is_right(entry.apply(*entry.inputs(3, 2, np.float64)), order=2)


MOVERS = "concat flatten transpose slice slice_assign repeat-flat tile reverse multiplex".split()
MOVERS += "sequence_expand sequence_to_batch batch_to_sequence csr_transpose".split()


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint64, np.float16])
@pytest.mark.parametrize("name", MOVERS)
def test_elements_of_any_dtype_are_moved(name, dtype):
    entry = ENTRIES[name]
    inputs = [
        np.abs(9 * x).astype(np.int8).astype(dtype) if x.dtype.kind == "f" else x.astype(np.uint8)
        for x in entry.inputs(3, 2)
    ]
    number = 2 if name == "csr_transpose" else 0
    found, expected = run(entry.apply(*inputs)[number]), entry.expected(*inputs)[number]
    assert_array_equal(found, expected.astype(dtype), strict=True)


def test_clip_with_nan_and_with_bounds_beyond_the_dtype():
    assert_array_equal(run(stdops.clip([np.nan, -np.inf], a_min=0, a_max=np.inf)), [np.nan, 0])
    assert run(stdops.clip(np.uint8([0, 200]), a_min=-1, a_max=100)).tolist() == [0, 100]
    assert run(stdops.clip(np.int8([-9, 127]), a_min=0, a_max=np.inf)).tolist() == [0, 127]


def test_rows_that_are_not_chosen_do_not_leak():
    poison = np.full((2, 1), np.nan)
    assert run(stdops.multiplex([1, 1], poison, np.ones((2, 1)))).tolist() == [[1], [1]]
    assert run(stdops.batch_to_sequence([[1, np.nan]], [0, 1], [0])).tolist() == [1]


def test_sparse_operators_against_scipy(rng):
    indptr, indices, values = sparse(11, 4)
    tensors = indptr.astype(np.int64), indices.astype(np.int16), values
    matrix = scipy.sparse.csr_array((values, indices, indptr), shape=(11, 4))
    dense = rng.normal(size=(4, 3))
    assert_allclose(run(stdops.csr_matmul(*tensors, dense)), matrix @ dense, 1e-13, 1e-15)
    assert_allclose(run(stdops.csr_to_dense(*tensors, columns=4)), matrix.toarray(), 1e-15)
    by_column = matrix.tocsc()
    expected = by_column.indptr, by_column.indices, by_column.data
    found = run(stdops.csr_transpose(*tensors, columns=4))
    for result, want, like in zip(found, expected, tensors, strict=True):
        assert_array_equal(result, want.astype(like.dtype), strict=True)


def test_gru_is_keras_s_cell(rng):
    x, h = rng.normal(size=(2, 2, 3)).astype(np.float32)
    cell = keras.layers.GRUCell(3, bias_initializer="random_normal")
    expected, _ = cell(x, [h])
    kernel, recurrent_kernel, bias = cell.get_weights()
    found = run(stdops.gru(x @ kernel + bias[0], h @ recurrent_kernel + bias[1], h))
    assert_allclose(found, expected, 1e-5, 1e-6)
