"""Contractions are found however they are written, in kernels and in their gradients."""

import math

import numpy as np
import pytest
from support import plans
from support.differentiable import assert_gradient_is_right, doubles, gradient_graph, graph_of
from support.programs import floats, integers
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl
from ovl_tf import stdops
from ovl_tf.ir.nodes import Store
from ovl_tf.lowering.pipeline import lower
from ovl_tf.runtime.evaluate import run_graph
from ovl_tf.targets.cpu.unit import emit_cpu_unit


def products(handle, opt_level=3):
    return sum(len(plan.products) for plan in plans.cpu_plans(handle, opt_level))


def gradient_programs(handle):
    graph, arrays = graph_of(handle)
    return [step.program for step in gradient_graph(graph, arrays, run_graph(graph, arrays)).steps]


def gradient_products(handle):
    units = (emit_cpu_unit(program, 3) for program in gradient_programs(handle))
    return sum(len(plan.products) for unit in units for plan in unit.plans)


def gradient_scatters(handle):
    for lowered in (lower(program, 3) for program in gradient_programs(handle)):
        stores = plans.statements(lowered.program.kernels, Store)
        if {s.buffer for s in stores if s.accumulate} - lowered.uncontended:
            return True
    return False


@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
def test_dot_at_sizes_that_leave_every_kind_of_remainder(transposed):
    for rows, terms, columns in [(1, 1, 1), (7, 0, 9), (0, 5, 3), (25, 129, 65), (200, 300, 270)]:
        a, b = (integers(-3, 4, *shape).astype("f") for shape in [(rows, terms), (terms, columns)])
        handle = stdops.dot(
            *(
                unknown(x.T if name in transposed else x)
                for name, x in zip("ab", (a, b), strict=True)
            ),
            transpose_a="a" in transposed,
            transpose_b="b" in transposed,
        )
        assert products(handle) == 1
        np.testing.assert_array_equal(ovl.evaluate(handle), a @ b)


def test_level_one_keeps_the_written_order_and_rounding():
    a, b = floats(20, 40), floats(40, 30)
    expected = np.zeros((20, 30), np.float32)
    for k in range(40):
        expected += a[:, k, None] * b[k]
    assert not products(stdops.dot(a, b), opt_level=1)
    np.testing.assert_array_equal(ovl.evaluate(stdops.dot(a, b), opt_level=1), expected)


def test_few_results_of_many_terms_are_summed_in_parts_that_do_not_stall():
    a, b = np.full((8, 300_001), 0.1, np.float32), np.ones((300_001, 9), np.float32)
    dot = ovl.operator(name="long_dot")(stdops.dot.function)  # whose sizes have not settled
    first, *_ = plans.cpu_plans(dot(a, b))
    assert first.products and first.kernel.grid[0] > 1
    np.testing.assert_allclose(ovl.evaluate(dot(a, b)), 300_001 * float(a[0, 0]), 2e-6)


