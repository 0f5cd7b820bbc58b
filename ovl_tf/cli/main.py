"""Parsing the command line and running its commands."""

import argparse
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ovl_tf
from ovl_tf._version import version
from ovl_tf.cli.doctor import doctor
from ovl_tf.cli.optional import tensorflow_host
from ovl_tf.errors import OperatorError
from ovl_tf.runtime import cache, runner, toolchain


def build(xla: bool) -> int:
    """Build the one-time libraries now, instead of at first use."""
    toolchain.find_compiler()  # fail before the slow import of TensorFlow
    with ThreadPoolExecutor() as executor:
        builds = {"NumPy runner": executor.submit(runner.build_runner)}
        if host := tensorflow_host():
            builds["TensorFlow host"] = executor.submit(host.build_host)
            if xla:
                builds["XLA support"] = executor.submit(host.build_xla)
        for name, path in builds.items():
            print(f"{name}: {path.result()}")
    if host is None:
        print("TensorFlow host: skipped, since TensorFlow is not installed")
    return 0


def export(model: str, output: str) -> int:
    """Write a SavedModel's ops as standalone sources, and build them into one library."""
    if tensorflow_host() is None:
        raise toolchain.ToolchainError("Exporting needs TensorFlow, which is not installed.")
    print(ovl_tf.export(model, output))
    return 0


def clear_cache() -> int:
    """Remove everything that ovl_tf has built."""
    folder = cache.cache_directory()
    if problem := cache.distrust(folder):
        raise OSError(f"The cache folder {folder} {problem}, so it was left alone.")
    cache.clear_op_cache()
    print(f"Cleared {folder}")
    return 0


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviations, since a later flag could make one ambiguous."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="python -m ovl_tf", description="Check and prepare ovl_tf, and export a model's ops."
    )
    parser.add_argument("--version", action="version", version=f"ovl_tf {version}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(name: str, command: Callable[..., int]) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
        return subparser

    add("doctor", doctor)
    add("build", build).add_argument(
        "--xla", action="store_true", help="also build what jit_compile=True needs"
    )
    exporting = add("export", export)
    exporting.add_argument("model", metavar="MODEL", help="the folder of a SavedModel")
    exporting.add_argument(
        "-o", "--output", metavar="DIR", required=True, help="the folder to write to"
    )
    add("clear-cache", clear_cache)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        status: int = command(**options)
    except (OperatorError, toolchain.ToolchainError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status
