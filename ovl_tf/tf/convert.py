"""Handles to TensorFlow tensors."""

from __future__ import annotations

from typing import Any

from ovl_tf.ir.graph import Step
from ovl_tf.language.handles import Arguments, Handle, outputs_of, to_graph, unwrap
from ovl_tf.language.inputs import Input
from ovl_tf.passes.fusion.fuse import fuse
from ovl_tf.passes.pipeline import check_opt_level
from ovl_tf.tf import bridge, ops, private


def as_tensorflow(outs: Any, opt_level: int = 3) -> Any:
    check_opt_level(opt_level)
    if isinstance(outs, Handle):
        # One operator on plain tensors is the eager case that has to be quick.
        application, inputs = outs._application, []
        for item in application.inputs:
            if isinstance(item, Input):
                inputs.append(bridge.tensor_of(item))
        if len(inputs) == len(application.inputs):
            bridge.check_tapes(application)
            step = Step(application.program, (), application.paired)
            results = ops.call_step(step, inputs, opt_level)
            return unwrap([None if k is None else results[k] for k in application.results])
    arguments = Arguments()
    graph, applications = to_graph(outputs_of(outs), arguments)
    for application in applications:
        bridge.check_tapes(application)
    tensors = [bridge.tensor_of(item) for item in arguments.inputs]
    return unwrap(ops.run_graph(fuse(graph, opt_level).graph, tensors, opt_level))


class TensorFlow:
    """The language's hooks.Framework."""

    read = staticmethod(bridge.read)
    is_recording = staticmethod(private.is_recording)
    mark_tapes = staticmethod(bridge.mark_tapes)
    plain_python = staticmethod(private.autograph_disabled)
    convert = staticmethod(as_tensorflow)
