"""Boots Linux on Bochs's AVX-512 processor, to run kernels that this CPU cannot.

Python and the compiler stay outside. compile.sh puts proxy.cc in the place of each library, and
that passes every call to guest.cc on a disk image. The guest has this machine's glibc and libmvec,
and no network.

Bochs 2.7 departs from Intel's manual in these instructions, so suspect it first where they appear.
guest.cc steers around the first two. The next four fail test_simd.py with OVL_TEST_EXHAUSTIVE, and
the last a few tests with clang++.

    vrsqrt14     is wrong for odd powers of two
    vgetmantpd   doubles its result for subnormals
    vcvtps2ph    rounds ties away from even
    vcvtusi2ss   drops the lowest bit from 2**31 up before it rounds, as does vcvtudq2ps
    vcvttsd2usi  overflows at 2**63
    vpinsrb      doubles a short displacement, in its EVEX form
    vgatherdps   is illegal with its indices in a register above 15
"""

import contextlib
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = "bochs bochsbios bochs-term vgabios isolinux syslinux-common genisoimage cpio"
BOOT_LOADER = ("/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32")
BOOT_SECONDS = 600
TOO_LARGE = "tests/passes/test_large.py::test_more_than_two_billion_elements"
DISK_BYTES = 1024 * 16 * 63 * 512  # whole cylinders
# Bochs gives a wrong size for the compacted XSAVE area, at which Linux would turn AVX off.
LINUX_OPTIONS = "console=ttyS0 quiet clearcpuid=xsaves,xsavec mitigations=off cryptomgr.notests"
SETTINGS = """
cpu: model=corei7_skylake_x, ips=200000000, reset_on_triple_fault=0
memory: guest=1024, host=1024
display_library: term
sound: driver=dummy
ata0-master: type=disk, path=disk, mode=flat
ata1-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
log: /dev/null
"""


def linux():
    """Any recent x86-64 kernel will do."""
    named = os.environ.get("OVL_TEST_LINUX")
    images = [named] if named else sorted(Path("/boot").glob("vmlinuz-*"), reverse=True)
    return next((image for image in images if os.access(image, os.R_OK)), None)


def what_is_missing():
    programs = map(shutil.which, ("bochs", "genisoimage", "cpio", "g++"))
    if not (all(programs) and all(map(os.path.exists, BOOT_LOADER))):
        return f"Debian's {PACKAGES}"
    return None if linux() else "a Linux image, in /boot or named by OVL_TEST_LINUX"


def prepare(folder):
    def run(*command, cwd=folder, **options):
        return subprocess.run(
            command, cwd=cwd, check=True, stdout=subprocess.PIPE, **options
        ).stdout

    root, disc = folder / "root", folder / "disc"
    root.mkdir(), disc.mkdir()
    compiler = ("g++", "-std=c++17", "-O2", f"-I{HERE.parents[1] / 'cc'}")
    run(*compiler, "-c", "-fPIC", HERE / "proxy.cc")
    run(*compiler, HERE / "guest.cc", "-o", root / "init", "-Wl,--no-as-needed", "-lmvec")
    for library in re.findall(r"/(\S+) \(", run("ldd", root / "init", text=True)):
        (root / library).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"/{library}", root / library)
    files = run("find", ".", cwd=root)
    (disc / "initrd").write_bytes(run("cpio", "--quiet", "-oH", "newc", cwd=root, input=files))
    for file in BOOT_LOADER:
        shutil.copy(file, disc)
    shutil.copy(linux(), disc / "linux")
    (disc / "isolinux.cfg").write_text(f"default linux initrd=initrd {LINUX_OPTIONS}\n")
    bootable = ("-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", "4", "-boot-info-table")
    run("genisoimage", "-quiet", *bootable, "-o", "boot.iso", disc)
    with (folder / "disk").open("wb") as disk:
        disk.truncate(DISK_BYTES)
    (folder / "bochsrc").write_text(SETTINGS)
    (folder / "commands").write_text("continue\nquit\n")  # Debian's Bochs starts in its debugger


def await_guest(emulator, folder):
    deadline = time.monotonic() + BOOT_SECONDS
    with (folder / "disk").open("rb", buffering=0) as disk:
        while not any(os.pread(disk.fileno(), 8, 0)):
            if emulator.poll() is not None or time.monotonic() > deadline:
                logs = [log for log in (folder / "output", folder / "console") if log.exists()]
                ends = (log.read_text(errors="replace")[-2000:] for log in logs)
                raise RuntimeError("\n".join(["the emulated machine did not start:", *ends]))
            time.sleep(0.2)
        if any(os.pread(disk.fileno(), 1, 512)):
            print("This Bochs miscomputes libmvec's AVX-512 code, so libmvec will use AVX2 inside.")


@contextlib.contextmanager
def machine():
    """Gives the environment variables under which kernels are built for it, and run on it."""
    with tempfile.TemporaryDirectory() as name, Path(name, "output").open("w") as output:
        folder = Path(name)
        prepare(folder)
        emulator = subprocess.Popen(
            ["bochs", "-q", "-f", "bochsrc", "-rc", "commands"],
            cwd=folder,
            env={**os.environ, "TERM": "vt100"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            await_guest(emulator, folder)
            emulator.send_signal(signal.SIGSTOP)  # proxy.cc wakes it for each call
            print(f"Left out, since Bochs has too little memory for it: {TOO_LARGE}", flush=True)
            yield {
                "PYTEST_ADDOPTS": f"{os.environ.get('PYTEST_ADDOPTS', '')} --deselect={TOO_LARGE}",
                "CXX": f"{shlex.quote(str(HERE / 'compile.sh'))} {os.environ.get('CXX', 'g++')}",
                "OVL_TF_ISA": "native",
                "OVL_TEST_EMULATOR_DISK": str(folder / "disk"),
                "OVL_TEST_EMULATOR_PID": str(emulator.pid),
            }
            libraries = len(list(folder.glob("*.so")))
            if not libraries:
                raise RuntimeError("these tests built nothing for the emulated machine")
            print(f"{libraries} libraries were built for AVX-512, to run in Bochs.")
        finally:
            emulator.kill()
            emulator.wait()
