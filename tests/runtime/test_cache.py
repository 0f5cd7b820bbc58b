import errno
import os
import shutil
import signal
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.processes import compiler_wrapper, finish, run_python, start_python
from support.units import probe

from ovl_tf.runtime import build, cache
from ovl_tf.runtime.toolchain import ToolchainError

BUILD_AND_LOAD = """
import ctypes
from support.units import probe
library = probe.library()
assert ctypes.CDLL(str(library)).ovl_op
print(library)
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("OVL_TF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def note(text="text", before=lambda path: None):
    """An artefact that needs no compiler."""

    def make(path):
        before(path)
        path.write_text(text)

    return cache.Artefact("note", "note.txt", [text], "a note", make)


def leftovers(root):
    return list((root / ".ovl-work").iterdir())


def test_location(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for own, xdg, expected in [
        ("relative", "/xdg", tmp_path / "relative"),
        ("~/mine", "/xdg", tmp_path / "mine"),
        ("", "/xdg", Path("/xdg/ovl_tf")),
        ("", "relative", tmp_path / ".cache/ovl_tf"),
    ]:
        monkeypatch.setenv("OVL_TF_CACHE", own)
        monkeypatch.setenv("XDG_CACHE_HOME", xdg)
        assert cache.cache_directory() == expected


def test_folders_are_private_whatever_the_umask(root):
    umask = os.umask(0)
    try:
        path = cache.find_or_build(note())
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(each.stat().st_mode) for each in (root, path.parent, path)} == {0o700}


def test_a_warm_cache_starts_no_process():
    cold = probe.library()
    forbid_processes = """
import sys
def forbid(event, arguments):
    if event in ("subprocess.Popen", "os.fork", "os.exec", "os.posix_spawn", "os.system"):
        raise SystemExit(f"{event} {arguments}")
