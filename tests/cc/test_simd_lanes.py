"""Loads, stores, reductions, scans and mask queries of simd.h against NumPy."""

import ctypes
import itertools
import mmap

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
    sample_cases,
)


@pytest.fixture(scope="module")
def guarded_page():
    """A page between two that fault, so that an inactive lane that touches memory is fatal."""
    pages = np.frombuffer(mmap.mmap(-1, 3 * mmap.PAGESIZE), np.uint8).reshape(3, -1)
    for guard in pages[::2]:
        address = ctypes.c_void_p(guard.ctypes.data)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return pages[1]


def random_values(random, dtype, count):
    return random.integers(0, 2 if dtype == BOOL else 100, count).astype(dtype)


def offset_patterns(random, access, lanes, size):
    """Offsets inside the memory, across each of its ends, and far outside."""
    if access == "Indexed":
        yield random.integers(0, size, lanes)
        yield random.integers(0, 3, lanes)
        yield random.choice([0, size - 1, -1, size, 2**62, -(2**63)], lanes)
        return
    strides = {"Contiguous": [1], "Reversed": [-1], "Strided": [3, 0, -2]}[access]
    for stride, start in itertools.product(strides, [201, -1, 0, size - 1, size, -2000]):
        yield start + stride * np.arange(lanes)


def check_memory(driver, name, page, lanes, dtype, action, access):
    random = np.random.default_rng(0)
    memory = page.view(dtype)
    for offsets in offset_patterns(random, access, lanes, len(memory)):
        inside = (offsets >= 0) & (offsets < len(memory))
        masks = [(True, inside), (True, inside & random_values(random, BOOL, lanes))]
        for use_mask, active in masks + [(False, inside)] * bool(inside.all()):
            memory[:] = random_values(random, dtype, len(memory))
            values = random_values(random, dtype, lanes)
            expected_memory, expected_values = memory.copy(), values.copy()
            if action == "Load":
                expected_values[:] = 0
                expected_values[active] = memory[offsets[active]]
            elif action == "Add":
                np.add.at(expected_memory, offsets[active], values[active])
            else:
                for offset, value in zip(offsets[active], values[active], strict=True):
                    expected_memory[offset] = value
            driver.call(name, use_mask, memory, values, offsets, active)
            assert memory.tobytes() == expected_memory.tobytes(), (name, offsets, active)
            assert values.tobytes() == expected_values.tobytes(), (name, offsets, active)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_only_active_lanes_touch_memory(target, tmp_path, guarded_page):
    accesses = ["Contiguous", "Strided", "Reversed", "Indexed"]
    every_case = [
        *itertools.product([*NUMBERS, BOOL, *NARROW_FLOATS], ["Load", "Store"], accesses),
        *itertools.product(NUMBERS, ["Add"], ["Contiguous", "Indexed"]),
    ]
    cases, calls = {}, {}
    for case, lanes in sample_cases(every_case, target, share=3 if target == AVX2 else 12):
        dtype, action, access = case
        name = f"{action}_{access}_{dtype}_{lanes}"
        cases[name] = (lanes, *case)
        arguments = f"{lanes}, {c_type(dtype)}, Action::k{action}, Access::k{access}"
        calls[name] = f"touch_memory<{arguments}>(count, arrays)"
    driver = Driver(target, calls, tmp_path)
    driver.require_processor()
    for name, case in cases.items():
        check_memory(driver, name, guarded_page, *case)


def check_across_lanes(driver, name, lanes, dtype, function):
    random = np.random.default_rng(0)
    for trial in range(20):
        if dtype in FLOATS:
            # Sums and products of these are exact in any order.
            values = random.choice([-2, -1, 0.5, 1, 2], lanes).astype(dtype)
            if trial == 0:
                values[lanes // 2] = np.nan
        elif dtype == BOOL:
            values = random.random(lanes) < trial / 19
        else:
            values = (random.integers(-100, 100, lanes) | trial % 2).astype(dtype)
        rows = np.zeros((4, lanes), dtype)
        driver.call(name, 0, values, rows)
        prefixes = getattr(np, function).accumulate(values, dtype=dtype)
        shifted = np.insert(values[:-1], 0, 1)
        assert_same(rows, np.stack([prefixes, shifted, np.full(lanes, prefixes[-1]), values]), name)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_reduce_scan_and_shift(target, tmp_path):
    every_case = [
        *itertools.product(NUMBERS, ["add", "multiply", "minimum", "maximum"]),
        *itertools.product([*INTEGERS[:4], BOOL], ["bitwise_and", "bitwise_or", "bitwise_xor"]),
    ]
    cases, calls = {}, {}
    for case, lanes in sample_cases(every_case, target, share=2 if target == AVX2 else 10):
        dtype, function = case
        name = f"{function}_{dtype}_{lanes}"
        cases[name] = (lanes, *case)
        calls[name] = f"across_lanes<{lanes}, {c_type(dtype)}>(arrays, FUNCTION({function}))"
    driver = Driver(target, calls, tmp_path)
    driver.require_processor()
    for name, case in cases.items():
        check_across_lanes(driver, name, *case)


def check_mask_queries(driver, name, lanes):
    numbers = np.arange(lanes)
    for count in range(lanes + 1):
        leading, ramp = numbers < count, count - 3 * count * numbers
        for mask in (leading, ~leading, numbers == count):
            answers, rows = np.zeros(4, np.int64), np.zeros((3, lanes), np.int64)
            driver.call(name, count, mask, answers, rows)
            assert answers[:2].tolist() == [mask.any(), mask.all()], name
            if mask.any():
                assert answers[2:].tolist() == numbers[mask][[0, -1]].tolist(), name
            assert_same(rows, np.stack([leading, ramp, leading if count % 2 else ramp]), name)


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_mask_queries(target, tmp_path):
    cases, calls = {}, {}
    for dtype, lanes in sample_cases(INTEGERS[:4], target, share=1):
        cases[f"{dtype}_{lanes}"] = lanes
        calls[f"{dtype}_{lanes}"] = f"query_mask<{lanes}, {c_type(dtype)}>(count, arrays)"
    driver = Driver(target, calls, tmp_path)
    driver.require_processor()
    for name, lanes in cases.items():
        check_mask_queries(driver, name, lanes)
