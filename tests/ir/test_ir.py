import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from support import programs

from ovl_tf.ir import dims, primitives, text
from ovl_tf.ir.interpreter import interpret
from ovl_tf.ir.nodes import (
    Buffer,
    Compute,
    Const,
    If,
    Kernel,
    Load,
    Program,
    Role,
    Store,
    Value,
)
from ovl_tf.ir.types import bool_, float32, int32, int64
from ovl_tf.ir.verify import InvalidProgramError, verify
from ovl_tf.runtime.evaluate import _Compiled

N = dims.of(dims.Symbol(0, 0))
X, Y = Buffer("x", float32, (N,), Role.INPUT), Buffer("y", float32, (N,), Role.OUTPUT)
POS, V = Value(int64, "i"), Value(float32, "v")
LOAD, STORE = Load(V, X, (POS,)), Store(Y, (POS,), V)


def program_of(*body):
    return Program("copy", (X,), (Y,), (Kernel("copy", (N,), (POS,), body),))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ([STORE], "out of scope"),
        ([If(Const(True, bool_), (LOAD,)), STORE], "out of scope"),
        ([LOAD, LOAD], "defined twice"),
        ([LOAD, Store(X, (POS,), V)], "reads and writes|is written"),
        ([LOAD, Store(Y, (), V)], "rank"),
        ([LOAD, Store(Y, (V,), V)], "expected int64"),
        ([Store(Y, (POS,), Const(1, int32))], "expected float32"),
        ([Compute(Value(int64), primitives.EXP, (POS,))], "does not take"),
        ([Compute(Value(int64), primitives.ADD, (POS, dims.of(dims.Symbol(3, 0))))], "no input's"),
    ],
)
def test_verifier(body, complaint):
    verify(program_of(LOAD, STORE))
    with pytest.raises(InvalidProgramError, match=complaint):
        verify(program_of(*body))


def test_text_form():
    assert text.format_program(program_of(LOAD, STORE)).splitlines() == [
        "operator copy:",
        "  input x: float32[x.0]",
        "  output y: float32[x.0]",
        "  kernel copy for [i] in [x.0]:",
        "    v: float32 = x[i]",
        "    y[i] <- v",
    ]


def test_digest_ignores_only_locations():
    moved = replace(LOAD, location=LOAD.location._replace(line=9))
    assert text.digest(program_of(moved, STORE)) == text.digest(program_of(LOAD, STORE))
    filled = [program_of(Store(Y, (POS,), Const(c, float32))) for c in (0.0, -0.0, 1, 1 + 2e-7)]
    assert len(set(map(text.digest, filled))) == 4


def test_several_kernels_and_scratch():
    scratch = Buffer("s", float32, (N + 1,), Role.SCRATCH)
    j, k, w = Value(int64), Value(int64), Value(float32)
    shifted = (Compute(k, primitives.ADD, (j, Const(1, int64))), Load(w, scratch, (k,)))
    kernels = (
        Kernel("first", (N,), (POS,), (LOAD, Store(scratch, (POS,), V))),
        Kernel("second", (N,), (j,), (*shifted, Store(Y, (j,), w))),
    )
    program = verify(Program("shift", (X,), (Y,), kernels, scratch=(scratch,)))
    x = programs.floats(37)
    for results in (interpret(program, [x]), _Compiled(program, 3).run([x])):
        np.testing.assert_equal(results, [np.append(x[1:], 0)])


def test_dimensions_agree_with_python_ints():
    choose = random.Random(0)
    symbols = [dims.of(dims.Symbol(0, axis)) for axis in range(2)]
    rules = [
        (lambda a, b: a + b,) * 2,
        (lambda a, b: a - b,) * 2,
        (lambda a, b: a * b,) * 2,
        (dims.minimum, min),
        (dims.maximum, max),
        (lambda a, b: dims.floor_divide(a, b * b + 2), lambda a, b: a // (b * b + 2)),
        (lambda a, b: dims.mod(a, -3), lambda a, b: a % -3),
    ]

    def build(depth):
        if not depth:
            k = choose.randrange(-4, 6)
            return (
                (symbols[k % 2], lambda s: s[k % 2]) if choose.random() < 0.6 else (k, lambda s: k)
            )
        (a, f), (b, g), (symbolic, plain) = build(depth - 1), build(depth - 1), choose.choice(rules)
        return symbolic(a, b), lambda s: plain(f(s), g(s))

    for _ in range(200):
        dim, value = build(3)
        low, high = dims.interval(dim)
        for shape in itertools.product((0, 1, 7), repeat=2):
            assert low <= dims.evaluate(dim, [shape]) == value(shape) <= high
