"""Operators that between them use the whole language, with inputs and NumPy's answers.

Every back end runs `CASES` and `FAILURES`. Sizes are odd, so that the last vector is part full.
"""

import importlib.util
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import ovl_tf as ovl
from ovl_tf.frontend.values.scalars import truncated_quotient

# A GPU test machine need not have ml_dtypes, without which NumPy has no bfloat16.
HALVES = [np.float16, *([ovl.bfloat16.as_numpy()] if importlib.util.find_spec("ml_dtypes") else [])]

_rng = np.random.default_rng(1)


def floats(*shape, dtype=np.float32):
    return _rng.normal(size=shape).astype(dtype)


def integers(low, high, *shape, dtype=np.int32):
    return _rng.integers(low, high, size=shape, dtype=dtype)


@dataclass
class Case:
    operator: Callable
    inputs: tuple
    expected: Callable  # of the inputs: an array, or a tuple of them
    exact: bool
    name: str

    def apply(self):
        return self.operator(*self.inputs)

    def verify(self, results):
        with np.errstate(all="ignore"):
            wanted = self.expected(*self.inputs)
        wanted = wanted if isinstance(wanted, tuple) else (wanted,)
        results = results if isinstance(results, list) else [results]
        assert len(results) == len(wanted)
        for number, (result, want) in enumerate(zip(results, wanted, strict=True)):
            result, want = np.asarray(result), np.asarray(want)
            assert (result.shape, result.dtype) == (want.shape, want.dtype), f"output {number}"
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(result, want, f"output {number}")
            else:
                error = 0 if self.exact else 1e-13 if want.dtype == np.float64 else 1e-5
                result, want = result.astype(np.float64), want.astype(np.float64)
                np.testing.assert_allclose(result, want, error, error, err_msg=f"output {number}")


@dataclass
class Failure:
    operator: Callable
    inputs: tuple
    error: type
    pattern: str
    name: str

    def apply(self):
        return self.operator(*self.inputs)


CASES = []
FAILURES = []


def case(*inputs, expected, exact=False, tag=""):
    def register(function):
        operator = function if hasattr(function, "parameters") else ovl.operator(function)
        CASES.append(Case(operator, inputs, expected, exact, function.__name__ + tag))
        return operator

    return register


def failure(*inputs, error, pattern, tag=""):
    def register(function):
        operator = function if hasattr(function, "parameters") else ovl.operator(function)
        FAILURES.append(Failure(operator, inputs, error, pattern, function.__name__ + tag))
        return operator

    return register


def outputs(pos, shape, *values):
    made = [ovl.output(shape, value.dtype) for value in values]
    for out, value in zip(made, values, strict=True):
        out[pos] = value
    return made


# Numbers.


def _softshrink(x):
    return np.where(abs(x) <= 0.5, 0, x - np.sign(x) * x.dtype.type(0.5)).astype(x.dtype)


@case(floats(5, 67), expected=_softshrink, exact=True)
@case(floats(), expected=_softshrink, exact=True, tag="_rank0")
@case(floats(0, 3), expected=_softshrink, tag="_no_rows")
@case(floats(3, 0), expected=_softshrink, tag="_no_columns")
def softshrink(x, width=0.5):
    pos = ovl.position_in(x.shape)
    y = ovl.output_like(x)
    with ovl.if_(ovl.absolute(x[pos]) <= width):
        y[pos] = 0
    with ovl.else_():
        y[pos] = x[pos] - ovl.sign(x[pos]) * width
    return y


