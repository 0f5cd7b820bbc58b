"""Random loop nests of the kinds that the compiler reshapes, as source that Python can run too."""

import math
import random
import runpy
from typing import NamedTuple

import numpy as np

import ovl_tf as ovl

_MOST_WORK = 150_000


class Nest(NamedTuple):
    """`worker(y, zeros, *inputs, *position)` stores to the elements of `y` at its position."""

    source: str
    grid: tuple
    shape: tuple
    inputs: list

    def worker(self, folder):
        (folder / "nest.py").write_text(self.source, "utf-8")
        return runpy.run_path(str(folder / "nest.py"), {"math": math})["worker"]

    def operator(self, worker):
        """Its last input only lends its sizes, so that those can be unknown."""
        rank = len(self.grid)

        def nest(*tensors):
            *inputs, like = tensors
            y = ovl.output(like.shape, inputs[0].dtype)
            position = ovl.position_in(like.shape[:rank])
            worker(y, lambda n: ovl.zeros(n, y.dtype), *inputs, *position)
            return y

        return ovl.operator(nest), [*self.inputs, np.zeros(self.shape, bool)]


def _function(parameters, lines):
    return "\n    ".join([f"def worker(y, zeros, {', '.join(parameters)}):", *lines]) + "\n"


def _nested(heads, body):
    lines = ["    " * depth + head for depth, head in enumerate(heads)]
    return lines + ["    " * len(heads) + line for line in body]


def _sizes(draw, names):
    while True:
        sizes = {name: draw.choice([1, 2, 3, 8, 9, 12, 17, 33, 70, 130, 1100]) for name in names}
        if min(sizes[name] for name in "ijk") >= 8 and math.prod(sizes.values()) <= _MOST_WORK:
            return sizes


_TERMS = (
    *["t += {a} * {b}"] * 4,
    "t -= math.tanh({a}) * {b}",
    "t += ({a} - {b}) ** 2",
    "t += abs({a} - {b})",
    "t += math.tanh({a} + {b}) * {c}",
    "t += {a} * {b} * {c}",
    "t = max(t, {a} + {b})",
    "t = min(t, {a} * {b})",
    "t += ({a} if {a} > 0 else 0.5 * {c}) * {b}",
    "t += {a} * {b}; u += {a} ** 2",
    "t += {a} * {b}; u -= {a} * {c}",
    "t += {a} * {b}; u += math.tanh(t) / 9",
    "u -= t / 99; t = max(t, {a} * {b})",
    "t += {a} * {b} if t < 2 else 0",
    "t = t + {a} * {b} if {c} > 0 else t",
)


def contraction(seed):
    """Of a, which ignores j, with b, which ignores i. c ignores any of them."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    kept = draw.sample("ij", 2) + draw.sample("gh", draw.randint(0, 2))
    summed = ["k", *draw.sample("lm", draw.randint(0, 2))]
    draw.shuffle(kept), draw.shuffle(summed)
    sizes = _sizes(draw, kept + summed)
    shapes, accesses, tests = {}, {}, []
    for name, lacks in (("a", "j"), ("b", "i"), ("c", draw.choice(["i", "j", "ij", summed]))):
        own = [n for n in sizes if n not in lacks and (n in "ijk" or draw.random() < 0.7)]
        draw.shuffle(own)
        axes = [(n, sizes[n]) for n in own]
        if name == "a" and (offset := draw.choice([n for n in own if n in summed] + [None])):
            stride, shift = draw.choice([1, 1, 2, 3, -1]), draw.choice([0, 0, 1])
            start = sizes["i"] - 1 if stride < 0 else 0
            index = f"{stride} * i + {offset} + {start - shift}"
            length = abs(stride) * (sizes["i"] - 1) + sizes[offset] - shift * draw.randint(1, 2)
            axes = [(index, length) if n == "i" else (n, k) for n, k in axes if n != offset]
            tests += [f"0 <= {index} < {length}"] * shift
        shapes[name] = [size for _, size in axes]
        accesses[name] = f"{name}[{', '.join(index for index, _ in axes)}]"
    if tests and draw.random() < 0.4:
        accesses["a"] = f"({accesses['a']} if {tests.pop()} else 0)"
    tests += draw.choice([[], [], [], ["j <= i"], ["k <= i"], ["(i + j + k) % 3"], ["lengths[j]"]])

    def count(name):
        choices = [f"range(counts.shape[{list(sizes).index(name)}])"] * 3
        choices += [f"range({sizes[name]})"] * (2 if sizes[name] <= 3 else 0)
        return draw.choice(choices + ["range(lengths[j])", "range(1, lengths[j])"] * (name == "k"))

    heads = [f"for {name} in {count(name)}:" for name in summed]
    heads += [f"if {' and '.join(tests)}:"] * bool(tests)
    result = draw.choice(["t", "t", "t + u", "math.tanh(t / 9) * (1 + u)", "t if t > 0 else u"])
    lines = [f"t, u = {draw.choice([0, 0, 0.5])}, 0"]
    lines += _nested(heads, [draw.choice(_TERMS).format(**accesses)])
    lines.append(f"y[{', '.join(kept)}] = {result}")
    position = kept[: len(kept) - draw.choice([0, 0, 1])]
    lines = _nested([f"for {n} in range(y.shape[-1]):" for n in kept[len(position) :]], lines)
    inputs = [rng.normal(size=shapes[name]) for name in "abc"]
    inputs += rng.integers(0, sizes["k"] + 1, sizes["j"]), np.zeros(list(sizes.values()), bool)
    source = _function(["a", "b", "c", "lengths", "counts", *position], lines)
    return Nest(source, *(tuple(sizes[n] for n in names) for names in (position, kept)), inputs)


_SCORE = "sum(q[h, i, d] * k[h, j, d] for d in range(q.shape[2]))"
_WIDTH = "for d in range(v.shape[2]):"


def attention(seed):
    """Rows of v are mixed into a local tensor, by weights that a loop works out as it goes."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    heads, rows, keys, depth, width = (draw.choice([8, 9, 17, 24, 33]) for _ in range(5))
    each = f"for j in range({draw.choice(['k.shape[1]', 'min(i + 1, k.shape[1])'])}):"
    lines = ["mixed, top, total = zeros(v.shape[2]), -3.0, 1"]
    lines += _nested([_WIDTH], ["mixed[d] = v[h, 0, d]"]) * draw.randint(0, 1)
    if draw.random() < 0.3:
        lines += ["scores = zeros(k.shape[1])", *_nested([each], [f"scores[j] = {_SCORE}"])]
        lines += [f"top = max(scores[j] {each[:-1]})"]
        lines += _nested([each], ["scores[j] = math.exp(scores[j] - top)", "total += scores[j]"])
        lines += _nested([_WIDTH], [f"mixed[d] += sum(scores[j] * v[h, j, d] {each[:-1]})"])
    else:
        step = [f"score = {_SCORE}", "new = max(top, score)", "fade = math.exp(top - new)"]
        step += ["weight, top = math.exp(score - new), new", "total = total * fade + weight"]
        updates = draw.choice(
            [
                ["mixed[d] = mixed[d] * fade + weight * v[h, j, d]"],
                ["mixed[d] *= fade", "mixed[d] += v[h, j, d] * weight"],
                ["mixed[d] = (mixed[d] - math.tanh(v[h, j, d])) / 1.5"],
                ["mixed[d] = mixed[d] * (0.5 + weight) + v[h, j, d]"],
                ["mixed[d] += weight * v[h, j, d]", "mixed[d] *= 0.9"],
                ["mixed[d] += weight * v[h, j, d]"],
            ]
        )
        step += [line for update in updates for line in _nested([_WIDTH], [update])]
        lines += _nested([each, *draw.choice([[], [], ["if (i + j) % 4 != 1:"]])], step)
    lines += _nested([_WIDTH], [f"y[h, i, d] = mixed[d] / total{draw.choice(['', ' + top / 9'])}"])
    heads = heads % 3 + 1
    shapes = (heads, rows, depth), (heads, keys, depth), (heads, keys, width)
    inputs = [rng.normal(size=shape) for shape in shapes]
    return Nest(_function("qkvhi", lines), (heads, rows), (heads, rows, width), inputs)


