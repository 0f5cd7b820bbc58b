"""Adds files to a user's folder: all of them or none, and never in place of another."""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def adding_files(directory: Path) -> Iterator[Callable[[str, bytes], None]]:
    """Gives `add(relative_path, contents)`. If the block fails, what it added is removed."""
    with contextlib.ExitStack() as undo:

        def make_folder(folder: Path) -> None:
            if folder.is_dir():
                return
            if folder.exists():
                raise NotADirectoryError(errno.ENOTDIR, f"{folder} is not a folder")
            make_folder(folder.parent)
            folder.mkdir(exist_ok=True)
            undo.callback(_quietly, folder.rmdir)

        def add(name: str, contents: bytes) -> None:
            path = directory / name
            try:
                make_folder(path.parent)
                if path.is_file() and path.read_bytes() == contents:
                    return
                with path.open("xb") as file:
                    undo.callback(_quietly, path.unlink)
                    file.write(contents)
            except OSError as error:
                reason = error.strerror
                if isinstance(error, FileExistsError):
                    reason = f"it holds a different {name}. Remove that, or choose another folder"
                raise OSError(error.errno, f"cannot export to {directory}: {reason}.") from None

        yield add
        undo.pop_all()


def _quietly(remove: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        remove()
