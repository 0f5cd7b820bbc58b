"""Bad arguments fail while tracing, bad unknown sizes at launch, and bad index data in the run."""

import numpy as np
import pytest
import tensorflow as tf
from support.stdops_table import ENTRIES
from support.symbolic import unknown

import ovl_tf as ovl
from ovl_tf import stdops

X = [(2, 3)]
CSR = [[0, 1], [0], (1,)]
BOX = {"begin": (0,), "end": (1,)}

# The operator, its inputs (a tuple is the shape of zeros), its constants, and what it says.
BAD_SIZES = [
    ("add", [(2, 3), (3, 2)], {}, "the shapes must broadcast"),
    ("split", X, {"split_dim": 1, "num_split": 2}, "`num_split`=2 must divide"),
    ("concat", [(2, 3), (3, 2)], {"concat_dim": 0}, "agree apart from `concat_dim`=0"),
    ("lstm", [(2, 7), (2, 2)], {"forget_bias": 1.0}, r"`concat` must be \[B, 4H\]"),
    ("lstm_grad", [(2, 4), (2, 1), (2, 1), (3, 1)], {"forget_bias": 1.0}, "`d_new_h` must"),
    ("lstm_jvp", [(2, 4), (2, 1), (2, 1), (2, 1)], {"forget_bias": 1.0}, "`d_concat` must"),
    ("interleaved_lstm", [(2, 3), (3, 12)], {}, "`x` must be .at most B"),
    ("interleaved_lstm", [(0, 3), (1, 12)], {}, "`x` must be .at most B"),
    ("interleaved_lstm", [(2, 3), (2, 13)], {}, "`x` must be .at most B, 4H"),
    ("interleaved_lstm", [(2, 3, 2), (2, 12, 1)], {}, "`x` must be"),
    ("tree_lstm", [(2, 3), (2, 3), (2, 12)], {}, r"`x` must be \[B, 5H"),
    ("tree_lstm", [(2, 3), (1, 3), (2, 15)], {}, "each child is"),
    ("gru", [(2, 9), (2, 6), (2, 3)], {}, r"`zh` must be \[B, 3H\]"),
    ("reshape", X, {"shape": (4, 2)}, r"`shape`=\(4, 2\) must hold exactly"),
    ("reshape", X, {"shape": (4, -1)}, "must hold exactly"),
    ("reshape", X, {"shape": (0, -4, 2, -1)}, "must split an axis"),
    ("resize", X, {"size": 4}, "`size`=4 must divide"),
    ("dot", [(2, 3), (2, 3)], {}, "must be equally long"),
    ("batch_dot", [(2, 1, 1), (3, 1, 1)], {}, "same batch size"),
    ("slice", X, {"begin": (0, 0), "end": (2, 4)}, "must lie in order within axis 1"),
    ("slice", X, {"begin": (-3,), "end": (None,)}, r"`begin`=\(-3,\) .* within axis 0"),
    ("slice_axis", X, {"axis": 1, "begin": 2, "end": -2}, "must lie in order within axis 1"),
    ("slice_assign", [(2, 3), (1, 2)], BOX, "`value` must have the shape of the box"),
    ("slice_assign_scalar", [(0, 3)], {"scalar": 1, **BOX}, "within axis 0"),
    ("repeat", X, {"repeats": (1, 2), "axis": 1}, "`repeats` must be one count, or one for each"),
    ("row_power", [(2, 3), (2, 3)], {}, r"`p` must be \[B, 1\]"),
    ("interpolate", [(3, 1), (2, 3), (2, 3)], {}, r"`w` must be \[B, 1\]"),
    ("interpolate", [(2, 1), (2, 3), (2, 4)], {}, "`y` must have the shape of `x`"),
    ("scale_sub_region", [(2, 1, 1, 1), [[1] * 6]], {"value": 2}, r"`boxes` must be \[B, 6\]"),
    ("multiplex", [[0], (2, 3)], {}, r"`ids` must be \[B\]"),
    ("multiplex", [[0, 0], (2, 3), (2, 4)], {}, "all of `xs` have one shape"),
    ("cos_sim_vec_mat", [(2, 3), (2, 7)], {}, "`m` must be"),
    ("cos_sim_vec_mat", [(2, 0), (2, 0)], {}, "D is positive"),
    ("maxout", X, {"groups": 2}, "`groups`=2"),
    ("bias_add", [(2, 3), (2,)], {}, "`bias` must be as long as `axis`=1"),
    ("bias_add", [(2, 3, 4), (4, 3)], {}, "`bias` must"),
    ("sequence_expand", [(2, 3), [0, 1], (1,)], {}, "`x` must have a row for each"),
    ("sequence_to_batch", [(0, 3), np.int32([])], {"steps": 1}, "`starts` must be a vector of"),
    ("batch_to_sequence", [(2, 1, 3), [0, 1], (1,)], {}, r"`starts` is \[S \+ 1\]"),
    ("csr_matmul", [[0, 1], [0], (2,), (3, 3)], {}, "`indices` and `values` must"),
    ("csr_to_dense", [np.int32([]), [0], (1,)], {"columns": 1}, "`indptr` must be a vector of"),
]
BAD_ARGUMENTS = [
    ("clip", X, {"a_min": 1, "a_max": 0}, "`a_min`=1 to `a_max`=0"),
    ("clip", [np.uint8([1])], {"a_min": -3, "a_max": -1}, "must hold some uint8"),
    ("clip", X, {"a_min": "0", "a_max": 1}, "`a_min`='0' must be a number"),
    ("split", X, {"split_dim": 2, "num_split": 2}, "`split_dim`=2 must be an axis"),
    ("split", X, {"split_dim": 0, "num_split": 0}, "`num_split`=0 must be an int of at least 1"),
    ("concat", [(2, 3), (2,)], {"concat_dim": 1}, "the shapes must agree"),
    ("accumulate", X, {"inner_fcn": 3, "axis": 0}, "`inner_fcn` must be a function"),
    ("cumsum", X, {"axis": 2}, "`axis`=2 must be an axis"),
    ("cumprod", [()], {"axis": 0}, "`axis`=0 must be an axis"),
    ("reduce_sum", X, {"axis": (1, -1)}, "must not repeat"),
    ("reduce_mean", X, {"axis": 1.0}, "`axis`=1.0 must be an axis"),
    ("reduce_min", [(2, 0)], {"axis": 1}, "`axis` must not be empty"),
    ("reduce_max", [(0, 3)], {}, "`axis` must not be empty"),
    ("interleaved_lstm", [(3,), (12,)], {}, "`x` must be"),
    ("tree_lstm", [(2, 3), ()], {}, "`x` must be"),
    ("gru", [(9,), (9,), (3,)], {}, "`h` is .B, H"),
    ("reshape", X, {"shape": (-1, -1)}, "may infer only one"),
    ("reshape", X, {"shape": (0, 0, 0)}, "an axis left for its 0"),
    ("reshape", X, {"shape": (0, -3)}, "an axis left for its -3"),
    ("reshape", X, {"shape": (-4, -1, -1, 0)}, "must split an axis"),
    ("reshape", X, {"shape": (0, -4, 3)}, "must split an axis"),
    ("reshape", X, {"shape": (-5, 3)}, "`shape`=.* must hold ints of at least -4"),
    ("reshape", X, {"shape": (None, 3)}, "`shape`=.* must hold ints"),
    ("expand_dims", X, {"axis": -4}, "`axis`=-4 must be an axis of the result"),
    ("resize", X, {"size": 0}, "`size`=0 must be an int of at least 1"),
    ("transpose", X, {"axes": (0, -2)}, "`axes`=.* must not repeat"),
    ("transpose", X, {"axes": (1,)}, "must name every axis"),
    ("batch_transpose", [(3,)], {}, "at least two axes"),
    ("dot", [(), (3,)], {}, "must each have an axis"),
    ("batch_dot", [(2, 3), (3, 2)], {}, "rank 3"),
    ("slice", X, {"begin": (0, 0), "end": (1,)}, "must bound the same axes"),
    ("slice", X, {"begin": (0,) * 3, "end": (1,) * 3}, "must bound the same axes"),
    ("slice", X, {"begin": (0.5,), "end": (1,)}, "must hold ints and None"),
    ("slice_axis", X, {"axis": 0, "begin": 0}, "`end` must be given"),
    ("slice_axis", X, {"begin": 0, "end": 1}, "`axis`=None must be an axis"),
    ("slice_assign_scalar", X, {"scalar": [1], **BOX}, "`scalar`=.* must be a number"),
    ("repeat", X, {"repeats": -1}, "`repeats`=-1 must hold ints of at least 0"),
    ("repeat", X, {}, "`repeats`=None"),
    ("tile", X, {"reps": (2, -1)}, "`reps`=.* must hold ints of at least 0"),
    ("reverse", X, {"axis": (0, 2)}, "`axis`=2 must be an axis"),
    ("slope_intercept", X, {"slope": 1, "intercept": "1"}, "`intercept`='1' must be a number"),
    ("scale_sub_region", [(1, 1, 1, 1), (1, 6)], {"value": 2}, "`boxes` must hold integers"),
    ("multiplex", [(2,), (2, 3)], {}, "`ids` must hold integers"),
    ("maxout", X, {"groups": 0}, "`groups`=0 must be an int of at least 1"),
    ("bias_add", [(2, 3), (3,)], {"axis": 2}, "`axis`=2 must be an axis"),
    ("sequence_expand", [(1, 3), [0, 1], ()], {}, "`like` must have rows"),
    ("sequence_to_batch", [(1, 3), (2,)], {"steps": 1}, "`starts` must hold integers"),
    ("sequence_to_batch", [(1, 3), [0, 1]], {"steps": -1}, "`steps`=-1"),
    ("csr_matmul", [*CSR, (1, 1, 1)], {}, "`dense` must be a matrix or a vector"),
    ("csr_to_dense", [[0, 1], (1,), (1,)], {"columns": 1}, "`indices` must hold integers"),
    ("csr_transpose", CSR, {"columns": -1}, "`columns`=-1"),
]


