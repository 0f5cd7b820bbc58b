"""The Python side of probe_unit.cc and every_dtype_unit.cc."""

import enum
from pathlib import Path

import ml_dtypes
import numpy as np

from ovl_tf.runtime import build

SOURCE = Path(__file__).with_name("probe_unit.cc").read_text()
REFUSED_ROWS = 13


class Action(enum.IntEnum):
    COMPUTE = 0
    FAIL_AT_SITE = 1
    RESIZE_OUTPUT = 2
    REQUEST_SCRATCH = 3
    SLEEP = 4


def library():
    return build.build_unit(SOURCE, "the probe unit")


def values(rows=5):
    return np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)


def command(action=Action.COMPUTE, first=0, second=0):
    return np.array([action, first, second], np.int64)


def every_dtype():
    """The library of every_dtype_unit.cc, and inputs for it."""
    source = Path(__file__).with_name("every_dtype_unit.cc").read_text()
    integers = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]
    dtypes = [bool, *integers, "f2", ml_dtypes.bfloat16, "f4", "f8"]
    inputs = [np.array(100.5).astype(dtype) for dtype in dtypes]
    return build.build_unit(source, "the unit of every dtype"), inputs
