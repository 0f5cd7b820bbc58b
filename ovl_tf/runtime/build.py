"""C++ source to cached shared libraries."""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from ovl_tf.runtime import cache, cpu, sources
from ovl_tf.runtime.toolchain import Compiler, ToolchainError, find_compiler

_KERNEL_HEADER = "ovl/kernel.h"
_KERNEL_INCLUDE = f'#include "{_KERNEL_HEADER}"\n'
_LIBRARY_FLAGS = ("-std=c++17", "-fvisibility=hidden", "-fPIC", "-shared", "-pipe")
_UNIT_FLAGS = (
    "-O2",
    "-mtune=generic",  # GCC's tuning for some AMD processors splits every wide store in two
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-strict-aliasing",
    "-lm",
)
# Interleaves independent chains, which in math functions are longer than a processor looks ahead.
_GCC_FLAGS = ("-fschedule-insns", "-fsched-pressure")


def build_unit(source: str, description: str) -> Path:
    """The cached library for one emitted unit. `description` completes "building ..."."""
    return cache.find_or_build(unit_artefact(source, description))


def unit_artefact(source: str, description: str) -> cache.Artefact:
    library = shared_library("unit", source, description, unit_flags())
    if not source.startswith(_KERNEL_INCLUDE):
        return library

    def make(path: Path) -> None:
        # GCC looks beside the source first, and ignores a precompiled header that does not fit.
        link = path.parent / f"{_KERNEL_HEADER}.gch"
        link.parent.mkdir()
        with contextlib.suppress(ToolchainError):
            link.symlink_to(cache.find_or_build(_precompiled_header()))
        library.make(path)
        shutil.rmtree(link.parent)

    return dataclasses.replace(library, make=make)


def _precompiled_header() -> cache.Artefact:
    """Parsing the headers is nearly half of a small unit's build."""
    compiler, description = find_compiler(), "the kernels' headers"
    flags = [flag for flag in (*_LIBRARY_FLAGS, *unit_flags()) if flag not in ("-shared", "-lm")]

    def make(path: Path) -> None:
        folder = sources.cc_directory()
        header = ["-x", "c++-header", str(folder / _KERNEL_HEADER)]
        compiler.run([*header, f"-I{folder}", *flags, "-o", path.name], path.parent, description)
        if not path.is_file():
            raise ToolchainError(f"{compiler} cannot precompile headers.")

    key = _key(compiler, _KERNEL_INCLUDE, [*flags, str(sources.cc_directory())])
    return cache.Artefact("header", "kernel.h.gch", key, description, make)


def unit_flags() -> list[str]:
    """What any file that holds emitted kernels is compiled with."""
    is_clang = any("clang" in part for part in find_compiler().identity())
    return [cpu.instruction_set().flag, *_UNIT_FLAGS, *(() if is_clang else _GCC_FLAGS)]


def shared_library(
    kind: str,
    source: str,
    description: str,
    flags: Sequence[str],
    *,
    header_folders: Sequence[str] = (),
    versions: Sequence[str] = (),
    loaded_libraries: Sequence[str] = (),
) -> cache.Artefact:
    """The recipe for a library of one translation unit, which may include files from cc/.

    `versions` identifies what is in `header_folders`, so that environments with the same packages
    share an entry. `loaded_libraries` are the sonames of libraries that this one calls and that
    the process will have loaded before it.
    """
    compiler = find_compiler()
    flags = [*_LIBRARY_FLAGS, *flags]

    def make(library: Path) -> None:
        source_file = library.with_suffix(".cc")
        source_file.write_text(source, encoding="utf-8")
        stubs = _link_stubs(compiler, loaded_libraries, library.parent, description)
        includes = [f"-I{folder}" for folder in (sources.cc_directory(), *header_folders)]
        arguments = [source_file.name, *includes, *flags]
        if stubs:
            arguments += ["-Wl,--no-as-needed", *(stub.name for stub in stubs)]
        compiler.run([*arguments, "-o", library.name], library.parent, description)
        for stub in stubs:
            stub.unlink()
        if not library.is_file():
            raise ToolchainError(
                f"{compiler} wrote no library for {description}. Set CXX to a C++17 compiler."
            )

    key = _key(compiler, source, [*flags, *versions, *loaded_libraries])
    return cache.Artefact(kind, f"{kind}.so", key, description, make)


def _key(compiler: Compiler, source: str, settings: Sequence[str]) -> list[str]:
    return [
        source,
        *(part for file in sources.included_files(source).items() for part in file),
        *settings,
        *compiler.identity(),
        *cpu.this_cpu().identity(),
        _libc_version(),
    ]


def _link_stubs(
    compiler: Compiler, sonames: Sequence[str], folder: Path, description: str
) -> list[Path]:
    """Empty libraries with these sonames. Linking against TensorFlow's own takes half a minute."""
    for soname in sonames:
        arguments = ["-shared", "-x", "c++", os.devnull, f"-Wl,-soname,{soname}", "-o", soname]
        compiler.run(arguments, folder, description)
    return [folder / soname for soname in sonames]


def _libc_version() -> str:
    try:
        return os.confstr("CS_GNU_LIBC_VERSION") or "unknown"
    except (OSError, ValueError):
        return "unknown"
