"""The user's cache of built files: where it is, when it is trusted, and what stands in for it."""

import atexit
import contextlib
import grp
import hashlib
import json
import logging
import os
import pwd
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from ovl_tf.runtime.cache_folder import Store

logger = logging.getLogger("ovl_tf")

Loaded = TypeVar("Loaded")

_QUIET_SECONDS = 3.0

# The temporary store that stands in for each cache folder found unusable.
_fallbacks: dict[Path, Store] = {}


@dataclass(frozen=True)
class Artefact:
    """A file that the cache can hold."""

    kind: str  # lower-case letters and underscores
    file_name: str
    key: Sequence[str]  # everything that affects the file's contents
    description: str  # completes "building ..."
    make: Callable[[Path], None]  # writes the file at a path in a folder of its own

    @property
    def entry(self) -> str:
        digest = hashlib.sha256(json.dumps([self.file_name, *self.key]).encode())
        return f"ovl-{self.kind}-{digest.hexdigest()[:32]}"


# How to make each file that was handed out, should it be cleared before it is loaded.
_recipes: dict[Path, Artefact] = {}


def cache_directory() -> Path:
    """OVL_TF_CACHE, else ovl_tf in the user's XDG cache folder. It may not exist yet.

    >>> from pathlib import Path
    >>> isinstance(ovl.cache_directory(), Path)
    True
    """
    if setting := os.environ.get("OVL_TF_CACHE"):
        return Path(os.path.expanduser(setting)).absolute()
    base = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.cache")
    if not os.path.isabs(base):  # a user with no home, as in some containers
        return Path(tempfile.gettempdir(), f"ovl_tf-{os.geteuid()}")
    return Path(base, "ovl_tf")


def clear_op_cache() -> None:
    """Removes everything that ovl_tf has built, and no other file in the cache folder.

    Operators that are already loaded keep working.

    >>> ovl.clear_op_cache()
    """
    for store in _trusted_stores(cache_directory()):
        store.clear()


def find(artefact: Artefact) -> Path | None:
    """The artefact's file if it is cached and undamaged."""
    entry = artefact.entry
    for store in _trusted_stores(cache_directory()):
        if path := store.find(entry, artefact.file_name):
            return path
    return None


def find_or_build(artefact: Artefact) -> Path:
    """The artefact's file, to be opened through `load`."""
    path = find(artefact) or _build(artefact)
    _recipes[path] = artefact
    return path


def load(path: Path, loader: Callable[[Path], Loaded]) -> Loaded:
    """`loader(path)`, after building the file again if the cache has been cleared meanwhile."""
    try:
        return loader(path)
    except (OSError, ImportError):
        if path.exists() or path not in _recipes:
            raise
    return loader(find_or_build(_recipes[path]))


def _build(artefact: Artefact) -> Path:
    root = cache_directory()
    with _announced_if_slow(artefact.description):
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            problem = distrust(root)
            if problem is None:
                return Store(root).add(artefact.entry, artefact.file_name, artefact.make)
        except OSError as error:
            problem = f"cannot be written ({error.strerror})"
        try:
            return _fallback(root, problem).add(artefact.entry, artefact.file_name, artefact.make)
        except OSError as error:
            raise OSError(
                error.errno,
                f"There is nowhere to build {artefact.description}: the cache folder {root} "
                f"{problem}, and a temporary folder failed too ({error.strerror}). "
                "Set OVL_TF_CACHE to a folder of your own with free space.",
            ) from None


def distrust(root: Path) -> str | None:
    """Why code in this folder must not be loaded, if there is a reason."""
    try:
        status = root.stat()
        mount_flags = os.statvfs(root).f_flag
    except FileNotFoundError:
        return None
    except OSError as error:
        return f"cannot be read ({error.strerror})"
    if status.st_uid != os.geteuid():
        return "belongs to another user"
    if status.st_mode & stat.S_IWOTH or (
        status.st_mode & stat.S_IWGRP and not _is_personal_group(status.st_gid)
    ):
        return "is writable by other users"
    if mount_flags & os.ST_NOEXEC:
        return "is on a file system mounted noexec"
    return None


def _is_personal_group(group_id: int) -> bool:
    """Many systems give each user a group of one, and make new folders writable by it."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(group_id)
    except KeyError:
        return False
    return group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}


def _trusted_stores(root: Path) -> list[Store]:
    stores = [Store(root)] if distrust(root) is None else []
    return [*stores, _fallbacks[root]] if root in _fallbacks else stores


def _fallback(root: Path, problem: str) -> Store:
    # A forked child can outlive the parent, which takes the folder with it.
    if root in _fallbacks and not _fallbacks[root].root.is_dir():
        _fallbacks.pop(root, None)
    if root not in _fallbacks:
        store = Store(Path(tempfile.mkdtemp(prefix="ovl_tf-")))
        atexit.register(_remove_fallback, store.root, os.getpid())
        if _fallbacks.setdefault(root, store) is store:
            logger.warning(
                "The ovl_tf cache folder %s %s, so new builds last only as long as this process. "
                "Set OVL_TF_CACHE to a private, writable folder.",
                root,
                problem,
            )
    return _fallbacks[root]


def _remove_fallback(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _announced_if_slow(description: str) -> Iterator[None]:
    def announce() -> None:
        print(f"ovl_tf: building {description}; later runs will reuse it", file=sys.stderr)

    timer = threading.Timer(_QUIET_SECONDS, announce)
    with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
