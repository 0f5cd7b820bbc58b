"""Wrong operators. Each body gets an input `x`, the position and an output `y` like `x`."""

import contextlib
import inspect
import itertools
import math
import random
import re
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import ovl_tf as ovl

X = np.float32([1, 2, 3])
MISTAKES = []


class Mistake(NamedTuple):
    body: object
    error: type
    pattern: str


def raises(error, pattern):
    return lambda body: MISTAKES.append(Mistake(body, error, pattern))


def assert_reported(mistake, apply):
    def wrong(x):
        pos, y = ovl.position_in(x.shape), ovl.output_like(x)
        mistake.body(x, pos, y)
        return y

    is_whole = len(inspect.signature(mistake.body).parameters) == 1
    with pytest.raises(mistake.error) as caught:
        apply(ovl.operator(mistake.body if is_whole else wrong))
    assert isinstance(caught.value, ovl.OperatorError)
    assert re.search(mistake.pattern, str(caught.value), re.DOTALL), str(caught.value)
    lines, first = inspect.getsourcelines(mistake.body)
    line = first + next((k for k, text in enumerate(lines) if "# here" in text), 0)
    assert f'File "{__file__}", line {line}' in str(caught.value), str(caught.value)


@raises(SyntaxError, "inside a loop")
def break_outside_loop(x, pos, y):
    ovl.break_()  # here


@raises(SyntaxError, "straight after")
def else_without_if(x, pos, y):
    with ovl.else_():  # here
        y[pos] = 1


@raises(SyntaxError, "straight after")
def statement_before_elif(x, pos, y):
    with ovl.if_(x[pos] > 1):
        y[pos] = 1
    y[pos] = 2
    with ovl.elif_(x[pos] > 0):  # here
        y[pos] = 3


@raises(SyntaxError, "straight after")
def second_else(x, pos, y):
    with ovl.if_(x[pos] > 1):
        pass
    with ovl.else_():
        pass
    with ovl.else_():  # here
        pass


@raises(SyntaxError, "`with`")
def if_without_with(x, pos, y):
    ovl.if_(x[pos] > 1)  # here


@raises(SyntaxError, "ovl.variable")
def shift_assign_to_value(x, pos, y):
    value = x[pos]
    value <<= 1  # here


@raises(SyntaxError, "ovl.variable")
def shift_assign_to_number(x, pos, y):
    value = 0
    value <<= x[pos]  # here


@raises(SyntaxError, "`value` cannot be read here")
def value_outside_block(x, pos, y):
    with ovl.if_(x[pos] > 1):
        value = x[pos] * 2
    y[pos] = value  # here


@raises(SyntaxError, "best")
def attribute_carried_from_none(x, pos, y):
    state = SimpleNamespace(best=None)
    for i in ovl.arange(3):
        state.best = x[i] if state.best is None else ovl.maximum(state.best, x[i])  # here
        y[i] = state.best


@raises(SyntaxError, "`sums` is changed")
def sum_in_a_defaultdict(x, pos, y):
    sums = defaultdict(float)
    for i in ovl.arange(3):  # here
        sums["x"] += x[i]
        y[i] = sums["x"]


@raises(TypeError, "float32 and float64.*cast")
def mixed_floats(x, pos, y):
    y[pos] = x[pos] + ovl.cast(x[pos], ovl.float64)  # here


@raises(TypeError, "300 does not fit")
def constant_too_large(x, pos, y):
    y[pos] = ovl.cast(x[pos], ovl.uint8) < 300  # here


@raises(TypeError, "must be an integer")
def float_index(x, pos, y):
    y[pos] = x[x[pos]]  # here


@raises(TypeError, "whole tensor")
def unindexed_tensor(x, pos, y):
    y[pos] = x + 1  # here


@raises(TypeError, "scatter_add")
def reading_an_output(x, pos, y):
    y[pos] += 1  # here


@raises(TypeError, "output_like")
def writing_an_input(x, pos, y):
    x[pos] = 1  # here


@raises(TypeError, "needs a dtype")
def variable_without_dtype(x, pos, y):
    ovl.variable(0)  # here


@raises(TypeError, "lambda")
def while_without_lambda(x, pos, y):
    ovl.while_(x[pos] > 0)  # here


