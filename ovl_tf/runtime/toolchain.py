"""Finding and running the C++ compiler."""

import errno
import logging
import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

logger = logging.getLogger("ovl_tf")

_DEFAULT_COMPILERS = ("g++", "c++", "clang++")
_SEARCH_PATH_VARIABLES = (
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "LIBRARY_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
)
# With these, merely loading a library makes the whole process flush denormals to zero.
_FAST_MATH_FLAGS = ("-Ofast", "-ffast-math", "-funsafe-math-optimizations")
_DIAGNOSTIC_LIMIT = 4000


class ToolchainError(RuntimeError):
    """C++ cannot be built here. The message says what to mend."""


@dataclass(frozen=True)
class Compiler:
    """A compiler's absolute path, followed by any arguments that came with it in CXX."""

    command: tuple[str, ...]

    def __str__(self) -> str:
        return shlex.join(self.command)

    def identity(self) -> list[str]:
        """What tells this compiler from another or from its upgrade, without starting it."""
        parts = [Path(self.command[0]).name, *self.command[1:]]
        for word in self.command:
            if program := shutil.which(word):
                status = os.stat(program)
                parts.append(f"{os.path.realpath(program)} {status.st_size} {int(status.st_mtime)}")
        return parts + [os.environ.get(name, "") for name in _SEARCH_PATH_VARIABLES]

    def run(self, arguments: Sequence[str], folder: Path, description: str) -> None:
        """Compiles in `folder`. Raises OSError if its disk is full, else ToolchainError."""
        logger.debug("building %s: %s %s", description, self, shlex.join(arguments))
        result = self._start(arguments, folder)
        if result.returncode == 0:
            return
        for code in (errno.ENOSPC, errno.EDQUOT):
            if os.strerror(code) in result.stdout:
                raise OSError(code, os.strerror(code))
        raise ToolchainError(
            f"{self} could not build {description} (exit status {result.returncode}). "
            f"Set CXX to a working C++17 compiler.\n{result.stdout[:_DIAGNOSTIC_LIMIT]}".rstrip()
        )

    def version(self) -> str:
        """The first line that --version prints."""
        return self._start(["--version"], None).stdout.partition("\n")[0]

    def _start(
        self, arguments: Sequence[str], folder: Path | None
    ) -> subprocess.CompletedProcess[str]:
        environment = {**os.environ, "LC_ALL": "C"}
        if folder is not None:
            environment["TMPDIR"] = str(folder)  # so that a killed build leaves nothing elsewhere
        try:
            return subprocess.run(
                [*self.command, *arguments],
                cwd=folder,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                check=False,
            )
        except OSError as error:
            raise ToolchainError(
                f"{self} could not be started: {error.strerror}. Set CXX to a C++17 compiler."
            ) from None


def find_compiler() -> Compiler:
    """The compiler that CXX names, else the first of g++, c++ and clang++ on PATH."""
    if setting := os.environ.get("CXX", "").strip():
        return _compiler_from_setting(setting)
    for name in _DEFAULT_COMPILERS:
        if program := shutil.which(name):
            return Compiler((os.path.abspath(program),))
    raise ToolchainError(
        "ovl_tf needs a C++17 compiler and found none on PATH. "
        "Install g++ (on Debian or Ubuntu: apt install g++), or set CXX to a compiler."
    )


def _compiler_from_setting(setting: str) -> Compiler:
    program, arguments = _split_command(setting)
    if program is None:
        raise ToolchainError(
            f"CXX is {setting!r}, which names no executable program. "
            "Set CXX to a C++17 compiler, or unset it to use g++."
        )
    for flag in _FAST_MATH_FLAGS:
        if flag in arguments:
            raise ToolchainError(
                f"CXX holds {flag}, which breaks NaN checks and denormal numbers. Remove the flag."
            )
    return Compiler((os.path.abspath(program), *arguments))


def _split_command(setting: str) -> tuple[str | None, list[str]]:
    """The program and its arguments. The program's path may hold spaces, quoted or not."""
    if program := shutil.which(setting):
        return program, []
    try:
        words = shlex.split(setting)
    except ValueError:
        return None, []
    for count in range(1, len(words) + 1):
        if program := shutil.which(" ".join(words[:count])):
            return program, words[count:]
    return None, []
