"""Builds simd_driver.cc for each target, with the cases that a test module asks for."""

import ctypes
import dataclasses
import os
import pathlib
import platform
import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[3]
FLAGS = [
    *("-std=c++17", "-O2", "-fwrapv", "-ffp-contract=off", "-fno-math-errno"),
    *("-fno-trapping-math", "-fno-strict-aliasing", "-fPIC", "-shared", f"-I{ROOT / 'cc'}"),
    *("-Wall", "-Wextra", "-Werror", "-Wno-psabi"),
    # GCC 9 gives these for names that only a discarded `if constexpr` branch reads.
    *("-Wno-unused-but-set-parameter", "-Wno-unused-but-set-variable"),
]

# Every case on every target at every lane count: minutes, where the default sample takes seconds.
EXHAUSTIVE = bool(os.environ.get("OVL_TEST_EXHAUSTIVE"))
GCC = os.environ.get("OVL_TEST_GCC", "g++")

INTEGERS = [np.dtype(f"{kind}int{bits}") for kind in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = [np.dtype("float32"), np.dtype("float64")]
NUMBERS = INTEGERS + FLOATS
BOOL = np.dtype(bool)
NARROW_FLOATS = [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)]


def c_type(dtype):
    names = {"float32": "float", "float64": "double", "float16": "Half", "bfloat16": "BFloat16"}
    return "bool" if dtype == BOOL else names.get(dtype.name, f"{dtype.name}_t")


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    compiler: str
    vector_bytes: int
    features: tuple = ()
    defines: tuple = ()

    def __str__(self):
        return self.name

    def build(self, source, folder, extra_flags=()):
        """Returns the path of the library compiled from the source text."""
        if not shutil.which(self.compiler):
            pytest.skip(f"{self.compiler} is not installed")
        if self.features and platform.machine() != "x86_64":
            pytest.skip(f"{self} needs an x86-64 compiler")
        (folder / "cases.cc").write_text(source)
        command = [
            *(self.compiler, *FLAGS, f"-I{pathlib.Path(__file__).parent}", *extra_flags),
            *(f"-m{feature}" for feature in self.features),
            *(f"-D{define}" for define in self.defines),
            *(str(folder / "cases.cc"), "-o", str(folder / "cases.so"), "-lm"),
        ]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:5000]
        return folder / "cases.so"

    def runs_here(self):
        return set(self.features) <= set(pathlib.Path("/proc/cpuinfo").read_text().split())


AVX2_FEATURES = ("avx2", "fma", "f16c")
AVX512_FEATURES = (*AVX2_FEATURES, "avx512f", "avx512bw", "avx512dq", "avx512vl")
AVX2 = Target("avx2", GCC, 32, AVX2_FEATURES)
SSE2 = Target("sse2", GCC, 16, ("sse2",))
AVX512 = Target("avx512", GCC, 64, AVX512_FEATURES)
GENERIC = Target("generic", GCC, 16, (), ("OVL_NO_INTRINSICS",))
WIDE = Target("avx2-64-bytes", GCC, 64, AVX2_FEATURES, ("OVL_VECTOR_BYTES=64",))
CLANG = Target("clang-avx2", "clang++", 32, AVX2_FEATURES)
TARGETS = [AVX2, SSE2, AVX512, GENERIC, WIDE, CLANG]
if EXHAUSTIVE:
    TARGETS += [
        Target("clang-sse2", "clang++", 16, ("sse2",)),
        Target("clang-avx512", "clang++", 64, AVX512_FEATURES),
    ]


class Driver:
    """A library of the driver's templates, each instantiated by a line of C++ with a name."""

    def __init__(self, target, cases, folder):
        self.target = target
        lines = [f"CASE({name}, {call})" for name, call in cases.items()]
        self.path = target.build("\n".join(['#include "simd_driver.cc"', *lines, ""]), folder)
        self.library = ctypes.CDLL(str(self.path)) if target.runs_here() else None

    def require_processor(self):
        if self.library is None:
            pytest.skip(f"compiled, but this processor cannot run {self.target}")

    def call(self, name, count, *arrays):
        pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
        getattr(self.library, name)(ctypes.c_int64(count), pointers)

    def elementwise(self, name, result_dtype, *operands):
        """Returns the results of the scalar function and of the vector function."""
        size = len(operands[0])
        padded = [np.resize(operand, size + -size % 64) for operand in operands]
        scalar, vector = np.zeros((2, len(padded[0])), result_dtype)
        self.call(name, len(scalar), scalar, vector, *padded)
        return scalar[:size], vector[:size]


def elementwise_case(lanes, function, result_dtype, *operand_dtypes):
    types = ", ".join(c_type(dtype) for dtype in (result_dtype, *operand_dtypes))
    return f"elementwise<{lanes}, {types}>(count, arrays, FUNCTION({function}))"


def sample_cases(cases, target, share):
    """Yields (case, lanes) for one case in `share`, with a fixed choice that differs by target."""
    if EXHAUSTIVE:
        yield from ((case, lanes) for case in cases for lanes in (2, 4, 8, 16, 32, 64))
        return
    random = np.random.default_rng(TARGETS.index(target))
    # Weighted towards the lane counts that kernels use, which also compile fastest.
    choices = [2, 4, 4, 8, 8, 8, 16, target.vector_bytes // 4, target.vector_bytes // 2]
    for case in cases:
        if random.integers(share) == 0:
            yield case, int(random.choice(choices)) if random.integers(30) else 64


def assert_same(actual, expected, message, signed_zeros=True):
    """Compares exactly, taking every NaN as equal."""
    assert actual.dtype == expected.dtype, message
    if actual.dtype in NARROW_FLOATS:
        with np.errstate(invalid="ignore"):
            actual, expected = actual.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(actual, expected, err_msg=message)
    if signed_zeros and actual.dtype in FLOATS:
        zeros = expected == 0
        np.testing.assert_array_equal(
            np.signbit(actual[zeros]), np.signbit(expected[zeros]), err_msg=f"{message}: zero signs"
        )
