import os
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.processes import finish, run_python, start_python
from support.units import probe
from support.units.probe import Action, command, values

from ovl_tf.runtime import build, cache, runner
from ovl_tf.runtime.toolchain import ToolchainError

PRELUDE = """
import os, sys, threading, time
from support.units import probe
from ovl_tf.runtime import runner
unit = runner.Unit(probe.library())
def threads_seen():
    return unit.run([probe.values(), probe.command(probe.Action.SLEEP, 20_000)])[2][1]
"""


@pytest.fixture(scope="module")
def unit():
    return runner.Unit(probe.library())


def test_scalars_of_every_dtype():
    library, inputs = probe.every_dtype()
    for output, given in zip(runner.Unit(library).run(inputs), inputs, strict=True):
        assert_array_equal(output, given, strict=True)


@pytest.mark.parametrize("rows", [0, 1, 5, 400_000])
def test_outputs(unit, rows):
    doubled, flat, _ = unit.run([values(rows), command()])
    assert_array_equal(doubled, 2 * values(rows), strict=True)
    assert_array_equal(flat, values(rows).ravel(), strict=True)


@pytest.mark.parametrize(
    ("first", "error", "message"),
    [
        ([[1.0, 2.0, 3.0]], TypeError, "input 0 must be a NumPy array, not list"),
        (values().astype(np.float64), TypeError, "dtype float64, but .* float32"),
        (values().astype(">f4"), TypeError, "dtype >f4"),
        (values().ravel(), ValueError, r"shape \(15,\), but .* \(None, 3\)"),
        (values().reshape(3, 5), ValueError, r"shape \(3, 5\)"),
        (values()[::2], ValueError, "C-contiguous"),
        (np.zeros(13, np.uint8)[1:].view(np.float32).reshape(1, 3), ValueError, "aligned"),
        (np.empty((2**48 + 1, 0), np.float32), ValueError, "no dimension may exceed"),
    ],
)
def test_bad_inputs(unit, first, error, message):
    with pytest.raises(error, match=message):
        unit.run([first, command()])


def test_wrong_number_of_inputs(unit):
    with pytest.raises(TypeError, match=r"takes 2 input\(s\), not 1"):
        unit.run([values()])


def test_a_failure_carries_its_site_and_the_next_call_works(unit):
    with pytest.raises(runner.UnitFailure) as caught:
        unit.run([values(), command(Action.FAIL_AT_SITE, 4, 2**40)])
    assert (caught.value.site, caught.value.first, caught.value.second) == (4, 2**40, -(2**40))
    assert_array_equal(unit.run([values(), command()])[0], 2 * values())


@pytest.mark.parametrize(
    ("order", "error", "message"),
    [
        (command(Action.RESIZE_OUTPUT, 2**58, 1), MemoryError, str(2**60)),
        (command(Action.REQUEST_SCRATCH, 2**63 - 1), MemoryError, str(2**63 - 1)),
        (command(Action.RESIZE_OUTPUT, 2**40, 2**40), OverflowError, "64 bits"),
        (command(Action.RESIZE_OUTPUT, 0, 2**62), OverflowError, "64 bits"),
        (command(Action.FAIL_AT_SITE, -2), OverflowError, "64 bits"),
    ],
)
def test_impossible_sizes(unit, order, error, message):
    with pytest.raises(error, match=message):
        unit.run([values(), order])


def test_time(unit, monkeypatch):
    monkeypatch.setenv("OVL_TF_THREADS", "1")
    start = time.perf_counter()
    outputs, milliseconds = unit.time([values(), command(Action.SLEEP, 1000)], 3)
    assert milliseconds.shape == (3,)
    assert milliseconds.min() >= 8
    assert milliseconds.sum() <= 1000 * (time.perf_counter() - start)
    assert_array_equal(outputs[1], values().ravel())
    with pytest.raises(ValueError, match="at least 1, not 0"):
        unit.time([values(), command()], 0)


