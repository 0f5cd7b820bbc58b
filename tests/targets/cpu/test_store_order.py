"""Workers that store to one element are refused where that is certain, and else run in order."""

import inspect

import numpy as np
import pytest
from support import plans
from support.differentiable import gradient_graph, graph_of
from support.programs import floats
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl
from ovl_tf import stdops
from ovl_tf.runtime.evaluate import run_graph


def on_a_grid(body, x):
    """Applies an operator that has a worker (i, j) for each element of `x`."""

    # Under one name, sizes that change from call to call would become unknown.
    @ovl.operator(name=f"{body.__name__}{x.shape if isinstance(x, np.ndarray) else None}")
    def operator(x):
        (i, j), y = ovl.position_in(x.shape), ovl.output_like(x)
        body(x, y, i, j)
        return y

    return operator(x)


def each(*bodies):
    return pytest.mark.parametrize("body", bodies, ids=lambda body: body.__name__)


def one_element(x, y, i, j):
    y[0, 0] = x[i, j]


def one_per_row(x, y, i, j):
    y[i, 0] = ovl.exp(x[i, j]) * 2


def own_number(x, y, i, j):
    y[0, j] = ovl.cast(i + 1, x.dtype)


def after_a_loop(x, y, i, j):
    total = ovl.variable(0, x.dtype)
    for k in ovl.arange(x.shape[1]):
        total += x[i, k]
    y[0, j] = total


def in_a_loop(x, y, i, j):
    for k in ovl.arange(x.shape[1]):
        y[0, k] = x[i, k]


@each(one_element, one_per_row, own_number, after_a_loop, in_a_loop)
def test_a_certain_conflict_is_refused_with_its_line(body):
    with pytest.raises(ovl.OperatorError, match=r"scatter_add.*one worker") as error:
        on_a_grid(body, floats(3, 4))
    lines, first = inspect.getsourcelines(body)
    assert error.value.location == (__file__, first + len(lines) - 1)


def constant(x, y, i, j):
    y[0, 0] = 1


def first_of_row(x, y, i, j):
    y[i, 0] = x[i, 0]


