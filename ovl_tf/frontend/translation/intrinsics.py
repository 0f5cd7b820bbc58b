"""All that translated code calls."""

from __future__ import annotations

import sys
from builtins import AssertionError
from typing import Any

from ovl_tf.frontend.control.branches import as_test, branch, choose, connect, negate
from ovl_tf.frontend.control.jumps import Frame, Managed
from ovl_tf.frontend.control.loops import For, While, check_consumer, each, iterations_of, when
from ovl_tf.frontend.translation.interception import (
    assign,
    bound,
    callee,
    changed,
    copied,
    message,
    seen,
    shift,
)
from ovl_tf.frontend.translation.overrides import compare

__all__ = [
    "AssertionError",
    "For",
    "Frame",
    "Managed",
    "While",
    "as_test",
    "assign",
    "assign_global",
    "bound",
    "branch",
    "callee",
    "changed",
    "choose",
    "compare",
    "connect",
    "copied",
    "each",
    "iterations_of",
    "message",
    "negate",
    "own_globals",
    "seen",
    "shift",
    "when",
    "yielding",
]


def own_globals() -> dict[str, Any]:
    return sys._getframe(1).f_globals


def assign_global(name: str, value: Any) -> Any:
    sys._getframe(1).f_globals[name] = copied(value)
    return value


def yielding(frame: Frame, value: Any) -> Any:
    check_consumer(frame.trace, sys._getframe(1), frame.region.time)
    return value