@raises(TypeError, "complex64.*not a supported dtype")
def unsupported_dtype(x, pos, y):
    ovl.cast(x[pos], np.complex64)  # here


@raises(TypeError, "cannot depend")
def traced_size(x, pos, y):
    ovl.zeros(pos[0], x.dtype)  # here


@raises(TypeError, "not an output")
def returning_an_input(x):
    ovl.position_in(x.shape)
    return x


@raises(ValueError, "position_in")
def no_position(x):
    return ovl.output_like(x)


@raises(ValueError, "second time")
def two_positions(x, pos, y):
    ovl.position_in(x.shape)  # here


@raises(ValueError, "Return every output")
def forgotten_output(x, pos, y):
    ovl.output_like(x)  # here


@raises(ValueError, "1.5 is not a whole number")
def uneven_size(x, pos, y):
    ovl.zeros(x.shape[0] / 2, x.dtype)  # here


@raises(ValueError, "1.5 is not a whole number")
def uneven_index(x, pos, y):
    y[pos] = x[pos + x.shape[0] / 2]  # here


@raises(ValueError, "negative")
def negative_size(x, pos, y):
    ovl.zeros(x.shape[0] - 4, x.dtype)  # here


@raises(ValueError, "step")
def zero_step(x, pos, y):
    ovl.arange(0, 3, 0)  # here


@raises(IndexError, "needs 1 component")
def too_many_components(x, pos, y):
    y[pos] = x[pos, 0]  # here


@raises(IndexError, "index 3 is out of range.*`x`")
def constant_past_the_end(x, pos, y):
    y[pos] = x[3]  # here


@raises(IndexError, "not -1")
def negative_constant(x, pos, y):
    y[pos] = x[-1]  # here


@raises(SyntaxError, "`states` is changed")
def appending_in_a_loop(x, pos, y):
    states = [0]
    for i in ovl.arange(3):  # here
        states.append(states[-1] + x[i])
        y[i] = states[-1]


@raises(SyntaxError, "`terms` is changed")
def appending_under_a_condition(x, pos, y):
    terms = [x[pos]]
    with ovl.if_(pos == 1):  # here
        terms += [1]
    y[pos] = sum(terms)


@raises(SyntaxError, "`weights` is changed")
def changing_an_array_under_a_condition(x, pos, y):
    weights = np.array([np.nan, 1])
    with ovl.if_(pos == 1):  # here
        weights[1] = 2
    y[pos] = weights[1]


@raises(SyntaxError, "`weights` is used inside")
def advancing_an_iterator_in_a_loop(x, pos, y):
    weights = iter([1, 2, 3])
    for i in ovl.arange(3):
        y[i] = x[i] * next(weights)  # here


@raises(SyntaxError, "`weights` is used inside")
def advancing_a_generator_under_a_condition(x, pos, y):
    weights = (2**k for k in range(3))
    with ovl.if_(x[pos] > 1):
        next(weights)  # here
    y[pos] = next(weights)


@raises(SyntaxError, "`weights` is changed")
def popping_in_a_loop(x, pos, y):
    weights = [1, 2, 3]
    for i in ovl.arange(3):  # here
        y[i] = x[i] * weights.pop()


def indices(count):
    yield from ovl.arange(count)


def elements(x):
    for i in indices(x.shape[0]):
        yield x[i]


@raises(SyntaxError, "zip")
def zipped_generator_of_a_generator(x, pos, y):
    pairs = zip([1, 2, 3], elements(x), strict=False)
    for weight, element in pairs:  # here
        y[pos] = weight * element


@raises(SyntaxError, "or the like")
def sliced_generator(x, pos, y):
    for i in itertools.islice(indices(3), 2):  # here
        y[i] = 1


@contextlib.contextmanager
def positive(value):
    with ovl.if_(value > 0):
        yield


class Unless:
    def __init__(self, condition):
        self.block = ovl.if_(ovl.logical_not(condition))

    def __enter__(self):
        self.block.__enter__()

    def __exit__(self, *exception):
        self.block.__exit__(*exception)


@raises(SyntaxError, "`value` cannot be read here.*on some paths only")
def name_set_on_one_arm(x, pos, y):
    if x[pos] > 1:
        value = 2
    y[pos] = value  # here