def arrays(inputs):
    return [np.zeros(item) if isinstance(item, tuple) else np.array(item) for item in inputs]


def each_of(rows):
    names = "name", "inputs", "constants", "pattern"
    return pytest.mark.parametrize(names, rows, ids=[row[0] for row in rows])


@each_of(BAD_SIZES + BAD_ARGUMENTS)
def test_tracing_names_the_argument_and_the_shapes(name, inputs, constants, pattern):
    with pytest.raises(ValueError, match=rf"(?=.*{pattern}).*, but `\S+` is \["):
        getattr(stdops, name)(*arrays(inputs), **constants)


@each_of(BAD_SIZES)
def test_unknown_sizes_are_refused_at_launch(name, inputs, constants, pattern):
    handle = getattr(stdops, name)(*map(unknown, arrays(inputs)), **constants)
    with pytest.raises(ValueError, match=f"{pattern}.* shapes are"):
        ovl.evaluate(handle, "python")


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda x: stdops.concat(concat_dim=0), "at least one tensor in `xs`"),
        (lambda x: stdops.multiplex([0]), "at least one tensor in `xs`"),
        (stdops.tree_lstm, "at least one child"),
        (stdops.cast, "`dtype`"),
        (stdops.reverse, "`axis`"),
    ],
)
def test_missing_arguments(call, pattern):
    with pytest.raises(ValueError, match=pattern):
        call(np.ones((2, 3)))


