"""How the wait for an operator grows with its size, and how memory grows with its calls."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np

import ovl_tf as ovl
from benchmarks import leaks
from benchmarks.rows import row_parser
from ovl_tf.dispatch.handles import Arguments, outputs_of, to_graph
from ovl_tf.ir.graph import Graph
from ovl_tf.runtime import build
from ovl_tf.targets.cpu.unit import emit_cpu_unit
from ovl_tf.transforms.autodiff.chain import backward
from ovl_tf.transforms.fusion.fuse import fuse

FACTOR = 10
OPT_LEVEL = 3
SECONDS = 12  # a kind is measured again, up to ROUNDS times, until it has taken this long
ROUNDS = 3
CALLS = 100_000

# Every constant differs from all the others, so that no cache and no simplification saves work.
_constants = (0.5 + k / 2**20 for k in itertools.count(1))


@ovl.operator
def arithmetic(x: Any, constants: Any = ()) -> Any:
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    value = x[pos]
    for constant in constants:
        value = value * (value - constant)
    y[pos] = value
    return y


@ovl.operator
def accesses(x: Any, constants: Any = ()) -> Any:
    column, y = ovl.position_in(x.shape[1]), ovl.output_like(x)
    for row, constant in enumerate(constants):
        y[row, column] = x[row, column] * x[row + 1, column] * constant
    return y


@ovl.operator
def branches(x: Any, constants: Any = ()) -> Any:
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    value = x[pos]
    for constant in constants:
        if value > constant:
            value *= constant
        else:
            value += x[pos]
    y[pos] = value
    return y


@ovl.operator
def loops(x: Any, constants: Any = ()) -> Any:
    column, y = ovl.position_in(x.shape[1]), ovl.output(x.shape[1], x.dtype)
    value = 0
    for constant in constants:
        for row in range(x.shape[0]):
            value = value * x[row, column] + constant
    y[column] = value
    return y


def handles(x: Any, constants: Any = ()) -> Any:
    for constant in constants:
        x = arithmetic(x, constants=(constant,))
    return x


# Each kind of growth, with how many times its smaller operator repeats its part.
KINDS: dict[str, tuple[Callable[..., Any], int]] = {
    "arithmetic": (arithmetic, 100),
    "accesses": (accesses, 20),
    "branches": (branches, 20),
    "loops": (loops, 5),
    "handles": (handles, 20),
}


def stages(make_graph: Callable[[], Graph]) -> tuple[Graph, list[float]]:
    """The fused graph, and the seconds to make it, to print it and to compile it."""
    marks = [time.perf_counter()]
    graph = make_graph()
    marks.append(time.perf_counter())
    graph = fuse(graph, OPT_LEVEL).graph
    sources = [emit_cpu_unit(step.program, OPT_LEVEL).source for step in graph.steps]
    marks.append(time.perf_counter())
    for source in sources:
        build.build_unit(source, "a large operator")
    marks.append(time.perf_counter())
    return graph, np.diff(marks).tolist()


def waits(apply: Callable[..., Any], size: int) -> list[list[float]]:
    """The stages of a new operator of this size, and then those of its gradient."""
    x = np.zeros((max(size + 1, 64), 1000), np.float32)
    constants = tuple(itertools.islice(_constants, size))
    graph, forward = stages(
        lambda: to_graph(outputs_of(apply(x, constants=constants)), Arguments())[0]
    )
    return [forward, stages(lambda: backward(graph, (True,), (True,)))[1]]


def measure(name: str, size: int, rounds: int) -> None:
    apply, samples, start = KINDS[name][0], [], time.perf_counter()
    while len(samples) < rounds and time.perf_counter() - start < SECONDS:
        samples.append([waits(apply, size), waits(apply, FACTOR * size)])
    small, large = np.median(samples, axis=0)
    for title, before, after in zip((f"{name}, {size}", "  gradient"), small, large, strict=True):
        pairs = zip(before, after, strict=True)
        row = "".join(f"{a:>10.3f}{b:>8.3f}{b / a:>7.1f}x" for a, b in pairs)
        print(f"    {title:<16}{row}", flush=True)


def main(arguments: Sequence[str] = ()) -> None:
    options = row_parser("growth", [*KINDS, *leaks.CALLS]).parse_args(arguments)
    rows = options.rows or [*KINDS, *leaks.CALLS]
    if kinds := [row for row in rows if row in KINDS]:
        print(f"  seconds at size n and at {FACTOR}n, and their ratio")
        titles = "trace or derive", "fuse, lower and print", "compile"
        print(f"    {'kind, n':<16}{''.join(f'{title:>26}' for title in titles)}")
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch.dict(os.environ, OVL_TF_CACHE=cache),
        ):
            waits(arithmetic, 1)  # precompiles the headers
            for name in kinds:
                measure(name, *((1, 1) if options.small else (KINDS[name][1], ROUNDS)))
    if calls := [row for row in rows if row in leaks.CALLS]:
        leaks.report(calls, CALLS // 100 if options.small else CALLS)
