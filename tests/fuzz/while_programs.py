"""Seeded random `while_` loops on int64, whose numbers start on both sides of int32's limits."""

import numpy as np
from fuzz.draws import Draws

import ovl_tf as ovl
from ovl_tf.frontend.values.scalars import truncated_quotient

CONSTANTS = [1, 2, 3, -1, -2, 5, 10, 31, 32, 40, 1 << 29, -(1 << 31), 1 << 40]


def _value(rng, leaves, table, depth):
    if not depth:
        return rng.choice(leaves) + 0
    a, b = _value(rng, leaves, table, depth - 1), _value(rng, leaves, table, 0)
    k = rng.choice(CONSTANTS[: rng.choice([5, 5, len(CONSTANTS)])])
    return rng.choice(
        [
            lambda: a + b,
            lambda: a - b,
            lambda: a * k + 1,
            lambda: a + k,
            lambda: rng.choice([ovl.minimum, ovl.maximum])(a, b),
            lambda: ovl.where(_condition(rng, a, b), -a, abs(b)),
            lambda: rng.choice([a // k, truncated_quotient(a, k), a % k, ovl.fmod(a, k)]),
            lambda: rng.choice([ovl.fmod, lambda x, y: x // y, lambda x, y: x % y])(a, b | 1),
            lambda: rng.choice([a & b, a | b, a ^ b, ~a]),
            lambda: ovl.right_shift(a, rng.choice([b, k])),
            lambda: ovl.left_shift(a, k),
            lambda: ovl.cast(ovl.cast(a, rng.choice([ovl.int8, ovl.uint16])), ovl.int64) * k,
            lambda: ovl.cast(ovl.cast(a, ovl.float32) > 16777216, ovl.int64) + b,
            lambda: ovl.cast(table[a % (table.shape[0] + (k == 5))], ovl.int64) + b,
        ]
    )()


def _condition(rng, a, b):
    return rng.choice([a < b, a <= b, a != b, a % 2 == 0, b > 0, a % 5 == 1])


def while_operator(starts, table, seed=0):
    rng, i = Draws(seed), ovl.position_in(starts.shape[1])
    variables = [ovl.variable(starts[k, i]) for k in range(2)]
    size = ovl.cast(table.shape[0], ovl.int64)  # a bare size must divide evenly
    leaves = [*variables, *variables, starts[2, i], i, size]
    left, history = ovl.variable(i % 9), ovl.output([9, starts.shape[1]], ovl.int64)

    def assign():
        variable = rng.choice(variables)
        variable <<= _value(rng, leaves, table, rng.randint(1, 2))

    with ovl.while_(lambda: left > 0):
        left -= 1
        for _ in range(rng.randint(1, 3)):
            if rng.random() < 0.5:
                assign()
                continue
            with ovl.if_(_condition(rng, *rng.sample(leaves, 2))):
                assign()
                if rng.random() < 0.4:
                    rng.choice([ovl.break_, ovl.continue_])()
        if rng.random() < 0.3:
            ovl.scatter_add(history, (left, i), _value(rng, leaves, table, 1))
    finals = ovl.output_like(starts)
    for k, variable in enumerate([*variables, left]):
        finals[k, i] = variable
    return finals, history


def while_inputs(seed, workers):
    rng, shape = np.random.default_rng(seed), (3, workers)
    bits = rng.choice([0, 3, 10, 24, 26, 27, 28, 28, 29, 29, 30, 30, 31, 32, 63], shape)
    starts = (np.int64(1) << bits) * rng.choice([1, -1], shape) + rng.integers(-2, 3, shape)
    return starts, rng.integers(-99, 99, 7, np.int16)