_STEPS = (
    "for k in range(1, n):\n p = k\n while p > 0 and w[p - 1] > w[p]:\n"
    "  w[p - 1], w[p] = w[p], w[p - 1]\n  p -= 1",
    "for k in range(1, n):\n p, v = k, w[k]\n while p > 0:\n  if w[p - 1] <= v:\n   break\n"
    "  w[p] = w[p - 1]\n  p -= 1\n w[p] = v",
    "for k in range(n):\n best = k\n for m in range(k + 1, n):\n  if w[m] < w[best]:\n"
    "   best = m\n w[k], w[best] = w[best], w[k]",
    "for k in range(n):\n for m in range(n - 1 - k):\n  if w[m] > w[m + 1]:\n"
    "   w[m], w[m + 1] = w[m + 1], w[m]",
    "p = 0\nwhile p < n - 1 and w[p] < x[i, 0]:\n p += 1\n if w[p] > 1:\n  continue\n w[p] *= 2",
    "w[ids[i]] += w[n - 1 - ids[i]]",
    "p = ids[i]\nwhile p > 0:\n w[p] -= w[p // 2]\n p //= 2",
    "w[0] = max(w[k] * x[i, k] for k in range(x.shape[1]))",
    "if w[0] > 0:\n if w[1] > 0:\n  w[0] = w[2]\n else:\n  w[1] += 1\n  if w[2] > 0:\n"
    "   w[2] = w[1]",
)


def small_array(seed):
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    rows, n = draw.choice([1, 7, 70]), draw.choice([3, 5, 8, 9, 17])
    lines = [f"n = {draw.choice([n, 'x.shape[1]'])}", f"w = zeros({n})"]
    lines += ["for k in range(n):", " w[k] = x[i, k]"]
    lines += "\n".join(draw.sample(_STEPS, draw.randint(1, 2))).splitlines()
    lines += ["for k in range(n):", " y[i, k] = w[k]"]
    # Far enough apart for a finite difference not to change their order.
    x = rng.permutation(np.linspace(-2, 2, rows * n)) + rng.normal(size=rows * n) / 1e4
    inputs = [x.reshape(rows, n), rng.integers(0, n, rows)]
    return Nest(_function(["x", "ids", "i"], lines), (rows,), (rows, n), inputs)


def periodic(seed):
    """The last axis is divided by a small number."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    n, rows = draw.choice([2, 2, 3, 4]), draw.choice([1, 5])
    length = n * draw.choice([1, 8, 37]) + draw.choice([0, 0, 0, 1])
    choices = f"x[i, j // {n}]", f"x[i, j // {n} + j % {n}]", f"x[i, j - j % {n}]", "x[i, 2 * j]"
    first, second = draw.sample(choices, 2)
    value = draw.choice([f"{first} * {second}", f"{first} if j % {n} == 0 else -{second}"])
    source = _function("xij", [f"y[i, j] = {value}"])
    return Nest(source, (rows, length), (rows, length), [rng.normal(size=(rows, 2 * length + n))])


KINDS = contraction, attention, small_array, periodic
