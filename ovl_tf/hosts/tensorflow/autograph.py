"""Living with AutoGraph, which rewrites all that a `tf.function` calls. It needs no TensorFlow."""

from __future__ import annotations

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

from ovl_tf.errors import Location
from ovl_tf.frontend.frames import stack

Thing = TypeVar("Thing")

_FOLDER = os.path.join("tensorflow", "python", "autograph")


def exempt(thing: Thing) -> Thing:
    """Has AutoGraph call a function, or a class's instances, as they are."""
    thing.autograph_info__ = None  # type: ignore[attr-defined]
    return thing


class AutoGraph:
    """A `frames.Rewriter`."""

    def owns(self, file: str) -> bool:
        return _FOLDER in file

    def wrote(self, file: str) -> bool:
        return "__autograph_generated_file" in file

    def origin(self, location: Location) -> Location | None:
        for caller in stack():
            is_own = self.owns(caller.f_code.co_filename)
            converted: Any = is_own and caller.f_locals.get("converted_f")
            origin = getattr(converted, "ag_source_map", {}).get(location)
            if origin is not None:
                return Location(origin.loc.filename, origin.loc.lineno)
        return None

    def disabled(self) -> AbstractContextManager[object]:
        if not sys.modules.get("tensorflow"):
            return nullcontext()
        from ovl_tf.hosts.tensorflow import private

        return private.autograph_disabled()
