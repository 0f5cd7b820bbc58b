"""Seeded random operators over the whole language, and random graphs of them.

Each takes floats `x[n, m]` and `w[m]` and small integers `ids[n, m]`. Values stay bounded, and are
smooth almost everywhere, so that back ends and finite differences can be compared closely.
"""

from typing import NamedTuple

import numpy as np
from fuzz.draws import Draws

import ovl_tf as ovl
from ovl_tf import stdops


class Scope(NamedTuple):
    counters: tuple = ()  # (index, the axis of x that it runs along, or None)
    values: tuple = ()
    variables: tuple = ()
    integers: tuple = ()  # variables
    locals: tuple = ()  # tensors of length m
    loops: int = 0

    def plus(self, **more):
        return self._replace(**{k: (*getattr(self, k), item) for k, item in more.items()})


class Writer:
    def __init__(self, seed, x, w, ids, may_fail):
        self.random = Draws(seed)
        self.x, self.w, self.ids = x, w, ids
        self.may_fail = may_fail

    def pick(self, *makers):
        return self.random.choice(makers)()

    def index(self, scope, axis):
        size = self.x.shape[axis]
        own = [index for index, along in scope.counters if along == axis]
        i = self.random.choice(own) if own else 0
        if self.random.random() < 0.65:
            return i
        shift = self.random.choice([-1, 1, 2])
        return self.pick(
            lambda: size - 1 - i,
            lambda: ovl.minimum(ovl.maximum(i + shift, 0), size - 1),
            lambda: (self.integer(scope, 0) + i) % size,
            lambda: i // 2,
            lambda: i + shift if self.may_fail and self.random.random() < 0.2 and own else i,
        )

    def element(self, scope):
        return self.index(scope, 0), self.index(scope, 1)

    def integer(self, scope, depth=1):
        own = [next((i for i, along in scope.counters if along == k), 0) for k in (0, 1)]
        choices = [ovl.cast(self.ids[own], ovl.int64), *(i for i, _ in scope.counters)]
        a = self.random.choice([*choices, *scope.integers]) + 0
        if not depth:
            return a
        b = self.integer(scope, depth - 1)
        return self.pick(lambda: a, lambda: a + b, lambda: a * 3 - b, lambda: a ^ b, lambda: a % 3)

    def condition(self, scope):
        return self.pick(
            lambda: self.value(scope, 1) > self.random.uniform(-0.5, 0.5),
            lambda: self.integer(scope) % 2 == 0,
            lambda: self.integer(scope, 0) < self.random.randrange(4),
            lambda: (self.integer(scope, 0) != 1) & (self.value(scope, 0) < 0.3),
        )

    def value(self, scope, depth=2):
        if not depth:
            held = (*scope.values, *scope.variables)
            return self.pick(
                lambda: self.x[self.element(scope)],
                lambda: self.x[self.element(scope)],
                lambda: self.w[self.index(scope, 1)],
                lambda: self.random.choice(held) * 1 if held else self.w[0],
                lambda: self.random.choice((*scope.locals, self.w))[self.index(scope, 1)],
            )
        a, b = self.value(scope, depth - 1), self.value(scope, self.random.randrange(depth))
        return self.pick(
            lambda: a,
            lambda: (a + b) / 2,
            lambda: ovl.sin(a - b),
            lambda: ovl.tanh(a) * ovl.sigmoid(b),
            lambda: a / (2 + ovl.cos(b)),
            lambda: ovl.maximum(a, b * 0.9 + 0.01),
            lambda: ovl.where(self.integer(scope, 0) > 1, a, -b),
            lambda: a * ovl.cast(self.integer(scope) % 3, a.dtype) / 2,
        )

    def block(self, scope, depth, store):
        for _ in range(self.random.randint(1, 4)):
            scope = self.statement(scope, depth, store) or scope
        return scope

    def statement(self, scope, depth, store):
        kind = self.random.choice("declare assign assign store store branch loop loop".split())
        if kind == "declare":
            return self.pick(
                lambda: scope.plus(values=self.value(scope)),
                lambda: scope.plus(variables=ovl.variable(self.value(scope, 1))),
                lambda: scope.plus(integers=ovl.variable(self.integer(scope))),
                lambda: scope.plus(locals=ovl.ones(self.w.shape, self.x.dtype)),
            )
        if kind == "store":
            return store(scope)
        if kind == "assign" or not depth:
            return self.assign(scope)
        return (self.branch if kind == "branch" else self.loop)(scope, depth - 1, store)

    def assign(self, scope):
        target = self.random.choice((*scope.variables, *scope.integers, *scope.locals))
        if target.dtype == ovl.int64:
            target <<= (target + self.integer(scope)) % 7
        elif any(target is local for local in scope.locals):
            target[self.index(scope, 1)] = self.value(scope)
        else:
            plain = scope._replace(variables=())
            target <<= self.pick(
                lambda: target + self.value(plain, 1) / 4,
                lambda: ovl.maximum(target, self.value(plain, 1) + 0.003),
                lambda: ovl.sin(target) * self.value(plain, 1),
                lambda: self.value(scope),
            )

    def branch(self, scope, depth, store):
        with ovl.if_(self.condition(scope)):
            self.block(scope, depth, store)
            if scope.loops and self.random.random() < 0.4:
                self.pick(ovl.break_, ovl.continue_)
        if self.random.random() < 0.3:
            with ovl.elif_(self.condition(scope)):
                self.block(scope, depth, store)
        if self.random.random() < 0.5:
            with ovl.else_():
                self.block(scope, depth, store)

    def loop(self, scope, depth, store):
        if scope.loops >= 2:
            return
        inner, axis = scope._replace(loops=scope.loops + 1), self.random.choice([0, 1, 1])
        size = self.x.shape[axis]
        if self.random.random() < 0.15:
            left = ovl.variable(self.integer(scope, 0))
            with ovl.while_(lambda: left > 0):
                left -= 2
                self.block(inner, depth, store)
            return
        bounds = self.pick(
            lambda: (size,),
            lambda: (size,),
            lambda: (size - 1, -1, -1),
            lambda: (1, size, 2),
            lambda: (self.index(scope, axis), size),
            lambda: (ovl.minimum(self.integer(scope, 0), size),),
        )
        for i in ovl.arange(*bounds):
            self.block(inner.plus(counters=(i, axis)), depth, store)


