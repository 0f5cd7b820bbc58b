"""Operators under `jit_compile=True`."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal
from support.programs import CASES, FAILURES
from support.symbolic import unknown
from support.units import probe
from support.units.probe import Action, command, values
from tensorflow.core.framework import op_def_pb2

import ovl_tf as ovl
from ovl_tf.hosts.tensorflow import libraries, private


def compiled(function, **options):
    return tf.function(function, jit_compile=True, autograph=False, **options)


def converted(operator):
    return lambda *inputs: ovl.as_tensorflow(operator(*inputs))


def raw_op(name, library, inputs, outputs):
    """Registers a hand-written unit, and returns a function that calls it."""
    op_def = op_def_pb2.OpDef(name=name)
    for role, dtypes in (("input", inputs), ("output", outputs)):
        for number, dtype in enumerate(dtypes):
            type_number = tf.as_dtype(np.dtype(dtype)).as_datatype_enum
            getattr(op_def, f"{role}_arg").add(name=f"{role}{number}", type=type_number)
    messages = op_def.attr.add(name="messages", type="list(string)")
    messages.default_value.list.s.append('naïve "}\\: $first in $shapes'.encode())
    libraries.register_op(op_def, library)
    return lambda *tensors, **attributes: private.call_op(name, tensors, attributes)


@pytest.fixture(scope="module")
def call_probe():
    return raw_op("OvlXlaProbe", probe.library(), ["f4", "i8"], ["f4", "f4", "i8"])


@ovl.operator
def running_product(x):
    row, y = ovl.position_in(x.shape[0]), ovl.output_like(x)
    product = ovl.variable(1, x.dtype)
    for k in ovl.arange(x.shape[1]):
        product *= x[row, k]
        y[row, k] = product
    return y


@ovl.operator
def flipped_and_summed(x, weights):
    """Every result changes if padding is taken for data."""
    ovl.check(x.shape[1] == weights.shape[0], "one weight for each column")
    rows, columns = x.shape
    row = ovl.position_in(rows)
    flipped, sums = ovl.output([columns, rows], x.dtype), ovl.output(2, x.dtype)
    for column in ovl.arange(columns):
        flipped[column, row] = x[rows - 1 - row, columns - 1 - column] * weights[column]
        ovl.scatter_add(sums, 0, x[row, column])
        ovl.scatter_add(sums, 1, 1)
    return flipped, sums


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_language(case):
    case.verify(compiled(converted(case.operator))(*case.inputs))


@pytest.mark.parametrize("case", FAILURES, ids=lambda case: case.name)
def test_failures_have_their_usual_message(case):
    signature = [tf.TensorSpec(unknown(x).sizes, x.dtype) for x in case.inputs]
    with pytest.raises(tf.errors.InvalidArgumentError, match=case.pattern):
        compiled(converted(case.operator), input_signature=signature)(*case.inputs)


def test_scalars_of_every_dtype():
    library, arrays = probe.every_dtype()
    dtypes = [array.dtype for array in arrays]
    outputs = compiled(raw_op("OvlXlaEveryDtype", library, dtypes, dtypes))(*arrays)
    for output, given in zip(outputs, arrays, strict=True):
        assert_array_equal(output.numpy(), given, strict=True)


def test_copied_outputs_scratch_and_empty_tensors_in_a_trace_made_outside(call_probe):
    traced = tf.function(call_probe, autograph=False).get_concrete_function(
        tf.TensorSpec([None, 3]), tf.TensorSpec([3], tf.int64)
    )
    assert_array_equal(traced(tf.constant(values()), tf.constant(command()))[0], 2 * values())
    function = compiled(lambda given, order: traced(given, order))
    for rows in (0, 5, 100_000):
        doubled, flat, _ = function(values(rows), command())
        assert_array_equal(doubled.numpy(), 2 * values(rows), strict=True)
        assert_array_equal(flat.numpy(), values(rows).ravel(), strict=True)


def test_tensors_are_row_major_between_transposes(call_probe):
    function = compiled(lambda x, order: tf.transpose(call_probe(tf.transpose(x), order)[0]))
    assert_array_equal(function(values().T.copy(), command()), 2 * values().T)


def test_tasks_run_on_the_intra_op_pool(call_probe):
    order = command(Action.SLEEP, 50_000)
    offered, seen = compiled(call_probe)(values(), order)[2].numpy()
    assert offered == call_probe(tf.constant(values()), tf.constant(command()))[2][0]
    assert min(offered, 2) <= seen <= offered


def test_more_calls_at_once_than_there_are_threads(call_probe):
    """XLA runs independent calls on the threads of the very pool that they then use."""
    function = compiled(lambda x, order: [call_probe(x + k, order)[0] for k in range(24)])
    given, order = values(20_000), command(Action.SLEEP, 100)
    with ThreadPoolExecutor(4) as executor:
        for results in executor.map(lambda _: function(given, order), range(4)):
            assert_array_equal(results, [2 * (given + k) for k in range(24)])


def test_each_call_keeps_its_own_messages(call_probe):
    order = command(Action.FAIL_AT_SITE, 0, 7)
    usual, other = compiled(call_probe), compiled(lambda *xs: call_probe(*xs, messages=["$second"]))
    for function, message in [(usual, 'naïve "}\\: 7 in (5, 3), (3,)'), (other, "-7")] * 2:
        with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
            function(values(), order)
    assert_array_equal(usual(values(), command())[0], 2 * values())


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((3,), r"has shape \(3,\), but the operator was built for \(None, 3\)"),
        ((3, 4), r"has shape \(3, 4\), but the operator was built for \(None, 3\)"),
        ((probe.REFUSED_ROWS, 3), r": 13 in \(13, 3\), \(3,\)"),
    ],
)
def test_shapes_that_only_xla_knows_to_be_wrong(call_probe, shape, message):
    function = compiled(
        call_probe, input_signature=[tf.TensorSpec(None), tf.TensorSpec(3, "int64")]
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        function(tf.zeros(shape), command())


@pytest.mark.parametrize(
    ("order", "error", "message"),
    [
        (command(Action.REQUEST_SCRATCH, 2**63 - 1), tf.errors.ResourceExhaustedError, "of memory"),
        (command(Action.RESIZE_OUTPUT, 6, 3), tf.errors.UnimplementedError, r"at most \(5, 3\)"),
    ],
)
def test_impossible_sizes(call_probe, order, error, message):
    with pytest.raises(error, match=message):
        compiled(call_probe)(values(), order)


def test_an_op_with_only_empty_outputs_still_fails():
    @ovl.operator
    def positive(x):
        ovl.check(x[ovl.position_in(x.shape)] > 0, "not positive")
        return ovl.output(0, x.dtype)

    function = compiled(converted(positive))
    assert function(tf.ones(3)).shape == (0,)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        function(tf.zeros(3))


def gradients(function, x):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = tf.sin(function(x))
        first = inner.gradient(y, x)
        norm = first**2
    return y, first, outer.gradient(norm, x)


def test_first_and_second_gradients(rng):
    x, ours = tf.constant(rng.normal(size=(5, 7))), converted(running_product)
    expected = gradients(lambda x: tf.math.cumprod(x, 1), x)
    signature = [tf.TensorSpec([None, None], tf.float64)]
    inside = compiled(lambda x: gradients(ours, x), input_signature=signature)(x)
    around = gradients(compiled(ours, input_signature=signature), x)
    assert_allclose(inside, expected, 1e-11, 1e-11)
    assert_allclose(around, expected, 1e-11, 1e-11)


def test_in_loops_and_branches():
    def function(x, count):
        def body(k, x):
            return k + 1, tf.cond(k % 2 == 0, lambda: converted(running_product)(x), lambda: x + 1)

        return tf.while_loop(lambda k, _: k < count, body, (0, x))[1]

    x = np.float64([[1, 2, 3]])
    expected = np.cumprod(np.cumprod(x, 1) + 1, 1)
    assert_array_equal(compiled(function)(x, tf.constant(3)), expected)


MASKS = [
    ([1, 0, 1, 1], [0, 1, 1]),
    ([1] * 4, [1] * 3),
    ([0] * 4, [1, 0, 1]),
    ([0, 1, 0, 0], [0] * 3),
]


def test_sizes_that_depend_on_data():
    @compiled
    def function(x, weights, rows, columns):
        x = tf.boolean_mask(tf.boolean_mask(x, rows), columns, axis=1)
        flipped, sums = converted(flipped_and_summed)(x, tf.boolean_mask(weights, columns))
        return flipped, sums, tf.reduce_sum(flipped + 1)

    x, weights = values(4) + 1, np.float32([2, 3, 5])
    for rows, columns in ((np.bool_(rows), np.bool_(columns)) for rows, columns in MASKS):
        kept = x[rows][:, columns]
        expected = (kept[::-1, ::-1] * weights[columns]).T
        flipped, sums, total = function(x, weights, rows, columns)
        assert_array_equal(flipped.numpy(), expected, strict=True)
        assert_array_equal(sums, [kept.sum(), kept.size])
        assert total == (expected + 1).sum()


def test_a_reshaped_copy_of_a_size_that_depends_on_data(call_probe):
    function = compiled(lambda x, mask, order: call_probe(tf.boolean_mask(x, mask), order)[1])
    mask = np.bool_([0, 1, 1, 0, 1])
    assert_array_equal(function(values(), mask, command()), values()[mask].ravel())


def test_gradient_with_sizes_that_depend_on_data(rng):
    def gradient(function, x, mask):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.sin(function(tf.boolean_mask(x, mask, axis=1))))
        return tf.convert_to_tensor(tape.gradient(loss, x))

    x, mask = tf.constant(rng.normal(size=(3, 5))), tf.constant(np.bool_([1, 0, 1, 1, 0]))
    found = compiled(lambda *xs: gradient(converted(running_product), *xs))(x, mask)
    assert_allclose(found, gradient(lambda x: tf.math.cumprod(x, 1), x, mask), 1e-12)


def test_true_sizes_are_checked(call_probe):
    @compiled
    def function(x, mask, order):
        return call_probe(tf.boolean_mask(x, mask, axis=1), order)[0]

    x = np.arange(8, dtype=np.float32).reshape(2, 4)
    assert_array_equal(function(x, np.bool_([1, 0, 1, 1]), command()), 2 * x[:, [0, 2, 3]])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"has shape \(2, 2\), but the"):
        function(x, np.bool_([1, 0, 0, 1]), command())


def test_bounds_that_the_op_does_not_take_are_refused(call_probe):
    function = compiled(lambda x, mask, order: call_probe(tf.boolean_mask(x, mask), order)[0])
    with pytest.raises(tf.errors.UnimplementedError, match="sizes that depend on data"):
        function(values(probe.REFUSED_ROWS), np.arange(probe.REFUSED_ROWS) < 2, command())
