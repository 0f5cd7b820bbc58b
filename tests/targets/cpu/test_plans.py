"""What the passes decide: the values are tested elsewhere."""

import numpy as np
import pytest
from support import programs
from support.programs import floats, integers, outputs
from support.symbolic import known_and_unknown, unknown

import ovl_tf as ovl


def notes(operator, *arrays, wrap=unknown, opt_level=3, **constants):
    handle = operator(*map(wrap, arrays), **constants)
    return "\n".join(ovl.explain(handle, opt_level).kernels[0].notes)


@known_and_unknown
def test_lstm_is_vectorised_with_no_checks_and_no_zeroing(wrap):
    concat, c = floats(8, 256), floats(8, 64)
    for operator, more in ((ovl.stdops.lstm, ()), (ovl.stdops.lstm_grad, (c, c))):
        found = notes(operator, concat, c, *more, wrap=wrap, forget_bias=1.0)
        assert found == "vectorised across workers, along `unit`"


@pytest.mark.parametrize(
    ("operator", "arrays", "expected"),
    [
        (programs.softshrink, [floats(9, 99)], "vectorised across workers"),
        (programs.collatz, [integers(1, 9, 99)], "vectorised across workers"),
        (programs.matmul, [floats(9, 9), floats(9, 99)], "vectorised across workers, along `j`"),
        (programs.row_statistics, [floats(9, 99)], "`k` is vectorised with a reduction"),
        (programs.scans, [floats(9, 99)], "`k` is vectorised with a scan"),
        (programs.single_worker, [floats(), floats(99)], "there is only one"),
    ],
)
def test_what_is_vectorised(operator, arrays, expected):
    assert expected in notes(operator, *arrays)


def test_opt_levels():
    assert "opt_level is 0" in notes(programs.softshrink, floats(99), opt_level=0)
    assert "opt_level is below 2" in notes(programs.single_worker, floats(), floats(9), opt_level=1)


def test_dependent_iterations_stay_in_order():
    @ovl.operator
    def recurrence(x):
        ovl.position_in(1)
        y, local = ovl.output_like(x), ovl.zeros(x.shape[0] + 1, x.dtype)
        for i in ovl.arange(x.shape[0]):
            y[i] = local[i + 1] = local[i] + x[i]
        return y

    assert "same element of `local`" in notes(recurrence, floats(99))


def test_elementwise_axes_merge_into_one():
    assert "ovl::Rows<1>" in ovl.explain(programs.softshrink(unknown(floats(2, 3, 4))))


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
    assert "at each access" not in notes(operator, *arrays)


def test_checks_by_kind():
    @ovl.operator
    def mixed(a, b, ids):
        i = ovl.position_in(a.shape)
        return outputs(i, a.shape, a[i] + b[i] + a[ids[0]] + a[ids[0] % a.shape[0]])

    found = notes(mixed, floats(4), floats(4), np.int32([0]))
    assert "tensor 'b' is checked once, at launch" in found
    assert found.count("tensor 'a' is checked at each access") == 1


@known_and_unknown
def test_only_partly_written_outputs_are_zeroed(wrap):
    assert "`y` is zeroed first" in notes(programs.partly_written, floats(9), wrap=wrap)
    for operator in (programs.transpose_and_reverse, programs.softshrink, programs.softmax):
        assert "zeroed" not in notes(operator, floats(9, 8), wrap=wrap)
    assert "zeroed" not in notes(programs.stencil, floats(9), wrap=wrap)
