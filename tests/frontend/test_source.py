"""Where an operator's source comes from, and that it is the source of the code that was loaded."""

import ast
import doctest
import importlib.util
import linecache
import zipimport
from zipfile import ZipFile

import numpy as np
import pytest

import ovl_tf as ovl

X = np.array([-1.0, 2])
RELU = '''\
import ovl_tf as ovl


def bend(value):
    """Naïve, but enough."""
    return value if value > 0 else 0


@ovl.operator
def relu(x):
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    if x[pos] != 0:
        y[pos] = bend(x[pos])
    return y
'''


def run(operator):
    return ovl.evaluate(operator(X), "python").tolist()


def load(path, data):
    path.write_bytes(data)
    specification = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    "data",
    [
        RELU.encode("utf-8-sig"),
        RELU.replace("\n", "\r\n").encode(),
        RELU.replace("\n", "\r").encode(),
        RELU.replace("    ", "\t").rstrip().encode(),
        RELU.replace("\n\n\n", "\n\f\n").encode(),
        f"# coding: latin-1\n{RELU}".encode("latin-1"),
    ],
    ids=["bom", "crlf", "cr", "tabs", "form_feed", "latin1"],
)
def test_files_as_people_save_them(tmp_path, data):
    assert run(load(tmp_path / "saved.py", data).relu) == [0, 2]


def test_a_module_in_a_zip_file(tmp_path):
    with ZipFile(tmp_path / "ops.zip", "w") as archive:
        archive.writestr("zipped.py", RELU)
    specification = zipimport.zipimporter(str(tmp_path / "ops.zip")).find_spec("zipped")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    assert run(module.relu) == [0, 2]


@pytest.mark.parametrize("text", [RELU.replace("else 0", "else 100"), "\n\n" + RELU, "(", None])
def test_a_file_that_is_edited_after_import_changes_nothing(tmp_path, text):
    path = tmp_path / "edited.py"
    module = load(path, RELU.encode())
    path.unlink() if text is None else path.write_text(text, "utf-8")
    linecache.clearcache()
    assert run(module.relu) == [0, 2]


def test_a_helper_whose_source_is_gone_is_refused(tmp_path):
    path = tmp_path / "helpers.py"
    module = load(path, b"def bend(value):\n    return value if value > 0 else 0\n")
    path.write_text("def bend(value):\n    return value if value > 0 else 100\n")

    @ovl.operator
    def relu(x):
        pos, y = ovl.position_in(x.shape), ovl.output_like(x)
        y[pos] = module.bend(x[pos])
        return y

    with pytest.raises(ovl.OperatorError, match=r"`bend` .* has changed since it was loaded"):
        relu(X)


def test_a_notebook_cell_that_is_run_again(monkeypatch):
    scope = {"__name__": "__main__"}
    for floor in (0, 5):
        name, text = f"<ipython-input-{floor}>", RELU.replace("else 0", f"else {floor}")
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        for statement in ast.parse(text).body:  # as IPython does
            exec(compile(ast.Module([statement], []), name, "exec"), scope)
        assert run(scope["relu"]) == [floor, 2]


def test_a_doctest():
    statements = (ast.unparse(s).replace("\n", "\n... ") for s in ast.parse(RELU).body)
    text = "".join(f">>> {statement}\n" for statement in statements) + ">>> run(relu)\n[0.0, 2.0]\n"
    test = doctest.DocTestParser().get_doctest(text, {"run": run}, "relu", None, 0)
    assert tuple(doctest.DocTestRunner().run(test)) == (0, 4)


def test_lambdas_on_one_line_keep_their_own_bodies():
    def mapped(function):
        return ovl.operator(lambda x: apply(x, function))

    def apply(x, function):
        pos, y = ovl.position_in(x.shape), ovl.output_like(x)
        y[pos] = function(x[pos])
        return y

    first, second = (lambda v: 1 if v > 0 else 2), (lambda v: 3 if v > 0 else 4)
    assert (run(mapped(first)), run(mapped(second))) == ([2, 1], [4, 3])


def test_a_deep_expression(tmp_path):
    text = RELU.replace("value if value > 0 else 0", " + ".join(["value"] * 900))
    assert run(load(tmp_path / "deep.py", text.encode()).relu) == [-900, 1800]


def test_tracing_leaves_the_users_module_as_it_was(tmp_path):
    module = load(tmp_path / "untouched.py", RELU.encode())
    names, code = dict(vars(module)), module.bend.__code__
    run(module.relu)
    assert vars(module) == names
    assert module.bend.__code__ is code
