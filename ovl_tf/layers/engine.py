"""What the recurrent layers share: tracing a cell, and running it in place of Keras's loop."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import keras
import tensorflow as tf

from ovl_tf.dispatch.handles import outputs_of, to_graph
from ovl_tf.dispatch.pairing import Placeholder, graph_source
from ovl_tf.errors import OperatorValueError
from ovl_tf.frontend.tracing import definition_of
from ovl_tf.hosts.tensorflow import private
from ovl_tf.hosts.tensorflow.recurrent.fused import run_fused
from ovl_tf.hosts.tensorflow.recurrent.stepped import Tensors, run_stepped
from ovl_tf.ir.graph import ORDERS, Argument
from ovl_tf.ir.nodes import Program
from ovl_tf.ir.recurrence import Options, Recurrence
from ovl_tf.ir.types import DType
from ovl_tf.ir.wiring import Spec
from ovl_tf.layers.bound import Bound
from ovl_tf.recurrent.cells import check_cell, is_read
from ovl_tf.transforms.fusion.fuse import fuse


class Cell(NamedTuple):
    bound: Bound
    biases: Sequence[Any]  # weights: zx's, and then zh's
    parameters: Sequence[Any]
    noises: int = 0


def wants_gpu() -> bool:
    """Whether TensorFlow would put a matrix product on a GPU here."""
    device_type = tf.DeviceSpec.from_string(private.device_scope()).device_type
    return device_type != "CPU" and bool(tf.config.list_logical_devices("GPU"))


class FusedLoop:
    """For a `keras.layers.RNN`, whose `cell` holds the kernels, the dropout rates and the seed."""

    cell: Any
    compute_dtype: str
    state_size: Sequence[int]
    return_sequences: bool
    go_backwards: bool
    zero_output_for_mask: bool

    def _cell(self, training: bool) -> Cell:
        raise NotImplementedError

    def _leave_cudnn(self) -> None:
        """For cuDNN's sake, Keras turns XLA off and `Bidirectional` goes round the layer."""
        self.supports_jit, self.use_cudnn = True, False

    @property
    def _dtype(self) -> DType:
        """Half types are computed in float32, here as in any operator."""
        return DType(self.compute_dtype).computed

    def inner_loop(
        self, sequences: Any, initial_state: Any, mask: Any, training: Any = False
    ) -> Any:
        cell = self._cell(bool(training))
        tensors = self._tensors(cell, sequences, initial_state, mask, bool(training))
        options = Options(
            *map(bool, (self.return_sequences, self.go_backwards, self.zero_output_for_mask))
        )
        output, *states = self._run(cell, tensors, options, bool(training))
        return output, output, states

    def _run(self, cell: Cell, tensors: Tensors, options: Options, training: bool) -> list[Any]:
        recurrence = self._trace(cell)
        batch, steps, _ = tf.unstack(tf.shape(tensors.x))
        noises = [
            self._uniform([steps, batch, recurrence.units])
            if is_read(recurrence, recurrence.first_noise + number)
            else tf.zeros([0, batch, recurrence.units], self._dtype.name)
            for number in range(cell.noises)
        ]
        tensors = tensors._replace(noises=noises)
        if wants_gpu():
            return run_stepped(recurrence, tensors, options)
        return run_fused(recurrence, tensors, options, training)

    def _uniform(self, shape: Sequence[Any]) -> Any:
        return keras.random.uniform(shape, dtype=self._dtype.name, seed=self.cell.seed_generator)

    def _tensors(self, cell: Cell, x: Any, states: Any, mask: Any, training: bool) -> Tensors:
        def widened(value: Any) -> Any:
            return tf.cast(keras.ops.convert_to_tensor(value), self._dtype.name)

        def dropout_factors(rate: float, size: int) -> Any:
            if not (training and 0 < rate < 1):
                return None
            return widened(self._uniform([tf.shape(x)[0], size]) >= rate) / (1 - rate)

        x, states = widened(x), [widened(state) for state in tf.nest.flatten(states)]
        units, kernel = self.cell.units, widened(self.cell.kernel)
        if len(states) != len(self.state_size) or not all(
            state.shape.is_compatible_with([x.shape[0], units]) for state in states
        ):
            raise OperatorValueError(
                f"the initial state must be {len(self.state_size)} tensor(s) of shape "
                f"{[x.shape[0], units]}, not {[state.shape.as_list() for state in states]}."
            )
        if (factors := dropout_factors(self.cell.dropout, kernel.shape[0])) is not None:
            x *= factors[:, None, :]
        if (mask := tf.nest.flatten(mask)[0]) is not None:
            mask = _step_mask(tf.cast(mask, tf.bool), x)
        rows = [tf.reshape(widened(bias), [-1, kernel.shape[1]]) for bias in cell.biases]
        return Tensors(
            *(x, kernel, widened(self.cell.recurrent_kernel)),
            tf.concat(rows, axis=0) if rows else tf.zeros([0, kernel.shape[1]], x.dtype),
            *(mask, dropout_factors(self.cell.recurrent_dropout, units), states),
            *([widened(parameter) for parameter in cell.parameters], []),
        )

    def _arguments(self, cell: Cell) -> list[Spec]:
        units, width = self.cell.recurrent_kernel.shape
        gates, states = [(None, width)] * 2, [(None, units)] * len(self.state_size)
        parameters = (tuple(parameter.shape) for parameter in cell.parameters)
        shapes = *gates, *states, *parameters, *[(None, units)] * cell.noises
        return [Spec(self._dtype, shape) for shape in shapes]

    def _trace(self, cell: Cell) -> Recurrence:
        (units, width), states = self.cell.recurrent_kernel.shape, len(self.state_size)
        parameters = tuple(tuple(parameter.shape) for parameter in cell.parameters)
        outputs = new_states(cell.bound, self._arguments(cell))
        found = [(output.sizes, output.dtype) for output in outputs if output is not None]
        op, name = cell.bound.op, cell.bound.name
        if found != [((None, units), self._dtype)] * states:
            raise OperatorValueError(
                f"the cell '{name}' must return {states} new state(s), each {self._dtype}[batch, "
                f"{units}] like the old ones, but it returns {outputs}.",
                definition_of(getattr(op, "function", op)),
            )
        graph = fuse(to_graph(outputs, graph_source)[0], 3).graph
        programs: tuple[Program, ...] = tuple(step.program for step in graph.steps)
        sizes = units, width, states, parameters, cell.noises
        identity = programs, graph.digest(ORDERS + 1)
        return _checked(Recurrence(graph, identity, name, self._dtype, *sizes))


