"""Every use of TensorFlow's private Python API, so that an upgrade has one file to check."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import op_def_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.eager import context, core, execute, record, tape
from tensorflow.python.framework import op_def_library, ops
from tensorflow.python.saved_model import loader_impl

OpDef = op_def_pb2.OpDef
EagerTensor = ops.EagerTensor

is_recording: Callable[[], bool] = lambda: not pywrap_tfe.TFE_Py_TapeSetIsEmpty()  # noqa: E731
stop_recording: Callable[[], AbstractContextManager[object]] = record.stop_recording
variable_accessed: Callable[[Any], None] = tape.variable_accessed
eager_shape: Callable[[Any], tuple[int, ...]] = EagerTensor._shape_tuple
eager_type_number: Callable[[Any], int] = EagerTensor._datatype_enum


def is_eager() -> bool:
    """`tf.executing_eagerly`, without its layers of calls."""
    return (context._context or context.context())._thread_local_data.is_eager  # type: ignore[no-any-return]


def autograph_disabled() -> AbstractContextManager[object]:
    return ag_ctx.ControlStatusCtx(ag_ctx.Status.DISABLED)  # type: ignore[no-any-return]


def call_op(
    op_type: str,
    inputs: Sequence[Any],
    attributes: dict[str, Any],
    notes: Callable[[], Mapping[str, bytes]] = dict,
) -> list[Any]:
    """Runs a registered op on tensors, or adds it to the graph, and records it on the tapes.

    A graph's node also gets `notes`, as attributes whose names start with an underscore.
    """
    current = context._context or context.context()
    if current._thread_local_data.is_eager:
        flat = [item for pair in attributes.items() for item in pair] if attributes else ()
        try:
            result = pywrap_tfe.TFE_Py_FastPathExecute(current, op_type, None, *inputs, *flat)
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None
        except core._FallbackException:
            return _execute_slowly(op_type, inputs, tuple(flat))
        return list(result) if isinstance(result, (list, tuple)) else [result]
    named = {f"input{number}": tensor for number, tensor in enumerate(inputs)}
    named["messages"] = None  # the default
    _, _, op, outputs = op_def_library._apply_op_helper(op_type, **{**named, **attributes})
    for name, note in notes().items():
        op._set_attr(name, tf.compat.v1.AttrValue(s=note))
    if execute.must_record_gradient():
        execute.record_gradient(op_type, op.inputs, (), outputs)
    return list(outputs)


def _execute_slowly(op_type: str, inputs: Sequence[Any], attributes: tuple[Any, ...]) -> list[Any]:
    """For what the fast path refuses, such as a tensor that leaked from a graph."""
    count = len(registered_definition(op_type).output_arg)
    tensors = [tf.convert_to_tensor(item) for item in inputs]
    outputs = execute.execute(op_type.encode(), count, tensors, attributes, context.context())
    if execute.must_record_gradient():
        execute.record_gradient(op_type, tensors, attributes, outputs)
    return list(outputs)


def registered_definition(op_type: str) -> Any:
    """The OpDef, or None."""
    return op_def_library.op_def_registry.get(op_type)


def is_op_defined(op_type: str) -> bool:
    return registered_definition(op_type) is not None


def set_gradient(op_type: str, gradient: Callable[..., Any]) -> None:
    """As `tf.RegisterGradient`, but in place of any that the op has."""
    ops.gradient_registry._registry.pop(op_type, None)
    tf.RegisterGradient(op_type)(gradient)


def parse_saved_model(directory: str) -> Any:
    """The SavedModel message, from its binary or its text form."""
    return loader_impl.parse_saved_model(directory)


def record_identity(output: Any, source: Any) -> None:
    """Tells the tapes that watch `source` that `output` is a copy of it."""
    record.record_operation("OvlIdentity", [output], [source], _pass_on, _pass_on)


def _pass_on(*gradients: Any) -> list[Any]:
    return list(gradients)


def mark_tapes(tensors: Sequence[Any]) -> tuple[Any, int]:
    """A new tensor that just the active tapes watching any of `tensors` watch, and their number.

    Tapes cannot be listed, but each one that records an operation keeps its backward function.
    A ForwardAccumulator counts as a tape: each calls the forward function.
    """
    marker, count = _scalar(), len(tensors)
    tangents: list[Any] = []

    def backward(_: Any) -> list[None]:
        return [None] * count

    def forward(*_: Any) -> list[Any]:
        tangents.append(_scalar())
        return tangents[-1:]

    unshared = sys.getrefcount(backward)
    record.record_operation("OvlMarker", [marker], list(tensors), backward, forward)
    return marker, sys.getrefcount(backward) - unshared + len(tangents)


def _scalar() -> Any:
    context.ensure_initialized()  # or TensorFlow aborts, if it has only traced so far
    return EagerTensor(0.0, "", tf.float32.as_datatype_enum)


def device_scope() -> str:
    """The device that a new op would be asked to run on; empty if TensorFlow is to choose."""
    return context.context().device_name if tf.executing_eagerly() else tf.no_op().device  # type: ignore[no-any-return]
