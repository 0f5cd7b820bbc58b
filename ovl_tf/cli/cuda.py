"""What this machine has of CUDA, in words."""

import ctypes
import importlib.util
import os
from pathlib import Path

_NVRTC_SONAMES = ("libnvrtc.so.13", "libnvrtc.so.12")


def describe_driver() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "not found"
    version, count = ctypes.c_int(), ctypes.c_int()
    status = (
        driver.cuDriverGetVersion(ctypes.byref(version))
        or driver.cuInit(0)
        or driver.cuDeviceGetCount(ctypes.byref(count))
    )
    devices = ", ".join(_device_name(driver, ordinal) for ordinal in range(count.value))
    if not devices:
        devices = f"no usable device (CUDA status {status})"
    return f"CUDA {version.value // 1000}.{version.value % 1000 // 10}, {devices}"


def describe_nvrtc() -> str:
    """In the places where cc/ovl/cuda/nvrtc.h looks, but with no compiler needed."""
    chosen = os.environ.get("OVL_TF_NVRTC")
    toolkit = (f"/usr/local/cuda/lib64/{soname}" for soname in _NVRTC_SONAMES)
    for candidate in [chosen] if chosen else (*_nvrtc_from_pip(), *_NVRTC_SONAMES, *toolkit):
        try:
            nvrtc = ctypes.CDLL(candidate)
        except OSError:
            continue
        major, minor = ctypes.c_int(), ctypes.c_int()
        if nvrtc.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor)) == 0:
            return f"{major.value}.{minor.value} ({candidate})"
    return "not found"


def _device_name(driver: ctypes.CDLL, ordinal: int) -> str:
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = driver.cuDeviceGet(ctypes.byref(device), ordinal) or driver.cuDeviceGetName(
        name, len(name), device
    )
    return f"device {ordinal}" if failed else name.value.decode(errors="replace")


def _nvrtc_from_pip() -> list[str]:
    spec = importlib.util.find_spec("nvidia")
    folders = (spec.submodule_search_locations if spec else None) or []
    return [
        str(path)
        for soname in _NVRTC_SONAMES
        for folder in folders
        for path in sorted(Path(folder).glob(f"*/lib/{soname}"))
    ]
