"""A layer that only holds weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import keras


class Weights(keras.layers.Layer):  # type: ignore[misc]
    """A layer lists its own weights before its cell's, so those that follow need a holder.

    A `.keras` file finds each weight by its place, and by the attributes that lead to its holder.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.parameters: list[Any] = []

    def add_parameters(self, parameters: Mapping[str, tuple[Any, Any]]) -> None:
        """From each name's shape and initializer."""
        for name, (shape, initializer) in parameters.items():
            self.parameters.append(self.add_weight(shape=shape, initializer=initializer, name=name))
        self.built = True

    def build(self, input_shape: Any) -> None:
        pass
