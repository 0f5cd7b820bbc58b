"""The shape of derived gradients, and the checker."""

import numpy as np
import pytest
from support import programs
from support.differentiable import (
    assert_gradient_is_right,
    doubles,
    gated_scan,
    gradient_graph,
    graph_of,
    interpreted,
    segments,
)
from support.programs import integers, outputs
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl
from ovl_tf.ir.nodes import Allocate, Store, walk
from ovl_tf.lowering.pipeline import lower


def gradient_programs(operator, *arrays):
    graph, arguments = graph_of(operator(*map(unknown, arrays)))
    return [
        step.program
        for step in gradient_graph(graph, arguments, interpreted(graph, arguments)).steps
    ]


def statements(program, kind):
    return [s for s in walk(program.kernels[0].body) if isinstance(s, kind)]


def tapes(program):
    return [s.buffer for s in statements(program, Allocate) if s.buffer.shape]


def scattered(program):
    lowered = lower(program, 3)
    summed = {s.buffer for s in statements(lowered.program, Store) if s.accumulate}
    return sorted(buffer.name for buffer in summed - lowered.uncontended)


def test_additive_accumulators_need_no_tape():
    @ovl.operator
    def segment_norms(starts, x):
        segment, total = ovl.position_in(starts.shape[0] - 1), ovl.variable(0, x.dtype)
        for k in ovl.arange(starts[segment], starts[segment + 1]):
            total += x[k] * x[k]
        return outputs(segment, starts.shape[0] - 1, ovl.sqrt(total))

    for program in (
        *gradient_programs(segment_norms, np.int32([0, 2, 5]), doubles(5)),
        *gradient_programs(programs.matmul, doubles(2, 3), doubles(3, 2)),
    ):
        assert not tapes(program)


def test_a_carried_value_has_one_tape_and_a_broadcast_is_reduced():
    sweep, total = gradient_programs(gated_scan, doubles(4, 2, 3), doubles(3), doubles(2, 3))
    assert [len(tape.shape) for tape in tapes(sweep)] == [1]
    assert not any(s.accumulate for p in (sweep, total) for s in statements(p, Store))


@pytest.mark.parametrize(
    ("operator", "arrays", "expected"),
    [
        (programs.short_last_axis, [doubles(4, 3), doubles(3), doubles()], []),
        (programs.matmul, [doubles(2, 3), doubles(3, 2)], []),
        (programs.softmax, [doubles(2, 3)], []),
        (programs.gather, [doubles(4, 3), integers(0, 4, 5)], ["d_table"]),
        # Gathering `weights` would take one thread through every worker's loops again.
        (segments, [np.int32([0, 2]), doubles(2), doubles(2)], ["d_weights", "d_x"]),
    ],
)
def test_which_gradients_scatter(operator, arrays, expected):
    assert [name for p in gradient_programs(operator, *arrays) for name in scattered(p)] == expected


@known_and_unknown
@pytest.mark.parametrize("kind", ["once", "wrapped", "two_loads", "looped"])
def test_only_a_true_reshape_has_a_plain_store_for_its_gradient(kind, wrap):
    @ovl.operator
    def flattened(x):
        (rows, n), size = x.shape, x.size * (2 if kind == "wrapped" else 1)
        (i,), total = ovl.position_in(size), ovl.variable(0, x.dtype)
        for _ in ovl.arange(2) if kind == "looped" else [0]:
            total += ovl.sin(x[i // n % rows, i % n])
        return outputs(i, size, total * x[i // n, i % n] if kind == "two_loads" else total)

    handle = flattened(wrap(doubles(3, 4)))
    graph, arrays = graph_of(handle)
    first = gradient_graph(graph, arrays, arrays)
    (step,) = first.steps
    assert any(s.accumulate for s in statements(step.program, Store)) == (kind != "once")
    assert (
        len(gradient_graph(first, arrays * 2, arrays).steps) == 1
    )  # nothing looks for last stores
    for order in (1, 2):
        assert_gradient_is_right(handle, order)


def test_check_gradient_names_the_worst_element():
    @ovl.operator
    def product(a, b, scale=1):
        pos = ovl.position_in(a.shape)
        return outputs(pos, a.shape, a[pos] * b[pos] * scale)

    a, b, slip = np.ones((2, 3), np.float32), np.ones((2, 3), np.float32), np.ones((2, 3))
    ovl.check_gradient(product, a, a, scale=3)
    slip[0, 1], slip[1, 2] = 1.001, 1.1
    ovl.gradient(product)(lambda a, b, dy: (dy * b, dy * a * slip))
    with pytest.raises(AssertionError, match=r"2 element.*element \[1, 2\] of input 1 \(`b`\)"):
        ovl.check_gradient(product, a, b)
    ovl.gradient(product)(lambda a, b, dy: (None, dy * a))
    with pytest.raises(AssertionError, match="of input 0"):
        ovl.check_gradient(product, a, b)


def test_check_gradient_of_a_function_in_float32_and_at_a_kink():
    weights = np.float32([1, 2, 3])
    ovl.check_gradient(lambda x: ovl.stdops.maximum(x, 0) * weights, np.float32([-1, 0, 2]))
    with pytest.raises(ValueError, match="no gradient to check"):
        ovl.check_gradient(ovl.stdops.neg, np.int32([1]))


@pytest.mark.parametrize("is_own_row", [True, False])
def test_a_loop_that_ends_at_a_length_has_a_tape_as_long_as_its_row(is_own_row):
    @ovl.operator
    def product(x, lengths):
        row, total = ovl.position_in(lengths.shape[0]), 1
        for k in range(lengths[row]):
            total *= x[row if is_own_row else 0, k]
        return outputs(row, lengths.shape[0], total)

    inputs = doubles(2, 100), np.int32([3, 7])
    (program,) = gradient_programs(product, *inputs)
    length = program.inputs[0].shape[1] if is_own_row else 64  # which are checkpoints
    assert {tape.shape for tape in tapes(program)} == {(length,)}
