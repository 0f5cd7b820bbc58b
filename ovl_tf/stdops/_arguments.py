"""Checks on the standard operators' arguments."""

from __future__ import annotations

from typing import Any

from ovl_tf.errors import OperatorValueError


def require(holds: Any, expectation: str, **tensors: Any) -> None:
    """An equality between unknown sizes passes here, and is checked at launch."""
    if not holds:
        shapes = ", ".join(f"`{name}` is {tensor.shape}" for name, tensor in tensors.items())
        raise OperatorValueError(f"{expectation}, but {shapes}.")