@ovl.operator
def random_operator(x, w, ids, seed=None, may_fail=False):
    """Gives `y` like `x`, whose elements have one worker each, and `sums` like `w`."""
    assert x.shape == ids.shape and w.shape == x.shape[1:]
    writer = Writer(seed, x, w, ids, may_fail)
    axes = writer.random.choice([(0, 1), (0, 1), (1, 0), (0,), (1,), ()])
    pos = ovl.position_in([x.shape[axis] for axis in axes])
    y, sums = ovl.output_like(x), ovl.output_like(w)
    scope = Scope(counters=tuple(zip(pos, axes, strict=True)))
    scope = scope.plus(variables=ovl.variable(writer.value(scope, 0)))
    flipped = writer.random.random() < 0.2

    def store_element(scope, value):
        own = {
            axis: x.shape[axis] - 1 - i if flipped else i for i, axis in zip(pos, axes, strict=True)
        }
        y[[own[k] if k in own else writer.index(scope, k) for k in (0, 1)]] = value

    def store(scope):
        if writer.random.random() < 0.3:
            ovl.scatter_add(sums, writer.index(scope, 1), writer.value(scope, 1) / 16)
        else:
            store_element(scope, writer.value(scope))

    scope = writer.block(scope, writer.random.randint(0, 3), store)
    store_element(scope, ovl.tanh(sum(scope.variables)) + writer.value(scope, 1))
    return y, sums


def random_inputs(seed, longest=20):
    rng = np.random.default_rng(seed)
    n, m = rng.permutation([rng.integers(1, 5), rng.integers(longest // 20, longest)])
    return rng.normal(size=(n, m)), rng.normal(size=m), rng.integers(0, 5, (n, m), dtype=np.int32)


def random_graph(seed, x, w, ids):
    """Handles that share producers, broadcast, split and join."""
    choose = Draws(seed)
    matrices, vectors = [x], [w]
    for step in range(choose.randint(2, 5)):
        a, b, v = matrices[-1], choose.choice(matrices), choose.choice(vectors)
        kind = choose.randrange(7)
        if kind < 3:
            y, sums = random_operator(a, v, ids, seed=seed * 16 + step)
            matrices.append(y)
            vectors += [sums] * (kind == 0)
        elif kind == 3:
            axis = choose.randrange(2)
            joined = stdops.sin(stdops.concat(a, b, concat_dim=axis))
            left, right = stdops.split(joined, split_dim=axis, num_split=2)
            matrices.append(left * right)
        else:
            vectors.append(stdops.cos(v))
            matrices.append(stdops.tanh(a) * b + choose.choice([vectors[-1], 0.5]))
    return [matrices[-1], *choose.sample(matrices[1:-1] + vectors[1:], choose.randrange(2))]
