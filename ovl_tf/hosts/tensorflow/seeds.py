"""Tells the outputs of a fused op that a gradient reached from those that it did not.

TensorFlow gives zeros for the rest. The operators behind those would not be differentiated at all
if they were apart, and zero times their derivative may be NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ovl_tf.hosts.tensorflow import private


class _Reached(NamedTuple):
    gradient: Any


def tagged(output: Any) -> Any:
    """The tensor to use in place of an output. A tape's gradient for it arrives with a tag."""
    output._ovl_tf_is_tagged = True
    return private.copy_with_gradient(output, _Reached)


def seeds_of(op: Any, gradients: Sequence[Any]) -> list[Any]:
    """The outputs' gradients as dense tensors, with None where there is none."""
    seeds = []
    for output, gradient in zip(op.outputs, gradients, strict=True):
        if isinstance(gradient, _Reached):
            gradient = gradient.gradient
        elif hasattr(output, "_ovl_tf_is_tagged") and _is_filler(gradient, op, output):
            gradient = None
        seeds.append(None if gradient is None else tf.convert_to_tensor(gradient))
    return seeds


def _is_filler(gradient: Any, op: Any, output: Any) -> bool:
    if not isinstance(op, tf.Operation):
        return True
    # `tf.gradients` gives no tags, but nobody else can make zeros like a tensor that was replaced.
    maker = getattr(gradient, "op", None)
    return maker is not None and maker.type == "ZerosLike" and maker.inputs[0] is output
