"""Keras's GRU layer on the fused engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

import ovl_tf as ovl
from ovl_tf.hosts.tensorflow.recurrent.stepped import Tensors, run_loop
from ovl_tf.ir.recurrence import Options
from ovl_tf.layers.activations import in_the_language
from ovl_tf.layers.bound import Bound
from ovl_tf.layers.engine import Cell, FusedLoop
from ovl_tf.stdops.cells import gru_step

gru_cell = ovl.operator(name="gru_cell")(gru_step)


@ovl.operator()
def gru_reset(zx: Any, zh: Any, h: Any, *, squash: Any) -> Any:
    row, unit = ovl.position_in(h.shape)
    r, reset = [row, h.shape[1] + unit], ovl.output_like(h)
    reset[row, unit] = squash(zx[r] + zh[r]) * h[row, unit]
    return reset


@keras.saving.register_keras_serializable(package="ovl_tf")
class GRU(FusedLoop, keras.layers.GRU):  # type: ignore[misc]
    """A `keras.layers.GRU`, with the same arguments, weights and results, as one op.

    With `reset_after=False` there is a product inside the cell, so it runs step by step.

    >>> layer = ovl.layers.GRU(16, return_sequences=True)
    >>> keras.Sequential([keras.Input((None, 8)), layer]).output_shape
    (None, None, 16)
    """

    def __init__(self, units: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(units, *args, **kwargs)
        self._leave_cudnn()
        self.supports_masking = True
        self._activation = in_the_language(self.activation, "activation")
        self._squash = in_the_language(self.recurrent_activation, "recurrent_activation")

    def _cell(self, training: bool) -> Cell:
        activations = self._activation, self._squash
        constants = {"activations": activations, "reset_after": bool(self.reset_after)}
        return Cell(Bound(gru_cell, constants), [self.cell.bias] if self.use_bias else [], [])

    def _run(self, cell: Cell, tensors: Tensors, options: Options, training: bool) -> list[Any]:
        if self.reset_after:
            return super()._run(cell, tensors, options, training)
        for_gates, for_candidate = tf.split(tensors.recurrent_kernel, [2 * self.units, -1], axis=1)

        def advance(zx: Any, states: Sequence[Any], _: Any) -> list[Any]:
            h = states[0] if tensors.keep is None else states[0] * tensors.keep
            gates = tf.matmul(h, for_gates)
            reset = ovl.as_tensorflow(gru_reset(zx, gates, h, squash=self._squash))
            zh = tf.concat([gates, tf.matmul(reset, for_candidate)], axis=1)
            return [ovl.as_tensorflow(gru_cell(zx, zh, states[0], **cell.bound.constants))]

        return run_loop(advance, tensors, options)
