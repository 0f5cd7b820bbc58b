"""Turns the gradient that a user paired with an operator into a graph."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

import numpy as np

from ovl_tf._recent import Recent
from ovl_tf.dispatch.fingerprint import fingerprint
from ovl_tf.dispatch.gradient_sizes import with_sizes_checked
from ovl_tf.dispatch.handles import Handle, Lazy, Output, to_graph
from ovl_tf.dispatch.inputs import Input
from ovl_tf.dispatch.parameters import Parameters
from ovl_tf.dispatch.specialisation import InputShapes, Specialisation
from ovl_tf.errors import Location, OperatorTypeError
from ovl_tf.frontend.frames import plain_python
from ovl_tf.frontend.tracing import NoOutputsError, definition_of
from ovl_tf.frontend.values.shapes import TensorType
from ovl_tf.ir.graph import ORDERS, Argument, Graph, Literal, Paired, Source
from ovl_tf.ir.types import DType

_graphs: Recent[Hashable, Paired] = Recent(1024)
_is_tracing = ContextVar("is_tracing_a_gradient", default=False)

_PLAIN = frozenset[type]((bool, int, float, complex, str, bytes, type(None), DType))
_IMMUTABLE: tuple[type, ...] = (*_PLAIN, np.generic, np.dtype, enum.Enum)


class _Operator(Protocol):
    name: str
    gradient: Callable[..., Any] | None


class Placeholder(Input, Lazy):
    """A tensor that a gradient function is given: it has a type, and feeds operators."""

    __slots__ = ()

    def _only_output(self) -> Any:
        return self


class Pairing:
    """Gives the gradient of one application. It is traced when first needed, and then fixed."""

    __slots__ = ("_is_eager", "_operator", "_paired", "_shapes", "_specialisation", "constants")

    def __init__(
        self,
        operator: _Operator,
        constants: dict[str, Any],
        specialisation: Specialisation,
        shapes: InputShapes,
        is_eager: bool,
    ) -> None:
        self._operator = operator
        self.constants = constants
        self._specialisation = specialisation
        self._shapes = shapes
        self._is_eager = is_eager
        self._paired: Paired | None = None

    def freeze(self, is_needed: bool) -> None:
        """Keeps what changes after the operator is applied out of its gradient."""
        for name, value in self.constants.items():
            if type(value) not in _PLAIN and not isinstance(value, _IMMUTABLE):
                try:
                    self.constants[name] = _copied(value)
                except (_NotData, RecursionError):
                    is_needed = True
        # A gradient may apply operators for ever, so only the outermost asks for the higher orders.
        if is_needed and not _is_tracing.get() and (paired := self()) is not None:
            paired.digest_to(ORDERS)

    def __call__(self) -> Paired | None:
        function = self._operator.gradient
        if self._paired is None and function is not None:
            mark = fingerprint(function, self.constants)
            key = mark, self._specialisation.traced.program, self._shapes, self._is_eager
            self._paired = _graphs.get(key)
            if self._paired is None:
                try:
                    self._paired = Paired(self._trace(function))
                except Exception as error:
                    self._paired = Paired(error)
                if mark is not None:
                    _graphs.setdefault(key, self._paired)
        return self._paired

    def _trace(self, function: Callable[..., Any]) -> Graph:
        traced, output_shapes = self._specialisation
        buffers = (*traced.program.inputs, *traced.program.outputs)
        given = [
            Placeholder(Argument(number), buffer.dtype, sizes, self._is_eager)
            for number, (buffer, sizes) in enumerate(
                zip(buffers, (*self._shapes, *output_shapes), strict=True)
            )
        ]
        inputs = given[: len(self._shapes)]
        parameters = getattr(function, "parameters", None)
        constants = (parameters or Parameters(function, True)).constants_among(self.constants)
        outer = _is_tracing.set(True)
        try:
            with plain_python():
                returned = function(*given, **constants)
        except NoOutputsError as nothing:
            returned = [None] * nothing.count
        finally:
            _is_tracing.reset(outer)
        items = list(returned) if isinstance(returned, (Handle, list, tuple)) else [returned]
        location = definition_of(getattr(function, "function", function))
        graph = to_graph(self._checked(location, inputs, items), graph_source)[0]
        return with_sizes_checked(graph, traced.program, self._shapes, location)

    def _checked(
        self, location: Location, inputs: Sequence[Placeholder], items: Sequence[Any]
    ) -> list[Input | Output | None]:
        def mistake(complaint: str) -> OperatorTypeError:
            message = f"the gradient of operator '{self._operator.name}' {complaint}."
            return OperatorTypeError(message, location)

        if len(items) != len(inputs):
            raise mistake(
                f"returns {len(items)} result(s) for {len(inputs)} input(s). Return one for each "
                "input, with None where there is no gradient"
            )
        buffers = self._specialisation.traced.program.inputs
        for buffer, wanted, item in zip(buffers, inputs, items, strict=True):
            if item is not None and not isinstance(item, Lazy):
                raise mistake(f"returns {type(item).__name__}, not an operator's result or None")
            if item is not None and not _is_compatible(item.tensor_type, wanted.tensor_type):
                raise mistake(
                    f"returns {item.tensor_type} for the input `{buffer.name}`, which is "
                    f"{wanted.tensor_type}. Declare it with `ovl.output_like({buffer.name})`"
                )
        return [None if item is None else item._only_output() for item in items]


def are_plain(constants: Iterable[Any]) -> bool:
    """Such constants cannot change, so a gradient can be traced with them at any later time."""
    return all(
        type(value) in _PLAIN or (type(value) is tuple and are_plain(value)) for value in constants
    )


class _NotData(Exception):
    """An object may be told by its identity, or hold anything, so it is not copied."""


def _copied(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, _IMMUTABLE):
        return value
    if kind in (tuple, list, set, frozenset, bytearray):
        return kind(map(_copied, value))
    if kind is dict:
        return {key: _copied(item) for key, item in value.items()}
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    raise _NotData


def _is_compatible(one: TensorType, other: TensorType) -> bool:
    sizes = zip(one.shape, other.shape, strict=False)
    alike = all(a is None or b is None or a == b for a, b in sizes)
    return alike and one.dtype is other.dtype and one.rank == other.rank


def graph_source(item: Input) -> Source:
    if isinstance(item.value, Argument):
        return item.value
    if not item.is_eager or item.variable is not None:
        raise OperatorTypeError(
            "a gradient uses a variable or a graph's tensor from outside. Make it an input of the "
            "operator, so that the gradient receives it."
        )
    return Literal(np.array(item.value))
