"""Drives XLA's GPU handler. It runs in a process of its own, whose libcuda.so.1 is a stand-in."""

import ctypes

import numpy as np
import tensorflow as tf
from numpy.testing import assert_array_equal
from support.cuda import stand_in
from support.gpu_programs import scattered, whole
from support.programs import integers

from ovl_tf.hosts.tensorflow import libraries
from ovl_tf.runtime import cache


class Xla(ctypes.Structure):
    _fields_ = (
        ("stream", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("allocations", "live_bytes", "memory_limit")),
    )


class Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("rank", ctypes.c_int64), ("shape", ctypes.c_void_p))


def load_pretend_xla(driver):
    source = (stand_in.HERE / "pretend_xla.cc").read_text()
    flags = ["-O0", "-Wl,-soname,libcuda.so.1", "-Wl,--no-as-needed", str(driver)]
    artefact = libraries.tensorflow_library("test", source, "a pretend XLA", flags)
    library = ctypes.CDLL(str(cache.find_or_build(artefact)))
    library.call_handler.restype = ctypes.c_char_p
    return library


def main():
    program = stand_in.program_of(scattered(tf.TensorSpec([None], tf.int32), tf.TensorSpec([None])))
    gpu = stand_in.StandIn([(program, 3)])
    library, launcher = load_pretend_xla(gpu.path), gpu.launcher(program)
    xla = Xla.in_dll(library, "pretend_xla")
    xla.memory_limit = 1 << 30
    ids, weights = integers(0, 7, 100), whole(100)

    def call(device, ids=ids):
        """The error, if any, and the driver's log."""
        xla.stream = gpu.driver.foreign_stream(device)
        arrays = ids, weights, np.full(7, np.nan, np.float32)
        shapes = [np.int64(array.shape) for array in arrays]
        tensors = (Tensor * 3)(
            *((a.ctypes.data, a.ndim, s.ctypes.data) for a, s in zip(arrays, shapes, strict=True))
        )
        gpu.take_log()
        ops = map(ctypes.c_void_p, (gpu._kernels.unit(gpu.number(program)), launcher.gpu_op))
        error, log = library.call_handler(*ops, tensors), gpu.take_log()
        assert xla.live_bytes == 0
        assert not [e for e in log if e["call"].startswith(("cuMemAlloc", "cuStreamCreate"))]
        assert {(e["stream"], e["device"]) for e in log if "stream" in e} <= {(xla.stream, device)}
        if error is None:
            assert_array_equal(arrays[2], np.bincount(ids, weights))
        return error and error.decode(), log

    for device in (1, 0):
        error, log = call(device)
        assert (error, stand_in.variants(log)) == (None, ["narrow"])
    _, error_flag = (entry["memory"] for entry in log if entry["call"] == "cuMemsetD8Async")
    assert (xla.allocations, error_flag % 64) == (2, 0)

    invalid = f"{tf.errors.INVALID_ARGUMENT} failed with 7 in (100,), (100,)"
    assert call(0, np.full(100, 7, np.int32))[0] == invalid
    gpu.settings.failing_call = 3
    assert call(0)[0].startswith(f"{tf.errors.FAILED_PRECONDITION} cuMemsetD8Async failed")
    gpu.settings.failing_call = 0

    tf.config.experimental.enable_op_determinism()
    error, log = call(0)
    assert (error, stand_in.variants(log)) == (None, ["narrow", "merge"])
    xla.memory_limit = 0
    assert call(0)[0].startswith(f"{tf.errors.RESOURCE_EXHAUSTED} out of memory")
    print("done")
