"""Imports point one way along the pipeline."""

import ast
import importlib.util
import re
from pathlib import Path

import pytest
from support.processes import run_python

PACKAGE = Path(__file__).resolve().parents[1] / "ovl_tf"
# The top package, "", comes before stdops, which are written with its names.
ORDER = [
    *("_version", "errors", "ir", "passes", "language", "codegen", "runtime", "tf"),
    *("_arrays", "_tensorflow", "", "stdops", "layers", "cli", "__main__"),
]
FRAMEWORKS = ("tensorflow", "keras")


def imports(source, package):
    """The dotted names that it imports anywhere: in functions, relatively or by `import_module`."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield importlib.util.resolve_name(name, package)


def forbidden(source, part, package):
    for name in imports(source, package):
        top, inner, *_ = [*name.split("."), ""]
        if top == "ovl_tf" and ORDER.index(inner if inner in ORDER else "") > ORDER.index(part):
            yield name
        elif top in FRAMEWORKS and part not in ("tf", "layers", "cli"):
            yield name


def test_a_folder_imports_only_from_earlier_ones():
    for file in sorted(set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}):
        folders = file.relative_to(PACKAGE).parts
        part, package = Path(folders[0]).stem, ".".join(("ovl_tf", *folders[:-1]))
        assert part in ORDER, file
        assert not list(forbidden(file.read_text("utf-8"), part, package)), file


@pytest.mark.parametrize(
    "source",
    [
        "import ovl_tf.targets.cpu.unit",
        "from ovl_tf import stdops",
        "import ovl_tf as ovl",
        "from ..runtime import build",
        "def f():\n from ovl_tf.hosts.tensorflow.ops import call_step",
        "importlib.import_module('ovl_tf.layers')",
        "def f():\n import keras",
    ],
)
def test_every_spelling_of_an_import_is_seen(source):
    assert list(forbidden(source, "language", "ovl_tf.language"))


def test_the_cpu_needs_no_tensorflow_no_cuda_module_and_no_ml_dtypes():
    code = """if True:
        import sys
        sys.modules["ml_dtypes"] = None
        import numpy as np, ovl_tf as ovl
        x = np.float16([[0, 9, 0, 0]])
        assert ovl.evaluate(ovl.stdops.lstm(x, x[:, :1], forget_bias=ovl.epsilon(ovl.float16)))
        ovl.check_gradient(ovl.stdops.neg, [1.0])
        print(*sys.modules)
    """
    assert re.findall(r"\S*(?:\btensorflow|keras|cuda|gpu)\S*", run_python(code)) == []
