"""Defining and applying operators, and their handles."""

import functools

import numpy as np
import pytest

import ovl_tf as ovl

X = np.float32([1, 2, 3])


def run(outs):
    return ovl.evaluate(outs, "python")


@ovl.operator
def scaled(x, factor=2):
    """Doubles, unless told otherwise."""
    pos = ovl.position_in(x.shape)
    y = ovl.output(x.tensor_type)
    y[pos] = x[pos] * factor
    return y


@ovl.operator(name="multiples")
def several(x, count=None):
    pos = ovl.position_in(x.shape)
    ys = [ovl.output_like(x) for _ in range(count)]
    for k, y in enumerate(ys):
        y[pos] = x[pos] * k
    return ys[::-1]


def test_decorated_function_keeps_its_name_and_doc():
    assert (scaled.__name__, scaled.__doc__) == ("scaled", "Doubles, unless told otherwise.")


def test_return_order_is_output_order():
    assert [y.tolist() for y in run(several(X, count=3))] == [[2, 4, 6], [1, 2, 3], [0, 0, 0]]


def test_variadic_tensors_and_constants():
    @ovl.operator()
    def combine(first, *rest, how=None, **offsets):
        pos = ovl.position_in(first.shape)
        y = ovl.output_like(first)
        y[pos] = functools.reduce(how, [x[pos] for x in (first, *rest)]) + sum(offsets.values())
        return y

    assert run(combine(X, X, X, how=lambda a, b: a * b, p=1, q=2)).tolist() == [4, 11, 30]


def test_none_constants():
    with pytest.raises(ValueError, match="`count` of operator 'multiples' is None"):
        several(X)

    @ovl.operator(forbid_none_valued_constants=False)
    def optional(x, factor=None):
        return scaled.function(x, 5 if factor is None else factor)

    assert run(optional(X)).tolist() == [5, 10, 15]


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: scaled(), "takes 1 input"),
        (lambda: scaled(X, 3), "constants by keyword"),
        (lambda: scaled(X, fctor=3), "no constant `fctor`"),
        (lambda: scaled("text"), "must be a tensor"),
        (lambda: scaled(None), "must be a tensor"),
        (lambda: scaled([[1], [2, 3]]), "not a tensor"),
        (lambda: scaled(X.astype(np.complex64)), "not a supported dtype"),
        (lambda: scaled(np.ma.array(X)), "masked"),
        (lambda: scaled(several(X, count=2)), "has 2 outputs"),
        (lambda: several(X, count=2).shape, "has 2 outputs"),
        (lambda: bool(scaled(X)), "no value yet"),
        (lambda: ovl.evaluate(X), "applying an operator"),
    ],
)
def test_wrong_arguments(call, pattern):
    with pytest.raises(TypeError, match=pattern):
        call()


def test_class_form_takes_constants_anywhere():
    class Affine(ovl.Operator):
        def op(self, x, slope, shift):
            pos = ovl.position_in(x.shape)
            y = ovl.output_like(x)
            y[pos] = self.combine(x[pos] * slope, shift[pos])
            return y

        def combine(self, a, b):
            return a + b

    handle = Affine(X, X, slope=10)
    assert isinstance(handle, Affine)
    assert run(scaled(handle)).tolist() == [22, 44, 66]


def test_handles_index_unpack_and_describe():
    handle = several(X, count=2)
    first, second = handle
    assert (len(handle), first.shape, first.dtype, second.rank) == (2, (3,), np.float32, 1)
    assert scaled(X).shape == [3] and scaled(X).tensor_type == ovl.TensorType(3, ovl.float32)
    assert run([handle[0]]).tolist() == [1, 2, 3]
    assert [y.tolist() for y in run([scaled(first), handle[-1]])] == [[2, 4, 6], [0, 0, 0]]


def test_infix_on_handles():
    h = scaled(X)
    assert run((1 - h) * h / 2 + -h % 5).tolist() == [2, -5, -11]
    assert run(X + h).tolist() == [3, 6, 9]
    results = run([h < 4, h <= 4, h > 4, h >= 4, h == 4, h != 4])
    assert ["".join(str(int(b)) for b in r) for r in results] == "100 110 001 011 010 101".split()
    with pytest.raises(TypeError, match="fractional"):
        scaled(np.int32([1])) * 0.5


