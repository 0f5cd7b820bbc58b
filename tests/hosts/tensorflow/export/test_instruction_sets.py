"""How an exported library picks its kernels, seen through a driver that needs no TensorFlow."""

import os
import platform
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from support.exporting.model import lstm

from ovl_tf.hosts.tensorflow.export.library import build_flags, cpu_objects
from ovl_tf.hosts.tensorflow.export.write import source_files
from ovl_tf.runtime import cache, cpu, sources
from ovl_tf.runtime.toolchain import find_compiler

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has a choice")


SUPPORTED = [each.name for each in cpu.supported_instruction_sets()]


def lstm_files():
    return source_files(lstm())


def build_driver(path, text, folder):
    """The widest build is linked first, which is when a shared symbol would do harm."""
    sets = reversed(build_flags().instruction_sets)
    objects = [str(cache.find_or_build(*cpu_objects({path: text}, name))) for name in sets]
    source = str(Path(__file__).parents[3] / "support/exporting/dispatch_driver.cc")
    flags = ["-std=c++17", f"-I{sources.cc_directory()}", f"-DUNIT={Path(path).stem}"]
    arguments = [*objects, source, *flags, *build_flags().baseline, "-o", "driver"]
    find_compiler().run(arguments, folder, "a test driver")
    return folder / "driver"


def run_driver(command, inputs, setting=""):
    data = b"".join(np.array(x.shape, np.int64).tobytes() + x.tobytes() for x in inputs)
    environment = {**os.environ, "OVL_TF_ISA": setting}
    result = subprocess.run(command, input=data, env=environment, capture_output=True, check=True)
    name, _, outputs = result.stdout.partition(b"\n")
    return name.decode(), np.frombuffer(outputs, np.float32), result.stderr.decode()


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    (unit,) = (item for item in lstm_files().items() if item[0].startswith("cpu/OvlLstm_"))
    return build_driver(*unit, tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize("setting", ["", "native", "sse2", "avx2", "avx512", "AVX9"])
def test_the_widest_build_that_is_supported_and_allowed_runs(driver, setting, rng):
    concat, c = (rng.normal(size=(3, n)).astype(np.float32) for n in (148, 37))
    name, outputs, warning = run_driver([driver], [concat, c], setting)
    assert name == (setting if setting in SUPPORTED else SUPPORTED[-1])
    assert ("ignoring OVL_TF_ISA='AVX9'" in warning) == (setting == "AVX9")
    i, j, f, o = np.split(concat.astype(np.float64), 4, axis=1)
    new_c = c * expit(f + 1) + expit(i) * np.tanh(j)
    assert_allclose(outputs, np.ravel([new_c, np.tanh(new_c) * expit(o)]), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("field", "bit", "widest"),
    [
        (0, 30, "avx512"),  # RDRAND, which nothing needs
        *((0, bit, "sse2") for bit in (12, 22, 28, 29)),  # FMA, MOVBE, AVX, F16C
        *((1, bit, "sse2") for bit in (3, 5, 8)),  # BMI1, AVX2, BMI2
        *((1, bit, "avx2") for bit in (16, 17, 28, 30, 31)),  # AVX-512 F, DQ, CD, BW, VL
        (2, 5, "sse2"),  # LZCNT
        (3, 2, "sse2"),  # the system does not save the YMM registers
        *((3, bit, "avx2") for bit in (5, 6, 7)),  # nor the masks or the ZMM registers
    ],
)
def test_a_machine_that_lacks_one_feature(driver, field, bit, widest):
    fields = [2**32 - 1 - (2**bit if number == field else 0) for number in range(4)]
    assert run_driver([driver, *map(str, fields)], [])[0] == widest


def test_the_export_does_not_depend_on_the_exporter_s_instruction_set(monkeypatch):
    def recipe():
        files = lstm_files()
        return files, [each.entry for each in cpu_objects(files, "avx512")]

    before = recipe()
    monkeypatch.setenv("OVL_TF_ISA", "sse2")
    assert recipe() == before
    assert "native" not in before[0]["BUILD"]


def test_another_architecture_gets_one_build(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert build_flags().instruction_sets == {"generic": ["-Dovl=ovl_generic"]}
    assert "-march" not in lstm_files()["BUILD"]
