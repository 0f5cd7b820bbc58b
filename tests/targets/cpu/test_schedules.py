"""The passes that change who does which work: each must be chosen, and keep NumPy's values."""

import math

import numpy as np
import pytest
from support import plans
from support.programs import floats, integers
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl
from ovl_tf import stdops
from ovl_tf.ir import primitives


def unravel(flat, shape):
    index = []
    for size in reversed(shape[1:]):
        index.insert(0, flat % size)
        flat = flat // size
    return [flat, *index]


@ovl.operator
def in_rows_of(x, size=1, scale=1):
    assert x.size % size == 0
    i, j = ovl.position_in([x.size // size, size])
    y = ovl.output([x.size // size, size], x.dtype)
    y[i, j] = x[unravel(i * size + j, x.shape)] * scale
    return y


@known_and_unknown
def test_a_reshape_copies_nothing(wrap):
    x = floats(5, 4, 3)
    handle = in_rows_of(wrap(x), size=10)
    assert plans.lowered(handle).aliases
    found = ovl.evaluate(handle)
    np.testing.assert_array_equal(found, x.reshape(6, 10))
    assert not np.shares_memory(found, x)


@known_and_unknown
def test_work_under_another_shape_needs_no_division(wrap):
    x = floats(5, 4, 3)
    handle = in_rows_of(wrap(x), size=10, scale=2)
    assert len(plans.cpu_plan(handle).kernel.grid) == 1
    assert not plans.index_checks(handle)
    assert plans.primitives(handle).isdisjoint(primitives.DIVISIONS)
    np.testing.assert_array_equal(ovl.evaluate(handle), 2 * x.reshape(6, 10))


def test_an_index_that_is_only_right_when_flattened_is_still_an_error():
    @ovl.operator
    def overrun(x):
        k, y = ovl.position_in(x.size), ovl.output(x.size, x.dtype)
        y[k] = x[k // 6, k % 6]
        return y

    with pytest.raises(IndexError, match="axis 1"):
        ovl.evaluate(overrun(floats(3, 4)))


@ovl.operator
def standardise(x):
    """Three long loops in one worker, each needing the one before."""
    ovl.position_in(())
    y, first = ovl.output_like(x), ovl.output((), x.dtype)
    first[()] = x[0]
    mean, peak = ovl.variable(0, x.dtype), ovl.variable(0, x.dtype)
    for k in ovl.arange(x.shape[0]):
        mean += x[k] / x.shape[0]
    for k in ovl.arange(x.shape[0]):
        peak <<= ovl.maximum(peak, abs(x[k] - mean))
    for k in ovl.arange(x.shape[0]):
        y[k] = (x[k] - mean) / peak
    return y, first


@pytest.mark.parametrize("size", [2, 4095, 4096, 8193, 100_001])
def test_long_loops_of_one_worker_are_spread(size):
    x = np.random.default_rng(0).normal(3, 1, size)
    handle = standardise(unknown(x))
    assert len(plans.cpu_plans(handle)) == 6
    y, first = ovl.evaluate(handle)
    np.testing.assert_allclose(y, (x - x.mean()) / abs(x - x.mean()).max(), atol=1e-12)
    assert first == x[0]


def test_loops_keep_their_order_below_level_2():
    assert len(plans.cpu_plans(standardise(unknown(np.ones(9))), opt_level=1)) == 1


@pytest.mark.parametrize("axis", [None, 0, (0, 1), (1, 2)])
def test_long_reductions_are_spread(axis):
    x = integers(-9, 9, 701, 3, 67) if axis != (1, 2) else integers(-9, 9, 3, 701, 67)
    handle = stdops.reduce_sum(x, axis=axis)
    chunks, rest = (plan.kernel for plan in plans.cpu_plans(handle))
    assert math.prod(chunks.grid) > math.prod(rest.grid)
    np.testing.assert_array_equal(ovl.evaluate(handle), x.sum(axis))


@pytest.mark.parametrize("opt_level", [1, 3])
def test_a_long_mean_does_not_stall(opt_level):
    x = np.full(1 << 25, 0.1, np.float32)
    assert ovl.evaluate(stdops.reduce_mean(x), opt_level=opt_level) == x[0]


def test_a_spread_loop_still_reports_a_bad_index():
    @ovl.operator
    def gathered_sum(x, ids):
        ovl.position_in(())
        total, out = ovl.variable(0, x.dtype), ovl.output((), x.dtype)
        for k in ovl.arange(ids.shape[0]):
            total += x[ids[k]]
        out[()] = total
        return out

    for place in (5, 99_999):
        ids = np.zeros(100_000, np.int32)
        ids[place] = 7
        with pytest.raises(IndexError, match="index 7"):
            ovl.evaluate(gathered_sum(floats(3), ids))


@ovl.operator
def swap_and_add(x, y, by_input=False):
    """The last two axes of `x` are swapped."""
    if by_input:
        n, j, i = ovl.position_in(x.shape)
    else:
        n, i, j = ovl.position_in(y.shape)
    assert x.shape == [y.shape[0], y.shape[2], y.shape[1]]
    out = ovl.output_like(y)
    out[n, i, j] = x[n, j, i] + y[n, i, j]
    return out


@pytest.mark.parametrize("by_input", [False, True])
@pytest.mark.parametrize("shape", [(2, 65, 129), (1, 3, 200), (3, 64, 1), (2, 0, 70)])
def test_transposes_are_tiled(shape, by_input):
    y = floats(*shape)
    x = floats(shape[0], shape[2], shape[1])
    handle = swap_and_add(unknown(x), unknown(y), by_input=by_input)
    assert plans.cpu_plan(handle).is_tiled
    np.testing.assert_array_equal(ovl.evaluate(handle), x.transpose(0, 2, 1) + y)


@pytest.mark.parametrize(("dtype", "rows"), [(np.float16, 70), (np.uint8, 3)])
def test_tiles_of_narrow_types_and_short_axes(dtype, rows):
    x, y = integers(0, 99, 2, 3001, rows).astype(dtype), integers(0, 9, 2, rows, 3001).astype(dtype)
    assert plans.cpu_plan(swap_and_add(x, y)).is_tiled
    np.testing.assert_array_equal(ovl.evaluate(swap_and_add(x, y)), x.transpose(0, 2, 1) + y)


@ovl.operator
def blur(x):
    columns = x.shape[1]
    i, j = ovl.position_in(x.shape)
    total, y = ovl.variable(x[i, (j + columns - 1) % columns], x.dtype), ovl.output_like(x)
    for step in ovl.arange(-2, 3):
        total += x[i, ovl.minimum(ovl.maximum(j + step, 0), columns - 1)]
    with ovl.if_((i > 0) & (j != columns - 1)):
        total += x[i - 1, j + 1]
    y[i, j] = total
    return y


@pytest.mark.parametrize("columns", [1, 4, 5, 21, 37, 20_001])
def test_the_middle_of_a_row_skips_the_tests_for_its_edges(columns):
    x = integers(0, 99, 3, columns)
    expected = np.roll(x, 1, 1)
    for step in range(-2, 3):
        expected += x[:, np.clip(np.arange(columns) + step, 0, columns - 1)]
    expected[1:, :-1] += x[:-1, 1:]
    assert plans.cpu_plan(blur(unknown(x))).interior
    np.testing.assert_array_equal(ovl.evaluate(blur(unknown(x))), expected)


@ovl.operator
def nearest(queries, points):
    q, found = ovl.position_in(queries.shape[0]), ovl.output(queries.shape[0], ovl.int64)
    best, where = ovl.variable(np.inf, queries.dtype), ovl.variable(0, ovl.int64)
    for p in ovl.arange(points.shape[0]):
        distance = ovl.variable(0, queries.dtype)
        for k in ovl.arange(16):
            distance += (queries[q, k] - points[p, k]) ** 2
        with ovl.if_(distance < best):
            best <<= distance
            where <<= p
    found[q] = where
    return found


def test_a_row_that_is_read_again_and_again_is_packed():
    queries, points = floats(77, 16), floats(50, 16) * 2
    handle = nearest(unknown(queries), unknown(points))
    (row,) = plans.local_tensors(plans.cpu_plan(handle))
    assert (row.name, row.shape) == ("queries_row", (16,))
    distances = ((queries[:, None] - points) ** 2).sum(-1)
    np.testing.assert_array_equal(ovl.evaluate(handle), distances.argmin(1))
    # With no points, the queries are never read, so they may be too short.
    short = nearest(unknown(floats(77, 1)), unknown(floats(0, 16)))
    assert not ovl.evaluate(short).any()
    with pytest.raises(IndexError, match="queries"):
        ovl.evaluate(nearest(unknown(floats(77, 1)), unknown(points)))


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint32])
def test_division_by_a_power_of_two_follows_python(dtype):
    @ovl.operator
    def split_bits(x):
        k, high, low = ovl.position_in(x.shape), ovl.output_like(x), ovl.output_like(x)
        high[k], low[k] = x[k] // 8, x[k] % 8
        return high, low

    x = np.array([*range(-20, 20), np.iinfo(dtype).min, np.iinfo(dtype).max]).astype(dtype)
    assert primitives.RIGHT_SHIFT in plans.primitives(split_bits(x))
    np.testing.assert_array_equal(ovl.evaluate(split_bits(x)), divmod(x, 8))


@known_and_unknown
def test_outputs_written_in_parts_are_not_zeroed(wrap):
    x = floats(5, 7)
    assert not plans.zeroed(stdops.cumsum(wrap(x), axis=0))
    assert not plans.zeroed(stdops.concat(wrap(x), wrap(x[:, :3]), concat_dim=1))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_small_integers_are_scaled_in_float32_with_the_bits_of_float64(dtype):
    @ovl.operator
    def scaled(x):
        pos, y = ovl.position_in(x.shape), ovl.output(x.shape, ovl.float32)
        y[pos] = x[pos] / 255.0
        return y

    x = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype)
    assert ovl.float64 not in plans.dtypes(plans.lowered(scaled(x)))
    np.testing.assert_array_equal(ovl.evaluate(scaled(x)), (x / 255.0).astype(np.float32))


@known_and_unknown
@pytest.mark.parametrize("mirrored", [False, True])
def test_sides_of_a_branch_that_store_to_different_elements_leave_zeros(wrap, mirrored):
    @ovl.operator
    def folded(x):
        ovl.position_in(())
        n = x.shape[0]
        y = ovl.output([n, n], x.dtype)
        for i in ovl.arange(n):
            for j in ovl.arange(n):
                with ovl.if_(i < j):
                    y[i, j] = 1
                with ovl.else_():
                    y[(n - 1 - i, n - 1 - j) if mirrored else (j, i)] = 1
        return y

    handle = folded(wrap(floats(7)))
    assert plans.zeroed(handle) == ["y"]
    np.testing.assert_array_equal(ovl.evaluate(handle), np.triu(np.ones((7, 7))))


def test_the_middle_of_a_row_may_need_sizes_that_its_edges_do_not():
    @ovl.operator
    def plus_a_third_along(x):
        (j,), y = ovl.position_in(x.shape), ovl.output_like(x)
        y[j] = x[j] + x[ovl.where(j > 0, x.shape[0], 0) // 3]
        return y

    x = floats(50)
    assert plans.cpu_plan(plus_a_third_along(unknown(x))).interior
    found = ovl.evaluate(plus_a_third_along(unknown(x)))
    np.testing.assert_array_equal(found, [2 * x[0], *(x[1:] + x[16])])


def test_a_dividend_that_is_not_finite_is_no_index():
    @ovl.operator
    def remainder_of_infinity(x):
        k, y = ovl.position_in(x.shape), ovl.output_like(x)
        y[k] = np.inf % x[k]
        return y

    assert np.isnan(ovl.evaluate(remainder_of_infinity(floats(3)))).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.float64, np.uint8, np.bool_])
@pytest.mark.parametrize("times", [2, 3])
def test_neighbours_that_share_a_quotient_are_stored_together(dtype, times):
    @ovl.operator
    def repeated(x):
        i, j = ovl.position_in([x.shape[0], times * x.shape[1]])
        y = ovl.output([x.shape[0], times * x.shape[1]], x.dtype)
        y[i, j] = x[i, j // times] if j % times else x[i, 0]
        return y

    x = integers(0, 3, 3, 139).astype(dtype)
    expected = np.repeat(x, times, 1)
    expected[:, ::times] = x[:, :1]
    assert plans.cpu_plan(repeated(unknown(x))).workers.interleaved
    np.testing.assert_array_equal(ovl.evaluate(repeated(unknown(x))), expected)
