"""What a kernel compiled against simd.h includes, exports and links to."""

import platform
import re
import subprocess

import pytest
from support.simd.targets import AVX2

KERNEL = """
#include "ovl/simd.h"
extern "C" void kernel(float* p, int64_t count) {
  const ovl::Mask<4, 8> active = ovl::first_lanes<ovl::Mask<8, 8>>(count);
  const auto x = ovl::log(ovl::gather(p, ovl::ramp<8>(0, count), active));
  ovl::store(p, ovl::tanh(x), ovl::scan(active, [](auto a, auto b) { return a ^ b; }));
}
"""


def symbols(library, which):
    command = ["nm", "-D", "--format=posix", which, library]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {re.split("[ @]", line)[0] for line in listing.splitlines()}


def test_headers_need_no_standard_library_and_export_nothing(tmp_path):
    # Unoptimised, so that anything that is not always inlined is emitted.
    library = AVX2.build(KERNEL, tmp_path, ["-O0", "-nostdinc++"])
    assert {name for name in symbols(library, "--defined-only") if "ovl" in name} == set()
    assert "kernel" in symbols(library, "--defined-only")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="libmvec is part of glibc")
@pytest.mark.parametrize(
    ("flags", "symbol"), [([], "_ZGVdN8v_logf"), (["-DOVL_NO_LIBMVEC"], "logf")]
)
def test_linking_with_libm_resolves_the_math_functions(tmp_path, flags, symbol):
    library = AVX2.build(KERNEL, tmp_path, ["-Wl,--no-undefined", *flags])
    assert {name for name in symbols(library, "--undefined-only") if "log" in name} == {symbol}
