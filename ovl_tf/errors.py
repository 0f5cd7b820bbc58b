"""The errors that ovl_tf raises. Each is also the built-in that a caller would expect to catch."""

from __future__ import annotations

import linecache
import os
import re
from typing import NamedTuple


class Location(NamedTuple):
    """A line of the user's source."""

    file: str
    line: int

    def __str__(self) -> str:
        # No folder: this form is stored in graphs, which leave the machine.
        return f"{os.path.basename(self.file)}:{self.line}"

    def excerpt(self) -> str:
        """The place as a traceback would show it."""
        text = linecache.getline(self.file, self.line).strip()
        heading = f'  File "{self.file}", line {self.line}'
        return f"{heading}\n    {text}" if text else heading


NOWHERE = Location("<generated>", 0)


class OperatorError(Exception):
    """The base of every error about an operator's definition, arguments or run.

    Each is also a built-in error, such as TypeError, so you can catch it by either name.

    >>> try:
    ...     ovl.stdops.reshape([1, 2, 3], shape=(2, 2))
    ... except ovl.OperatorError as error:
    ...     print(isinstance(error, ValueError))
    True
    """

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message if location is None else f"{message}\n{location.excerpt()}")
        self.location = location


class OperatorSyntaxError(OperatorError, SyntaxError):
    """The Python cannot be carried into a kernel."""


class OperatorTypeError(OperatorError, TypeError):
    """A dtype, a number of arguments or a kind of tensor is wrong."""


class OperatorValueError(OperatorError, ValueError):
    """A shape or a constant is wrong, or a `check` failed."""


class OperatorIndexError(OperatorError, IndexError):
    """An index is out of range or has the wrong number of components."""


class OperatorZeroDivisionError(OperatorError, ZeroDivisionError):
    """An integer was divided by zero."""


class UnknownDimensionError(OperatorTypeError, ValueError):
    """Python needed the value of a dimension that is only known at launch."""


class ConflictingStoreError(OperatorError, RuntimeError):
    """Two workers stored different values in one element."""


class GradientError(OperatorError, RuntimeError):
    """A gradient was asked for that cannot be given."""


class StoredOperatorError(OperatorValueError):
    """An operator cannot be stored in a saved model, or the one that is stored cannot be used."""


_QUOTED_FOLDER = re.compile(r"""(?<=["'])(?:/|[A-Za-z]:\\)[^"'\n]*[/\\]""")
_FOLDER = re.compile(r"(?<![\w.)\]])/(?:[^\s/]+/)+")


def without_folders(text: str) -> str:
    """The text with each absolute path cut to its file's name."""
    return _FOLDER.sub("", _QUOTED_FOLDER.sub("", text))
