"""Seeded random functions in plain Python, which Python itself can run to give the right answer.

`worker(x, ids, out, i)` reads row `i` of floats `x[n, m]` and small integers `ids[n, m]`, and
writes that row of `out`. Its numbers stay small, and its floats are sums of few powers of two.
"""

import random
import runpy
from typing import NamedTuple

import numpy as np

import ovl_tf as ovl

SLOTS = 8
_HEADER = """\
import math
from types import SimpleNamespace


def clamp(value):
    if value > 8:
        return 8
    elif value < -8:
        return -8
    return math.floor(value * 16) / 16


def positive(x, i):
    for k in range(x.shape[1]):
        if x[i, k] > 0:
            yield k
"""


class Scope(NamedTuple):
    floats: tuple  # what can be read and assigned
    integers: tuple
    columns: tuple = ()  # integers that are in range for a row
    helpers: tuple = ()
    loops: int = 0  # around here, in this function
    budget: int = 3  # of further loops, here and in helpers
    is_helper: bool = False


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.count = [], 0

    def pick(self, *makers):
        maker = self.random.choice(makers)
        return maker() if callable(maker) else maker

    def fresh(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def line(self, indent, text):
        self.lines.append("    " * indent + text)

    def column(self, scope):
        own = self.pick(*scope.columns, *scope.columns, "0", "m - 1")
        return own if self.random.random() < 0.8 else f"({self.integer(scope, 1)}) % m"

    def integer(self, scope, depth=2):
        if not depth:
            constant = str(self.random.randrange(-2, 5))
            loaded = f"ids[i, {self.pick(*scope.columns, '0')}]"
            return self.pick(*scope.integers, *scope.columns, loaded, loaded, "i", "m", constant)
        a, b = self.integer(scope, depth - 1), self.integer(scope, 0)
        return self.pick(
            a,
            f"({a} + {b})",
            f"({a} * 3 - {b})",
            f"({a} // 2)",
            f"({a} % (abs({b}) + 1))",
            f"({a} ^ ({b} << 1))",
            f"{self.pick('min', 'max')}({a}, {b})",
            f"({a} {self.pick('and', 'or')} {b})",
            lambda: f"({a} if {self.test(scope, 1)} else {b})",
            lambda: f"({a} + ({self.test(scope, 0)}))",
            lambda: (
                f"{self.pick('int', 'round', 'math.floor', 'math.ceil')}({self.real(scope, 1)})"
            ),
        )

    def real(self, scope, depth=2):
        if not depth:
            loaded = f"x[i, {self.pick(*scope.columns, '0')}]"
            return self.pick(*scope.floats, loaded, loaded, "0.5", "-1.25", "2")
        a, b = self.real(scope, depth - 1), self.real(scope, 0)
        makers = [
            a,
            f"({a} + {b})",
            f"({a} - {b} * 0.5)",
            f"abs({a})",
            f"{self.pick('min', 'max')}({a}, {b})",
            lambda: f"({a} * {self.integer(scope, 0)})",
            lambda: f"({self.integer(scope, 1)} / 4)",
            lambda: f"x[i, {self.column(scope)}]",
            lambda: f"({a} if {self.test(scope, 1)} else {b})",
        ]
        if scope.budget:
            makers.append(lambda: self.fold(scope, self.pick("sum", "sum", "min", "max")))
        for helper, cost in scope.helpers:
            if cost <= scope.budget:
                makers += [f"{helper}({a}, {self.integer(scope, 0)})"] * 2
        return self.pick(*makers)

    def fold(self, scope, name):
        k = self.fresh("k")
        inner = scope._replace(columns=(*scope.columns, k), budget=0)
        item = self.test(inner, 0) if name in ("any", "all") else self.real(inner, 1)
        clause = self.pick("", "", lambda: f" if {self.test(inner, 0)}")
        default = ", default=1" if name in ("min", "max") else ""
        items = self.pick("range(m)", "positive(x, i)")
        return f"{name}(({item} for {k} in {items}{clause}){default})"

    def test(self, scope, depth=2):
        relation = self.pick("<", "<=", ">", ">=", "==", "!=")
        if not depth:
            return self.pick(
                lambda: f"{self.real(scope, 0)} {relation} {self.real(scope, 0)}",
                lambda: f"{self.integer(scope, 0)} {relation} {self.integer(scope, 0)}",
                lambda: f"{self.integer(scope, 0)} {self.pick('in', 'not in')} (0, 2, 3)",
                lambda: f"x[i, {self.pick(*scope.columns, '0')}] > 0",
            )
        a, k = self.test(scope, depth - 1), self.integer(scope, 0)
        return self.pick(
            a,
            a,
            f"not {a}",
            f"(0 <= {k} < m and x[i, {k}] > 0)",
            f"({k} < 0 or {k} >= m or ids[i, {k}] == 1)",
            lambda: f"({a} {self.pick('and', 'or')} {self.test(scope, depth - 1)})",
            lambda: f"{self.real(scope, 1)} {relation} {self.real(scope, 0)} < 3",
            lambda: f"bool({self.integer(scope, 1)} % 2)",
            lambda: self.fold(scope, self.pick("any", "all")) if scope.budget else a,
        )

    def block(self, scope, indent, depth):
        for _ in range(self.random.randint(1, 3)):
            kinds = [self.assign] * 3 + [self.branch, self.branch, self.loop, self.loop] * (
                depth > 0
            )
            scope = self.random.choice(kinds)(scope, indent, depth - 1) or scope

    def assign(self, scope, indent, _):
        real, whole = self.pick(*scope.floats), self.pick(*scope.integers)
        other, slot = self.pick(*scope.floats), self.random.randrange(SLOTS // 2)
        if self.random.random() < 0.15:
            name = self.fresh("t")
            self.line(indent, f"{name} = clamp({self.real(scope)})")
            return scope._replace(floats=(*scope.floats, name))
        text = self.pick(
            lambda: f"{real} = clamp({self.real(scope)})",
            lambda: f"{real} += x[i, {self.column(scope)}]",
            lambda: f"{real} = {self.pick('0', '1.5', other)}",
            lambda: f"{real}, {other} = {other}, {real}",
            lambda: f"{whole} = {self.integer(scope)} % 7",
            lambda: f"{whole} += 1",
            lambda: f"{whole}, {real} = {self.integer(scope, 1)} % 5, {whole}",
            lambda: f"out[i, {slot}] = {self.real(scope)}",
        )
        return self.line(indent, text)

    def branch(self, scope, indent, depth):
        words = ["if", *["elif"] * self.pick(0, 0, 0, 1, 2), *["else"] * self.pick(0, 1)]
        for word in words:
            self.line(indent, "else:" if word == "else" else f"{word} {self.test(scope)}:")
            self.block(scope, indent + 1, depth)
            if self.random.random() < 0.35:
                self.jump(scope, indent + 1)

    def jump(self, scope, indent):
        returned = f"return clamp({self.real(scope, 1)})" if scope.is_helper else "return"
        self.line(indent, self.pick(returned, *("break", "continue") * 2 * bool(scope.loops)))

    def loop(self, scope, indent, depth):
        if not scope.budget:
            return self.assign(scope, indent, depth)
        k, inner = self.fresh("k"), scope._replace(loops=scope.loops + 1, budget=scope.budget - 1)
        if self.random.random() < 0.3:
            self.line(indent, f"{k} = {self.pick('0', lambda: self.integer(scope, 0) + ' % 3')}")
            limit = f"{k} < {self.pick('m', '3')}"
            test = self.pick(limit, "True", lambda: f"{limit} and {self.test(inner, 1)}")
            self.line(indent, f"while {test}:")
            self.line(indent + 1, f"{k} += 1")
            if test == "True":
                self.line(indent + 1, f"if not {limit}:")
                self.line(indent + 2, "break")
        else:
            items = self.pick(
                *("range(m)", "range(m)", "reversed(range(m))", "range(1, m, 2)"),
                *(
                    "range(m - 1, -1, -2)",
                    "reversed(range(1, m, 3))",
                    "positive(x, i)",
                    "(0, m - 1)",
                ),
                lambda: f"range(min({self.integer(scope, 1)}, m))",
                lambda: f"range({self.pick(2, 12) if depth < 1 else 2})",
            )
            is_counted = self.random.random() < 0.15
            self.line(
                indent,
                f"for _, {k} in enumerate({items}):" if is_counted else f"for {k} in {items}:",
            )
            if items in ("range(2)", "range(12)"):
                self.line(indent + 1, f"{k} %= m")
            inner = inner._replace(columns=(*scope.columns, k))
        self.block(inner, indent + 1, depth)
        if self.random.random() < 0.1:
            self.jump(inner, indent + 1)
        if self.random.random() < 0.25:
            self.line(indent, "else:")
            self.block(scope, indent + 1, depth)
        return None

    def worker(self):
        self.line(0, "def worker(x, ids, out, i):")
        self.line(1, "m = x.shape[1]")
        self.line(1, "a, b, c, p, q = x[i, 0], 0, 1.5, 0, ids[i, 0]")
        self.line(1, "state, pair, table = SimpleNamespace(level=0), [0, 0.5], {'count': 1}")
        floats, integers = ("a", "b", "c", "state.level", "pair[1]"), ("p", "q", "table['count']")
        scope = Scope(floats, (*integers, "pair[0]"))
        for _ in range(self.random.randrange(3)):
            name, cost = self.fresh("helper"), self.random.randrange(2)
            self.line(1, f"def {name}(u, w):")
            self.line(2, "nonlocal c, q")
            own = Scope(("u", "c", "state.level"), ("w", "q"), budget=cost, is_helper=True)
            self.block(own._replace(helpers=scope.helpers), 2, 2)
            self.line(2, f"return clamp({self.real(own, 1)})")
            scope = scope._replace(helpers=(*scope.helpers, (name, cost)))
        self.block(scope, 1, 3)
        self.block(scope, 1, 2)
        for slot, total in enumerate(("a + b", "c + state.level + pair[1]", "p + q")):
            self.line(1, f"out[i, {SLOTS // 2 + slot}] = {total}")
        self.line(1, f"out[i, {SLOTS - 1}] = table['count'] + pair[0]")
        return "\n".join([_HEADER, "", *self.lines, ""])


def python_worker(seed, folder):
    path = folder / f"program{seed}.py"
    path.write_text(Writer(seed).worker(), "utf-8")
    return runpy.run_path(str(path))["worker"]


def python_inputs(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 20), rng.integers(1, 7)
    return rng.integers(-24, 25, shape) / 8, rng.integers(-1, 5, shape)


def as_operator(worker):
    @ovl.operator
    def plain(x, ids):
        assert x.shape == ids.shape
        (i,) = ovl.position_in(x.shape[0])
        out = ovl.output([x.shape[0], SLOTS], x.dtype)
        worker(x, ids, out, i)
        return out

    return plain


class Elements:
    """An array whose elements are Python's numbers, and which has no negative indices."""

    def __init__(self, array):
        self.shape = array.shape
        self._elements = {index: item.item() for index, item in np.ndenumerate(array)}

    def __getitem__(self, index):
        return self._elements[index]


def run_in_python(worker, x, ids):
    out = np.zeros((len(x), SLOTS))
    for i in range(len(x)):
        worker(Elements(x), Elements(ids), out, i)
    return out
