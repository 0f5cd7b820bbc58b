"""Compares gradients with finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ovl_tf.dispatch.handles import outputs_of, to_graph
from ovl_tf.dispatch.hosts import read_input
from ovl_tf.dispatch.inputs import Input
from ovl_tf.errors import OperatorTypeError, OperatorValueError
from ovl_tf.ir.graph import Argument, Graph, Literal, Source
from ovl_tf.ir.types import DType
from ovl_tf.runtime.evaluate import Array, array_of, run_graph
from ovl_tf.transforms.autodiff.chain import backward
from ovl_tf.transforms.fusion.fuse import fuse

# By the bytes of the narrowest float involved: the relative step, and the tolerance.
_SETTINGS = {8: (1e-6, 1e-6), 4: (4e-3, 5e-3), 2: (6e-2, 1e-1)}


class _Miss(NamedTuple):
    excess: float  # as a multiple of what is allowed
    input: int
    element: tuple[int, ...]
    gradient: float
    estimate: float


def check_gradient(f: Callable[..., Any], /, *arrays: Any, **constants: Any) -> None:
    """Raises AssertionError if the gradient of `f(*arrays, **constants)` is wrong anywhere.

    `f` is an operator, or a function that applies operators. Floats are widened to float64 if `f`
    accepts that. It runs twice for every element, so keep the arrays small.

    >>> ovl.check_gradient(ovl.stdops.cumsum, np.array([1.0, 2.0]), axis=0)
    """
    given = [array_of(read_input(a, f"{k}", arrays)).copy() for k, a in enumerate(arrays)]
    is_float = tuple(DType(array.dtype).is_float for array in given)
    inputs = [a.astype(np.float64) if wide else a for a, wide in zip(given, is_float, strict=True)]
    try:
        graph = _graph(f, inputs, constants)
    except OperatorTypeError:
        inputs = given
        graph = _graph(f, inputs, constants)
    forward = fuse(graph, 3).graph
    outputs = [output for output in run_graph(forward, inputs) if output is not None]
    has_seed = tuple(DType(output.dtype).is_float for output in outputs)
    if not (any(is_float) and any(has_seed)):
        raise OperatorValueError("there is no gradient to check without a float input and output.")
    rng = np.random.default_rng(0)
    seeds = [
        np.asarray(rng.uniform(0.5, 1.5, y.shape) * rng.choice([-1, 1], y.shape)).astype(y.dtype)
        for y in outputs
    ]
    gradients = run_graph(fuse(backward(forward, is_float, has_seed), 3).graph, [*inputs, *seeds])

    def weighted_change(before: Sequence[Any], after: Sequence[Any]) -> float:
        parts = zip(before, after, seeds, has_seed, strict=True)
        wide = ([np.asarray(x, np.float64) for x in part[:3]] for part in parts if part[3])
        return sum(float(np.sum(np.where(a == b, 0, (b - a) * seed))) for a, b, seed in wide)

    floats = [a for a in (*inputs, *outputs) if DType(a.dtype).is_float]
    step, tolerance = _SETTINGS[min(array.itemsize for array in floats)]
    misses = []
    with np.errstate(all="ignore"):
        for number in (k for k, wanted in enumerate(is_float) if wanted):
            x, gradient = inputs[number], gradients[number]
            for element in np.ndindex(x.shape):
                value, slopes = float(x[element]), []
                for sign in (-1, 1):
                    x[element] = value + sign * step * max(abs(value), 1)
                    change = weighted_change(outputs, run_graph(forward, inputs))
                    slopes.append(change / (float(x[element]) - value))
                x[element] = value
                found = 0.0 if gradient is None else float(gradient[element])
                # At a kink, anything between the slopes on its two sides is a gradient.
                estimate, spread = sum(slopes) / 2, abs(slopes[1] - slopes[0]) / 2
                excess = (abs(found - estimate) - spread) / (tolerance * max(abs(estimate), 1))
                if not excess <= 1:
                    misses.append(
                        _Miss(np.nan_to_num(excess, nan=np.inf), number, element, found, estimate)
                    )
    if misses:
        worst = max(misses)
        raise AssertionError(
            f"the gradient is wrong in {len(misses)} element(s). The worst is element "
            f"{list(worst.element)} of input {worst.input}{_name(graph, worst.input)}: it is "
            f"{worst.gradient:.8g}, and finite differences give {worst.estimate:.8g}."
        )


def _graph(f: Callable[..., Any], inputs: Sequence[Array], constants: dict[str, Any]) -> Graph:
    # While these are held, operators that are applied to the same arrays get the same copies.
    copies = [read_input(array, f"{number}", ()) for number, array in enumerate(inputs)]
    numbers = {id(copy.value): number for number, copy in enumerate(copies)}

    def source(item: Input) -> Source:
        if id(item.value) in numbers:
            return Argument(numbers[id(item.value)])
        return Literal(array_of(item))

    outputs = [output for output in outputs_of(f(*inputs, **constants)) if output is not None]
    return to_graph(outputs, source)[0]


def _name(graph: Graph, number: int) -> str:
    """What the first operator to read an input calls it."""
    uses = (
        use for step in graph.steps for use in zip(step.inputs, step.program.inputs, strict=True)
    )
    return next(
        (f" (`{buffer.name}`)" for source, buffer in uses if source == Argument(number)), ""
    )
