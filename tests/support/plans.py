"""What the compiler decides about some handles, as data, so that no test reads generated text."""

from ovl_tf.dispatch.handles import Arguments, outputs_of, to_graph
from ovl_tf.ir.nodes import Allocate, Check, Compute, Fault, Load, walk
from ovl_tf.lowering.pipeline import lower
from ovl_tf.lowering.versions import versions_of
from ovl_tf.targets.cpu.unit import emit_cpu_unit
from ovl_tf.targets.cuda.unit import emit_cuda_unit
from ovl_tf.transforms.fusion.fuse import fuse


def fused(outs, opt_level=3):
    graph, applications = to_graph(outputs_of(outs), Arguments())
    return fuse(graph, opt_level, any(each.is_differentiable for each in applications))


def refusals(outs):
    """Why ops were not fused."""
    return {reason for reasons in fused(outs).refusals for reason in reasons}


def program(outs, opt_level=3):
    """Of handles that make one op."""
    (step,) = fused(outs, opt_level).graph.steps
    return step.program


def lowered(outs, opt_level=3):
    return lower(program(outs, opt_level), opt_level)


def cpu_versions(outs):
    """The lowered op for launches whose sums are short, and for the others if that differs."""
    return versions_of(lowered(outs), tallies=True)


def cpu_plans(outs, opt_level=3):
    """One for each kernel, in launches whose sums are short."""
    return emit_cpu_unit(program(outs, opt_level), opt_level).plans


def cpu_plan(outs, opt_level=3):
    """Of an op that has one kernel."""
    (plan,) = cpu_plans(outs, opt_level)
    return plan


def gpu_plan(outs, opt_level=3):
    (plan,) = emit_cuda_unit(program(outs, opt_level), opt_level).plans
    return plan


def statements(kernels, kind):
    return [s for kernel in kernels for s in walk(kernel.body) if isinstance(s, kind)]


def primitives(outs):
    return {s.primitive for s in statements(lowered(outs).program.kernels, Compute)}


def dtypes(version):
    """Of all that a lowered op holds or computes."""
    kernels = version.program.kernels
    buffers = [*version.program.buffers, *(s.buffer for s in statements(kernels, Allocate))]
    values = [s.result for s in statements(kernels, (Compute, Load))]
    return {each.dtype for each in (*buffers, *values)}


def zeroed(outs):
    return [buffer.name for buffer in lowered(outs).zeroed]


def index_checks(outs):
    """One with `needless_if` is decided at launch, and any other runs at each access."""
    checks = statements(lowered(outs).program.kernels, Check)
    return [check for check in checks if check.fault is Fault.INDEX]


def orders(outs):
    """Of the kernels whose workers must run in order on the CPU."""
    return [plan.order for plan in cpu_plans(outs) if plan.order is not None]


def local_tensors(plan):
    return [s.buffer for s in statements([plan.kernel], Allocate) if s.buffer.shape]


def prefetched(plan):
    """The name of the buffer, for each access that fetches ahead."""
    regions = plan.workers, plan.interior and plan.interior[1], *plan.loops.values()
    return [access.buffer.name for region in regions if region for access in region.ahead]