def _step_mask(mask: Any, x: Any) -> Any:
    if not any(mask.shape.is_compatible_with([None, None, *rest]) for rest in ([], [1])):
        raise OperatorValueError(
            f"the mask must have one flag for each step, as {x.shape[:2].as_list()}, not "
            f"{mask.shape.as_list()}."
        )
    return tf.squeeze(mask, 2) if len(mask.shape) == 3 else mask


def refuse_plain_step(inputs: Any, states: Any, training: bool = False) -> NoReturn:
    """The `call` of a Keras cell that holds only some of what its layer does."""
    raise OperatorValueError(
        "`layer.cell` is Keras's plain cell, which has no `peephole`, `layer_norm` or `zoneout`. "
        "To take one step, make the layer with `return_state=True`, and call "
        "`layer(x[:, None], initial_state=states)`."
    )


def new_states(cell: Bound, arguments: Sequence[Spec]) -> list[Any]:
    """Applies a cell to the arguments of a graph. It may return one of those as it is."""
    given = [Placeholder(Argument(k), *spec, False) for k, spec in enumerate(arguments)]
    with private.autograph_disabled():
        returned = tf.nest.flatten(cell.op(*given, **cell.constants))
    return [s for r in returned for s in ([r] if isinstance(r, Placeholder) else outputs_of(r))]


@functools.lru_cache(maxsize=256)
def _checked(recurrence: Recurrence) -> Recurrence:
    check_cell(recurrence.cell)
    return recurrence


def fraction(name: str, value: Any) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < 1):
        raise OperatorValueError(f"`{name}` must be at least 0 and below 1, not {value!r}.")
    return float(value)
