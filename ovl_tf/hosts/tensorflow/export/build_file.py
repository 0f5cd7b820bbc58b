"""Prints the Bazel BUILD file of exported ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ovl_tf.hosts.tensorflow.export.units import CPU_FOLDER, GPU_FOLDER

SOURCE = "ovl_ops.cc"
WRAPPER = "ovl_ops.py"
LIBRARY = "libovl_ops.so"  # Python would import an ovl_ops.so in place of the wrapper
HEADERS = "include"

# The labels of TensorFlow are those of its custom-op template.
_BUILD = """\
# TensorFlow ops exported by ovl_tf.

package(default_visibility = ["//visibility:public"])

exports_files(["{wrapper}"])

# In the workspace of TensorFlow Serving, use "@org_tensorflow//tensorflow/core:framework".
TENSORFLOW_HEADERS = ["@local_config_tf//:tf_header_lib"]

COPTS = [
    "-std=c++17",
    "-fvisibility=hidden",
    "-w",
]

KERNEL_COPTS = COPTS + [
{kernel_flags}
] + select({{
    ":gcc": {gcc_flags},
    "//conditions:default": [],
}})

# The CPU kernels are built for each of these, and one is chosen when the library is loaded.
INSTRUCTION_SETS = {{
{instruction_sets}
}}

BASELINE = {baseline}

config_setting(
    name = "gcc",
    flag_values = {{"@bazel_tools//tools/cpp:compiler": "gcc"}},
)

cc_library(
    name = "headers",
    includes = ["{headers}"],
    textual_hdrs = glob(["{headers}/**"]),
)

[
    cc_library(
        name = "cpu_" + name,
        srcs = glob(["{cpu}/*.cc"]),
        copts = KERNEL_COPTS + flags,
        linkstatic = True,
        deps = [":headers"],
    )
    for name, flags in INSTRUCTION_SETS.items()
]

cc_library(
    name = "gpu_launchers",
    srcs = glob(["{gpu}/*.cc"]),
    copts = KERNEL_COPTS + BASELINE,
    linkstatic = True,
    deps = [":headers"],
)

# To link the ops into a program.
cc_library(
    name = "ops",
    srcs = ["{source}"],
    copts = COPTS + BASELINE + ["-DNDEBUG"],
    linkopts = {link_flags},
    linkstatic = True,
    deps = [":cpu_" + name for name in INSTRUCTION_SETS] + [
        ":gpu_launchers",
        ":headers",
    ] + TENSORFLOW_HEADERS,
    alwayslink = True,
)

# For tf.load_op_library.
cc_binary(
    name = "{library}",
    linkshared = True,
    deps = [
        ":ops",
        "@local_config_tf//:libtensorflow_framework",
    ],
)
"""


class BuildFlags(NamedTuple):
    kernels: Sequence[str]
    gcc: Sequence[str]  # further ones for kernels, which other compilers refuse
    instruction_sets: Mapping[str, Sequence[str]]
    baseline: Sequence[str]  # for all that runs on every machine
    link: Sequence[str]


def emit_op_build(flags: BuildFlags) -> str:
    return _BUILD.format(
        wrapper=WRAPPER,
        source=SOURCE,
        headers=HEADERS,
        library=LIBRARY,
        cpu=CPU_FOLDER,
        gpu=GPU_FOLDER,
        kernel_flags="\n".join(f'    "{flag}",' for flag in flags.kernels),
        gcc_flags=_listed(flags.gcc),
        instruction_sets="\n".join(
            f'    "{name}": {_listed(each)},' for name, each in flags.instruction_sets.items()
        ),
        baseline=_listed(flags.baseline),
        link_flags=_listed(flags.link),
    )


def _listed(flags: Sequence[str]) -> str:
    return "[" + ", ".join(f'"{flag}"' for flag in flags) + "]"
