"""An operator with its constants, as a layer holds it and as its config refers to it."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ovl_tf.errors import OperatorValueError


@dataclass(frozen=True, eq=False)
class Bound:
    """Keras does not wrap what is in here to look for weights."""

    op: Callable[..., Any]
    constants: dict[str, Any]
    _key: str = field(default_factory=lambda: uuid.uuid4().hex)

    def reference(self) -> str:
        """What a config holds under "reference"."""
        _referenced[self._key] = self
        return self._key

    @staticmethod
    def take_from(config: dict[str, Any], kind: str) -> Bound:
        bound = _referenced.get(config.pop("reference", None))
        if bound is None:
            raise OperatorValueError(
                f"the {kind} {config.get('name')!r} was saved by another process, and its "
                "operator is not stored with it. Build the model in code, and call "
                "`model.load_weights` on the file."
            )
        return bound


# A config can outlive its layer, so these are kept for as long as the process runs.
_referenced: dict[str, Bound] = {}
