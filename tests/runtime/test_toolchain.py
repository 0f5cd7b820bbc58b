import ctypes
import os
import shlex
import shutil

import pytest
from support.processes import compiler_wrapper

from ovl_tf.runtime import build, cpu, sources, toolchain
from ovl_tf.runtime.toolchain import ToolchainError


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OVL_TF_CACHE", str(tmp_path / "a cache"))
    monkeypatch.delenv("OVL_TF_ISA", raising=False)


def value_of(expression, prelude=""):
    export = 'extern "C" __attribute__((visibility("default")))'
    source = f"{prelude}\n{export} int value() {{ return {expression}; }}\n"
    return ctypes.CDLL(str(build.build_unit(source, "a test unit"))).value()


def test_no_compiler_gives_one_line_with_the_mend(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolchainError, match=r"^[^\n]*Install g\+\+[^\n]*CXX[^\n]*$"):
        value_of("1")


@pytest.mark.parametrize("setting", ["/no/such/g++", "no-such-g++ -O1", "'g++", "/", "$(true)"])
def test_cxx_pointing_nowhere(setting, monkeypatch):
    monkeypatch.setenv("CXX", setting)
    with pytest.raises(ToolchainError, match="names no executable program") as caught:
        value_of("1")
    assert repr(setting) in str(caught.value)


@pytest.mark.parametrize(
    ("program", "message"),
    [("false", "could not build a test unit"), ("true", "wrote no library for a test unit")],
)
def test_cxx_that_is_no_compiler(program, message, monkeypatch):
    monkeypatch.setenv("CXX", program)
    with pytest.raises(ToolchainError, match=message):
        value_of("1")


def test_cxx_that_cannot_start(tmp_path, monkeypatch):
    (tmp_path / "cxx").write_bytes(b"\0\0\0\0")
    (tmp_path / "cxx").chmod(0o755)
    monkeypatch.setenv("CXX", str(tmp_path / "cxx"))
    with pytest.raises(ToolchainError, match="could not be started"):
        value_of("1")


@pytest.mark.parametrize("quote", [str, shlex.quote])
def test_cxx_with_spaces_and_arguments(quote, tmp_path, monkeypatch):
    compiler = compiler_wrapper(tmp_path / "my tools" / "c ++")
    monkeypatch.setenv("CXX", quote(str(compiler)))
    assert value_of("7") == 7
    for number in (8, 9):
        monkeypatch.setenv("CXX", f"{quote(str(compiler))} -DNUMBER={number}")
        assert value_of("NUMBER") == number


def test_cxx_with_a_launcher(monkeypatch):
    monkeypatch.setenv("CXX", f"env {toolchain.find_compiler()}")
    assert value_of("7") == 7


def test_relative_cxx(tmp_path, monkeypatch):
    compiler_wrapper(tmp_path / "cxx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CXX", "./cxx")
    assert value_of("7") == 7


def test_clang_is_the_last_default(tmp_path, monkeypatch):
    compiler_wrapper(tmp_path / "clang++")
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert toolchain.find_compiler().command == (str(tmp_path / "clang++"),)
    shutil.copy(tmp_path / "clang++", tmp_path / "g++")
    assert toolchain.find_compiler().command == (str(tmp_path / "g++"),)


def test_fast_math_is_refused(monkeypatch):
    monkeypatch.setenv("CXX", f"{toolchain.find_compiler()} -Ofast")
    with pytest.raises(ToolchainError, match="-Ofast"):
        value_of("1")


def test_an_upgraded_compiler_rebuilds(tmp_path, monkeypatch):
    compiler = compiler_wrapper(tmp_path / "cxx")
    monkeypatch.setenv("CXX", str(compiler))
    before = build.unit_artefact("", "").entry
    os.utime(compiler, (1, 1))
    assert build.unit_artefact("", "").entry != before


def test_only_reachable_headers_are_keyed(tmp_path, monkeypatch):
    headers = tmp_path / "c c" / "ovl"
    headers.mkdir(parents=True)
    monkeypatch.setattr(sources, "cc_directory", lambda: headers.parent)
    (headers / "outer.h").write_text('#pragma once\n#include "inner.h"\n')
    for number in (1, 2):
        (headers / "inner.h").write_text(f'#include "ovl/outer.h"\n#define NUMBER {number}\n')
        assert value_of("NUMBER", "#include <ovl/outer.h>") == number
    assert list(sources.included_files('#include "ovl/outer.h"')) == ["ovl/inner.h", "ovl/outer.h"]
    assert sources.included_files("#include <stdint.h>") == {}


def test_two_cpu_types_get_separate_entries(monkeypatch):
    here = cpu.this_cpu()
    entries = set()
    for other in (here, cpu.Cpu("other", here.features), cpu.Cpu(here.model, frozenset({"sse2"}))):
        monkeypatch.setattr(cpu, "this_cpu", lambda other=other: other)
        entries.add(build.unit_artefact("", "").entry)
    assert len(entries) == 3


@pytest.mark.parametrize("name", ["native", *(s.name for s in cpu.supported_instruction_sets())])
def test_instruction_sets(name, monkeypatch):
    monkeypatch.setenv("OVL_TF_ISA", name)
    prelude = """
        #if defined(__AVX512F__)
        #define BITS 512
        #elif defined(__AVX2__)
        #define BITS 256
        #else
        #define BITS 128
        #endif"""
    assert value_of("BITS", prelude) == cpu.instruction_set().vector_bits


def test_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("OVL_TF_ISA", "mmx")
    with pytest.raises(ToolchainError, match=r"'mmx'.*native, sse2, avx2, avx512"):
        value_of("1")


def test_instruction_set_that_the_cpu_lacks(monkeypatch):
    monkeypatch.setattr(cpu, "this_cpu", lambda: cpu.Cpu("old", frozenset({"sse2"})))
    monkeypatch.setenv("OVL_TF_ISA", "avx2")
    with pytest.raises(ToolchainError, match=r"lacks avx2.*one of native, sse2\.$"):
        value_of("1")
