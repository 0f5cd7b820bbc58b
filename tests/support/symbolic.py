"""Applies an operator as a graph with unknown sizes would, but to arrays that can be evaluated."""

import pytest

from ovl_tf.dispatch.pairing import Placeholder
from ovl_tf.ir.types import DType


def unknown(array):
    """The array as an input none of whose sizes are known while tracing."""
    return Placeholder(array, DType(array.dtype), (None,) * array.ndim, True)


known_and_unknown = pytest.mark.parametrize(
    "wrap", [lambda x: x, unknown], ids=["known", "unknown"]
)
