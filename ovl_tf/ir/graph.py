"""Programs wired together."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

from numpy.typing import NDArray

from ovl_tf.ir import text
from ovl_tf.ir.nodes import Program

Tensor = TypeVar("Tensor")

_HASHED_ORDERS = 3  # pairings can go on for ever, as those of x**n do


class Argument(NamedTuple):
    """One of the graph's inputs."""

    number: int


class Result(NamedTuple):
    """One output of an earlier step."""

    step: int
    output: int


@dataclass(frozen=True, eq=False)
class Literal:
    """An array that is part of the graph."""

    array: NDArray[Any]

    def __repr__(self) -> str:
        contents = hashlib.sha256(self.array.tobytes()).hexdigest()
        return f"Literal({self.array.dtype}, {self.array.shape}, {contents})"


Source: TypeAlias = Argument | Result | Literal


@dataclass(frozen=True, eq=False)
class Paired:
    """The gradient that a user wrote for a step: a graph over the step's inputs and then its
    outputs' gradients, or else the error to raise when the gradient is asked for."""

    graph: Graph | Exception

    @cached_property
    def digest(self) -> str:
        return self.digest_to(_HASHED_ORDERS)

    def digest_to(self, orders: int) -> str:
        return repr(self.graph) if isinstance(self.graph, Exception) else self.graph.digest(orders)


class Step(NamedTuple):
    program: Program
    inputs: tuple[Source, ...]
    paired: Callable[[], Paired | None]  # lazy, since a gradient may use the op it belongs to


@dataclass(frozen=True, eq=False)
class Graph:
    """Steps in an order in which they can run. An output is None where there is no gradient."""

    steps: tuple[Step, ...]
    outputs: tuple[Source | None, ...]

    def digest(self, orders: int) -> str:
        """Covers the paired gradients of the steps too, below this many orders."""
        parts: list[object] = [self.outputs]
        for step in self.steps:
            paired = step.paired() if orders > 1 else None
            parts += text.digest(step.program), step.inputs, paired and paired.digest_to(orders - 1)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def run(
        self,
        arguments: Sequence[Tensor],
        call: Callable[[Step, list[Tensor]], Sequence[Tensor]],
        literal: Callable[[NDArray[Any]], Tensor],
    ) -> list[Tensor | None]:
        """The outputs, given a way to `call` a step on its inputs."""
        results: list[Sequence[Tensor]] = []

        def fetch(source: Source) -> Tensor:
            if isinstance(source, Argument):
                return arguments[source.number]
            if isinstance(source, Result):
                return results[source.step][source.output]
            return literal(source.array)

        for step in self.steps:
            results.append(call(step, [fetch(source) for source in step.inputs]))
        return [None if source is None else fetch(source) for source in self.outputs]
