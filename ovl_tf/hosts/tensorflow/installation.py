"""What the command line asks of this host. It also works where TensorFlow is not installed."""

import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from ovl_tf.runtime import cache
from ovl_tf.runtime.toolchain import ToolchainError

NAME = "TensorFlow"


def is_installed() -> bool:
    return importlib.util.find_spec("tensorflow") is not None


def _libraries() -> ModuleType:
    try:
        importlib.import_module("tensorflow")
    except Exception as error:  # mismatched dependencies raise nearly anything
        raise ToolchainError(
            f"TensorFlow is installed but cannot be imported ({error}). Reinstall it."
        ) from error
    return importlib.import_module("ovl_tf.hosts.tensorflow.libraries")


def version() -> str:
    return str(_libraries().tf.__version__)


# The one-time libraries, each with the option of `build` that asks for it.
LIBRARIES: dict[str, tuple[Callable[[], cache.Artefact], str]] = {
    "TensorFlow host": (lambda: _libraries().host_artefact(), ""),
    "XLA support": (lambda: _libraries().xla_artefact(), "xla"),
}


def export_model(model: str, output: str) -> Path:
    if not is_installed():
        raise ToolchainError("Exporting needs TensorFlow, which is not installed.")
    _libraries()
    from ovl_tf.hosts.tensorflow.export import write

    return write.export_model(Path(model), Path(output))
