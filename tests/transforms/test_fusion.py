import numpy as np
import pytest
from support import plans, programs
from support.differentiable import (
    assert_gradient_is_right,
    doubles,
    gradient_graph,
    graph_of,
    interpreted,
)
from support.programs import floats, outputs
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl
from ovl_tf import stdops
from ovl_tf.ir.nodes import Compute, Store, walk
from ovl_tf.transforms.fusion import fuse, merge
from ovl_tf.transforms.fusion.inverse import Reason


def composed_lstm(concat, c):
    i, j, f, o = stdops.split(concat, split_dim=1, num_split=4)
    new_c = c * stdops.sigmoid(f + 1.0) + stdops.sigmoid(i) * stdops.tanh(j)
    return [new_c, stdops.tanh(new_c) * stdops.sigmoid(o)]


def statements(program, kind):
    return [s for s in walk(program.kernels[0].body) if isinstance(s, kind)]


def assert_fuses_into(outs, count, reason=None, target="python"):
    fused = plans.fused(outs)
    assert len(fused.graph.steps) == count, fused.notes
    assert reason is None or reason in plans.refusals(outs)
    np.testing.assert_equal(ovl.evaluate(outs, target), ovl.evaluate(outs, target, opt_level=2))


@ovl.operator
def add_reversed(a, y):
    assert a.shape == y.shape
    i, n = ovl.position_in(a.shape), a.shape[0]
    return outputs(i, a.shape, a[i] + y[n - 1 - i])


@ovl.operator
def cumsum(x):
    ovl.position_in(1)
    y, total = ovl.output_like(x), ovl.variable(0, x.dtype)
    for i in ovl.arange(x.shape[0]):
        total += x[i]
        y[i] = total
    return y


@ovl.operator
def row_sums(x):
    row, total = ovl.position_in(x.shape[0]), ovl.variable(0, x.dtype)
    for k in ovl.arange(x.shape[1]):
        total += x[row, k]
    return outputs(row, x.shape[0], total)


@ovl.operator
def take(x, ids):
    i = ovl.position_in(ids.shape)
    return outputs(i, ids.shape, x[ids[i]])


@known_and_unknown
def test_composed_lstm_is_one_kernel_each_way(wrap):
    concat, c = doubles(2, 12), doubles(2, 3)
    outs = composed_lstm(wrap(concat), wrap(c))
    graph, arrays = graph_of(outs)
    results = interpreted(graph, arrays)
    np.testing.assert_allclose(
        results, ovl.evaluate(stdops.lstm(concat, c, forget_bias=1.0)), 1e-12
    )
    (forward,) = graph.steps
    assert len(statements(forward.program, Store)) == 2
    wanted = [array if array.ndim else None for array in arrays]
    (backward,) = gradient_graph(graph, wanted, results).steps
    assert not any(store.accumulate for store in statements(backward.program, Store))
    assert sum(s.primitive.cost > 10 for s in statements(backward.program, Compute)) == 5
    assert_gradient_is_right(outs)
    assert len(plans.fused(outs, opt_level=2).graph.steps) == 11


@known_and_unknown
def test_reading_at_another_position(wrap):
    a = floats(13)
    outs = add_reversed(wrap(a), stdops.exp(wrap(a)))
    assert_fuses_into(outs, 1, target="cpp")
    np.testing.assert_allclose(ovl.evaluate(outs), a + np.exp(a[::-1]), 1e-6, 1e-6)


def test_cumsum_of_a_cumsum():
    outs = cumsum(cumsum(np.arange(5)))
    assert_fuses_into(outs, 2, Reason.WRITTEN_IRREGULARLY)
    assert ovl.evaluate(outs).tolist() == [0, 1, 4, 10, 20]


def test_explain_says_what_was_fused_and_what_was_not():
    a = floats(13)
    assert "fused from exp, add_reversed" in ovl.explain(add_reversed(a, stdops.exp(a)))
    assert "not fused with cumsum: `y` is written in a loop" in ovl.explain(cumsum(cumsum(a)))


def test_around_a_reduction():
    assert_fuses_into(stdops.sqrt(row_sums(stdops.exp(floats(3, 5)))), 1)


def test_split_and_concat():
    x, y = doubles(2, 6), doubles(2, 1)
    a, b = stdops.split(stdops.sin(x), split_dim=-1, num_split=2)
    outs = stdops.tanh(stdops.concat(b, y, a * 2, concat_dim=1))
    assert_fuses_into(outs, 1)
    assert_gradient_is_right(outs)


