"""Holds each math function to the bound in docs/reference/math.md.

Run with -s to see the measured errors.
"""

import functools
import re

import numpy as np
import pytest
from support.simd.targets import (
    AVX2,
    EXHAUSTIVE,
    FLOATS,
    ROOT,
    SSE2,
    TARGETS,
    Driver,
    assert_same,
    elementwise_case,
)

BINARY = ("arctan2", "power")
INLINE = ("exp", "sigmoid", "tanh")
SAMPLES = 200_000 if EXHAUSTIVE else 4000


def read_bounds():
    text = (ROOT / "docs/reference/math.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \| ([\d.]+) \|", text, re.MULTILINE)
    return {
        (name, dtype): float(bound)
        for name, *bounds in rows
        for dtype, bound in zip(FLOATS, bounds, strict=True)
    }


BOUNDS = read_bounds()


@functools.cache
def operands_for(dtype, arity):
    random = np.random.default_rng(0)
    info = np.finfo(dtype)
    edges = [0, 0.5, 1, 1 - info.epsneg, 1 + info.eps, 2, 3, np.pi / 2, np.pi, 88.72, 88.73, 100]
    edges += [103.9, 104, 709.78, 709.79, 745, 746, 1e4, 1e22, info.max, np.inf, np.nan]
    edges += [info.tiny, info.smallest_subnormal]
    edges += [-edge for edge in edges]
    operands = []
    for grid in np.meshgrid(*[np.array(edges, dtype)] * arity):
        bits = np.frombuffer(random.bytes(SAMPLES * dtype.itemsize), dtype)
        # Signalling NaNs are left out, since C libraries disagree on pow(1, sNaN).
        bits = np.where(np.isnan(bits), np.nan, bits)
        uniform = [random.uniform(-limit, limit, SAMPLES) for limit in (1, 4, 20, 110, 760)]
        small = random.choice([-1, 1], SAMPLES) * 2 ** random.uniform(-60, 0, SAMPLES)
        parts = [grid.ravel(), bits, *uniform, small, 1 + small]
        operands.append(np.concatenate(parts, dtype=dtype, casting="unsafe"))
    return operands


def exact_values(driver, name, operands):
    wider = np.float64 if operands[0].dtype == np.float32 and name != "erf" else np.longdouble
    x, *others = (operand.astype(wider) for operand in operands)
    if name == "erf":
        exact = np.empty_like(x)
        driver.call("exact_erf", len(x), exact, x)
        return exact
    if name == "sigmoid":
        return 1 / (1 + np.exp(-x))
    if name == "rsqrt":
        return 1 / np.sqrt(x)
    return getattr(np, name)(x, *others)


def worst_error(actual, exact, message):
    """Returns the largest error in ULP. NaNs, infinities and zeros must be exactly right."""
    info = np.finfo(actual.dtype)
    rounded = exact.astype(actual.dtype)
    special = ~np.isfinite(rounded) | (
        np.abs(exact) < exact.dtype.type(info.smallest_subnormal) / 4
    )
    assert_same(actual[special], rounded[special], message)
    _, exponents = np.frexp(np.maximum(np.abs(exact[~special]), info.tiny))
    ulp = np.ldexp(exact.dtype.type(info.eps), exponents - 1)
    return float(np.max(np.abs(actual[~special] - exact[~special]) / ulp))


def test_every_function_has_a_bound_of_at_most_4_ulp():
    functions = "exp expm1 log log1p log10 sqrt rsqrt sin cos tan sinh cosh tanh arcsin arccos"
    functions += " arctan arctan2 sigmoid erf power"
    assert {name for name, _ in BOUNDS} == set(functions.split())
    assert max(BOUNDS.values()) <= 4


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_errors_are_within_the_documented_bounds(target, tmp_path):
    cases = {"exact_erf": "reference_erf<long double>(count, arrays)"}
    for name, dtype in BOUNDS:
        operand_dtypes = [dtype] * (2 if name in BINARY else 1)
        lanes = target.vector_bytes // dtype.itemsize
        cases[f"{name}_{dtype}"] = elementwise_case(lanes, name, dtype, *operand_dtypes)
    driver = Driver(target, cases, tmp_path)
    driver.require_processor()
    too_large = {}
    for (name, dtype), bound in BOUNDS.items():
        case = f"{name}_{dtype}"
        with np.errstate(all="ignore"):
            operands = operands_for(dtype, 2 if name in BINARY else 1)
            exact = exact_values(driver, name, operands)
            scalar, vector = driver.elementwise(case, dtype, *operands)
            errors = [worst_error(result, exact, case) for result in (scalar, vector)]
        print(f"{target} {case}: scalar {errors[0]:.2f}, vector {errors[1]:.2f} ULP")
        if not all(error <= bound for error in errors):
            too_large[case] = errors
        if name in INLINE:
            assert_same(vector, scalar, case)
        if name in ("sigmoid", "tanh"):
            assert np.nanmax(np.abs(vector)) == 1, case
    assert not too_large


@pytest.mark.parametrize("target", [AVX2, SSE2], ids=["with_fma", "without_fma"])
def test_inline_functions_on_a_sweep_of_floats(target, tmp_path):
    cases = {f"sweep_{name}": f"sweep_floats(count, arrays, FUNCTION({name}))" for name in INLINE}
    driver = Driver(target, cases, tmp_path)
    driver.require_processor()
    for name in INLINE:
        worst = np.full(1, np.nan)
        driver.call(f"sweep_{name}", 1 if EXHAUSTIVE else 1009, worst)
        print(f"{target} {name}_float32: {worst[0]:.3f} ULP")
        assert 0.5 < worst[0] <= BOUNDS[name, np.dtype("float32")], name
