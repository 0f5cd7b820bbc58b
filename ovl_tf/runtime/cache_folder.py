"""One folder of built files, safe across threads, processes and killed builds.

An entry is a folder holding a file and its checksum. It is built under a lock in the work folder
and renamed into place, so readers need no lock and never see half of one.
"""

import contextlib
import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

_ENTRY_NAME = re.compile(r"ovl-[a-z_]+-[0-9a-f]{32}")
_CHECKSUM = "sha256"


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._work = root / ".ovl-work"

    def find(self, entry: str, file_name: str) -> Path | None:
        """The entry's file, if it is there and undamaged."""
        path = self.root / entry / file_name
        try:
            return path if _checksum(path) == path.with_name(_CHECKSUM).read_bytes() else None
        except OSError:
            return None

    def add(self, entry: str, file_name: str, make: Callable[[Path], None]) -> Path:
        """Has `make` write the entry's file, unless someone else does so first."""
        self._work.mkdir(mode=0o700, exist_ok=True)
        self._sweep()
        with self._locked(entry, timeout=-1):
            if found := self.find(entry, file_name):
                return found
            with self._workspace(entry) as folder:
                make(folder / file_name)
                (folder / file_name).chmod(0o700)
                (folder / _CHECKSUM).write_bytes(_checksum(folder / file_name))
                self._remove(entry)
                folder.rename(self.root / entry)
        return self.root / entry / file_name

    def entries(self) -> list[Path]:
        return _ours(self.root, _ENTRY_NAME.fullmatch)

    def clear(self) -> None:
        """Removes every entry. Builds in progress go on, and loaded libraries stay mapped."""
        for path in self.entries():
            self._work.mkdir(mode=0o700, exist_ok=True)
            with contextlib.suppress(filelock.Timeout), self._locked(path.name, timeout=0):
                self._remove(path.name)
        self._sweep()

    def _remove(self, entry: str) -> None:
        with self._workspace(entry) as bin_folder, contextlib.suppress(FileNotFoundError):
            (self.root / entry).rename(bin_folder / entry)

    def _sweep(self) -> None:
        """Removes what killed builds left: a workspace whose lock is free has no living owner."""
        for path in _ours(self._work, _ENTRY_NAME.match):
            entry = path.name.partition(".")[0]
            with contextlib.suppress(filelock.Timeout), self._locked(entry, timeout=0):
                shutil.rmtree(path, ignore_errors=True)

    @contextlib.contextmanager
    def _locked(self, entry: str, timeout: float) -> Iterator[None]:
        path = self._work / f"{entry}.lock"
        with filelock.FileLock(path, timeout=timeout):
            try:
                yield
            finally:
                path.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _workspace(self, entry: str) -> Iterator[Path]:
        folder = Path(tempfile.mkdtemp(prefix=f"{entry}.", dir=self._work))
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _ours(folder: Path, matches: Callable[[str], object]) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if matches(path.name))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _checksum(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).hexdigest().encode()
