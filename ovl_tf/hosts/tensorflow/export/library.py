"""Builds an export's sources into a library for any machine of this architecture."""

from __future__ import annotations

import platform
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import tensorflow as tf

from ovl_tf.hosts.tensorflow import libraries
from ovl_tf.hosts.tensorflow.export.build_file import SOURCE, BuildFlags
from ovl_tf.hosts.tensorflow.export.units import CPU_FOLDER, GPU_FOLDER
from ovl_tf.runtime import build, cache, cpu, sources


def build_flags() -> BuildFlags:
    """cc/ovl/dispatch.h declares the namespaces that these make."""
    targets: dict[str, list[str]] = {"generic": []}
    if platform.machine() == "x86_64":
        targets = {name: [each.flag] for name, each in cpu.INSTRUCTION_SETS.items()}
    return BuildFlags(
        kernels=[flag for flag in build.KERNEL_FLAGS if not flag.startswith("-l")],
        gcc=build.GCC_FLAGS,
        instruction_sets={name: [*flags, f"-Dovl=ovl_{name}"] for name, flags in targets.items()},
        baseline=next(iter(targets.values())),
        link=["-ldl", "-lm", "-pthread"],
    )


def cpu_objects(files: Mapping[str, str], instruction_set: str) -> list[cache.Artefact]:
    target = build_flags().instruction_sets[instruction_set]
    return [
        build.unit_object(source, f"{name} for {instruction_set}", target)
        for name, source in _units(files, CPU_FOLDER).items()
    ]


def build_library(files: Mapping[str, str]) -> Path:
    """The cached library of these files, which are given by their paths in an export."""
    flags = build_flags()
    # TensorFlow's macros and statuses record the file that they are in.
    folders = sources.cc_directory(), tf.sysconfig.get_include()
    own = [*flags.baseline, build.OBJECT_FLAG, *(f"-ffile-prefix-map={path}/=" for path in folders)]
    objects = [
        # The slowest by far, so it starts first.
        libraries.tensorflow_library("object", files[SOURCE], "the exported ops", own),
        *(each for name in flags.instruction_sets for each in cpu_objects(files, name)),
        *(
            build.unit_object(source, f"{name} for GPUs", flags.baseline)
            for name, source in _units(files, GPU_FOLDER).items()
        ),
    ]
    sonames = libraries.tensorflow_sonames()
    return cache.find_or_build(
        build.linked_library("export", objects, "the exported library", flags.link, sonames)
    )


def _units(files: Mapping[str, str], folder: str) -> dict[str, str]:
    paths = ((PurePosixPath(name), text) for name, text in files.items())
    return {path.stem: text for path, text in paths if path.parts[0] == folder}