def bad_offsets(name, number):
    """For the table's inputs, whose offsets are 0, 2, 2, 6, 7, 9."""
    return [
        (name, number, 0, 1, "must begin with 0"),
        (name, number, 0, -1, "must begin with 0"),
        (name, number, -1, 8, "must end with the number of"),
        (name, number, -1, 2**31 - 1, "must end with the number of"),
        (name, number, 2, 1, "must never decrease"),
        (name, number, 2, -(2**31), "must never decrease"),
        (name, number, 2, 2**31 - 1, "must never decrease"),
    ]


# The entry, which input and which element of it, the value to put there, and what it says.
BAD_DATA = [
    *(("multiplex", 0, 3, value, "`ids` must be from 0 to 2") for value in (-1, 3)),
    ("scale_sub_region", 1, (4, 0), 0, "`boxes` must have 1 <= first channel"),
    ("scale_sub_region", 1, (4, 3), 4, "`boxes` must .* <= rows of `x`"),
    ("scale_sub_region", 1, (0, 5), 0, "`boxes` must .* first column <= last column"),
    *bad_offsets("sequence_expand", 1),
    *bad_offsets("sequence_to_batch", 1),
    *bad_offsets("batch_to_sequence-reversed", 1),
    ("sequence_to_batch-reversed", 1, np.s_[1:3], 0, "longer than `steps`"),
    ("batch_to_sequence", 1, np.s_[1:3], 0, "longer than the steps of `padded`"),
]
for name in ("csr_matmul", "csr_to_dense", "csr_transpose"):
    BAD_DATA += bad_offsets(name, 0)
    BAD_DATA += [(name, 1, 8, value, "`indices` must be at least 0 and") for value in (-1, 7)]