@raises(SyntaxError, "`value` cannot be read here.*float64 or float32")
def name_of_two_widths(x, pos, y):
    value = x[pos]
    if value > 1:
        value = ovl.cast(value, ovl.float64)
    y[pos] = value  # here


@raises(SyntaxError, "`mode` cannot be read here.*str")
def string_chosen_by_a_worker(x, pos, y):
    mode = "low"
    if x[pos] > 1:
        mode = "high"
    y[pos] = len(mode)  # here


@raises(SyntaxError, "`table` is changed inside the block")
def new_key_under_a_condition(x, pos, y):
    table = {}
    if x[pos] > 1:  # here
        table["large"] = 1
    y[pos] = len(table)


@raises(SyntaxError, "`random` is used inside a traced block")
def random_draw_in_a_loop(x, pos, y):
    for i in range(pos[0]):
        y[i] = random.random()  # here


@raises(SyntaxError, "`rng` is used inside a traced block")
def numpy_draw_under_a_condition(x, pos, y):
    rng = np.random.default_rng(0)
    if x[pos] > 1:
        y[pos] = rng.normal()  # here


@raises(SyntaxError, "cannot go into a list")
def counting_a_loops_items(x, pos, y):
    y[pos] = len(list(elements(x)))  # here


@raises(ValueError, "more than 20,000 operations")
def endless_loop(x, pos, y):
    total = x[pos]
    while True:
        total += 1  # here


@raises(SyntaxError, "`try`-`finally`")
def break_past_finally(x, pos, y):
    for i in range(pos[0]):
        try:
            if x[i] > 1:
                break  # here
        finally:
            y[pos] = i


@raises(SyntaxError, "half traced")
def exception_caught_outside_its_branch(x, pos, y):
    try:
        if x[pos] > 1:  # here
            y[pos] = {}["missing"]
    except KeyError:
        y[pos] = 1


@raises(SyntaxError, "cannot translate.*library")
def sorting_traced_values(x, pos, y):
    y[pos] = sorted([x[0], x[1]])[0]  # here


@raises(TypeError, "cannot index a list")
def list_indexed_by_a_worker(x, pos, y):
    y[pos] = [1, 2, 3][pos[0]]  # here


@raises(TypeError, "must be an integer.*`//`")
def quotient_as_an_index(x, pos, y):
    y[pos] = x[pos / 2]  # here


@raises(TypeError, "int64 is needed.*`//`")
def quotient_stored_in_an_integer(x, pos, y):
    ovl.zeros(1, ovl.int64)[0] = pos / 2  # here


@raises(TypeError, "float32 is used where int32.*cast")
def wrong_destination(x, pos, y):
    ovl.zeros(1, ovl.int32)[0] = x[pos]  # here


@raises(SyntaxError, "cannot catch ValueError")
def handler_for_a_workers_error(x, pos, y):
    try:
        y[pos] = math.sqrt(x[pos])  # here
    except ValueError:
        y[pos] = 0


@raises(SyntaxError, "tests the type of a traced value")
def match_on_a_type(x, pos, y):
    match x[pos] > 1, 0:  # here
        case True, _:
            y[pos] = 1


@raises(SyntaxError, r"`items\[0\]` cannot be read here")
def unjoined_item_in_a_test(x, pos, y):
    items = [None]
    if x[pos] > 1:
        items[0] = 1
    y[pos] = items.count(None)  # here


@raises(SyntaxError, "`recent` is changed")
def reordering_under_a_condition(x, pos, y):
    recent = {"a": 1, "b": 2}
    if x[pos] > 1:  # here
        recent["a"] = recent.pop("a")
    y[pos] = next(iter(recent.values()))


@raises(TypeError, "cannot index a list")
def array_indexed_by_a_worker(x, pos, y):
    y[pos] = X[pos[0]]  # here


@raises(SyntaxError, "`is` cannot tell")
def identity_of_numbers(x, pos, y):
    first = x[0]
    y[pos] = max(first, x[1]) is first  # here


@raises(SyntaxError, "left at .* by some workers")
def iterator_after_a_search(x, pos, y):
    levels = iter([1, 2, 3])
    is_found = any(level > x[pos] for level in levels)
    y[pos] = is_found + sum(levels)  # here
