"""Takes TensorFlow's tensors and variables as operators' inputs, and follows their tapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from ovl_tf.errors import GradientError, OperatorTypeError, OperatorValueError
from ovl_tf.ir.types import ALL_DTYPES, DType
from ovl_tf.language.frames import here
from ovl_tf.language.handles import Application
from ovl_tf.language.inputs import Input
from ovl_tf.tf import private

_DTYPES = {tf.as_dtype(dtype.dtype).as_datatype_enum: dtype for dtype in ALL_DTYPES}


class _Tapes(NamedTuple):
    marker: Any
    number: int


def read(value: Any) -> Input | None:
    if type(value) is private.EagerTensor:
        dtype = _DTYPES.get(private.eager_type_number(value)) or _unsupported(value)
        return Input(value, dtype, private.eager_shape(value), private.is_eager())
    if isinstance(value, (list, tuple)):
        if not any(map(_is_tensor_like, tf.nest.flatten(value))):
            return None
    elif not _is_tensor_like(value) and not isinstance(value, tf.TensorSpec):
        return None
    kind = type(value).__name__
    if kind == "KerasTensor":
        raise OperatorTypeError(
            "a KerasTensor has no data. In a functional model, wrap the operator as a layer: "
            "`ovl_tf.layers.OperatorLayer(op)(x)`.",
            here(),
        )
    if isinstance(value, (tf.SparseTensor, tf.RaggedTensor)):
        raise OperatorTypeError(f"an operator takes dense tensors, not a {kind}.", here())
    is_spec = isinstance(value, tf.TensorSpec)
    tensor = value if is_spec else tf.convert_to_tensor(value)
    if tensor.shape.rank is None:
        raise OperatorValueError(
            "an input's rank is unknown. Sizes may be unknown, but give the rank: "
            "`tf.ensure_shape(x, [None, None])`.",
            here(),
        )
    variable = value if isinstance(value, tf.Variable) else getattr(value, "_value", None)
    return Input(
        tensor,
        _DTYPES.get(tensor.dtype.base_dtype.as_datatype_enum) or _unsupported(tensor),
        tuple(tensor.shape.as_list()),
        tf.executing_eagerly() and not is_spec,
        variable if isinstance(variable, tf.Variable) and variable.dtype == tensor.dtype else None,
    )


def _is_tensor_like(value: Any) -> bool:
    return tf.is_tensor(value) or hasattr(value, "__tf_tensor__")


def _unsupported(tensor: Any) -> DType:
    names = ", ".join(dtype.name for dtype in ALL_DTYPES)
    raise OperatorTypeError(f"an input is {tensor.dtype.name}; the dtypes are {names}.", here())


def mark_tapes(inputs: Sequence[Input]) -> object | None:
    tensors = [item.value for item in inputs if item.dtype.is_float and tf.is_tensor(item.value)]
    tapes = _Tapes(*private.mark_tapes(tensors))
    return tapes if tapes.number else None


def check_tapes(application: Application) -> None:
    tapes = application.tapes
    if isinstance(tapes, _Tapes) and private.mark_tapes([tapes.marker])[1] < tapes.number:
        raise GradientError(
            f"operator '{application.program.name}' was applied under a GradientTape or "
            "ForwardAccumulator that is no longer recording, so its gradient would be lost. Call "
            "`ovl.as_tensorflow` inside the `with` block.",
            here(),
        )


def tensor_of(item: Input) -> Any:
    """The input for an op that runs now."""
    value = item.value
    if type(value) is not private.EagerTensor and not tf.is_tensor(value):
        if isinstance(value, tf.TensorSpec):
            raise OperatorTypeError(
                "a tf.TensorSpec has no data. A handle made from one can be exported or explained; "
                "to run the operator, apply it to tensors.",
                here(),
            )
        return tf.convert_to_tensor(value.astype(item.dtype.dtype, copy=False))
    if item.variable is None or not item.dtype.is_float:
        return value
    if item.is_eager and tf.inside_function():
        # The function would hold only a constant, and so have no gradient for the variable.
        return tf.grad_pass_through(lambda _: tf.identity(value))(item.variable.read_value())
    if not private.is_recording():
        return value
    # A tape opened since the variable was read has not seen the read.
    private.variable_accessed(item.variable)
    handle = item.variable.handle
    if private.mark_tapes([handle])[1] <= private.mark_tapes([value])[1]:
        return value
    with private.stop_recording():
        copy = tf.identity(value)
    private.record_identity(copy, handle)
    return copy
