"""The exact functions of scalar.h and simd.h against NumPy, as scalars and as vectors."""

import dataclasses
import itertools

import numpy as np
import pytest
from support.simd.targets import (
    AVX2,
    BOOL,
    FLOATS,
    INTEGERS,
    NARROW_FLOATS,
    NUMBERS,
    TARGETS,
    Driver,
    assert_same,
    c_type,
    elementwise_case,
    sample_cases,
)

FLOAT32 = np.dtype("float32")


def edge_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    powers = [2**bits for bits in (3, 4, 5, 6, 7, 8, 15, 16, 24, 31, 32, 53, 63, 64)]
    whole = [0, 1, 2, 3, *(power + step for power in powers for step in (-1, 0, 1))]
    # Just above a tie between two floats, which rounding through double would land on.
    whole += [2**60 + 2**36 + 1]
    whole += [-value for value in whole]
    if dtype in INTEGERS:
        return np.unique(np.array([value % 2**64 for value in whole], np.uint64).astype(dtype))
    info = np.finfo(dtype)
    fractions = np.array([0, 0.1, 0.5, 1.5, 2.5, 0.49999997, 2**23 - 0.5, 2**31 - 0.5, 2**52 - 0.5])
    limits = np.array([info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan])
    return np.concatenate([np.array(whole, float), fractions, -fractions, limits, -limits]).astype(
        dtype
    )


def operands_for(dtypes):
    """Combinations of edge values, random bits, then small values, which take the fast paths."""
    if dtypes[0] in NARROW_FLOATS:
        return [np.arange(2**16, dtype=np.uint16).view(dtypes[0])]
    random = np.random.default_rng(0)
    edges = [edge_values(dtype) for dtype in dtypes]
    if len(dtypes) == 3:
        grids = [random.choice(values, 4096) for values in edges]
    else:
        grids = [grid.ravel() for grid in np.meshgrid(*edges)]
    operands = []
    for dtype, grid in zip(dtypes, grids, strict=True):
        bits = np.frombuffer(random.bytes(512 * dtype.itemsize), "u1" if dtype == BOOL else dtype)
        small = [random.uniform(low, 100, 256) for low in (0, -100)]
        if dtype not in FLOATS:
            small = [values.astype(int) for values in small]
        operands.append(np.concatenate([grid, bits, *small], dtype=dtype, casting="unsafe"))
    return operands


