"""Moves arrays between NumPy, TensorFlow and other libraries, and imports none but NumPy."""

from __future__ import annotations

import sys
from typing import Any, overload

import numpy as np

from ovl_tf.dispatch.handles import Lazy
from ovl_tf.dispatch.operators import keep_from_autograph
from ovl_tf.errors import OperatorTypeError, OperatorValueError
from ovl_tf.runtime.evaluate import Array, evaluate

_DLPACK_CPU = 1


@overload
def to_cpu(x: None) -> None: ...
@overload
def to_cpu(x: Any) -> Array: ...
@keep_from_autograph
def to_cpu(x: Any) -> Any:
    """`x` as a NumPy array, which may share its memory. None stays None.

    `x` is a NumPy array or scalar, a TensorFlow tensor or variable on any device, a handle with one
    output, or anything with `__dlpack__`.
    """
    return None if x is None else _array(x, "x")


@keep_from_autograph
def copyto(dst: Any, src: Any) -> None:
    """Copies `src`, which is anything that `to_cpu` takes, into a NumPy array or a variable.

    As in `numpy.copyto`, `src` is broadcast, and cast within its kind or to a wider kind.
    """
    if isinstance(dst, np.ndarray):
        _fill(dst, _array(src, "src"))
    elif not _is_variable(dst):
        raise OperatorTypeError(f"`dst` must be a NumPy array or a variable, not {_type_of(dst)}.")
    elif _is_tensorflow(src) and src.dtype == dst.dtype and src.shape == dst.shape:
        dst.assign(src)  # with no trip through the host
    else:
        array, held = _array(src, "src"), _tensorflow().convert_to_tensor(dst)
        shape = held.shape if held.shape.is_fully_defined() else array.shape
        # TensorFlow may keep the memory that it is given, so it gets its own.
        dst.assign(_fill(np.empty(shape, held.dtype.as_numpy_dtype), array))


def _array(value: Any, name: str) -> Array:
    if isinstance(value, (np.ndarray, np.generic)):
        return np.asanyarray(value)
    if isinstance(value, Lazy):
        return np.asarray(evaluate(value._only_output()))
    if _is_tensorflow(value):
        tensor = _tensorflow().convert_to_tensor(value)
        if _tensorflow().is_symbolic_tensor(tensor):
            raise OperatorTypeError(
                f"`{name}` is a {_type_of(value)} in a graph, so it has no value yet. Return it "
                "from the `tf.function` first."
            )
        return np.asarray(tensor.numpy(), tensor.dtype.as_numpy_dtype)
    if hasattr(type(value), "__dlpack__"):
        return _from_dlpack(value, name)
    raise OperatorTypeError(
        f"`{name}` must be a NumPy array or scalar, a TensorFlow tensor or variable, a handle or a "
        f"DLPack producer, not {_type_of(value)}."
    )


def _from_dlpack(producer: Any, name: str) -> Array:
    try:
        if producer.__dlpack_device__()[0] == _DLPACK_CPU:
            return np.from_dlpack(producer)
        return _from_device(producer)
    except (BufferError, RuntimeError, TypeError) as error:
        raise OperatorTypeError(
            f"`{name}` is a {_type_of(producer)} that NumPy cannot take through DLPack: {error}"
        ) from error


def _from_device(producer: Any) -> Array:
    try:
        return np.from_dlpack(producer, device="cpu")
    except (BufferError, NotImplementedError, TypeError):
        # Before DLPack 1.0, each library had its own way: these are PyTorch's and CuPy's.
        for method in ("cpu", "get"):
            if hasattr(producer, method):
                return np.from_dlpack(getattr(producer, method)())
        raise


def _fill(dst: Array, src: Array) -> Array:
    if not dst.flags.writeable:
        raise OperatorValueError("`dst` is read-only.")
    if not np.can_cast(src.dtype, dst.dtype, "same_kind"):
        raise OperatorTypeError(
            f"`src` is {src.dtype}, which `dst`, being {dst.dtype}, cannot hold. Cast it first."
        )
    try:
        np.broadcast_to(src, (1,) * (src.ndim - dst.ndim) + dst.shape)
    except ValueError:
        raise OperatorValueError(
            f"`src` must broadcast to the shape of `dst`, but `src` is {list(src.shape)}, `dst` is "
            f"{list(dst.shape)}."
        ) from None
    np.copyto(dst, src)
    return dst


def _tensorflow() -> Any:
    """None until the user has imported it, and so until anybody can hold a tensor."""
    return sys.modules.get("tensorflow")


def _is_variable(value: Any) -> bool:
    # Keras's variables are not TensorFlow's, but convert to its tensors.
    if hasattr(type(value), "__tf_tensor__") and hasattr(value, "assign"):
        return True
    return _tensorflow() is not None and isinstance(value, _tensorflow().Variable)


def _is_tensorflow(value: Any) -> bool:
    tf = _tensorflow()
    return tf is not None and (isinstance(value, tf.Tensor) or _is_variable(value))


def _type_of(value: Any) -> str:
    kind = type(value)
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package == "builtins" else f"{package}.{kind.__name__}"
