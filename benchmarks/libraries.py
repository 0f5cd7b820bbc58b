"""Our matrix product against tuned libraries, with no TensorFlow around any of them."""

import functools

import numpy as np
import torch

import ovl_tf as ovl
from benchmarks.timing import assert_agree, in_turns
from benchmarks.workloads.workload import normal
from ovl_tf.runtime import build, runner
from ovl_tf.targets.cpu.unit import emit_cpu_unit


def main() -> None:
    print("  A ratio is the library's time over ours.")
    for side in (64, 128, 256, 512, 1024, 2048):
        a, b = normal((side, side), (side, side))
        source = emit_cpu_unit(ovl.stdops.dot(a, b)._application.program, 3).source
        unit = runner.Unit(build.build_unit(source, "a benchmark"))
        blocked = (torch.tensor(x).to_mkldnn() for x in (a, b.T.copy()))
        runs = {
            "ovl_tf": functools.partial(unit.run, [a, b]),
            "OpenBLAS": functools.partial(np.matmul, a, b),
            "oneDNN": functools.partial(torch.ops.aten.mkldnn_linear, *blocked),
        }
        assert_agree(runs["ovl_tf"]()[0], runs["OpenBLAS"](), 1e-5, "OpenBLAS")
        assert_agree(runs["ovl_tf"]()[0], runs["oneDNN"]().to_dense(), 1e-5, "oneDNN")
        times = in_turns(runs, rounds=5, pause=0.15)
        ours = times.pop("ovl_tf")
        ratios = "".join(f"  {name} {time / ours:5.2f}x" for name, time in times.items())
        print(f"    {side:>5}{ours * 1e3:>10.3f} ms{ratios}", flush=True)
