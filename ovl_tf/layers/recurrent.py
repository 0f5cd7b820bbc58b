"""Any cell as a fused recurrent layer."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import keras

from ovl_tf.dispatch.handles import to_graph
from ovl_tf.dispatch.pairing import graph_source
from ovl_tf.errors import OperatorTypeError, OperatorValueError
from ovl_tf.ir.stored.documents import Variant
from ovl_tf.ir.wiring import Spec
from ovl_tf.layers.bound import Bound
from ovl_tf.layers.engine import Cell, FusedLoop, fraction, new_states
from ovl_tf.layers.weights import Weights

_INITIALIZERS = {"kernel": "glorot_uniform", "recurrent": "orthogonal", "bias": "zeros"}
_KINDS = {
    "initializer": keras.initializers,
    "regularizer": keras.regularizers,
    "constraint": keras.constraints,
}


class _CellWeights(Weights):
    """Stands where `keras.layers.RNN` expects a cell."""

    def __init__(self, config: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.units, self.output_size = config["units"], config["units"]
        self.state_size = [self.units] * config["states"]
        self.dropout, self.recurrent_dropout = config["dropout"], config["recurrent_dropout"]
        self.seed_generator = keras.random.SeedGenerator(config["seed"])
        self.settings = MappingProxyType(config)  # Keras would wrap a dictionary

    def build(self, input_shape: Any) -> None:
        config = self.settings
        width = config["gates"] * self.units

        def add(name: str, prefix: str, *shape: int) -> Any:
            options = {kind: config[f"{prefix}_{kind}"] for kind in _KINDS}
            return self.add_weight(shape=shape, name=name, **options)

        self.kernel = add("kernel", "kernel", input_shape[-1], width)
        self.recurrent_kernel = add("recurrent_kernel", "recurrent", self.units, width)
        self.biases = [add("bias", "bias", width)] if config["use_bias"] else []
        self.add_parameters(config["params"])


@keras.saving.register_keras_serializable(package="ovl_tf")
class Recurrent(FusedLoop, keras.layers.RNN):  # type: ignore[misc]
    """Runs `cell(zx, zh, *states, *params)` over sequences, as one op.

    `zx = x_t @ kernel + bias` and `zh = h @ recurrent_kernel` are `[batch, gates * units]`. The
    cell returns the new states, each `[batch, units]`; the first is the output `h`. It may read
    across units, but not across rows.

    `params` maps names to shapes, or to pairs of a shape and an initializer. `constants` reach the
    cell as keywords. `step_noise=n` appends n fresh uniform `[batch, units]` tensors to its
    arguments at each step, and passes the constant `training`. Other keywords are those of
    `keras.layers.RNN`, and the initializers, regularizers and constraints of `keras.layers.LSTM`.

    >>> @ovl.operator
    ... def simple(zx, zh, h):
    ...     pos, new_h = ovl.position_in(h.shape), ovl.output_like(h)
    ...     new_h[pos] = ovl.tanh(zx[pos] + zh[pos])
    ...     return new_h
    >>> layer = ovl.layers.Recurrent(simple, 16)
    >>> keras.Sequential([keras.Input((None, 8)), layer]).output_shape
    (None, 16)
    """

    def __init__(
        self,
        cell: Any,
        units: int,
        gates: int = 1,
        states: int = 1,
        params: Mapping[str, Any] | None = None,
        constants: Mapping[str, Any] | None = None,
        step_noise: int = 0,
        *,
        use_bias: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        if not isinstance(cell, Bound) and (not callable(cell) or isinstance(cell, keras.Layer)):
            raise OperatorTypeError(f"`cell` must be an operator, not {cell!r}.")
        config: dict[str, Any] = {"use_bias": use_bias, "seed": seed}
        for name, count in {"units": units, "gates": gates, "states": states}.items():
            config[name] = _count(name, count, least=1)
        config["step_noise"] = _count("step_noise", step_noise, least=0)
        for name, rate in {"dropout": dropout, "recurrent_dropout": recurrent_dropout}.items():
            config[name] = fraction(name, rate)
        config["params"] = {name: _parameter(name, item) for name, item in (params or {}).items()}
        for prefix, initializer in _INITIALIZERS.items():
            for kind, module in _KINDS.items():
                given = kwargs.pop(
                    f"{prefix}_{kind}", initializer if kind == "initializer" else None
                )
                config[f"{prefix}_{kind}"] = module.get(given)
        shared = {key: kwargs[key] for key in ("dtype", "trainable") if key in kwargs}
        super().__init__(_CellWeights(config, name="cell", **shared), **kwargs)
        self.input_spec = keras.layers.InputSpec(ndim=3)
        self.supports_masking = True
        self._bound = cell if isinstance(cell, Bound) else Bound(cell, dict(constants or {}))

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        super().build(sequences_shape, initial_state_shape)
        self._trace(self._cell(training=False))  # so that a wrong cell is reported now

    def _cell(self, training: bool) -> Cell:
        noises = self.cell.settings["step_noise"]
        bound = _told(self._bound, training if noises else None)
        return Cell(bound, self.cell.biases, self.cell.parameters, noises)

    def _variants(self) -> list[Variant]:
        cell = self._cell(training=False)
        modes = (False, True) if cell.noises else (None,)
        return [_trace_cell(self._bound, training, self._arguments(cell)) for training in modes]

    def get_config(self) -> dict[str, Any]:
        options = "return_sequences return_state go_backwards stateful unroll zero_output_for_mask"
        settings = dict(self.cell.settings)
        settings["params"] = [[name, *item] for name, item in settings["params"].items()]  # ordered
        return {
            **keras.Layer.get_config(self),
            **{name: getattr(self, name) for name in options.split()},
            **{name: keras.saving.serialize_keras_object(item) for name, item in settings.items()},
            **self._bound.config(self, self._variants),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Recurrent:
        options = {**config, "params": {name: item for name, *item in config["params"]}}
        return cls(Bound.take_from(options, cls.__name__, _trace_cell), **options)


def _told(bound: Bound, training: bool | None) -> Bound:
    return bound if training is None else Bound(bound.op, {**bound.constants, "training": training})


def _trace_cell(bound: Bound, training: bool | None, arguments: Sequence[Spec]) -> Variant:
    states = new_states(_told(bound, training), arguments)
    return Variant(training, tuple(arguments), to_graph(states, graph_source)[0])


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise OperatorValueError(f"`{name}` must be an int of at least {least}, not {value!r}.")
    return int(value)


def _parameter(name: str, item: Any) -> tuple[list[int], Any]:
    """A shape and an initializer."""
    is_pair = isinstance(item, (list, tuple)) and len(item) == 2
    shape, initializer = (
        item if is_pair and not isinstance(item[1], numbers.Number) else (item, "zeros")
    )
    sizes = shape if isinstance(shape, (list, tuple)) else [shape]
    sizes = [_count(f"a size of params[{name!r}]", size, least=0) for size in sizes]
    return sizes, keras.initializers.get(initializer)
