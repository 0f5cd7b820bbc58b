"""`if_`, `arange`, `while_` and `variable`: among plain Python, and with no source to translate."""

import contextlib
import inspect
import textwrap

import numpy as np
import pytest

import ovl_tf as ovl

X = np.array([1.0, 2, 3])


def each_worker(function):
    @ovl.operator
    def built(x):
        (i,) = ovl.position_in(x.shape)
        y = ovl.output_like(x)
        y[i] = function(x, i)
        return y

    return ovl.evaluate(built(X), "python").tolist()


def without_source(function):
    scope = dict(globals())
    text = textwrap.dedent(inspect.getsource(function))
    exec(text[text.index("def ") :], scope)
    return scope[function.__name__]


ANYWHERE, WITH_SOURCE = [], []


def gives(expected, cases):
    return lambda function: cases.append(pytest.param(function, expected, id=function.__name__))


@gives([11, 22, 33], ANYWHERE)
def ladder(x, i):
    v = ovl.variable(0, x.dtype)
    with ovl.if_(x[i] < 2):
        v <<= 11
    with ovl.elif_(x[i] < 3):
        v <<= 22
    with ovl.else_():
        v <<= 33
    return v


@gives([0, 1, 1], ANYWHERE)
def jumps(x, i):
    total = ovl.variable(0, x.dtype)
    for k in ovl.arange(3):
        with ovl.if_(k == 1):
            ovl.continue_()
        with ovl.if_(k >= i):
            ovl.break_()
        total += x[k]
    return total


@gives([16, 16, 12], ANYWHERE)
def doubling(x, i):
    v = ovl.variable(x[i])
    with ovl.while_(lambda: v < 10):
        v *= 2
    return v


@gives([0, 1, 3], ANYWHERE)
def name_carried_by_arange(x, i):
    total = 0
    for k in ovl.arange(i):
        total = total + x[k]
    return total


@gives([1, 4, 6], ANYWHERE)
def name_assigned_under_if(x, i):
    scale = 1.0
    with ovl.if_(x[i] > 1):
        scale = 2.0
    return x[i] * scale


@gives([2, 2, 3], ANYWHERE)
def name_assigned_in_both_arms(x, i):
    with ovl.if_(x[i] > 2):
        larger = x[i]
    with ovl.else_():
        larger = 2
    return larger


class Box:
    size = 0


def resize(size):
    Box.size = size


@gives([1, 5, 5], ANYWHERE)
def class_attribute_set_by_a_helper(x, i):
    resize(1)
    with ovl.if_(x[i] > 1):
        resize(5)
    return Box.size


@gives([0, 1, 3], ANYWHERE)
def items_carried_by_arange(x, i):
    sums = {"x": [0.0]}
    for k in ovl.arange(i):
        sums["x"][0] += x[k]
    return sums["x"][0]


def elements(x):
    for k in ovl.arange(x.shape[0]):
        yield x[k]


@contextlib.contextmanager
def positive(value):
    with ovl.if_(value > 0):
        yield


@gives([5, 3, 0], ANYWHERE)
def own_generator_and_context_manager(x, i):
    total = ovl.variable(0, x.dtype)
    for element in elements(x):
        with positive(element - x[i]):
            total += element
    return total


@gives([1, 1, 1], WITH_SOURCE)
def a_second_name_is_a_copy(x, i):
    v = ovl.variable(x[i])
    old = v
    v <<= v + 1
    return v - old


@gives([2, 3, 4], ANYWHERE)
def a_helper_assigns_its_argument(x, i):
    def bump(variable):
        variable += 1

    v = ovl.variable(x[i])
    bump(v)
    return v


@gives([1, 1, 3], WITH_SOURCE)
def pythons_jumps_out_of_builder_blocks(x, i):
    total = 0
    for k in ovl.arange(3):
        with positive(k == 1):
            continue
        with ovl.if_(k > i):
            break
        total += k or 1
    return total


@gives([0, 1, 3], WITH_SOURCE)
def break_out_of_an_exit_stack(x, i):
    total = 0
    for k in range(3):
        with contextlib.ExitStack() as stack:
            stack.enter_context(ovl.if_(k == i))
            break
        total += x[k]
    return total


@gives([0, 1, 3], WITH_SOURCE)
def builder_jump_out_of_plain_blocks(x, i):
    total = ovl.variable(0, x.dtype)
    for k in range(x.shape[0]):
        if k == i:
            ovl.break_()
        total += x[k]
    return total


@gives([16, 16, 12], WITH_SOURCE)
def name_carried_by_while(x, i):
    v = x[i]
    with ovl.while_(lambda: v < 10):
        v = v * 2
    return v


@gives([8, 8, 8], WITH_SOURCE)
def counted_generator(x, i):
    return sum(map(lambda pair: pair[0] * pair[1], enumerate(elements(x))))  # noqa: C417


@pytest.mark.parametrize(("function", "expected"), ANYWHERE + WITH_SOURCE)
def test_with_source(function, expected):
    assert each_worker(function) == expected


def test_a_stored_variable_is_a_copy():
    def change(x, i):
        v, history = ovl.variable(x[i]), [0]
        history[0] = v
        v += 1
        return v - history[0]

    assert each_worker(change) == [1, 1, 1]


@pytest.mark.parametrize(("function", "expected"), ANYWHERE)
def test_without_source(function, expected):
    assert each_worker(without_source(function)) == expected


@pytest.mark.parametrize(("function", "expected"), WITH_SOURCE)
def test_what_needs_source_is_refused_without(function, expected):
    with pytest.raises(ovl.OperatorError, match='File "<string>", line'):
        each_worker(without_source(function))


@pytest.mark.parametrize(
    ("body", "pattern"),
    [
        ("return 1 if x[i] > 0 else 2", "source of `f` cannot be found"),
        ("items = iter([1, 2, 3])\nfor k in ovl.arange(3): next(items)", "`items` is changed"),
        ("import random\nfor k in ovl.arange(3): random.random()", "`random` is changed"),
        ("terms = []\nwith ovl.if_(x[i] > 1): terms.append(1)", "`terms` is changed"),
        ("for k in ovl.arange(3): break", "half traced"),
        ("with ovl.if_(x[i] > 1): return 1", "has no source"),
        ("return len([k for k in ovl.arange(3)])", "cannot go into a list"),
        ("best = None\nfor k in ovl.arange(3): best = 1 if best is None else 2", "is None before"),
    ],
)
def test_mistakes_without_source(body, pattern):
    scope = {"ovl": ovl}
    exec(f"def f(x, i):\n{textwrap.indent(body, ' ')}\n return 0", scope)
    with pytest.raises(ovl.OperatorError, match=pattern):
        each_worker(scope["f"])
