"""Operators as TensorFlow ops: eagerly, in functions and in sessions."""

import concurrent.futures
import re

import keras
import pytest
import tensorflow as tf
from support.mistakes import MISTAKES, X, assert_reported
from support.programs import CASES, FAILURES
from support.symbolic import unknown

import ovl_tf as ovl


def elementwise(function, name="f"):
    def kernel(x):
        pos, y = ovl.position_in(x.shape), ovl.output_like(x)
        y[pos] = function(x[pos])
        return y

    return ovl.operator(name=name)(kernel)


double = elementwise(lambda v: 2 * v, "double")


def op_types(function):
    return [op.type for op in function.graph.get_operations() if op.type.startswith("Ovl")]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_language_eagerly(case):
    case.verify(ovl.as_tensorflow(case.operator(*map(tf.constant, case.inputs))))


@pytest.mark.parametrize("case", FAILURES, ids=lambda case: case.name)
def test_failures_in_a_function_with_unknown_sizes(case):
    signature = [tf.TensorSpec(unknown(x).sizes, x.dtype) for x in case.inputs]
    function = tf.function(
        lambda *xs: ovl.as_tensorflow(case.operator(*xs)), input_signature=signature
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=case.pattern):
        function(*case.inputs)
    assert ovl.as_tensorflow(double(X)).numpy().tolist() == [2, 4, 6]


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake.body.__name__)
def test_mistakes_inside_tf_function(mistake):
    def apply(operator):
        tf.function(lambda x: ovl.as_tensorflow(operator(x))).get_concrete_function(tf.constant(X))

    assert_reported(mistake, apply)


def test_operator_defined_inside_tf_function():
    @tf.function
    def function(x):
        @ovl.operator()
        def total(x, combine=None):
            ovl.position_in(1)
            y, s = ovl.output(1, x.dtype), ovl.variable(0, x.dtype)
            for i in ovl.arange(x.shape[0]):
                if x.rank == 1:
                    with ovl.if_(x[i] > 1):
                        s <<= combine(s, x[i])
            y[0] = s
            return y

        return ovl.as_tensorflow(total(x, combine=lambda a, b: a + ovl.maximum(b, 0)))

    assert function(tf.constant(X)).numpy().tolist() == [5]


def test_graph_has_one_named_op_with_inferred_shapes():
    @tf.function(input_signature=[tf.TensorSpec([None, None]), tf.TensorSpec([None, 8])])
    def step(concat, c):
        outputs = ovl.as_tensorflow(ovl.stdops.lstm(concat, c, forget_bias=1.0))
        assert [output.shape.as_list() for output in outputs] == [[None, 8]] * 2
        return outputs

    graph = step.get_concrete_function().graph
    others = {op.type for op in graph.get_operations()} - {"Placeholder", "Identity"}
    assert len(others) == 1 and re.fullmatch("OvlLstm_[0-9a-f]{16}", others.pop())
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"31 != 32.*\(2, 31\), \(2, 8\)"):
        step(tf.zeros([2, 31]), tf.zeros([2, 8]))


def test_session():
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32, [None])
        y = ovl.as_tensorflow([double(x)])
        with tf.compat.v1.Session() as session:
            assert session.run(y, {x: X}).tolist() == [2, 4, 6]


def test_variables_are_read_when_applied():
    for variable in (tf.Variable(X), keras.Variable(X)):
        handle = double(variable)
        variable.assign_add(X)
        assert ovl.as_tensorflow(handle).numpy().tolist() == [2, 4, 6]
        assert ovl.evaluate(handle).tolist() == [2, 4, 6]


def test_arrays_of_any_layout():
    assert ovl.as_tensorflow(double(X.astype(">f4")[::-1])).numpy().tolist() == [6, 4, 2]


def test_tensorflow_takes_a_handle_as_a_tensor():
    handle = double(tf.constant(X))
    assert tf.reduce_sum(handle) == 12
    assert (tf.constant(X) * handle).numpy().tolist() == [2, 8, 18]
    assert tf.stack([handle, handle[0]]).shape == (2, 3)


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: tf.constant(["text"]), "string"),
        (lambda: tf.ragged.constant([[1.0], []]), "dense"),
        (lambda: keras.Input([3]), "OperatorLayer"),
    ],
)
def test_unusable_tensors(make, pattern):
    with pytest.raises(TypeError, match=pattern):
        double(make())


def test_unknown_rank_and_evaluate_in_a_graph():
    with pytest.raises(ValueError, match="ensure_shape"):
        tf.function(lambda x: double(x).rank).get_concrete_function(tf.TensorSpec(None))
    with pytest.raises(TypeError, match="as_tensorflow"):
        tf.function(lambda x: ovl.evaluate(double(x))).get_concrete_function(tf.TensorSpec([3]))


def test_redefinition_leaves_old_graphs_alone():
    def build(factor):
        f = elementwise(lambda v: v * factor)
        return tf.function(lambda x: ovl.as_tensorflow(f(x))).get_concrete_function(tf.constant(X))

    old, new, again = build(3), build(4), build(3)
    assert op_types(old) == op_types(again) != op_types(new)
    assert [function(X).numpy()[0] for function in (old, new, again)] == [3, 4, 3]


@pytest.mark.parametrize("name", ["relu", "float", "naïve", 'a"b', "", "_"])
def test_any_name_works(name):
    assert ovl.as_tensorflow(elementwise(lambda v: -v, name)(X)).numpy().tolist() == [-1, -2, -3]


def test_one_op_written_in_two_places_names_each():
    source = "def f(x):\n y = ovl.output_like(x); i = ovl.position_in(3); y[i] = x[i + 1]; return y"
    for file in ("first.py", "second.py"):
        scope = {"ovl": ovl}
        exec(compile(source, file, "exec"), scope)
        f = ovl.operator(scope["f"])
        for wrap in (lambda g: g, tf.function):
            with pytest.raises(tf.errors.InvalidArgumentError, match=f"{file}:2"):
                wrap(lambda x, f=f: ovl.as_tensorflow(f(x)))(tf.constant(X))


def test_threads_register_one_op_at_once():
    triple = elementwise(lambda v: v * 3 + 0.25)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda k: ovl.as_tensorflow(triple(X + k)), range(8)))
    assert [result.numpy()[0] for result in results] == [3.25 + 3 * k for k in range(8)]


def test_converting_after_a_forward_accumulator_closed_raises():
    x = tf.constant([1.0, 2.0])
    with tf.autodiff.ForwardAccumulator(x, tf.ones(2)) as accumulator:
        handle = ovl.stdops.neg(x)
        y = ovl.as_tensorflow(ovl.stdops.neg(x))
    assert accumulator.jvp(y).numpy().tolist() == [-1, -1]
    with pytest.raises(ovl.OperatorError, match="no longer recording"):
        ovl.as_tensorflow(handle)
