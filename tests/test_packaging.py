import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.units import probe

from ovl_tf._version import version

CHECKOUT = Path(__file__).resolve().parents[1]

# The comment makes a new cache entry, so the installed headers are really compiled.
RUN_A_UNIT = """
import sys
import numpy as np
import ovl_tf
from ovl_tf.runtime import build, runner, sources
source = sys.stdin.read() + f"// {ovl_tf.__file__}"
unit = runner.Unit(build.build_unit(source, "the probe unit"))
print(sources.cc_directory())
print(unit.run([np.float32([[1, 2, 3]]), np.zeros(3, np.int64)])[0].tolist())
"""


def python(*arguments, cwd, **options):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files(folder, pattern):
    return {path.relative_to(folder) for path in folder.rglob(pattern) if path.is_file()}


def test_the_wheel_built_from_the_sdist_runs_outside_the_checkout(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site packages"
    clutter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "bazel-*", "build", "dist")
    shutil.copytree(CHECKOUT, source, ignore=clutter)

    python("-m", "build", "--no-isolation", cwd=source)
    wheel = source / "dist" / f"ovl_tf-{version}-py3-none-any.whl"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel, cwd=tmp_path)

    package = site / "ovl_tf"
    assert {path.name for path in site.iterdir()} == {"ovl_tf", f"ovl_tf-{version}.dist-info"}
    assert files(package, "*.py") == files(source / "ovl_tf", "*.py")
    assert files(package / "cc", "*") == files(source / "cc", "*")
    assert (package / "py.typed").is_file()

    shutil.rmtree(source)
    environment = {**os.environ, "PYTHONPATH": str(site)}
    output = python("-c", RUN_A_UNIT, cwd=tmp_path, env=environment, input=probe.SOURCE)
    assert output.splitlines() == [str(package / "cc"), "[[2.0, 4.0, 6.0]]"]
