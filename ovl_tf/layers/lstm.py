"""Keras's LSTM layer on the fused engine, with peepholes, layer norm and zoneout."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras

import ovl_tf as ovl
from ovl_tf.layers.activations import in_the_language
from ovl_tf.layers.bound import Bound
from ovl_tf.layers.engine import Cell, FusedLoop, fraction, refuse_plain_step
from ovl_tf.layers.weights import Weights

_EPSILON = 1e-5


def _gates(
    gate: Callable[[int], Any], c: Any, peepholes: Sequence[Any], activations: Sequence[Any]
) -> tuple[Any, Any]:
    """The new `c` and the output gate of one unit, from its four sums in Keras's order."""
    activation, squash = activations
    i, f, j, o = map(gate, range(4))
    if peepholes:
        i, f = i + peepholes[0] * c, f + peepholes[1] * c
    new_c = squash(f) * c + squash(i) * activation(j)
    return new_c, squash(o + peepholes[2] * new_c if peepholes else o)


def _normalised(read: Callable[[Any], Any], count: Any) -> Callable[[Any], Any]:
    mean = sum(read(k) for k in range(count)) / count
    squares = sum((read(k) - mean) ** 2 for k in range(count))
    scale = ovl.rsqrt(squares / count + _EPSILON)
    return lambda k: (read(k) - mean) * scale


@ovl.operator()
def lstm_cell(
    zx: Any,
    zh: Any,
    h: Any,
    c: Any,
    *more: Any,
    activations: Any,
    names: Sequence[str],
    zoneout: float,
    training: bool,
) -> Any:
    """`names` are those of `more`: the layer's further weights, and zoneout's noise."""
    named, (batch, units) = dict(zip(names, more, strict=True)), c.shape
    new_h, new_c = ovl.output_like(h), ovl.output_like(c)

    def peepholes(unit: Any) -> list[Any]:
        return [named["peephole"][k, unit] for k in range(3) if "peephole" in named]

    def finish(unit: Any, *values: Any) -> None:
        for name, old, new, value in zip("hc", (h, c), (new_h, new_c), values, strict=True):
            if zoneout and training:
                value = ovl.where(
                    named[f"{name}_noise"][row, unit] < zoneout, old[row, unit], value
                )
            elif zoneout:
                value = zoneout * old[row, unit] + (1 - zoneout) * value
            new[row, unit] = value

    unit: Any
    if "c_scale" not in named:
        row, unit = ovl.position_in(c.shape)
        state, o = _gates(
            lambda block: zx[row, block * units + unit] + zh[row, block * units + unit],
            *(c[row, unit], peepholes(unit), activations),
        )
        finish(unit, o * activations[0](state), state)
        return new_h, new_c

    (row,) = ovl.position_in(batch)
    from_x = _normalised(lambda k: zx[row, k], 4 * units)
    from_h = _normalised(lambda k: zh[row, k], 4 * units)

    def gate(k: Any) -> Any:
        total = from_x(k) * named["kernel_scale"][k] + from_h(k) * named["recurrent_scale"][k]
        return total + named["bias"][k] if "bias" in named else total

    states, output_gates = ovl.zeros(units, c.dtype), ovl.zeros(units, c.dtype)
    for unit in range(units):
        states[unit], output_gates[unit] = _gates(
            lambda block: gate(block * units + unit),  # noqa: B023
            *(c[row, unit], peepholes(unit), activations),
        )
    from_c = _normalised(lambda k: states[k], units)
    for unit in range(units):
        shown = from_c(unit) * named["c_scale"][unit] + named["c_shift"][unit]
        finish(unit, output_gates[unit] * activations[0](shown), states[unit])
    return new_h, new_c


@keras.saving.register_keras_serializable(package="ovl_tf")
class LSTM(FusedLoop, keras.layers.LSTM):  # type: ignore[misc]
    """A `keras.layers.LSTM`, with the same arguments, weights and results, as one op.

    Three options add weights after Keras's, in this order. `peephole`: a `[3, units]` weight joins
    the old `c` to gates i and f, and the new one to gate o. `layer_norm`: both products are
    normalised and scaled before the bias is added, and `c` is normalised, scaled and shifted inside
    the output's activation. `zoneout=p`: in training, each element of `h` and `c` keeps its old
    value with probability p at each step; otherwise it is `p * old + (1 - p) * new`.

    >>> layer = ovl.layers.LSTM(16, peephole=True)
    >>> keras.Sequential([keras.Input((None, 8)), layer]).output_shape
    (None, 16)
    """

    def __init__(
        self,
        units: int,
        *args: Any,
        peephole: bool = False,
        layer_norm: bool = False,
        zoneout: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, *args, **kwargs)
        self._leave_cudnn()
        self.supports_masking = True
        self.peephole, self.layer_norm = bool(peephole), bool(layer_norm)
        self.zoneout = fraction("zoneout", zoneout)
        self._activation = in_the_language(self.activation, "activation")
        self._squash = in_the_language(self.recurrent_activation, "recurrent_activation")
        self.extras = None
        if peephole or layer_norm:
            self.extras = Weights(name="extras", dtype=self.dtype_policy, trainable=self.trainable)
        if peephole or layer_norm or zoneout:
            self.cell.call = refuse_plain_step

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        super().build(sequences_shape, initial_state_shape)
        if self.extras is not None and not self.extras.parameters:
            units = self.units
            wanted: dict[str, Any] = {"peephole": ((3, units), "zeros")} if self.peephole else {}
            if self.layer_norm:
                wanted["kernel_scale"] = wanted["recurrent_scale"] = (4 * units,), "ones"
                wanted["c_scale"], wanted["c_shift"] = ((units,), "ones"), ((units,), "zeros")
            self.extras.add_parameters(wanted)

    def _cell(self, training: bool) -> Cell:
        biases = [self.cell.bias] if self.use_bias else []
        parameters = [] if self.extras is None else list(self.extras.parameters)
        if self.layer_norm:  # the bias is added after normalising
            biases, parameters = [], parameters + biases
        training = training and self.zoneout > 0
        noises = ["h_noise", "c_noise"] if training else []
        constants = {
            "activations": (self._activation, self._squash),
            "names": [weight.name for weight in parameters] + noises,
            "zoneout": self.zoneout,
            "training": training,
        }
        return Cell(Bound(lstm_cell, constants), biases, parameters, len(noises))

    def get_config(self) -> dict[str, Any]:
        options = {
            "peephole": self.peephole,
            "layer_norm": self.layer_norm,
            "zoneout": self.zoneout,
        }
        return {**super().get_config(), **options}