sys.addaudithook(forbid)
"""
    stdout, stderr = finish(start_python(forbid_processes + BUILD_AND_LOAD))
    assert (stdout.strip(), stderr) == (str(cold), "")


def test_threads_build_once(root):
    builds = []
    slow = note(before=lambda path: (builds.append(path), time.sleep(0.2)))
    with ThreadPoolExecutor(8) as executor:
        paths = set(executor.map(cache.find_or_build, [slow] * 8))
    assert [path.read_text() for path in paths] == ["text"]
    assert len(builds) == 1
    assert leftovers(root) == []


def test_four_processes_build_one_unit_and_the_builder_is_killed(root, tmp_path, monkeypatch):
    log = tmp_path / "builds"
    hang_first = f'echo >> "{log}"; mkdir "{tmp_path}/first" 2>/dev/null && sleep 300'
    monkeypatch.setenv("CXX", str(compiler_wrapper(tmp_path / "cxx", hang_first)))
    victim = start_python(BUILD_AND_LOAD)
    try:
        while not (tmp_path / "first").exists():
            assert victim.poll() is None
            time.sleep(0.02)
        announced = "from ovl_tf.runtime import cache\ncache._QUIET_SECONDS = 0.1" + BUILD_AND_LOAD
        survivors = [start_python(announced) for _ in range(3)]
        for survivor in survivors:
            assert "building the probe unit" in survivor.stderr.readline()
    finally:
        os.killpg(victim.pid, signal.SIGKILL)
        victim.communicate()
    assert {finish(survivor)[0].strip() for survivor in survivors} == {str(probe.library())}
    assert log.read_text() == "\n\n"
    cache.find_or_build(note())
    assert leftovers(root) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text("te"),
        lambda path: path.write_text("next"),
        lambda path: path.unlink(),
        lambda path: path.with_name("sha256").write_bytes(b"\xff"),
        lambda path: path.with_name("sha256").unlink(),
        lambda path: (shutil.rmtree(path.parent), path.parent.touch()),
    ],
)
def test_a_damaged_entry_is_rebuilt(damage):
    path = cache.find_or_build(note())
    damage(path)
    assert cache.find(note()) is None
    assert cache.find_or_build(note()) == path
    assert path.read_text() == "text"


def test_a_truncated_library_is_never_loaded():
    library = probe.library()
    size = library.stat().st_size
    os.truncate(library, size // 3)
    assert run_python(BUILD_AND_LOAD).strip() == str(library)
    assert library.stat().st_size == size


def test_a_failed_build_leaves_nothing(root):
    with pytest.raises(ToolchainError, match="no_such_name"):
        build.build_unit("int x = no_such_name;", "a broken unit")
    assert [path.name for path in root.rglob("*")] == [".ovl-work"]


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_an_unwritable_folder_serves_and_falls_back(code, root, caplog):
    def refuse(path):
        if root in path.parents:
            raise OSError(code, os.strerror(code))

    old = cache.find_or_build(note("old"))
    new = [cache.find_or_build(note(text, refuse)) for text in ("one", "two")]
    assert cache.find_or_build(note("old", refuse)) == old
    assert [path.read_text() for path in new] == ["one", "two"]
    assert stat.S_IMODE(new[0].parents[1].stat().st_mode) == 0o700
    assert len(caplog.records) == 1
    assert os.strerror(code) in caplog.text


def can_mount(folder):
    command = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", str(folder)]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True).returncode == 0


# Permissions do not stop root, so these use a file system of their own.
@pytest.mark.parametrize(
    ("options", "reason"),
    [("ro", "Read-only file system"), ("size=12k", "No space left"), ("noexec", "mounted noexec")],
)
def test_real_file_systems(options, reason, root):
    root.mkdir()
    if not can_mount(root):
        pytest.skip("needs a mount namespace")
    mount = ["mount", "-t", "tmpfs", "-o", f"mode=700,{options}", "tmpfs", str(root)]
    code = f"import subprocess; subprocess.run({mount!r}, check=True)" + BUILD_AND_LOAD
    stdout, stderr = finish(start_python(code, prefix=["unshare", "-rm"]))
    assert stderr.count(reason) == 1
    assert not Path(stdout.strip()).parents[1].exists(), "the fallback goes with its process"


def test_nowhere_to_build():
    def refuse(path):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(OSError, match=r"nowhere to build a note.*Set OVL_TF_CACHE"):
        cache.find_or_build(note(before=refuse))


def test_a_file_in_place_of_the_folder(root, caplog):
    root.write_text("mine")
    assert cache.find_or_build(note()).read_text() == "text"
    cache.clear_op_cache()
    assert root.read_text() == "mine"
    assert str(root) in caplog.text


@pytest.mark.parametrize("reason", ["is writable by other users", "belongs to another user"])
def test_an_untrusted_folder_is_not_used(reason, root, monkeypatch, caplog):
    planted = cache.find_or_build(note())
    if "writable" in reason:
        root.chmod(0o777)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert root not in cache.find_or_build(note()).parents
    assert reason in caplog.text
    cache.clear_op_cache()
    assert planted.exists()


def test_only_a_slow_build_is_announced(monkeypatch, capsys):
    cache.find_or_build(note("quick"))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(cache, "_QUIET_SECONDS", 0.01)
    cache.find_or_build(note("slow", lambda path: time.sleep(0.5)))
    assert "building a note" in capsys.readouterr().err


def test_clearing_keeps_users_files(root):
    cache.clear_op_cache()
    assert not root.exists()
    built = cache.find_or_build(note())
    (root / "ovl-notes").mkdir()
    mine = [root / "unit.so", root / "ovl-notes" / "sha256", root / f"{built.parent.name}.txt"]
    for path in mine:
        path.write_text("mine")
    cache.clear_op_cache()
    assert sorted(path for path in root.rglob("*") if path.is_file()) == sorted(mine)


def test_clearing_spares_a_build_in_progress():
    started, cleared = threading.Event(), threading.Event()
    slow = note(before=lambda path: (started.set(), cleared.wait(60)))
    with ThreadPoolExecutor(1) as executor:
        built = executor.submit(cache.find_or_build, slow)
        assert started.wait(60)
        cache.clear_op_cache()
        cleared.set()
    assert built.result().read_text() == "text"