def test_long_chains_do_not_recurse():
    handle = scaled(X)
    for _ in range(3000):
        handle = scaled(handle, factor=1)
    assert ovl.evaluate(handle, "python", opt_level=2).tolist() == [2, 4, 6]


def test_arrays_of_any_layout():
    base = np.arange(24, dtype=np.float32).reshape(4, 6)
    unaligned = np.frombuffer(b"\0" + base.tobytes(), np.float32, offset=1).reshape(4, 6)
    views = [base.T.copy().T, base[::-1, ::-1], base.astype(">f4"), unaligned]
    for view in [*views, np.broadcast_to(base[0], (4, 6))]:
        np.testing.assert_array_equal(ovl.evaluate(scaled(view)), view * 2)


def test_python_numbers_and_lists():
    assert run(scaled(1.5)).dtype == np.float64
    assert run(scaled([[1, 2]])).tolist() == [[2, 4]]
    assert run(ovl.stdops.add(X, [0.5, 0.5, 0.5])).dtype == np.float32


def test_tensor_attributes():
    @ovl.operator
    def inspect(x):
        assert x.shape == [2, 3] and x.shape == (2, 3) and x.shape != [3, 2]
        assert x.shape[:1] + [7] == (2,) + x.shape[1:0] + (7,)  # noqa: RUF005
        assert (type(x.rank), x.size, x.dtype) == (int, 6, np.int16)
        assert x.tensor_type == ovl.TensorType([2, 3], "int16") == ovl.TensorType.like(x)
        assert ovl.position_in(x.shape).dtype == ovl.int64
        return ovl.output(4, np.bool_)

    assert run(inspect(np.zeros((2, 3), np.int16))).tolist() == [False] * 4


def test_limits():
    assert ovl.max_value(ovl.int8) == 127 and ovl.min_value(np.int8) == ovl.lowest_value("int8")
    single = np.finfo(np.float32)
    assert (ovl.min_value(ovl.float32), ovl.lowest_value(ovl.float32)) == (single.tiny, single.min)
    assert (ovl.epsilon(ovl.bfloat16), ovl.max_value(ovl.float16)) == (2**-7, 65504)


def test_interpreter_reports_conflicting_stores():
    @ovl.operator
    def racing(x):
        (i,) = ovl.position_in(x.shape)
        y = ovl.output_like(x)
        y[i // 2] = x[i]
        return y

    with pytest.raises(RuntimeError, match=r"conflicting stores: workers \[0\] and \[1\]"):
        run(racing(X))
    assert run(racing(np.ones(3))).tolist() == [1, 1, 0]


def test_unknown_target_and_level():
    with pytest.raises(ValueError, match="'cpp'"):
        ovl.evaluate(scaled(X), "fortran")
    with pytest.raises(ValueError, match="opt_level"):
        ovl.evaluate(scaled(X), opt_level=7)


@pytest.mark.parametrize("target", ["cpp", "python"])
def test_profile(target):
    values, times = ovl.profile(scaled(scaled(X)), target, profiling_iterations=4, opt_level=2)
    assert [value.tolist() for value in values] == [[4, 8, 12]]
    assert list(times) == ["scaled", "scaled_2"]
    assert all(ms.shape == (4,) and (ms > 0).all() for ms in times.values())


def test_explain():
    text = ovl.explain(scaled(np.ones(100, np.float32)))
    (kernel,) = text.kernels
    assert "- vectorised across workers" in text
    for title, section in (("IR", kernel.ir), ("C++", kernel.cpp), ("CUDA", kernel.cuda)):
        assert "scaled" in section and f"--- {title} ---\n{section}" in text


@pytest.mark.parametrize("name", ["float", "naïve", 'a"b', "", "1; abort()", "变量"])
def test_names_never_become_code(name):
    def kernel(int, NULL, task):
        active = ovl.position_in(int.shape)
        kLanes = ovl.output_like(int)
        kLanes[active] = int[active] + NULL[active] * task[active]
        return kLanes

    assert ovl.evaluate(ovl.operator(name=name)(kernel)(X, X, X)).tolist() == [2, 6, 12]
