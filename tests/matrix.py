"""Runs the tests of the compiler and the standard operators with kernels built in other ways.

Each configuration starts from an empty cache. Tests that need TensorFlow are skipped, and listed.
A configuration that this machine cannot run is reported, and fails only if it was named.
"""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from ovl_tf.runtime import cpu

TESTS = Path(__file__).resolve().parent
PATHS = (
    *("frontend", "dispatch", "transforms", "lowering", "targets/cpu"),
    *("stdops", "stdops/compiled_alone.py"),
)
# Few enough for CI. Each reaches memory in a way of its own, with a last vector that is part full.
SHORT = (
    *(
        f"frontend/test_programs.py::test_result[cpp-{name}]"
        for name in (
            "transpose_and_reverse",
            "gather",
            "guarded_elif",
            "histogram",
            "softmax",
            "early_exits",
            "insertion_sort",
        )
    ),
    "targets/cpu/test_schedules.py::test_transposes_are_tiled[shape0-False]",
    "targets/cpu/test_schedules.py::test_the_middle_of_a_row_skips_the_tests_for_its_edges",
    "targets/cpu/test_schedules.py::test_a_row_that_is_read_again_and_again_is_packed",
    "targets/cpu/test_schedules.py::test_neighbours_that_share_a_quotient_are_stored_together"
    "[2-float32]",
    "transforms/autodiff/test_derived.py::test_compiled[gated_scan]",
    "transforms/test_contractions.py::test_dot_at_sizes_that_leave_every_kind_of_remainder[b]",
)
STAND_IN = """
import pytest

__tracebackhide__ = True  # so that the summary names the importer
pytest.skip("it needs TensorFlow", allow_module_level=True)
"""


class Unavailable(Exception):
    """This machine cannot run a configuration."""


def require(program):
    if not shutil.which(program):
        raise Unavailable(f"{program} is not installed")


def instruction_set(name):
    missing = cpu.INSTRUCTION_SETS[name].features - cpu.this_cpu().features
    if missing:
        raise Unavailable(f"this CPU lacks {', '.join(sorted(missing))}")
    return {"OVL_TF_ISA": name}


def clang():
    require("clang++")
    return {"CXX": "clang++"}


def gcc_library(name):
    command = ["g++", f"-print-file-name={name}"]
    path = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    if not os.path.isabs(path):
        raise Unavailable(f"g++ has no {name}")
    return path


def sanitizers():
    """Every report aborts its process, and so fails the test that was running."""
    require("g++")
    gcc_library("libubsan.so")
    flags = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all -g1"
    # The same checks, as calls. Inline, they take a long kernel over ten minutes to compile.
    flags += " --param=asan-instrumentation-with-call-threshold=0"
    flags += " --param=use-after-scope-direct-emission-threshold=0"
    return {
        "CXX": f"env -u LD_PRELOAD g++ {flags}",
        # AddressSanitizer must load first, and must find C++'s `throw` as it does.
        "LD_PRELOAD": f"{gcc_library('libasan.so')}:{gcc_library('libstdc++.so')}",
        # Python frees little at exit, and some tests ask for more memory than there is.
        "ASAN_OPTIONS": "abort_on_error=1:detect_leaks=0:allocator_may_return_null=1",
        "UBSAN_OPTIONS": "abort_on_error=1:print_stacktrace=1",
    }


CONFIGURATIONS = {
    **{name: functools.partial(instruction_set, name) for name in cpu.INSTRUCTION_SETS},
    "clang": clang,
    "sanitizers": sanitizers,
}


def passes(settings, options):
    with tempfile.TemporaryDirectory() as folder:
        for module in () if options.tensorflow else ("tensorflow", "keras"):
            Path(folder, f"{module}.py").write_text(STAND_IN)
        search_path = filter(None, [folder, os.environ.get("PYTHONPATH")])
        variables = {
            **os.environ,
            **settings,
            "OVL_TF_CACHE": f"{folder}/cache",
            "PYTHONPATH": os.pathsep.join(search_path),
        }
        # Capturing the file descriptors would lose the report of a process that aborts.
        flags = ["-q", "-rfEs", "--capture=sys", f"--numprocesses={options.workers}"]
        paths = options.tests or [TESTS / path for path in (SHORT if options.short else PATHS)]
        command = [sys.executable, "-m", "pytest", *flags, *paths]
        return subprocess.run(command, env=variables, check=False).returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CONFIGURATIONS))
    parser.add_argument("--tests", nargs="+", metavar="PATH", help="run only these")
    parser.add_argument("--short", action="store_true", help="run only the few that CI does")
    parser.add_argument("--tensorflow", action="store_true", help="skip no test for needing it")
    parser.add_argument("--workers", default="auto", help="the number of pytest processes")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CONFIGURATIONS):
        known = ", ".join(CONFIGURATIONS)
        parser.error(f"no configuration is called {unknown.pop()}; there are {known}")
    outcomes, has_failed = {}, False
    for name in options.names or CONFIGURATIONS:
        try:
            settings = CONFIGURATIONS[name]()
        except Unavailable as reason:
            outcomes[name] = f"NOT RUN: {reason}"
            has_failed |= bool(options.names)
            continue
        print(f"\n{name}", flush=True)
        has_passed = passes(settings, options)
        outcomes[name] = "passed" if has_passed else "FAILED"
        has_failed |= not has_passed
    print("", *(f"{name:<12}{outcome}" for name, outcome in outcomes.items()), sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