def rounding_operands(narrow):
    """Every value of a narrow type, the ties between them, and the floats beside each tie."""
    values = np.arange(2**16, dtype=np.uint16).view(narrow).astype(np.float64)
    ties = np.append((values[1:] + values[:-1]) / 2, [65520, -65520]).astype(np.float32)
    nans = np.array([0x7F800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    beside = [np.nextafter(ties, np.float32(limit)) for limit in (-np.inf, np.inf)]
    parts = [values.astype(np.float32), ties, nans, *beside, *operands_for([FLOAT32])]
    return [np.concatenate(parts)]


def divide(a, b):
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b


def integer_power(a, b):
    return np.where(b < 0, 0, np.power(a, np.maximum(b, 0))).astype(a.dtype)


def divide_by_constants(a):
    seven, eight, minus_three = np.array([7, 8, -3]).astype(a.dtype)
    return divide(a, seven) + a // eight + a % minus_three


def mix_masks(a, b, v):
    p, q = a < 1, b < 1
    return np.where(np.where(v < 1, p ^ q, (p & q) | ~p), v, 5).astype(v.dtype)


def cast_to(dtype):
    def cast(x):
        if x.dtype not in FLOATS or dtype not in INTEGERS:
            return x.astype(dtype)
        info = np.iinfo(dtype)
        finite = np.nan_to_num(x).tolist()
        return np.array([min(max(int(value), info.min), info.max) for value in finite], dtype)

    return cast


def round_through(narrow):
    return lambda x: x.astype(narrow).astype(np.float32)


@dataclasses.dataclass
class Case:
    function: str
    reference: object
    result: np.dtype
    operands: tuple
    rounds_to: object = None

    def check(self, driver, name):
        operands = (
            operands_for(self.operands)
            if self.rounds_to is None
            else rounding_operands(self.rounds_to)
        )
        expected = self.reference(*operands)
        # NumPy's own choice between 0.0 and -0.0 in these depends on the processor.
        signed_zeros = self.function not in ("minimum", "maximum")
        scalar, vector = driver.elementwise(name, self.result, *operands)
        message = f"{self.function}{tuple(map(str, self.operands))} in {name}"
        assert_same(scalar, expected, f"scalar {message}", signed_zeros)
        assert_same(vector, scalar, f"vector {message}")


def all_cases():
    def each(dtypes, arity, names, result=None, **references):
        references |= {name: getattr(np, name) for name in names.split()}
        for dtype, (name, reference) in itertools.product(dtypes, references.items()):
            yield Case(name, reference, dtype if result is None else result, (dtype,) * arity)

    yield from each(NUMBERS, 1, "negative absolute sign")
    yield from each(NUMBERS, 2, "add subtract multiply minimum maximum floor_divide mod fmod")
    yield from each(NUMBERS, 2, "", divide=divide)
    yield from each([FLOAT32, np.dtype("int64")], 2, "", infix=lambda a, b: -a * b + a - b)
    yield from each(INTEGERS, 2, "left_shift right_shift", power=integer_power)
    yield from each(INTEGERS, 1, "", divide_by_constants=divide_by_constants)
    yield from each([*INTEGERS, BOOL], 2, "bitwise_and bitwise_or bitwise_xor")
    yield from each([*INTEGERS, BOOL], 1, "invert")
    yield from each([*NUMBERS, BOOL], 2, "equal not_equal", BOOL)
    yield from each(NUMBERS, 2, "less less_equal", BOOL)
    yield from each(FLOATS, 1, "isnan isinf isfinite", BOOL)
    yield from each(FLOATS, 1, "floor ceil round sqrt")
    for dtype in [*NUMBERS, BOOL]:
        yield Case("where", np.where, dtype, (BOOL, dtype, dtype))
    for names in ["int64 float32 float32", "uint8 float64 int16", "int16 int32 int64"]:
        dtypes = tuple(map(np.dtype, names.split()))
        yield Case("mix_masks", mix_masks, dtypes[2], dtypes)
    for source, result in itertools.product([*NUMBERS, BOOL], repeat=2):
        yield Case(f"cast<{c_type(result)}>", cast_to(result), result, (source,))
    for narrow in NARROW_FLOATS:
        yield Case("identity", cast_to(FLOAT32), FLOAT32, (narrow,))
        yield Case("identity", cast_to(narrow), narrow, (FLOAT32,), narrow)
        yield Case(f"round_to_{narrow}", round_through(narrow), FLOAT32, (FLOAT32,), narrow)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_functions_match_numpy(target, tmp_path):
    with_lanes = sample_cases(list(all_cases()), target, share=1 if target == AVX2 else 10)
    cases = {f"case{k}_lanes{lanes}": (case, lanes) for k, (case, lanes) in enumerate(with_lanes)}
    calls = {
        name: elementwise_case(lanes, case.function, case.result, *case.operands)
        for name, (case, lanes) in cases.items()
    }
    driver = Driver(target, calls, tmp_path)
    driver.require_processor()
    with np.errstate(all="ignore"):
        for name, (case, _) in cases.items():
            case.check(driver, name)


def test_any_nonzero_byte_loads_as_true(tmp_path):
    uint8 = np.dtype("uint8")
    driver = Driver(AVX2, {"truth": elementwise_case(8, "cast<uint8_t>", uint8, BOOL)}, tmp_path)
    driver.require_processor()
    for result in driver.elementwise("truth", uint8, np.arange(256, dtype=uint8)):
        assert result.tolist() == [0] + [1] * 255
