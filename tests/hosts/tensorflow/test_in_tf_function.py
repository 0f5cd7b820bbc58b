"""What only shows in a graph: sizes that are unknown, and lines that AutoGraph has rewritten."""

import numpy as np
import pytest
import tensorflow as tf

import ovl_tf as ovl

VECTOR = tf.TensorSpec([None], tf.float32)


def test_an_error_names_the_line_as_it_was_written():
    def mixed(x):
        if x.shape[0]:
            return ovl.stdops.neg(x) + tf.cast(x, tf.float64)

    with pytest.raises(TypeError, match="float32 and float64") as caught:
        tf.function(mixed)(tf.ones(3))
    assert f'File "{__file__}", line {mixed.__code__.co_firstlineno + 2}' in str(caught.value)


def gradients_of(rule, are_alike=False):
    """Of the first tensor times the first element of the second, whose sizes are unknown."""

    @ovl.operator
    def scaled(x, scales):
        assert not are_alike or x.shape == scales.shape
        pos, y = ovl.position_in(x.shape), ovl.output_like(x)
        y[pos] = x[pos] * scales[0]
        return y

    ovl.gradient(scaled)(rule)

    @tf.function(input_signature=[VECTOR, VECTOR], autograph=False)
    def gradients(x, scales):
        return tf.gradients(ovl.as_tensorflow(scaled(x, scales)), [x, scales])

    return gradients


@pytest.mark.parametrize(
    "rule", [lambda x, scales, dy: (None, dy), lambda x, scales, dy: (None, dy * 1)]
)
def test_a_paired_gradient_of_another_size_is_refused_at_launch(rule):
    gradients = gradients_of(rule)
    np.testing.assert_array_equal(gradients(tf.ones(3), tf.ones(3))[1], np.ones(3))
    message = rf"py:{rule.__code__.co_firstlineno}: .*shape of the input `scales`, but 3 != 1"
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        gradients(tf.ones(3), tf.ones(1))


@pytest.mark.parametrize(
    ("rule", "are_alike"),
    [(lambda x, scales, dy: (dy, None), False), (lambda x, scales, dy: (dy, dy), True)],
)
def test_sizes_that_are_proved_equal_cost_no_op(rule, are_alike):
    graph = gradients_of(rule, are_alike).get_concrete_function().graph
    assert sum(op.type.startswith("Ovl") for op in graph.get_operations()) == 1


def test_an_operator_that_is_defined_inside_takes_plain_python():
    @tf.function(input_signature=[VECTOR])
    def rising_sums(x):
        def positive(value):
            return value if value > 0 else 0

        @ovl.operator
        def sums(x):
            (i,), y, total = ovl.position_in(x.shape), ovl.output_like(x), 0
            for k in range(i + 1):
                if k and x[k] < x[k - 1]:
                    continue
                total += positive(x[k])
            y[i] = total
            return y

        return ovl.as_tensorflow(sums(x))

    assert rising_sums([-1.0, 3, 2, 4]).numpy().tolist() == [0, 3, 3, 7]


def test_a_mistake_in_such_an_operator_names_its_line():
    def outer(x):
        @ovl.operator
        def wrong(x):
            pos, y = ovl.position_in(x.shape), ovl.output_like(x)
            if x[pos] > 0:
                value = 1
            y[pos] = value
            return y

        return ovl.as_tensorflow(wrong(x))

    with pytest.raises(Exception, match="`value` cannot be read here") as caught:
        tf.function(outer)(tf.ones(3))
    assert f'File "{__file__}", line {outer.__code__.co_firstlineno + 6}' in str(caught.value)


def of_the_length(question):
    @ovl.operator
    def answers(x):
        pos, y = ovl.position_in(x.shape), ovl.output_like(x)
        y[pos] = question(x.shape[0])
        return y

    return tf.function(lambda x: ovl.as_tensorflow(answers(x)), input_signature=[VECTOR])


@pytest.mark.parametrize(
    "question",
    [
        lambda n: n in {1, 2, 3},
        lambda n: n in {2: "two"},
        lambda n: isinstance(n, int),
        lambda n: 7 if n == 1 else 8,
        lambda n: (n | 1) ^ (n & 2),
    ],
)
def test_an_unknown_size_gives_the_eager_answer(question):
    answers = of_the_length(question)
    assert [answers(tf.ones(n))[0] for n in (1, 2, 5)] == [question(n) for n in (1, 2, 5)]


@pytest.mark.parametrize("question", [lambda n: {2: 7}.get(n, 0), lambda n: len(f"{n}")])
def test_or_else_it_is_refused(question):
    with pytest.raises(Exception, match=r"(?s)unknown until launch.*test_in_tf_function.py"):
        of_the_length(question)(tf.ones(2))
