"""Tells the user's stack frames from ours."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType

from ovl_tf.errors import NOWHERE, Location

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_OPERATORS = (_PACKAGE + "stdops", _PACKAGE + "layers")  # written in the language, as users' are
_AUTOGRAPH = os.path.join("tensorflow", "python", "autograph")


def is_ours(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_PACKAGE) and not file.startswith(_OPERATORS)


def stack(until: FrameType | None = None) -> Iterator[FrameType]:
    """The frames that are not ours, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not until:
        if not is_ours(frame):
            yield frame
        frame = frame.f_back


def here() -> Location:
    """The user's line that is running."""
    for frame in stack():
        if _AUTOGRAPH not in frame.f_code.co_filename:
            return Location(frame.f_code.co_filename, frame.f_lineno or 0)
    return NOWHERE


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback is not None:
        if not is_ours(traceback.tb_frame):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
