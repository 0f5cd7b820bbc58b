"""Seeded random operators that mix every dtype, on rows of several vectors.

Floats hold small whole numbers only, so that any order of summing gives exactly the same result.
"""

import numpy as np
from fuzz.draws import Draws

import ovl_tf as ovl
from ovl_tf.frontend.values.scalars import truncated_quotient
from ovl_tf.ir.types import ALL_DTYPES


class Writer:
    """`held` lists what is in scope: loop indices, variables and local tensors."""

    def __init__(self, seed, inputs, outputs, row):
        self.random = Draws(seed)
        self.inputs, self.outputs, self.row = inputs, outputs, row
        self.length = inputs[0].shape[1]

    def pick(self, *makers):
        return self.random.choice(makers)()

    def dtype(self):
        return self.random.choice(self.inputs).dtype

    def column(self, held):
        i = self.random.choice([*held["indices"][-1:] * 3, *held["indices"], 0])
        return self.pick(
            *[lambda: i] * 6,
            lambda: self.length - 1 - i,
            lambda: ovl.minimum(2 * i, self.length - 1),
            lambda: (self.value(held, ovl.int16, 0) + i) % self.length,
            lambda: 0,
        )

    def leaf(self, held):
        def element():
            return self.random.choice(self.inputs)[self.row, self.column(held)]

        return self.pick(
            element,
            element,
            lambda: self.random.choice(self.inputs)[0, 0],
            lambda: self.random.choice([*held["indices"], self.row]),
            lambda: self.random.choice(held["variables"]) if held["variables"] else element(),
            lambda: held["locals"][-1][self.column(held)] if held["locals"] else element(),
        )

    def value(self, held, dtype, depth=1):
        if not depth:
            leaf = self.leaf(held)
            return ovl.cast(ovl.cast(leaf, ovl.int8) % 8 if dtype.is_float else leaf, dtype)
        a, b = self.value(held, dtype, depth - 1), self.value(held, dtype, 0)
        makers = [lambda: a, lambda: ovl.where(self.condition(held), a, b)]
        if dtype != ovl.bool_:
            makers += lambda: a - b, lambda: a * b, lambda: ovl.minimum(a, b), lambda: abs(-a)
            makers += lambda: a // ovl.where(b == 0, 3, b), lambda: ovl.fmod(a, 5)
        if not dtype.is_float:
            makers += lambda: a ^ b, lambda: ~a & b
        if dtype.is_integer:
            makers += (
                lambda: ovl.left_shift(a, b),
                lambda: ovl.right_shift(a, b),
                lambda: truncated_quotient(a, 3),
            )
        return self.pick(*makers)

    def condition(self, held):
        dtype = self.dtype()
        a, b = self.value(held, dtype, 0), self.value(held, dtype, 0)
        return self.pick(lambda: a < b, lambda: a != b, lambda: a, lambda: (a <= b) ^ (b == 0))

    def update(self, held, variable):
        item = self.value({**held, "variables": []}, variable.dtype)
        makers = [lambda: item]
        if variable.dtype != ovl.bool_:
            makers += lambda: variable + item, lambda: ovl.maximum(variable, item)
            makers += lambda: variable - item, lambda: ovl.minimum(item, variable)
        if not variable.dtype.is_float:
            makers += lambda: variable ^ item, lambda: variable | item, lambda: variable & item
        if variable.dtype.is_integer:
            makers += [lambda: variable * (item | 1)]
        variable <<= self.pick(*makers)

    def store(self, held, column):
        out = self.random.choice([*self.outputs, *held["locals"]])
        index = (self.row, column) if out.rank == 2 else self.column(held)
        if out.dtype != ovl.bool_ and self.random.random() < 0.3:
            ovl.scatter_add(out, index, self.value(held, out.dtype, 0))
        else:
            out[index] = self.value(held, out.dtype)

    def block(self, held, depth, own_column, in_loop=False):
        held = {kind: list(items) for kind, items in held.items()}
        for _ in range(self.random.randint(1, 3)):
            kind = self.random.choice("variable local update update store branch loop loop".split())
            if kind == "variable":
                held["variables"].append(ovl.variable(self.value(held, self.dtype(), 0)))
            elif kind == "local" and len(held["indices"]) < 2:
                held["locals"].append(ovl.ones(self.length, self.dtype()))
            elif kind == "branch" and depth:
                with ovl.if_(self.condition(held)):
                    self.block(held, depth - 1, own_column, in_loop)
                    if in_loop and self.random.random() < 0.3:
                        self.pick(ovl.break_, ovl.continue_)
                with ovl.else_():
                    self.store(held, own_column(held))
            elif kind == "loop" and depth:
                self.loop(held, depth - 1, own_column)
            elif kind == "store":
                self.store(held, own_column(held))
            else:
                self.update(held, self.random.choice(held["variables"]))

    def loop(self, held, depth, own_column):
        if held["indices"]:
            bounds = self.pick(lambda: (3,), lambda: (self.value(held, ovl.uint8, 0) % 4,))
        else:
            bounds = self.pick(
                *[lambda: (self.length,)] * 3,
                lambda: (self.length - 1, -1, -1),
                lambda: (self.column(held), self.length, 2),
            )
        for i in ovl.arange(*bounds):
            inner = {**held, "indices": [*held["indices"], i]}
            self.block(inner, depth, own_column, in_loop=True)


@ovl.operator
def typed_operator(a, b, c, seed=None):
    """Workers are elements for a third of the seeds, and else rows."""
    assert a.shape == b.shape == c.shape
    row, *column = ovl.position_in(a.shape[: 1 if seed % 3 else 2])
    outputs = [ovl.output_like(x) for x in (a, b, c)]
    writer = Writer(seed, (a, b, c), outputs, row)
    held = {"indices": column, "variables": [], "locals": []}
    held["variables"] = [ovl.variable(writer.value(held, x.dtype, 0)) for x in (a, b, c)]

    def own_column(held):
        return column[0] if column else writer.column(held)

    for _ in range(2):
        writer.loop(held, writer.random.randrange(3), own_column)
    finals = [ovl.output(a.shape[: len(column) + 1], x.dtype) for x in (a, b, c)]
    for out, variable in zip(finals, held["variables"], strict=True):
        out[(row, *column)] = variable
    return *outputs, *finals


def typed_inputs(seed):
    rng = np.random.default_rng(seed)
    shape = [(2, rng.integers(3, 300)), (rng.integers(30, 80), rng.integers(3, 9))][seed % 3 == 2]
    dtypes = [ALL_DTYPES[k] for k in rng.integers(len(ALL_DTYPES), size=3)]
    spreads = [8 if dtype.is_float else rng.choice([2, 100, 1 << 62]) for dtype in dtypes]
    return [
        rng.integers(-spread, spread, shape).astype(dtype.dtype)
        for dtype, spread in zip(dtypes, spreads, strict=True)
    ]
