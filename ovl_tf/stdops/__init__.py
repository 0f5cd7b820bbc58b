"""The standard operators, written in the public language."""

from ovl_tf.stdops.cells import lstm, lstm_grad
from ovl_tf.stdops.elementwise import (
    add,
    div,
    equal,
    greater,
    greater_equal,
    less,
    less_equal,
    mod,
    mul,
    neg,
    not_equal,
    sub,
)

__all__ = [
    "add",
    "div",
    "equal",
    "greater",
    "greater_equal",
    "less",
    "less_equal",
    "lstm",
    "lstm_grad",
    "mod",
    "mul",
    "neg",
    "not_equal",
    "sub",
]
