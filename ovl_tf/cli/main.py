"""Parsing the command line and running its commands."""

import argparse
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ovl_tf._version import version
from ovl_tf.cli.doctor import doctor
from ovl_tf.cli.optional import tensorflow_host
from ovl_tf.runtime import cache, runner, toolchain


def build() -> int:
    """Build the one-time libraries now, instead of at first use."""
    toolchain.find_compiler()  # fail before the slow import of TensorFlow
    with ThreadPoolExecutor(max_workers=1) as executor:
        runner_path = executor.submit(runner.build_runner)
        host = tensorflow_host()
        host_path = host.build_host() if host else "skipped, since TensorFlow is not installed"
        print(f"NumPy runner: {runner_path.result()}")
        print(f"TensorFlow host: {host_path}")
    return 0


def clear_cache() -> int:
    """Remove everything that ovl_tf has built."""
    folder = cache.cache_directory()
    if problem := cache.distrust(folder):
        raise OSError(f"The cache folder {folder} {problem}, so it was left alone.")
    cache.clear_op_cache()
    print(f"Cleared {folder}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m ovl_tf", description="Check and prepare this installation of ovl_tf."
    )
    parser.add_argument("--version", action="version", version=f"ovl_tf {version}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, command in {"doctor": doctor, "build": build, "clear-cache": clear_cache}.items():
        subparser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
        subparser.set_defaults(command=command)
    try:
        status: int = parser.parse_args(arguments).command()
    except (toolchain.ToolchainError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return status