@pytest.mark.parametrize("threads", [4, 2, 1])
def test_thread_count(unit, threads, monkeypatch):
    monkeypatch.setenv("OVL_TF_THREADS", str(threads))
    assert unit.run([values(), command(Action.SLEEP, 50_000)])[2].tolist() == [threads, threads]


def test_threads_follow_affinity(unit, monkeypatch):
    monkeypatch.delenv("OVL_TF_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {1, 5, 7})
    assert unit.run([values(), command()])[2][0] == 3


@pytest.mark.parametrize("setting", ["0", "-1", "many", "2.5", "99999999999"])
def test_bad_thread_count(unit, setting, monkeypatch):
    monkeypatch.setenv("OVL_TF_THREADS", setting)
    with pytest.raises(ValueError, match="OVL_TF_THREADS"):
        unit.run([values(), command()])


def test_concurrent_callers(unit, monkeypatch):
    monkeypatch.setenv("OVL_TF_THREADS", "3")

    def check(rows):
        return np.array_equal(unit.run([values(rows), command()])[0], 2 * values(rows))

    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(check, range(1500)))


def test_the_gil_is_released(unit, monkeypatch):
    monkeypatch.setenv("OVL_TF_THREADS", "1")
    turns = 0
    with ThreadPoolExecutor(1) as executor:
        running = executor.submit(unit.run, [values(), command(Action.SLEEP, 50_000)])
        while not running.done():
            time.sleep(0.001)
            turns += 1
    assert turns > 20


def test_a_forked_child_gets_threads_of_its_own(unit):
    code = """
assert threads_seen() > 1
if os.fork() == 0:
    sys.exit(0 if threads_seen() > 1 else 1)
print(os.wait()[1], "tensorflow" in sys.modules)
"""
    stdout = run_python(PRELUDE + code, OVL_TF_THREADS="3")
    assert stdout == "0 False\n"


def test_exit_while_daemon_threads_run_kernels(unit):
    code = """
def forever():
    while True:
        unit.run([probe.values(), probe.command(probe.Action.SLEEP, 100)])
for _ in range(4):
    threading.Thread(target=forever, daemon=True).start()
time.sleep(0.1)
"""
    assert finish(start_python(PRELUDE + code, OVL_TF_THREADS="3")) == ("", "")


def test_denormals_survive_on_every_thread(unit, monkeypatch):
    monkeypatch.setenv("OVL_TF_THREADS", "4")
    smallest = np.ones((8, 3), np.int32).view(np.float32)
    doubled = unit.run([smallest, command(Action.SLEEP, 5000)])[0]
    assert_array_equal(doubled.view(np.int32), 2)
    assert_array_equal((smallest + smallest).view(np.int32), 2)


def test_a_loaded_unit_outlives_the_cache(unit, tmp_path, monkeypatch):
    monkeypatch.setenv("OVL_TF_CACHE", str(tmp_path))
    library = probe.library()
    loaded = runner.Unit(library)
    cache.clear_op_cache()
    assert not library.exists()
    assert_array_equal(loaded.run([values(), command()])[0], 2 * values())


def test_a_unit_cleared_before_it_is_loaded_is_rebuilt(unit, tmp_path, monkeypatch):
    monkeypatch.setenv("OVL_TF_CACHE", str(tmp_path))
    library = probe.library()
    cache.clear_op_cache()
    assert_array_equal(runner.Unit(library).run([values(), command()])[0], 2 * values())


def test_libraries_that_are_not_units(unit, tmp_path):
    with pytest.raises(OSError, match=r"could not load.*missing\.so"):
        runner.Unit(tmp_path / "missing.so")
    for source in ("", probe.SOURCE.replace("{kOvlAbiVersion,", "{kOvlAbiVersion + 1,")):
        with pytest.raises(OSError, match="not an operator's library for this version"):
            runner.Unit(build.build_unit(source, "something else"))


def test_missing_python_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("OVL_TF_CACHE", str(tmp_path))
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(ToolchainError, match=r"Python\.h is missing.*apt install"):
        runner.build_runner()


def test_two_pythons_get_separate_entries(monkeypatch):
    here = runner.runner_artefact().entry
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: "cpython-399")
    assert runner.runner_artefact().entry != here
