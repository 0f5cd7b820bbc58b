"""Takes TensorFlow's tensors and variables as operators' inputs, and as arrays."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from ovl_tf.dispatch.inputs import Input
from ovl_tf.errors import OperatorTypeError, OperatorValueError
from ovl_tf.frontend.frames import here
from ovl_tf.hosts.tensorflow import private
from ovl_tf.ir.types import ALL_DTYPES, DType

_DTYPES = {tf.as_dtype(dtype.dtype).as_datatype_enum: dtype for dtype in ALL_DTYPES}


def read(value: Any) -> Input | None:
    if type(value) is private.EagerTensor:
        dtype = _DTYPES.get(private.eager_type_number(value)) or _unsupported(value)
        return Input(value, dtype, private.eager_shape(value), private.is_eager())
    if type(value) is np.ndarray:
        return None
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


def plain_signature(values: Sequence[Any]) -> Sequence[Hashable] | None:
    signature: list[Hashable] = []
    for value in values:
        if type(value) is not private.EagerTensor:
            return None
        signature += private.eager_type_number(value), private.eager_shape(value)
    return signature if private.is_plain() else None


def _is_tensor_like(value: Any) -> bool:
    return tf.is_tensor(value) or hasattr(value, "__tf_tensor__")


def _unsupported(tensor: Any) -> DType:
    names = ", ".join(dtype.name for dtype in ALL_DTYPES)
    raise OperatorTypeError(f"an input is {tensor.dtype.name}; the dtypes are {names}.", here())


def tensor_of(value: Any) -> Any:
    """The tensor for an input's value."""
    if type(value) is private.EagerTensor or tf.is_tensor(value):
        return value
    if isinstance(value, tf.TensorSpec):
        raise OperatorTypeError(
            "a tf.TensorSpec has no data. A handle made from one can be exported or explained; "
            "to run the operator, apply it to tensors.",
            here(),
        )
    return private.adopt(value)


def is_variable(value: Any) -> bool:
    # Keras's variables are not TensorFlow's, but convert to its tensors.
    is_keras = hasattr(type(value), "__tf_tensor__") and hasattr(value, "assign")
    return is_keras or isinstance(value, tf.Variable)


def _holds_tensor(value: Any) -> bool:
    return isinstance(value, tf.Tensor) or is_variable(value)


def to_numpy(value: Any, name: str) -> Any:
    if not _holds_tensor(value):
        return None
    tensor = tf.convert_to_tensor(value)
    if tf.is_symbolic_tensor(tensor):
        raise OperatorTypeError(
            f"`{name}` is a {type(value).__name__} in a graph, so it has no value yet. Return it "
            "from the `tf.function` first."
        )
    return np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)


def assign(variable: Any, source: Any, array: Callable[..., Any]) -> None:
    if _holds_tensor(source) and (source.dtype, source.shape) == (variable.dtype, variable.shape):
        variable.assign(source)  # with no trip through the CPU
    else:
        held = tf.convert_to_tensor(variable)
        shape = held.shape if held.shape.is_fully_defined() else None
        # TensorFlow may keep the memory that it is given, so it gets its own.
        variable.assign(array(shape, held.dtype.as_numpy_dtype))
