"""Seeded random index arithmetic on values that wrap, and a way to run it once lowered."""

from fuzz.draws import Draws

import ovl_tf as ovl
from ovl_tf.frontend.values.scalars import truncated_quotient
from ovl_tf.ir import dims
from ovl_tf.ir.interpreter import _Interpreter
from ovl_tf.ir.nodes import Check

EXTREMES = [0, 1, 2, 3, -1, -2, 127, 128, 2**31 - 1, 2**31, 2**62, 2**63 - 1, -(2**63)]


class Trusting(_Interpreter):
    """Runs a lowered program as compiled code does, relying on what the passes proved."""

    def __init__(self, lowered, inputs):
        super().__init__(lowered.program, inputs)
        self.unfilled = [b for b in lowered.program.outputs if b not in lowered.zeroed]

    def _kernel(self, kernel):
        while self.unfilled:
            self._memory[self.unfilled.pop()][...] = 99
        super()._kernel(kernel)

    def _block(self, block):
        def is_skipped(s):
            margins = s.needless_if if isinstance(s, Check) else ()
            return margins and min(dims.evaluate(dim, self._shapes) for dim in margins) >= 0

        super()._block(tuple(s for s in block if not is_skipped(s)))

    def _index(self, access):
        try:
            return super()._index(access)
        except IndexError as error:
            raise AssertionError("an access is out of range and unchecked") from error


def indexing(x, data, seed=None):
    choose, n = Draws(seed), x.shape[0]
    (worker,) = ovl.position_in(n + choose.choice([0, 0, 1]))
    y = ovl.output([n + choose.choice([0, 1]), 2], ovl.int64)

    def integer(held, depth=2):
        if not depth:
            element = ovl.cast(data[choose.randrange(3)], ovl.int64)
            return choose.choice([*held, *held, element, worker * 0 + n])
        a, b = integer(held, depth - 1), integer(held, choose.randrange(depth))
        k, narrow = choose.randint(1, 3), choose.choice([ovl.int8, ovl.uint8, ovl.uint64])
        makers = [lambda: a, lambda: a + b, lambda: a - b, lambda: a * b, lambda: a * k - 1]
        makers += (
            lambda: a // k,
            lambda: truncated_quotient(a, k),
            lambda: a % (n + 1),
            lambda: ovl.fmod(a, n + 1),
        )
        makers += lambda: ovl.minimum(a, b), lambda: ovl.maximum(a, b), lambda: a & b, lambda: -a
        makers += lambda: ovl.where(a < b, a, k), lambda: a + choose.choice(EXTREMES)
        makers += lambda: ovl.cast(ovl.cast(a, narrow) - k, ovl.int64), lambda: n - 1 - a
        return choose.choice(makers)()

    def block(held, depth):
        a, b, kind = integer(held), integer(held, 1), choose.randrange(4 if depth else 2)
        if kind == 0:
            guards = [
                (a >= 0) & (a < n),
                (a > b) & (a < n),
                (a >= 0) & (a <= b),
                (a != n) & (a > 0),
            ]
            with ovl.if_(choose.choice(guards)):
                ovl.scatter_add(y, (worker, 0), x[choose.choice([a, a, a - 1, b])])
        elif kind == 1:
            y[worker, 1] = (a < b) + 2 * (a <= n) + 4 * (0 <= b) + x[ovl.minimum(abs(a), n - 1)]
        elif kind == 2:
            with ovl.if_(choose.choice([a < b, a <= b, a == b, a != b, (a < 0) | (a >= n)])):
                block([*held, a, b], depth - 1)
            with ovl.else_():
                block([*held, a, b], depth - 1)
        else:
            step = choose.choice([1, 1, 2, -1, -3])
            for i in ovl.arange(a, b, step):
                block([*held, i, i], depth - 1)
                with ovl.if_((i - a) * step > 3):
                    ovl.break_()

    block([worker], 3)
    return y