def test_unwritten_elements_stay_zero():
    @ovl.operator
    def padded(x):
        i, y = ovl.position_in(x.shape), ovl.output([2, x.shape[0] + 3], x.dtype)
        with ovl.if_(x[i] > 0):
            y[1, i + 2] = x[i]
        return y

    assert_fuses_into(stdops.cos(padded(floats(9))), 1)


def test_narrowing_survives():
    x = np.float32([1.0001, 70000, 300.7])
    for dtype in (ovl.float16, ovl.bfloat16, ovl.uint8):
        assert_fuses_into(stdops.cast(stdops.cast(x, dtype=dtype), dtype=ovl.float32), 1)
    halves = np.float16([2048, 1])
    assert ovl.evaluate(stdops.add(halves, 1) - halves, "python").tolist() == [0, 1]


def test_costly_producer_is_not_repeated():
    outs = stdops.tanh(stdops.exp(floats(40))) * floats(50, 40)
    assert_fuses_into(outs, 2, Reason.RECOMPUTED)


def test_result_needed_elsewhere_is_stored_once():
    y = stdops.exp(floats(5))
    assert_fuses_into([y, y + 1, y * y], 1)
    assert_fuses_into([y, add_reversed(y, y)], 2, Reason.NEEDED_ELSEWHERE)
    assert_fuses_into(y + cumsum(y), 3, Reason.DETOUR)


def test_sums_over_workers_stay_apart():
    sums = programs.column_sums_by_scatter(np.ones((3, 4), np.int64))
    assert_fuses_into(sums + 1, 2, Reason.SUMMED)


@pytest.mark.parametrize("target", ["python", "cpp"])
def test_errors_survive(target):
    x, bad, first = floats(4), np.int32([0, 9]), np.int32([0])
    with pytest.raises(IndexError, match=r"test_fusion.py:\d+: index 9"):
        ovl.evaluate(take(-stdops.exp(x), bad), target)
    unread = take(take(x, bad), first)
    assert Reason.CHECKED in plans.refusals(unread)
    with pytest.raises(IndexError, match="index 9"):
        ovl.evaluate(unread, target)
    with pytest.raises(ValueError, match=r"4 != 2|2 != 4"):
        ovl.evaluate(stdops.exp(unknown(x)) + unknown(x[:2]), target)


def test_paired_gradient_survives_in_both_directions():
    @ovl.operator
    def rounded(x):
        pos = ovl.position_in(x.shape)
        return outputs(pos, x.shape, ovl.round(x[pos]))

    ovl.gradient(rounded)(lambda x, dy: dy)
    x = doubles(7)
    graph, arrays = graph_of(rounded(stdops.exp(x)) * x)
    backward = gradient_graph(graph, arrays, [x])
    assert (len(graph.steps), len(backward.steps)) == (1, 1)
    (gradient,) = interpreted(backward, [x, np.ones(7)])
    np.testing.assert_allclose(gradient, np.round(np.exp(x)) + x * np.exp(x))


def test_long_chains_fuse_in_pieces():
    handle = stdops.neg(np.zeros(3))
    for _ in range(150):
        handle = stdops.cos(handle)
    assert_fuses_into(handle, 3, Reason.TOO_LARGE)


def test_fusing_a_chain_copies_each_statement_a_few_times(monkeypatch):
    copied = []

    def counted(pieces, *others):
        copied.extend(s for piece in pieces for s in statements(piece.program, Compute))
        return merge.merge(pieces, *others)

    monkeypatch.setattr(fuse, "merge", counted)
    expected = handle = doubles(11)
    for _ in range(64):
        handle, expected = stdops.cos(handle), np.cos(expected)
    graph, arrays = graph_of(handle)
    assert len(graph.steps) == 1 and len(copied) < 2 * 64
    np.testing.assert_allclose(interpreted(graph, arrays)[0], expected)


@known_and_unknown
@pytest.mark.parametrize("place", range(7))
def test_a_step_that_reads_elsewhere_anywhere_in_a_run(wrap, place):
    expected = doubles(5)
    handle = stdops.sin(wrap(expected))
    expected = np.sin(expected)
    for step in range(7):
        if step == place:
            handle, expected = add_reversed(handle, handle), expected + expected[::-1]
        handle, expected = stdops.cos(handle) * handle, np.cos(expected) * expected
    (found,) = interpreted(*graph_of(handle))
    np.testing.assert_allclose(found, expected, 1e-12)
