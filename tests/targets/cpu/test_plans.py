"""What the passes decide: the values are tested elsewhere."""

import numpy as np
import pytest
from support import plans, programs
from support.programs import floats, integers, outputs
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl
from ovl_tf.ir.faults import axis_description
from ovl_tf.ir.nodes import Store


def applied(operator, *arrays):
    return operator(*map(unknown, arrays))


@known_and_unknown
def test_lstm_is_vectorised_with_no_checks_and_no_zeroing(wrap):
    concat, c = floats(8, 256), floats(8, 64)
    for operator, more in ((ovl.stdops.lstm, ()), (ovl.stdops.lstm_grad, (c, c))):
        handle = operator(*map(wrap, (concat, c, *more)), forget_bias=1.0)
        plan, lowered = plans.cpu_plan(handle), plans.lowered(handle)
        assert plan.workers.index.name == "unit"
        assert not (plan.interior or plan.order or plan.products)
        assert not (plans.index_checks(handle) or lowered.zeroed or lowered.margins)


def test_what_is_vectorised_across_workers():
    assert plans.cpu_plan(applied(programs.softshrink, floats(9, 99))).workers
    assert plans.cpu_plan(applied(programs.collatz, integers(1, 9, 99))).workers
    product = plans.cpu_plan(applied(programs.matmul, integers(0, 9, 9, 9), integers(0, 9, 9, 99)))
    assert product.workers.index.name == "j"


@pytest.mark.parametrize(
    ("operator", "is_scan"), [(programs.row_statistics, False), (programs.scans, True)]
)
def test_reductions_and_scans_are_vectorised_along_their_loop(operator, is_scan):
    regions = plans.cpu_plan(applied(operator, floats(9, 99))).loops.values()
    found = {(r.index.name, a.scan is not None) for r in regions for a in r.accumulators.values()}
    assert ("k", is_scan) in found


def test_a_single_worker_has_no_lanes_across_workers():
    last = plans.cpu_plans(applied(programs.single_worker, floats(), floats(99)))[-1]
    assert not last.kernel.grid and last.workers is None


def test_opt_levels():
    elementwise = applied(programs.softshrink, floats(99))
    assert plans.cpu_plan(elementwise, opt_level=0).workers is None
    assert plans.cpu_plan(elementwise, opt_level=1).workers
    looped = applied(programs.single_worker, floats(), floats(9))
    assert not plans.cpu_plan(looped, opt_level=1).loops
    assert any(plan.loops for plan in plans.cpu_plans(looped, opt_level=2))


@pytest.mark.parametrize("is_dependent", [False, True])
def test_only_dependent_iterations_stay_in_order(is_dependent):
    @ovl.operator
    def recurrence(x):
        ovl.position_in(1)
        y, local = ovl.output_like(x), ovl.zeros(x.shape[0] + 1, x.dtype)
        for i in ovl.arange(x.shape[0]):
            y[i] = local[i + 1 if is_dependent else i] = local[i] + x[i]
        return y

    assert bool(plans.cpu_plan(applied(recurrence, floats(99))).loops) != is_dependent


def test_elementwise_axes_merge_into_one():
    assert len(plans.cpu_plan(applied(programs.softshrink, floats(2, 3, 4))).kernel.grid) == 1


@pytest.mark.parametrize(
    ("operator", "arrays"),
    [
        (programs.stencil, [floats(9)]),
        (programs.transpose_and_reverse, [floats(9, 9)]),
        (programs.edit_distance, [integers(0, 3, 4, 4)] * 2),
        (programs.guarded_elif, [floats(9), integers(0, 3, 4)]),
        (programs.size_arithmetic, [floats(4, 6)]),
    ],
)
def test_indices_that_need_no_check_at_each_access(operator, arrays):
    assert all(check.needless_if for check in plans.index_checks(applied(operator, *arrays)))


def test_checks_by_kind():
    @ovl.operator
    def mixed(a, b, ids):
        i = ovl.position_in(a.shape)
        return outputs(i, a.shape, a[i] + b[i] + a[ids[0]] + a[ids[0] % a.shape[0]])

    handle = applied(mixed, floats(4), floats(4), np.int32([0]))
    a, b, _ = (axis_description(buffer, 0) for buffer in plans.program(handle).inputs)
    checks = plans.index_checks(handle)
    assert b in [check.message for check in checks if check.needless_if]
    assert [check.message for check in checks if not check.needless_if].count(a) == 1


@known_and_unknown
def test_only_partly_written_outputs_are_zeroed(wrap):
    assert "y" in plans.zeroed(programs.partly_written(wrap(floats(9))))
    for operator in (programs.transpose_and_reverse, programs.softshrink, programs.softmax):
        assert not plans.zeroed(operator(wrap(floats(9, 8))))
    assert not plans.zeroed(programs.stencil(wrap(floats(9))))


def test_explain_notes_checks_and_zeroing():
    gather = applied(programs.gather, floats(4, 3), integers(0, 4, 5))
    assert "tensor 'table' is checked at each access" in ovl.explain(gather)
    assert "`y` is zeroed first" in ovl.explain(applied(programs.partly_written, floats(9)))


def test_a_scatter_of_whole_rows_adds_contiguous_vectors():
    @ovl.operator
    def by_segment(x, ids):
        (i, j), y = ovl.position_in(x.shape), ovl.output([7, x.shape[1]], x.dtype)
        ovl.scatter_add(y, (ids[i], j), x[i, j])
        return y

    plan = plans.cpu_plan(by_segment(floats(50, 64), integers(0, 7, 50)))
    (store,) = (s for s in plans.statements([plan.kernel], Store) if s.accumulate)
    assert plan.workers.lanes.stride(store.index[0]) == 1
