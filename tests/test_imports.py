"""Imports point one way along the pipeline."""

import ast
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1] / "ovl_tf"
ORDER = ["ir", "language", "passes", "codegen", "runtime", "tf", "stdops", "layers"]


def test_a_folder_imports_only_from_earlier_ones():
    for place, folder in enumerate(ORDER):
        for file in (PACKAGE / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_text("utf-8"))):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("ovl_tf."):
                    assert node.module.split(".")[1] not in ORDER[place + 1 :], file


def test_tensorflow_is_imported_on_first_use():
    script = (
        "import sys, ovl_tf as ovl; ovl.check_gradient(ovl.stdops.neg, [1.0]);"
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
