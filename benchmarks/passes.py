"""What each optional pass is worth: a kernel's time without the pass, over its time with it.

The kernels are those of the other benchmarks, and their gradients. A pass is timed on each kernel
whose generated code it changes.
"""

import functools
import statistics
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import stdops
from benchmarks.gradients import gated_scan
from benchmarks.rows import row_parser
from benchmarks.timing import in_turns_for
from benchmarks.workloads import WORKLOADS
from examples import bilinear_sampling, soft_dtw
from ovl_tf.dispatch.handles import Arguments, outputs_of, to_graph
from ovl_tf.ir.graph import Step
from ovl_tf.ir.nodes import Program
from ovl_tf.lowering import pipeline
from ovl_tf.runtime import build, runner
from ovl_tf.targets.cpu import plan, unit
from ovl_tf.targets.cpu.blocked_sums import Blocked
from ovl_tf.transforms.autodiff.chain import gradient_of
from ovl_tf.transforms.fusion.fuse import fuse
from ovl_tf.transforms.simplify import scalar_replacement

SECONDS = 0.4  # of timing, for each kernel


def without_step(steps: str, function: Any) -> Any:
    kept = tuple(step for step in getattr(pipeline, steps) if step is not function)
    return mock.patch.object(pipeline, steps, kept)


def first(thing: Any, *_: Any) -> Any:
    return thing


SWITCHES = {
    "flat_views": without_step("_ON_INDICES", pipeline.view_flat),
    "if_conversion": without_step("_ON_OFFSETS", pipeline.convert_ifs),
    "shifts": without_step("_ON_OFFSETS", pipeline.divide_by_shifting),
    "split_reduction": mock.patch.object(pipeline, "split_reductions", first),
    "fission": mock.patch.object(pipeline, "split_contractions", first),
    "unrolling": mock.patch.object(scalar_replacement, "unroll_over", first),
    "contraction": mock.patch.object(plan, "block_contraction", lambda _: None),
    "interleaving": mock.patch.object(plan, "unroll_period", lambda _: None),
    "blocked_sums": mock.patch.object(plan, "in_blocks", lambda k, _: Blocked(k, set())),
    "loop_partitioning": mock.patch.object(plan, "interior_of", lambda _: None),
    "packing": mock.patch.object(plan, "pack_rows", first),
    "prefetch": mock.patch.object(plan, "fetching_next_rows", lambda _, regions: regions),
    "tiling": mock.patch.object(plan, "tile", lambda _: None),
}


def handles(small: bool) -> Iterator[tuple[str, Any]]:
    for name, make in WORKLOADS.items():
        workload = make(100 if small else 1)
        yield name, workload.operator(*workload.inputs)
    for family in () if small else stdops.FAMILIES:
        for name, row in family(stdops.SIDE // 2).items():
            yield name, row.operator(*map(np.asarray, row.inputs()))
    rng = np.random.default_rng(0)
    yield "gated_scan", gated_scan(*rng.random((2, 1000, 16, 256), np.float32))
    yield "soft_dtw", soft_dtw.soft_dtw(rng.random((32, 100, 100), np.float32))
    images = bilinear_sampling.random_inputs((8, 64, 64, 32))
    yield "bilinear", bilinear_sampling.sample(*map(np.asarray, images[:2]))


def source_of(program: Program) -> str:
    pipeline.lower.cache_clear()
    return unit.emit_cpu_unit.__wrapped__(program, 3).source


def built(source: str) -> runner.Unit:
    return runner.Unit(build.build_unit(source, "a benchmark"))


def kernels(name: str, handle: Any) -> list[tuple[str, Program, list[Any]]]:
    """Those of the operator and of its gradient, each with inputs to run it on."""
    found = []

    def run(title: str, step: Step, inputs: list[Any]) -> list[Any]:
        found.append((title, step.program, inputs))
        return built(source_of(step.program)).run(inputs)

    def run_with_gradient(step: Step, inputs: list[Any]) -> list[Any]:
        outputs = run(name, step, inputs)
        wanted, given = (tuple(x.dtype.kind == "f" for x in xs) for xs in (inputs, outputs))
        if any(wanted) and any(given):
            gradient = fuse(gradient_of(step.program, step.rule(), wanted, given), 3).graph
            gradient.run([*inputs, *outputs], functools.partial(run, f"d {name}"), np.asarray)
        return outputs

    arguments = Arguments()
    graph = fuse(to_graph(outputs_of(handle), arguments)[0], 3).graph
    graph.run([item.value for item in arguments.inputs], run_with_gradient, np.asarray)
    return found


def main(arguments: Sequence[str] = ()) -> None:
    options = row_parser("passes", SWITCHES).parse_args(arguments)
    gains: dict[str, list[tuple[float, str]]] = {name: [] for name in options.rows or SWITCHES}
    for name, handle in handles(options.small):
        for title, program, inputs in kernels(name, handle):
            whole = source_of(program)
            for switch, found in gains.items():
                with SWITCHES[switch]:
                    sources = {"on": whole, "off": source_of(program)}
                if sources["on"] != sources["off"]:
                    runs = {k: functools.partial(built(s).run, inputs) for k, s in sources.items()}
                    on, off = in_turns_for(0 if options.small else SECONDS, runs).values()
                    found.append((off / on, title))
    for switch, found in gains.items():
        middle = f", median {statistics.median(gain for gain, _ in found):.2f}x" if found else ""
        print(f"  {switch}: changes {len(found)} kernels{middle}")
        found.sort(reverse=True)
        for gain, title in dict.fromkeys([*found[:5], *found[-2:]]):
            print(f"    {title:<28}{gain:>8.2f}x")