def cancelled(x, y, i, j):
    y[i, 0] = x[i, j - j] + x[i, j // 4] + x[i, ovl.minimum(j, 0)] + x[i, j] * 0


def guarded(x, y, i, j):
    with ovl.if_((j == 0) & (x[i, j] < 99)):
        y[i, 0] = x[i, j]


def overwritten(x, y, i, j):
    y[i, 0] = x[i, j]
    y[i, 0] = 2


def reassigned(x, y, i, j):
    value = ovl.variable(x[i, j])
    for k in ovl.arange(2):
        value <<= x[i, k]
    y[i, 0] = value


@each(constant, first_of_row, cancelled, guarded, overwritten, reassigned)
def test_workers_that_agree_or_are_guarded_are_accepted(body):
    handle = on_a_grid(body, floats(3, 4))
    np.testing.assert_array_equal(ovl.evaluate(handle), ovl.evaluate(handle, "python"))


def test_an_extent_that_is_or_may_be_one_is_accepted():
    assert ovl.evaluate(on_a_grid(one_element, np.full((1, 1), 7.0))) == 7
    assert ovl.evaluate(on_a_grid(one_element, unknown(np.full((1, 1), 7.0)))) == 7
    x = floats(300, 700)
    assert ovl.evaluate(on_a_grid(one_element, unknown(x)))[0, 0] == x[-1, -1]


def rotated(x, y, i, j):
    y[i, (j + ovl.cast(x[i, 0], ovl.int64)) % x.shape[1]] = x[i, j]


def unravelled(x, y, i, j):
    flat = j * x.shape[0] + i
    y[flat // x.shape[1], flat % x.shape[1]] = x[i, j]


def shifted_by_data(x, y, i, j):
    y[i, j + ovl.cast(x[i, 0], ovl.int64)] = x[i, j]


def in_two_loops(x, y, i, j):
    for k in ovl.arange(4):
        y[i, 4 * j + k] = x[i, j]
    for k in ovl.arange(2):
        y[i, 4 * j + 2 * k] = 0


def marked(x, y, i, j):
    y[ovl.cast(x[i, j], ovl.int64), 0] = 1


@each(constant, first_of_row, guarded, rotated, unravelled, shifted_by_data, in_two_loops, marked)
@known_and_unknown
def test_stores_that_cannot_conflict_keep_their_threads(body, wrap):
    assert not plans.orders(on_a_grid(body, wrap(floats(30, 40))))


@known_and_unknown
def test_standard_operators_keep_their_threads(wrap):
    x, starts = wrap(floats(3, 4, 5)), wrap(np.int64([0, 1, 2, 3]))
    parts = [floats(3, 2 + k % 3) for k in range(70)]
    for handle in (
        stdops.concat(x, x, concat_dim=1),
        stdops.concat(*parts, concat_dim=1),
        stdops.repeat(x, repeats=3),
        stdops.tile(x, reps=(2, 3, 2)),
        stdops.cumsum(x, axis=1),
    ):
        assert not plans.orders(handle)
    for handle in (
        stdops.sequence_expand(x, starts, x),
        stdops.batch_to_sequence(x, starts, x, reverse=True),
    ):
        (order,) = plans.orders(handle)
        assert order.offsets


@pytest.fixture(params=[1, 2, 5])
def threads(request, monkeypatch):
    monkeypatch.setenv("OVL_TF_THREADS", str(request.param))


def last_wins(ids, values, size):
    """Along the first axis."""
    y = np.zeros((size, *values.shape[1:]), values.dtype)
    present, from_the_end = np.unique(ids[::-1], return_index=True)
    y[present] = values[::-1][from_the_end]
    return y


@ovl.operator
def scatter(x, ids, size=1000):
    pos, y = ovl.position_in(x.shape), ovl.output([size, *x.shape[1:]], x.dtype)
    y[(ids[pos[0]], *pos[1:])] = x[pos]
    return y


@pytest.mark.parametrize("shape", [(500_000,), (30_000, 19)])
def test_the_last_worker_wins_and_gets_the_gradient(threads, rng, shape):
    x, ids = rng.normal(size=shape), rng.integers(0, 1000, shape[0])
    handle = scatter(unknown(x), unknown(ids))
    np.testing.assert_array_equal(ovl.evaluate(handle), last_wins(ids, x, 1000))
    (graph, arrays), seed = graph_of(handle), np.ones((1000, *shape[1:]))
    gradient, _ = run_graph(gradient_graph(graph, arrays, [seed]), [*arrays, seed])
    assert np.isclose((gradient * x).sum(), last_wins(ids, x, 1000).sum(), rtol=1e-9)


def test_rows_that_share_nothing_still_have_threads(threads, rng):
    @ovl.operator
    def scatter_rows(x, ids):
        (b, i), y = ovl.position_in(x.shape), ovl.output([x.shape[0], 100], x.dtype)
        y[b, ids[b, i]] = x[b, i]
        return y

    x, ids = floats(7, 70_001), rng.integers(0, 100, (7, 70_001))
    handle = scatter_rows(x, ids)
    assert plans.cpu_plan(handle).order.groups == 7
    expected = [last_wins(*row, 100) for row in zip(ids, x, strict=True)]
    np.testing.assert_array_equal(ovl.evaluate(handle), expected)


@pytest.mark.parametrize("overlaps", [False, True])
def test_spans_are_filled_in_order_if_they_overlap(threads, overlaps):
    @ovl.operator
    def numbered(starts):
        (s,), y = ovl.position_in(starts.shape[0] - 1), ovl.output(40_000, ovl.int64)
        for k in ovl.arange(starts[s], starts[s + 1]):
            y[k] = s
        return y

    starts, expected = np.arange(20_001) * 2, np.zeros(40_000, np.int64)
    if overlaps:
        starts = np.concatenate([starts, starts[::-1][:9999], starts[10_000:]])
    for s in range(len(starts) - 1):
        expected[starts[s] : starts[s + 1]] = s
    assert plans.cpu_plan(numbered(unknown(starts))).order.offsets == [0]
    np.testing.assert_array_equal(ovl.evaluate(numbered(unknown(starts))), expected)


@pytest.mark.parametrize("kind", ["tiles", "rows", "chunks"])
def test_plans_that_reorder_workers_are_not_used(kind):
    @ovl.operator(name=kind)
    def diagonals(x):
        n, m = x.shape
        y = ovl.output(n + m, x.dtype)
        if kind == "chunks":
            (i,) = ovl.position_in(n)
            for j in ovl.arange(m):
                y[i + j] = x[i, j]
            return y
        (j, i), total = ovl.position_in([m, n]), ovl.variable(0, x.dtype)
        for k in ovl.arange(9) if kind == "rows" else ():
            total += x[k, i]
        y[i + j] = x[i, j] + total
        return y

    n, m = (3, 40_000) if kind == "chunks" else (150, 150)
    x, expected = np.arange(n * m).reshape(n, m), np.zeros(n + m, np.int64)
    for i in range(n) if kind == "chunks" else ():
        expected[i : i + m] = x[i]
    for j in range(m) if kind != "chunks" else ():
        expected[j : j + n] = x[:, j] + (x[:9].sum(0) if kind == "rows" else 0)
    np.testing.assert_array_equal(ovl.evaluate(diagonals(x)), expected)