@pytest.mark.parametrize(("name", "number", "element", "value", "pattern"), BAD_DATA)
def test_bad_index_data(name, number, element, value, pattern):
    entry = ENTRIES[name]
    inputs, without_width = entry.inputs(5), entry.inputs(5, 0)
    inputs[number][element] = without_width[number][element] = value
    with pytest.raises(ValueError, match=pattern):
        ovl.evaluate(entry.with_unknown_batch(inputs))
    for given in (without_width, map(unknown, without_width)):
        with pytest.raises(ValueError, match=pattern):
            ovl.evaluate(entry.apply(*given), "python")


@each_of(
    [
        ("sequence_expand", [(0, 3), [0], (2,)], {}, "end with the number of rows of `like`"),
        ("sequence_expand", [(0, 3), [1], (0,)], {}, "`starts` must begin with 0"),
        ("sequence_to_batch", [(2, 3), [0]], {"steps": 2}, "end with the number of rows of `x`"),
        ("sequence_to_batch", [(2, 3), [0, 2]], {"steps": 0}, "longer than `steps`"),
        ("batch_to_sequence", [(0, 2, 3), [0], (2,)], {}, "`starts` must end"),
        ("batch_to_sequence", [(1, 0, 3), [0, 2], (2,)], {}, "longer than the steps"),
        ("scale_sub_region", [(1, 1, 0, 1), [[1] * 6]], {"value": 2}, "<= rows of `x`"),
        ("csr_matmul", [[0], [0], (1,), (2, 2)], {}, "`indptr` must end"),
        ("csr_matmul", [*CSR, (0, 2)], {}, "less than the number of rows of `dense`"),
        ("csr_to_dense", CSR, {"columns": 0}, "less than `columns`=0"),
        ("csr_transpose", [[0], [0], (1,)], {"columns": 1}, "`indptr` must end"),
        ("csr_transpose", [[0] * 129 + [1], np.int8([0]), (1,)], {"columns": 1}, "wider than int8"),
        ("multiplex", [np.uint64([2**64 - 1]), (1, 3)], {}, "`ids` must be from 0 to 0"),
    ]
)
def test_bad_index_data_in_corners(name, inputs, constants, pattern):
    for given in (arrays(inputs), map(unknown, arrays(inputs))):
        with pytest.raises(ValueError, match=pattern):
            ovl.evaluate(getattr(stdops, name)(*given, **constants), "python")


def test_in_tensorflow_bad_index_data_stops_only_that_call():
    entry = ENTRIES["multiplex"]
    specs = list(map(tf.TensorSpec, entry.shapes, [tf.int32, *[tf.float32] * 3]))
    choose = tf.function(lambda inputs: ovl.as_tensorflow(stdops.multiplex(*inputs)), [specs])
    case = entry.case(5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`ids` must be from 0 to 2"):
        choose([case.inputs[0] + 3, *case.inputs[1:]])
    case.verify(choose(list(case.inputs)))
