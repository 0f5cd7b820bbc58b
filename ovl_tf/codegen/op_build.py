"""Prints the Bazel BUILD file of exported ops."""

from __future__ import annotations

from collections.abc import Sequence

# The labels are those of TensorFlow's custom-op template.
_BUILD = """\
# TensorFlow ops exported by ovl_tf.

package(default_visibility = ["//visibility:public"])

exports_files(["{wrapper}"])

# To link the ops into a program.
cc_library(
    name = "ops",
    srcs = ["{source}"] + glob(["{headers}/**"]),
    copts = [
{compile_flags}
    ],
    includes = ["{headers}"],
    linkopts = [
{link_flags}
    ],
    deps = ["@local_config_tf//:tf_header_lib"],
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


def emit_op_build(
    source: str, wrapper: str, library: str, headers: str, flags: Sequence[str]
) -> str:
    """`headers` is the name of a folder, and the names before it are those of files."""
    return _BUILD.format(
        wrapper=wrapper,
        source=source,
        headers=headers,
        library=library,
        compile_flags=_listed([flag for flag in flags if not flag.startswith("-l")]),
        link_flags=_listed([flag for flag in flags if flag.startswith("-l")]),
    )


def _listed(flags: Sequence[str]) -> str:
    return "\n".join(f'        "{flag}",' for flag in flags)
