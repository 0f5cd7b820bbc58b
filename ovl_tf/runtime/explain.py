"""A readable account of what the compiler makes of some handles."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ovl_tf.analysis.sum_lengths import SHORT
from ovl_tf.dispatch.handles import Arguments, outputs_of, to_graph
from ovl_tf.ir.nodes import Check, Fault, Program, walk
from ovl_tf.ir.text import format_program
from ovl_tf.lowering.pipeline import check_opt_level, lower
from ovl_tf.targets.cpu.unit import emit_cpu_unit
from ovl_tf.transforms.fusion.fuse import fuse


@dataclass(frozen=True)
class KernelReport:
    """One op after fusion."""

    name: str
    notes: tuple[str, ...]  # what was decided, and why
    ir: str
    cpp: str
    gpu_notes: tuple[str, ...]
    cuda: str  # the kernels, and then the C++ that launches them

    def __str__(self) -> str:
        both = (*self.notes, *(f"on a GPU, {note}" for note in self.gpu_notes))
        notes = "\n".join(f"- {note}" for note in both)
        sources = f"--- IR ---\n{self.ir}\n\n--- C++ ---\n{self.cpp}\n--- CUDA ---\n{self.cuda}"
        return f"=== {self.name} ===\n{notes}\n\n{sources}"


class Explanation(str):
    """The text of `explain`, whose parts are in `kernels`."""

    kernels: tuple[KernelReport, ...]

    def __repr__(self) -> str:
        return str(self)


def explain(outs: Any, opt_level: int = 3) -> Explanation:
    """The kernels that `outs` needs, with their IR, their source and what was decided about them.

    Nothing is compiled or run.

    >>> report = ovl.explain(ovl.stdops.exp(np.ones(1000)) * 2)
    >>> "fused from exp, mul" in report
    True
    """
    check_opt_level(opt_level)
    graph, applications = to_graph(outputs_of(outs), Arguments())
    fused = fuse(graph, opt_level, any(each.is_differentiable for each in applications))
    steps = zip(fused.graph.steps, fused.notes, strict=True)
    kernels = tuple(_report(step.program, about, opt_level) for step, about in steps)
    explanation = Explanation("\n".join(map(str, kernels)))
    explanation.kernels = kernels
    return explanation


def _report(program: Program, fusion_notes: Sequence[str], opt_level: int) -> KernelReport:
    from ovl_tf.targets.cuda.unit import emit_cuda_unit

    gpu = emit_cuda_unit(program, opt_level)
    gpu_notes = tuple(note for plan in gpu.plans for note in plan.notes)
    unit, lowered = emit_cpu_unit(program, opt_level), lower(program, opt_level)
    notes = [*fusion_notes, *(note for plan in unit.plans for note in plan.notes)]
    notes += [f"`{buffer.name}` is zeroed first" for buffer in lowered.zeroed]
    if lowered.margins:
        notes.append(f"a launch whose sums may pass {SHORT} terms has kernels of its own")
    if lowered.aliases:
        notes.append("as a framework's op it copies nothing, unless an output would be misaligned")
    for kernel in lowered.program.kernels:
        for check in walk(kernel.body):
            if isinstance(check, Check) and check.fault is Fault.INDEX:
                when = "once, at launch" if check.needless_if else "at each access"
                notes.append(f"{check.message} is checked {when} ({check.location})")
    ir, cuda = format_program(program), gpu.kernels + gpu.source
    return KernelReport(program.name, tuple(notes), ir, unit.source, gpu_notes, cuda)
