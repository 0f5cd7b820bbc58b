"""The public functions that need TensorFlow, which they import when first called."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

from ovl_tf.dispatch import hosts
from ovl_tf.dispatch.operators import keep_from_autograph


@functools.cache
def _framework() -> Any:
    from ovl_tf.hosts.tensorflow.convert import TensorFlow

    loaded = TensorFlow()
    hosts.framework = lambda: loaded  # every application asks, so it stops looking
    return loaded


# Nobody can hold a TensorFlow tensor before importing it.
hosts.framework = lambda: _framework() if sys.modules.get("tensorflow") else None


@keep_from_autograph
def as_tensorflow(outs: Any, opt_level: int = 3) -> Any:
    """The tensors for `outs`: one if there is one output, and otherwise a list.

    It works eagerly, in `tf.function` and in `tf.compat.v1` graphs. Each operator acts as a
    TensorFlow op would have where it was applied, so a handle gives the same tensor each time.
    """
    return _framework().convert(outs, opt_level)


@keep_from_autograph
def load_saved_model(path: str | os.PathLike[str], tags: Any = None, options: Any = None) -> Any:
    """As `tf.saved_model.load`, for a model with ovl_tf ops. It needs none of their source.

    The ops are verified, compiled and registered first, with their gradients.
    """
    from ovl_tf.hosts.tensorflow import loading

    return loading.load_saved_model(path, tags, options)


@keep_from_autograph
def export(source: Any, directory: str | os.PathLike[str]) -> Path:
    """Writes the ops of `source` as standalone C++, and builds them.

    `source` is a handle, a list of them, or the path of a SavedModel. Returns the library, for
    `tf.load_op_library`.
    """
    from ovl_tf.hosts.tensorflow.export import write

    if isinstance(source, (str, os.PathLike)):
        return write.export_model(Path(source), Path(directory))
    return write.export_handles(source, Path(directory))