def _integer_arithmetic(a, b):
    quotient = np.floor_divide(a, b) + ((np.fmod(a, b) != 0) & ((a < 0) != (b < 0)))
    return (
        *(a + b, a - b, a * b, -a, quotient, a // b, a % b, np.fmod(a, b), abs(a), a**3),
        *(a & b, a | b, a ^ b, ~a, a << (b & 7), a >> (b & 7), np.minimum(a, b), a < b),
    )


def integer_arithmetic(x, y):
    pos = ovl.position_in(x.shape)
    a, b = x[pos], y[pos]
    return outputs(
        *(pos, x.shape, a + b, a - b, a * b, -a, truncated_quotient(a, b), a // b, a % b),
        *(ovl.fmod(a, b), abs(a)),
        *(a**3, a & b, a | b, a ^ b, ~a, ovl.left_shift(a, b & 7), ovl.right_shift(a, b & 7)),
        *(ovl.minimum(a, b), a < b),
    )


for _dtype in (np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64):
    _info = np.iinfo(_dtype)
    _a = integers(_info.min, _info.max, 71, dtype=_dtype)
    _b = integers(max(_info.min, -9), 9, 71, dtype=_dtype)
    _a[:3], _b[:3] = np.array([[_info.min, -7, -1], [-1, 2, 5]]).astype(_dtype)
    _b[_b == 0] = 3
    case(_a, _b, expected=_integer_arithmetic, tag=f"_{_info.dtype}")(integer_arithmetic)

_UNARY = "arccos arcsin arctan cos cosh sin sinh tan tanh exp log log10 sqrt ceil floor".split()
_UNARY += "absolute isinf isfinite isnan expm1 log1p sign round".split()
_SPECIAL = [np.nan, np.inf, -np.inf, 100, -100, 0.0, -0.0, 0.5, 1.5, 2.5, 1e-10, -0.75, 0.3]


def _float_math(x, y):
    wide = x.astype(np.float64)
    return (
        *(getattr(np, name)(x) for name in _UNARY),
        *(np.arctan2(x, y), np.power(x, y), np.minimum(x, y), np.maximum(y, x), np.fmod(x, y)),
        *(x // y, x % y, x / y, (1 / np.sqrt(wide)).astype(x.dtype)),
        (1 / (1 + np.exp(-wide))).astype(x.dtype),
        np.array([math.erf(item) for item in x], x.dtype),
    )


def float_math(x, y):
    pos = ovl.position_in(x.shape)
    a, b = x[pos], y[pos]
    return outputs(
        *(pos, x.shape, *(getattr(ovl, name)(a) for name in _UNARY)),
        *(ovl.arctan2(a, b), a**b, ovl.minimum(a, b), ovl.maximum(b, a), ovl.fmod(a, b)),
        *(a // b, a % b, a / b, ovl.rsqrt(a), ovl.sigmoid(a), ovl.erf(a)),
    )


for _dtype in (np.float32, np.float64):
    _a, _b = np.array(_SPECIAL, _dtype), np.resize(np.array([2, -3, 0.25], _dtype), len(_SPECIAL))
    case(_a, _b, expected=_float_math, tag=f"_{_a.dtype}")(float_math)


@case(
    floats(37, dtype=np.float64),
    expected=lambda x: (x * 0.1, (x + 1e16) - 1e16, x * x - 0.3),
    exact=True,
)
def exact_doubles(x):
    pos = ovl.position_in(x.shape)
    return outputs(
        pos, x.shape, x[pos] * 0.1, (x[pos] + 1e16) - 1e16, x[pos] ** 2 - np.float64(0.3)
    )


def _casts(x):
    def saturated(dtype):
        info = np.iinfo(dtype)
        whole = [0 if v != v else int(min(max(v, info.min), info.max)) for v in x.tolist()]
        return np.array(whole, dtype)

    narrowed = x.astype(np.float16).astype(np.float32)
    return (*map(saturated, (np.int8, np.uint8, np.int32, np.int64, np.uint64)), x != 0, narrowed)


@case(np.float32([*_SPECIAL, 300, 3e9, -3e9, 1e30, -1.9]), expected=_casts, exact=True)
def casts(x):
    pos = ovl.position_in(x.shape)
    dtypes = (ovl.int8, np.uint8, ovl.int32, ovl.int64, ovl.uint64, ovl.bool_)
    narrowed = ovl.cast(ovl.cast(x[pos], ovl.float16), ovl.float32)
    return outputs(pos, x.shape, *(ovl.cast(x[pos], dtype) for dtype in dtypes), narrowed)


def _bools(x, flags):
    ramp = (x > 0).astype(x.dtype) - (x < 0) + np.where(flags, np.float32(0.5), np.float32(2))
    return (
        flags & (x > 0),
        ~flags | (x == 0),
        flags.astype(np.int32),
        ramp.astype(x.dtype),
        x * flags,
    )


@case(floats(70), floats(70) > 0, expected=_bools, exact=True)
def bools(x, flags):
    pos = ovl.position_in(x.shape)
    both, either = ovl.output_like(flags), ovl.output_like(flags)
    count, ramp, masked = ovl.output(x.shape, ovl.int32), ovl.output_like(x), ovl.output_like(x)
    both[pos] = ovl.logical_and(flags[pos], x[pos] > 0)
    either[pos] = ovl.logical_or(~flags[pos], ovl.logical_not(x[pos]))
    count[pos] = flags[pos]
    ramp[pos] = (x[pos] > 0) - (x[pos] < 0) + ovl.where(flags[pos], 0.5, 2)
    masked[pos] = x[pos] * flags[pos]
    return both, either, count, ramp, masked


@case(
    integers(0, 255, 300, dtype=np.uint8),
    expected=lambda x: (
        x - np.uint8(3),
        x + np.arange(300),
        np.arange(300).astype(np.int8),
        x < 300,
    ),
)
def index_values(x):
    pos = ovl.position_in(x.shape)
    narrow = ovl.output(x.shape, ovl.int8)
    narrow[pos] = pos
    wrapped, widened, below = outputs(pos, x.shape, x[pos] + -3, x[pos] + pos, x[pos] < x.shape[0])
    return wrapped, widened, narrow, below


def half_sum(x):
    row = ovl.position_in(x.shape[0])
    total = ovl.variable(0, x.dtype)
    for k in ovl.arange(x.shape[1]):
        total += x[row, k]
    return outputs(row, x.shape[0], total, x[row, 0] * 0.5)


for _dtype in HALVES:
    case(
        np.ones((3, 4096), _dtype),
        expected=lambda x: (np.full(3, 4096, x.dtype), np.full(3, 0.5, x.dtype)),
        exact=True,
        tag=f"_{np.dtype(_dtype)}",
    )(half_sum)


@case(floats(4, 6), expected=lambda x: (x.mean(1) * np.float32(6**-0.5), x[:, 3:] + x[:, :3]))
def size_arithmetic(x):
    row, n = ovl.position_in(x.shape[0]), x.shape[1]
    mean, folded = ovl.output(x.shape[0], x.dtype), ovl.output([x.shape[0], n / 2], x.dtype)
    total = ovl.variable(0, x.dtype)
    for k in ovl.arange(n):
        total += x[row, k]
        with ovl.if_(k == n - 1):
            mean[row] = total / n * n**-0.5
    for k in ovl.arange(n / 2):
        folded[row, k] = x[row, k + n / 2] + x[row, k]
    return mean, folded


# Indices.


@case(floats(19, 21), expected=lambda x: (x.T.copy(), x[::-1, ::-1].copy()), exact=True)
def transpose_and_reverse(x):
    i, j = ovl.position_in(x.shape)
    transposed, turned = ovl.output(x.shape[::-1], x.dtype), ovl.output_like(x)
    transposed[j, i] = x[i, j]
    turned[i, j] = x[x.shape[0] - 1 - i, x.shape[1] - 1 - j]
    return transposed, turned


@case(floats(67, 3), floats(3), floats(), expected=lambda x, b, s: x * s + b, exact=True)
def short_last_axis(x, bias, scale):
    pos = ovl.position_in(x.shape)
    return outputs(pos, x.shape, x[pos] * scale[()] + bias[pos[-1]])


@case(floats(11, 5), integers(0, 11, 37), expected=lambda t, ids: (t[ids, 2], t[ids]), exact=True)
def gather(table, ids):
    pos = ovl.position_in(ids.shape)
    column = ovl.output(ids.shape, table.dtype)
    rows = ovl.output([ids.shape[0], table.shape[1]], table.dtype)
    index = ovl.zeros(2, ovl.int64)
    index[0], index[1] = ovl.cast(ids[pos], ovl.int64), 2
    column[pos] = table[index]
    for k in ovl.arange(table.shape[1]):
        rows[pos, k] = table[ids[pos], k]
    return column, rows


def _stencil(x):
    padded = np.pad(x, 1, "edge")
    return np.concatenate([[x[0]], x[:-2] + x[2:], [-x[-1]]]), padded[:-2] - padded[2:]


@case(floats(45), expected=_stencil, exact=True)
def stencil(x):
    i, n = ovl.position_in(x.shape), x.shape[0]
    guarded, clamped = ovl.output_like(x), ovl.output_like(x)
    with ovl.if_(i == 0):
        guarded[i] = x[i]
    with ovl.elif_(i < n - 1):
        guarded[i] = x[i - 1] + x[i + 1]
    with ovl.else_():
        guarded[i] = -x[i]
    clamped[i] = x[ovl.maximum(i - 1, 0)] - x[ovl.minimum(i + 1, n - 1)]
    return guarded, clamped


@case(
    floats(7),
    integers(-4, 12, 41),
    expected=lambda x, k: np.int32([-1 if not 0 <= i < 7 else int(x[i] > 0) for i in k]),
)
def guarded_elif(x, ids):
    pos = ovl.position_in(ids.shape)
    y = ovl.output_like(ids)
    with ovl.if_((ids[pos] < 0) | (ids[pos] >= x.shape[0])):
        y[pos] = -1
    with ovl.elif_(x[ids[pos]] > 0):
        y[pos] = 1
    return y


def _partly_written(x):
    y = np.zeros(2 * len(x) + 1, x.dtype)
    y[:-1:2] = np.where(x > 1, 7, x)
    return y


@case(floats(35), expected=_partly_written, exact=True)
def partly_written(x):
    i = ovl.position_in(x.shape)
    y = ovl.output(2 * x.shape[0] + 1, x.dtype)
    y[2 * i] = x[i]
    with ovl.if_(x[i] > 1):
        y[2 * i] = 7
    return y


def _histogram(ids, weights):
    counts, sums = np.bincount(ids, minlength=9), np.bincount(ids, weights, minlength=9)
    return counts.astype(np.int32), sums.astype(weights.dtype), weights.sum(keepdims=True)


@case(integers(0, 9, 1001), integers(0, 9, 1001).astype("f4"), expected=_histogram, exact=True)
@case(np.zeros(4096, "i4"), np.ones(4096, "f2"), expected=_histogram, exact=True, tag="_float16")
def histogram(ids, weights):
    pos = ovl.position_in(ids.shape)
    counts, sums = ovl.output(9, ovl.int32), ovl.output(9, weights.dtype)
    total = ovl.output(1, weights.dtype)
    ovl.scatter_add(counts, ids[pos], 1)
    ovl.scatter_add(sums, ids[pos], weights[pos])
    ovl.scatter_add(total, 0, weights[pos])
    return counts, sums, total


@case(integers(-9, 9, 13, 37, dtype=np.int64), expected=lambda x: x.sum(0))
def column_sums_by_scatter(x):
    i, j = ovl.position_in(x.shape)
    sums = ovl.output(x.shape[1], x.dtype)
    ovl.scatter_add(sums, j, x[i, j])
    return sums


# Loops.


def _row_statistics(x):
    positive = (x > 0).sum(1, dtype=np.int32)
    return x.sum(1), x.max(1), positive, (x > 2).any(1), -np.where(x < 0, x, 0).sum(1)


@case(floats(3, 301), expected=_row_statistics)
@case(floats(41, 3), expected=_row_statistics, tag="_short_rows")
def row_statistics(x):
    row = ovl.position_in(x.shape[0])
    total, most = ovl.variable(0, x.dtype), ovl.variable(ovl.lowest_value(x.dtype), x.dtype)
    positive, large, debt = (
        ovl.variable(0, ovl.int32),
        ovl.variable(False, bool),
        ovl.variable(total),
    )
    for k in ovl.arange(x.shape[1]):
        total += x[row, k]
        most <<= ovl.maximum(most, x[row, k])
        large |= x[row, k] > 2
        with ovl.if_(x[row, k] > 0):
            positive += 1
        with ovl.else_():
            debt -= x[row, k]
    return outputs(row, x.shape[0], total, most, positive, large, debt)


def _softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


@case(floats(3, 77), expected=_softmax)
def softmax(x):
    row, n = ovl.position_in(x.shape[0]), x.shape[1]
    y, powers = ovl.output_like(x), ovl.zeros(n, x.dtype)
    most, total = ovl.variable(-np.inf, x.dtype), ovl.variable(0, x.dtype)
    for k in ovl.arange(n):
        most <<= ovl.maximum(most, x[row, k])
    for k in ovl.arange(n):
        powers[k] = ovl.exp(x[row, k] - most)
        total += powers[k]
    for k in ovl.arange(n):
        y[row, k] = powers[k] / total
    return y


def _scans(x):
    return x.cumsum(1, dtype=x.dtype), np.maximum.accumulate(x[:, ::-1], 1)[:, ::-1].copy()


@case(integers(-9, 9, 2, 203), expected=_scans)
@case(integers(-9, 9, 2, 75).astype(np.float32), expected=_scans, exact=True, tag="_float32")
def scans(x):
    row, n = ovl.position_in(x.shape[0]), x.shape[1]
    sums, peaks = ovl.output_like(x), ovl.output_like(x)
    total, peak = ovl.variable(0, x.dtype), ovl.variable(x[row, n - 1])
    for k in ovl.arange(n):
        total += x[row, k]
        sums[row, k] = total
    for k in ovl.arange(n - 1, -1, -1):
        peak <<= ovl.maximum(peak, x[row, k])
        peaks[row, k] = peak
    return sums, peaks


@case(floats(5, 9), floats(9, 131), expected=np.matmul)
def matmul(a, b):
    assert a.shape[1] == b.shape[0]
    pos = i, j = ovl.position_in([a.shape[0], b.shape[1]])
    total = ovl.variable(0, a.dtype)
    for k in ovl.arange(a.shape[1]):
        total += a[i, k] * b[k, j]
    return outputs(pos, [a.shape[0], b.shape[1]], total)


@case(floats(21, 13), expected=lambda x: x.argmin(1))
def argmin(x):
    row = ovl.position_in(x.shape[0])
    least, place = ovl.variable(np.inf, x.dtype), ovl.variable(0, ovl.int64)
    for k in ovl.arange(x.shape[1]):
        with ovl.if_(x[row, k] < least):
            least <<= x[row, k]
            place <<= k
    return outputs(row, x.shape[0], place)


def _collatz(start):
    steps = np.zeros_like(start)
    for place, n in enumerate(start.tolist()):
        while n != 1:
            n, steps[place] = 3 * n + 1 if n % 2 else n // 2, steps[place] + 1
    return steps


@case(integers(1, 60, 43), expected=_collatz)
def collatz(start):
    pos = ovl.position_in(start.shape)
    n, steps = ovl.variable(start[pos]), ovl.variable(0, start.dtype)
    with ovl.while_(lambda: n != 1):
        steps += 1
        with ovl.if_(n % 2):
            n <<= 3 * n + 1
            ovl.continue_()
        n //= 2
    return outputs(pos, start.shape, steps)


def _early_exits(x):
    totals = np.zeros(x.shape[1], x.dtype)
    for column in range(x.shape[1]):
        for value in x[:, column]:
            if value > 0:
                if value > 6:
                    break
                if value == 3:
                    continue
            totals[column] += sum(range(max(min(value, 4), 0))) + 1
    return totals


@case(integers(-3, 9, 12, 39), expected=_early_exits)
def early_exits(x):
    column = ovl.position_in(x.shape[1])
    total = ovl.variable(0, x.dtype)
    for row in ovl.arange(x.shape[0]):
        with ovl.if_(x[row, column] > 0):
            with ovl.if_(x[row, column] > 6):
                ovl.break_()
            with ovl.if_(x[row, column] == 3):
                ovl.continue_()
        fresh = ovl.variable(1, x.dtype)
        for k in ovl.arange(x[row, column]):
            with ovl.if_(k == 4):
                ovl.break_()
            fresh += k
        total += fresh
    return outputs(column, x.shape[1], total)


@case(
    *(integers(-9, 9, 33), integers(-9, 9, 33), np.resize(np.int32([1, -1, 2, -3, 5]), 33)),
    expected=lambda *bounds: np.int32([sum(range(*b)) for b in zip(*bounds, strict=True)]),
)
def traced_ranges(start, stop, step):
    pos = ovl.position_in(start.shape)
    total = ovl.variable(0, ovl.int32)
    for k in ovl.arange(start[pos], stop[pos], step[pos]):
        total += k
    return outputs(pos, start.shape, total)


@case(floats(29), expected=lambda x: (x, x + 1, x + 1), exact=True)
def values_are_taken_where_written(x):
    pos = ovl.position_in(x.shape)
    v, local = ovl.variable(x[pos]), ovl.ones([1], x.dtype)
    before, one = v * 1, local[0]
    v += 1
    local[0] = 5
    return outputs(pos, x.shape, before, v, x[pos] + one)


@case(floats(), floats(131), expected=lambda s, x: np.float32(s + (x * x).sum()))
def single_worker(start, x):
    pos = ovl.position_in([])
    total = ovl.variable(start)
    for k in ovl.arange(x.size):
        total += x[k] * x[k]
    return outputs(pos, [], total)


# Local tensors.


@case(floats(19, 7), expected=lambda x: np.sort(x, 1), exact=True)
def insertion_sort(x):
    row, n = ovl.position_in(x.shape[0]), x.shape[1]
    y, kept = ovl.output_like(x), ovl.zeros(n, x.dtype)
    for k in ovl.arange(n):
        place = ovl.variable(k)
        with ovl.while_(lambda: place > 0):  # noqa: B023
            with ovl.if_(kept[place - 1] <= x[row, k]):
                ovl.break_()
            kept[place] = kept[place - 1]
            place -= 1
        kept[place] = x[row, k]
    for k in ovl.arange(n):
        y[row, k] = kept[k]
    return y


def _edit_distance(a, b):
    def distance(s, t):
        row = list(range(len(t) + 1))
        for i, letter in enumerate(s):
            above, row = row, [i + 1]
            for j, other in enumerate(t):
                row.append(min(above[j] + (letter != other), above[j + 1] + 1, row[j] + 1))
        return row[-1]

    return np.int32([distance(s, t) for s, t in zip(a.T, b.T, strict=True)])


@case(integers(0, 3, 6, 35), integers(0, 3, 5, 35), expected=_edit_distance)
def edit_distance(a, b):
    pair, n, m = ovl.position_in(a.shape[1]), a.shape[0], b.shape[0]
    table = ovl.zeros([n + 1, m + 1], ovl.int32)
    for i in ovl.arange(n + 1):
        for j in ovl.arange(m + 1):
            with ovl.if_((i == 0) | (j == 0)):
                table[i, j] = i + j
            with ovl.else_():
                changed = table[i - 1, j - 1] + (a[i - 1, pair] != b[j - 1, pair])
                table[i, j] = ovl.minimum(
                    changed, ovl.minimum(table[i - 1, j], table[i, j - 1]) + 1
                )
    return outputs(pair, a.shape[1], table[n, m])


@case(integers(0, 300_000, 3, dtype=np.int64), expected=lambda ids: np.full(3, 5.0))
def large_local(ids):
    pos = ovl.position_in(ids.shape)
    total = ovl.variable(0, ovl.float64)
    for _ in ovl.arange(2):
        local = ovl.ones(300_000, ovl.float64)  # starts again on each iteration
        local[ids[pos]] += 1.5
        total += local[ids[pos]]
    return outputs(pos, ids.shape, total)


# Run-time errors.


@failure(floats(3), error=IndexError, pattern=r"'shifted' at programs.py:\d+: index [34] .*'x'.* 3")
def shifted(x):
    i = ovl.position_in(x.shape)
    return outputs(i, x.shape, x[i + 2])


for _bad in (99, -1):
    _ids = np.int32([0] * 20 + [_bad] + [1] * 16)
    failure(
        floats(11, 5), _ids, error=IndexError, pattern=f"index {_bad} .*'table'", tag=f"_{_bad}"
    )(gather)


@failure(np.int32([0, 9]), floats(2), error=IndexError, pattern="index 9 .*'counts'")
def bad_scatter(ids, weights):
    return histogram.function(ids, weights)


@failure(np.int32([1, 4]), error=IndexError, pattern="index 4 .*'local'")
def bad_local_index(ids):
    pos = ovl.position_in(ids.shape)
    local = ovl.zeros(4, ovl.int32)
    local[ids[pos]] = 1
    return outputs(pos, ids.shape, local[0])


@failure(floats(5), error=IndexError, pattern="index -?[0-9]{18,} .*'x'")
def wrapping_index(x):
    i = ovl.position_in(x.shape)
    y = ovl.output_like(x)
    with ovl.if_(i * 2**62 < x.shape[0]):  # true again once the product wraps
        y[i] = x[i * 2**62]
    return y


@failure(np.int32([4] * 30 + [0]), error=ZeroDivisionError, pattern="integer division by zero")
def divide_by_zero(x):
    pos = ovl.position_in(x.shape)
    return outputs(pos, x.shape, 7 // x[pos])


@failure(np.int32([2, -1]), error=ValueError, pattern="negative power")
def negative_power(x):
    pos = ovl.position_in(x.shape)
    return outputs(pos, x.shape, 2 ** x[pos])


@failure(np.int32([0]), np.int32([3]), np.int32([0]), error=ValueError, pattern="step")
def zero_step(start, stop, step):
    return traced_ranges.function(start, stop, step)


@failure(np.float32([1, -1]), error=ValueError, pattern=r'costs \$first "; abort\(\); //')
def failed_check(x):
    pos = ovl.position_in(x.shape)
    ovl.check(x[pos] > 0, 'costs $first "; abort(); //')
    return outputs(pos, x.shape, x[pos])
