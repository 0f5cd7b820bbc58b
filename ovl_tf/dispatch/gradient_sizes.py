"""Makes sure that a paired gradient has its inputs' sizes, where tracing could not compare them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ovl_tf.errors import Location
from ovl_tf.ir import dims, equalities
from ovl_tf.ir.dims import Shape, StaticShape, Symbol
from ovl_tf.ir.graph import Argument, Graph, Result, Step, unpaired
from ovl_tf.ir.nodes import Buffer, Kernel, Load, Program, Requirement, Role, Store, Value
from ovl_tf.ir.types import int64
from ovl_tf.ir.verify import verify


def with_sizes_checked(
    gradient: Graph, forward: Program, shapes: Sequence[StaticShape], location: Location
) -> Graph:
    """Nearly always the sizes are proved equal. A result for which they are not gets a check."""
    if not any(None in shape for shape in shapes):
        return gradient
    inputs = [dims.input_shape(number, shape) for number, shape in enumerate(shapes)]
    premises: list[Requirement] = []
    arguments = [*inputs, *_output_shapes(forward, inputs, premises)]
    steps, outputs = list(gradient.steps), list(gradient.outputs)
    for number, source in enumerate(gradient.outputs):
        # Only the steps that this result needs are sure to run, and so to check what they require.
        alone = Graph(gradient.steps, (source,)).pruned()
        if source is not None and not _is_proved(alone, arguments, inputs[number], premises):
            check = _checked_copy(forward.name, forward.inputs[number], location)
            steps.append(Step(check, (Argument(number), source), unpaired))
            outputs[number] = Result(len(steps) - 1, 0)
    return Graph(tuple(steps), tuple(outputs))


def _output_shapes(
    program: Program, inputs: Sequence[Shape], premises: list[Requirement]
) -> list[Shape]:
    """Adds what the program requires of these inputs to `premises`."""
    sizes = {Symbol(i, k): size for i, shape in enumerate(inputs) for k, size in enumerate(shape)}
    premises += (
        replace(need, left=dims.substitute(need.left - need.right, sizes), right=0)
        for need in program.requirements
    )
    return [tuple(dims.substitute(size, sizes) for size in out.shape) for out in program.outputs]


def _is_proved(
    graph: Graph, arguments: Sequence[Shape], wanted: Shape, given: Sequence[Requirement]
) -> bool:
    premises = list(given)
    (shape,) = graph.run(
        arguments,
        lambda step, inputs: _output_shapes(step.program, inputs, premises),
        lambda array: array.shape,
    )
    assert shape is not None
    solved = equalities.solve(premises)
    zeros = {0, *(dims.substitute(need.left, solved) for need in premises if need.relation == "==")}
    return all(
        dims.substitute(a - b, solved) in zeros or dims.substitute(b - a, solved) in zeros
        for a, b in zip(shape, wanted, strict=True)
    )


def _checked_copy(operator: str, like: Buffer, location: Location) -> Program:
    """Takes an input and its gradient, and gives that gradient if their shapes are equal."""
    unknown = [None] * len(like.shape)
    tensor = Buffer(like.name, like.dtype, dims.input_shape(0, unknown), Role.INPUT)
    given = Buffer("gradient", like.dtype, dims.input_shape(1, unknown), Role.INPUT)
    result = Buffer("checked", like.dtype, tensor.shape, Role.OUTPUT)
    message = f"the gradient must have the shape of the input `{like.name}`"
    requirements = tuple(
        Requirement(size, "==", wanted, message, location)
        for size, wanted in zip(given.shape, tensor.shape, strict=True)
    )
    position, element = tuple(Value(int64) for _ in unknown), Value(like.dtype.computed)
    body = Load(element, given, position, location), Store(result, position, element, location)
    name = f"{operator}_grad"
    kernel = Kernel(name, tensor.shape, position, body)
    return verify(Program(name, (tensor, given), (result,), (kernel,), requirements))
