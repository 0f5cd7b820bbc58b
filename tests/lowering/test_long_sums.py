"""Long float32 sums neither stall nor drift, and short ones pay nothing for it."""

import numpy as np
import pytest
from support import plans, programs
from support.differentiable import gradient_graph, graph_of
from support.long_sum_programs import IN_A_WORKER, SCATTERED, summed
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl
from ovl_tf.runtime.evaluate import run_graph

WAYS = pytest.mark.parametrize("way", [*IN_A_WORKER, *SCATTERED])
TENTH = np.float32(0.1)


def assert_accurate(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def sums_as_written(handle):
    """In every launch: with nothing in float64, and no tally."""
    versions = plans.cpu_versions(handle)
    return not any(ovl.float64 in plans.dtypes(each) or each.scattered for each in versions)


@WAYS
def test_one_kernel_serves_long_and_short_sums(way):
    for rows, columns in ((200_000, 19), (1_000_000, 1), (300, 70)):
        handle, expected = summed(way, rows, columns, unknown)
        assert_accurate(ovl.evaluate(handle), expected)


@pytest.mark.parametrize("way", ["one_loop", "nested", "while", "local_element", "rows"])
@pytest.mark.parametrize(("columns", "opt_level"), [(1, 3), (19, 0)])
def test_sums_of_a_known_length(way, columns, opt_level):
    handle, expected = summed(way, 200_000, columns)
    assert_accurate(ovl.evaluate(handle, opt_level=opt_level), expected)


@pytest.mark.parametrize("way", ["one_loop", "rows"])
def test_sums_of_halves(way):
    handle, expected = summed(way, 300_000, 2, dtype=np.float16)
    np.testing.assert_array_equal(ovl.evaluate(handle), expected.astype(np.float16))


@pytest.mark.parametrize("way", ["one_loop", "local_element", "rows"])
def test_the_interpreter_agrees(way):
    handle, expected = summed(way, 12_000, 1, unknown)
    assert_accurate(ovl.evaluate(handle, "python"), expected)


@pytest.mark.parametrize("way", ["counted_by_data", "while"])
def test_no_iteration_is_lost_where_a_loop_changes_to_float64(way):
    x, counts = np.arange(4200 * 9).reshape(4200, 9) % 7, np.arange(4092, 4101)
    handle, _ = summed(way, 100, 1, unknown)
    graph, _ = graph_of(handle)
    (found,) = run_graph(graph, [x.astype(np.float32), counts])
    assert found.tolist() == [x[:count, j].sum() for j, count in enumerate(counts)]


@known_and_unknown
def test_nested_loops_that_are_each_short(wrap):
    @ovl.operator
    def all_pairs(x):
        ovl.position_in(())
        total, out = ovl.variable(0, x.dtype), ovl.output((), x.dtype)
        for a in ovl.arange(x.shape[0]):
            for b in ovl.arange(x.shape[0]):
                total += x[a] * x[b]
        out[()] = total
        return out

    x = np.full(4000, TENTH)
    assert_accurate(ovl.evaluate(all_pairs(wrap(x)), opt_level=1), 4000**2 * float(TENTH * TENTH))


@known_and_unknown
def test_every_step_of_a_running_sum(wrap):
    x = np.full(1_000_000, TENTH)
    found = ovl.evaluate(ovl.stdops.cumsum(wrap(x), axis=0))
    assert_accurate(found, np.cumsum(x, dtype=np.float64))


@pytest.mark.parametrize("slots", [2, 100_000])
def test_fifty_million_terms_in_one_slot(slots):
    @ovl.operator
    def tenths(slot):
        ovl.position_in(50_000_000)
        out = ovl.output(slots, ovl.float32)
        ovl.scatter_add(out, slot[0], 0.1)
        return out

    assert_accurate(ovl.evaluate(tenths(np.int32([1])))[:2], [0, 5_000_000])


@pytest.mark.parametrize("common", [0, 100_000])
@pytest.mark.parametrize("width", [1, 19])
def test_rows_of_a_large_table_of_which_one_may_be_common(rng, common, width):
    @ovl.operator
    def add_rows(x, ids):
        (i, j), table = ovl.position_in(x.shape), ovl.output([20_000, x.shape[1]], x.dtype)
        ovl.scatter_add(table, (ids[i], j), x[i, j])
        return table

    ids = rng.permutation(np.int32([*rng.integers(0, 20_000, 9000), *[19_999] * common]))
    found = ovl.evaluate(add_rows(unknown(np.full((len(ids), width), TENTH)), unknown(ids)))
    terms = np.bincount(ids, minlength=20_000)[:, None].repeat(width, 1)
    assert_accurate(found, terms * float(TENTH))


def gradient(handle, seed):
    graph, arrays = graph_of(handle)
    return run_graph(gradient_graph(graph, arrays, [seed]), [*arrays, seed])[0]


def test_the_gradient_of_a_gather_that_reads_one_element():
    @ovl.operator
    def gather(table, ids):
        i, y = ovl.position_in(ids.shape), ovl.output(ids.shape, table.dtype)
        y[i] = table[ids[i]]
        return y

    ids = np.ones(40_000_000, np.int8)
    found = gradient(gather(np.float32([1, 2, 3]), ids), np.ones(ids.shape, np.float32))
    assert found.tolist() == [0, 40_000_000, 0]


@known_and_unknown
def test_the_gradient_of_a_broadcast(wrap):
    @ovl.operator
    def add_bias(bias, x):
        (i, j), y = ovl.position_in(x.shape), ovl.output_like(x)
        y[i, j] = x[i, j] + bias[j]
        return y

    x = np.full((500_000, 9), TENTH)
    assert_accurate(gradient(add_bias(wrap(x[0]), wrap(x)), x), np.full(9, 500_000 * float(TENTH)))


def test_compensated_summation_is_not_undone():
    @ovl.operator
    def kahan(x):
        ovl.position_in(())
        total, lost = ovl.variable(0, x.dtype), ovl.variable(0, x.dtype)
        for k in ovl.arange(x.shape[0]):
            term = x[k] - lost
            new = total + term
            lost <<= (new - total) - term
            total <<= new
        out = ovl.output((), x.dtype)
        out[()] = total
        return out

    x = np.full(1_000_000, TENTH)
    np.testing.assert_allclose(ovl.evaluate(kahan(x)), x.sum(dtype=np.float64), rtol=2e-7)


@pytest.mark.parametrize(
    "way", ["one_loop", "nested", "break", "local_element", "rows", "own_element"]
)
def test_a_sum_that_is_known_to_be_short_stays_as_written(way):
    assert sums_as_written(summed(way, 4000, 19)[0])
    assert not sums_as_written(summed(way, 200_000, 19)[0])


def test_sums_that_start_again_or_spread_over_elements_are_short():
    @ovl.operator
    def windows(x):
        ovl.position_in(())
        total, copies = ovl.variable(0, x.dtype), ovl.zeros(x.shape, x.dtype)
        y = ovl.output_like(x)
        for i in ovl.arange(x.shape[0]):
            total <<= 0
            for k in ovl.arange(ovl.maximum(i - 8, 0), i):
                total += x[k]
            copies[i] += total
            y[i] = copies[i // 2]
        return y

    assert sums_as_written(windows(unknown(programs.floats(9))))


def test_a_launch_with_short_sums_gives_the_bits_of_float32():
    handle, _ = summed("one_loop", 4000, 19, unknown)
    row = np.linspace(0.1, 0.2, 19).astype(np.float32)
    np.testing.assert_array_equal(ovl.evaluate(handle), np.cumsum(np.tile(row, (4000, 1)), 0)[-1])


@pytest.mark.parametrize("way", ["break", "counted_by_data"])
def test_a_long_sum_still_reports_a_bad_index(way):
    graph, _ = graph_of(summed(way, 100, 1, unknown)[0])
    with pytest.raises(IndexError, match="index 5000 is out of range for axis 0 of tensor 'x'"):
        run_graph(graph, [np.ones((5000, 1), np.float32), np.int64([5003])])


@pytest.mark.parametrize("entries", [100, 50_000])
def test_a_sparse_row_that_repeats_one_column(entries):
    values, columns = np.full(entries, 0.1, np.float32), np.zeros(entries, np.int32)
    to_dense = ovl.operator(name=f"to_dense{entries}")(ovl.stdops.csr_to_dense.function)
    found = ovl.evaluate(to_dense(np.int32([0, entries]), columns, values, columns=300_000))
    np.testing.assert_allclose(found[0, :2], [entries * float(values[0]), 0], 1e-5)