@ovl.operator
def convolved(x, w, stride=1, pads_with_zero=False):
    length, channels = x.shape
    i, f = ovl.position_in([length // stride, w.shape[2]])
    y, total = ovl.output([length // stride, w.shape[2]], x.dtype), 0
    for tap in range(3):
        source = stride * i + tap - 1
        for c in range(channels):
            if pads_with_zero:
                total += (x[source, c] if 0 <= source < length else 0) * w[tap, c, f]
            elif 0 <= source < length:
                total += x[source, c] * w[tap, c, f]
    y[i, f] = math.tanh(total / 9)
    return y


@pytest.mark.parametrize(("stride", "pads_with_zero"), [(1, False), (2, False), (1, True)])
def test_a_convolution_over_a_constant_range_and_its_gradients(stride, pads_with_zero):
    x, w = doubles(60, 9), doubles(3, 9, 10)
    handle = convolved(x, w, stride=stride, pads_with_zero=pads_with_zero)
    padded = np.pad(x, [(1, 1), (0, 0)])
    expected = sum(padded[tap : tap + 60 : stride] @ w[tap] for tap in range(3))
    assert products(handle) == 1
    np.testing.assert_allclose(ovl.evaluate(handle), np.tanh(expected / 9), 1e-12, 1e-14)
    assert gradient_products(handle) == 3 and not gradient_scatters(handle)
    assert_gradient_is_right(handle, run=run_graph)


def test_an_infinite_weight_does_not_reach_the_padding_that_is_skipped():
    x, w = np.ones((60, 9)), np.ones((3, 9, 10))
    w[0, 0, 0] = np.inf
    expected = np.tanh([2, np.inf, np.inf])
    np.testing.assert_allclose(ovl.evaluate(convolved(x, w))[:3, 0], expected)
    assert np.isnan(ovl.evaluate(convolved(x, w, pads_with_zero=True))[0, 0])


def test_a_window_with_no_shared_operand_still_gathers_its_gradient():
    @ovl.operator
    def filtered(x, w):
        i, c = ovl.position_in([x.shape[0] - w.shape[0], x.shape[1]])
        y = ovl.output([x.shape[0] - w.shape[0], x.shape[1]], x.dtype)
        y[i, c] = sum(x[i + k, c] * w[k, c] for k in range(w.shape[0]))
        return y

    handle = filtered(doubles(40, 5), doubles(9, 5))
    assert not gradient_scatters(handle)
    assert_gradient_is_right(handle, run=run_graph)


def test_attention_with_a_running_softmax_is_two_products():
    @ovl.operator
    def attend(q, k, v):
        i, width = ovl.position_in(q.shape[0]), q.shape[1]
        y, mixed, top, total = ovl.output_like(q), ovl.zeros(width, q.dtype), -math.inf, 0
        for j in range(k.shape[0]):
            score = sum(q[i, d] * k[j, d] for d in range(width))
            fade, top = math.exp(top - max(top, score)), max(top, score)
            total = total * fade + math.exp(score - top)
            for d in range(width):
                mixed[d] = mixed[d] * fade + math.exp(score - top) * v[j, d]
        for d in range(width):
            y[i, d] = mixed[d] / total
        return y

    q, k, v = np.random.default_rng(0).normal(size=(3, 24, 16))
    weights = np.exp(q @ k.T)
    assert products(attend(q, k, v)) == 2
    np.testing.assert_allclose(
        ovl.evaluate(attend(q, k, v)), weights @ v / weights.sum(1, keepdims=True), 1e-11
    )
    assert_gradient_is_right(attend(q, k, v), run=run_graph)


def test_a_sum_whose_running_value_is_used_is_left_as_written():
    @ovl.operator
    def peak(a, b):
        i, j = ovl.position_in([a.shape[0], b.shape[1]])
        y, total, most = ovl.output([a.shape[0], b.shape[1]], a.dtype), 0, 0
        for k in range(a.shape[1]):
            total += a[i, k] * b[k, j]
            most = max(most, total)
        y[i, j] = most
        return y

    a, b = doubles(20, 30), doubles(30, 25)
    expected = np.cumsum(a[:, :, None] * b, 1).max(1, initial=0)
    np.testing.assert_allclose(ovl.evaluate(peak(a, b)), expected, 1e-12)


@ovl.operator
def softmax_by_elements(x):
    (i, j), y = ovl.position_in(x.shape), ovl.output_like(x)
    top = max(x[i, k] for k in range(x.shape[1]))
    y[i, j] = math.exp(x[i, j] - top) / sum(math.exp(x[i, k] - top) for k in range(x.shape[1]))
    return y


@known_and_unknown
def test_a_reduction_that_a_row_of_workers_shares_is_computed_once(wrap):
    x = doubles(5, 40)
    handle = softmax_by_elements(wrap(x))
    assert len(plans.lowered(handle).program.scratch) >= 2
    np.testing.assert_allclose(ovl.evaluate(handle), np.exp(x) / np.exp(x).sum(1)[:, None], 1e-12)
    assert ovl.evaluate(softmax_by_elements(wrap(x[:, :0]))).shape == (5, 0)
    assert_gradient_is_right(handle, run=run_graph)


def test_the_gradient_of_a_vectorised_maximum_goes_to_the_first_of_a_tie():
    @ovl.operator
    def largest(x):
        i, y = ovl.position_in(x.shape[0]), ovl.output(x.shape[0], x.dtype)
        y[i] = max(x[i, k] for k in range(x.shape[1]))
        return y

    x = integers(0, 6, 3, 500).astype(np.float32)
    x[0, 0] = 5
    assert plans.cpu_plan(largest(x)).loops
    graph, arrays = graph_of(largest(x))
    seeds = [np.ones(3, np.float32)]
    (found,) = run_graph(gradient_graph(graph, arrays, seeds), [*arrays, *seeds])
    np.testing.assert_array_equal(found, np.eye(500)[x.argmax(1)])


def test_an_index_out_of_range_inside_a_contraction_is_reported():
    @ovl.operator
    def embedded(table, ids, w):
        i, j = ovl.position_in([ids.shape[0], w.shape[1]])
        y = ovl.output([ids.shape[0], w.shape[1]], w.dtype)
        y[i, j] = sum(table[ids[i], k] * w[k, j] for k in range(w.shape[0]))
        return y

    table, ids, w = doubles(7, 20), integers(0, 7, 30), doubles(20, 16)
    assert products(embedded(table, ids, w)) == 1
    np.testing.assert_allclose(ovl.evaluate(embedded(table, ids, w)), table[ids] @ w, 1e-11)
    ids[17] = 7
    with pytest.raises(IndexError, match=r"index 7 .*'table'"):
        ovl.evaluate(embedded(table, ids, w))


def test_a_result_that_goes_unused_gives_no_nan_to_the_gradient():
    @ovl.operator
    def unless_third(a, b):
        i, j = ovl.position_in([a.shape[0], b.shape[1]])
        y = ovl.output([a.shape[0], b.shape[1]], a.dtype)
        total = sum(a[i, k] * b[k, j] for k in range(a.shape[1]))
        y[i, j] = 0 if i == 3 else total
        return y

    a, b = np.ones((16, 32)), np.ones((32, 16))
    a[3] = np.nan
    graph, arrays = graph_of(unless_third(a, b))
    seeds = [np.ones((16, 16))]
    _, d_b = run_graph(gradient_graph(graph, arrays, seeds), [*arrays, *seeds])
    np.testing.assert_array_equal(d_b, np.full_like(b, 15))


def test_the_second_gradient_of_a_product_of_a_tensor_with_itself():
    @ovl.operator
    def gram(a):
        i, j = ovl.position_in([a.shape[0]] * 2)
        y = ovl.output([a.shape[0]] * 2, a.dtype)
        y[i, j] = sum(a[i, k] * a[j, k] for k in range(a.shape[1]))
        return y

    assert_gradient_is_right(gram(doubles(16, 20)), order=2, run=run_graph)


def test_an_assert_on_a_part_of_the_sum():
    @ovl.operator
    def checked(a, b):
        i, j = ovl.position_in([a.shape[0], b.shape[2]])
        y, total = ovl.output([a.shape[0], b.shape[2]], a.dtype), 0
        for group in range(a.shape[1]):
            part = sum(a[i, group, k] * b[group, k, j] for k in range(a.shape[2]))
            assert part < 100, "too large"
            total += part
        y[i, j] = total
        return y

    a, b = np.ones((16, 4, 16)), np.ones((4, 16, 16))
    np.testing.assert_array_equal(ovl.evaluate(checked(a, b)), np.full((16, 16), 64))
    with pytest.raises(ValueError, match="too large"):
        ovl.evaluate(checked(9 * a, b))


def test_a_recurrence_that_grows_keeps_its_order():
    @ovl.operator
    def horner(t, c):
        i, row = ovl.position_in(t.shape[0]), ovl.zeros(c.shape[1], c.dtype)
        y = ovl.output([t.shape[0], c.shape[1]], c.dtype)
        for j in range(c.shape[0]):
            for d in range(c.shape[1]):
                row[d] = row[d] * t[i] + c[j, d]
        for d in range(c.shape[1]):
            y[i, d] = row[d]
        return y

    c = np.zeros((32, 16), np.float32)
    c[-3:] = 1
    found = ovl.evaluate(horner(np.full(16, 100, np.float32), c))
    np.testing.assert_array_equal(found, np.full((16, 16), 10101))


@pytest.mark.parametrize(
    "factor", [lambda k: len(repr(k)), lambda k: 1 + hasattr(k, "dtype"), lambda k: 3 * (k > 0)]
)
def test_the_index_of_a_constant_range_is_still_an_int_to_python(factor):
    @ovl.operator
    def weighted(a, b):
        i, j = ovl.position_in([a.shape[0], b.shape[1]])
        y, total = ovl.output([a.shape[0], b.shape[1]], a.dtype), 0
        for tap in range(3):
            for k in range(a.shape[1]):
                total += a[i, k] * b[k, j] * factor(tap)
        y[i, j] = total
        return y

    ones = np.ones((16, 16))
    expected = 16 * sum(map(factor, range(3))) * ones
    np.testing.assert_array_equal(ovl.evaluate(weighted(ones, ones)), expected)


def test_an_unused_load_that_is_out_of_range_is_reported():
    @ovl.operator
    def sums(x):
        (i, j), y = ovl.position_in(x.shape), ovl.output_like(x)
        _ = x[i, j + 1]
        y[i, j] = sum(x[i, k] for k in range(x.shape[1]))
        return y

    with pytest.raises(IndexError, match="index 20"):
        ovl.evaluate(sums(doubles(3, 20)))
