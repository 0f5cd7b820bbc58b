"""Reaching TensorFlow from commands that must also work without it."""

import importlib
import importlib.util
from types import ModuleType

from ovl_tf.runtime.toolchain import ToolchainError


def tensorflow_host() -> ModuleType | None:
    """The module ovl_tf.hosts.tensorflow.libraries, or None if TensorFlow is not installed."""
    if importlib.util.find_spec("tensorflow") is None:
        return None
    try:
        importlib.import_module("tensorflow")
    except Exception as error:  # mismatched dependencies raise nearly anything
        raise ToolchainError(
            f"TensorFlow is installed but cannot be imported ({error}). Reinstall it."
        ) from error
    return importlib.import_module("ovl_tf.hosts.tensorflow.libraries")
