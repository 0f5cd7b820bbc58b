"""Traces are reused only while nothing that they could depend on has changed."""

import builtins
import contextlib
import dataclasses
import enum
import functools
import math
import os
import pathlib
import subprocess
import sys
import types
import typing

import numpy as np
import pytest
from numpy import loadtxt

import ovl_tf as ovl
from ovl_tf.dispatch.fingerprint import fingerprint

X = np.float32([1])
SCALE = 2


def helper():
    return SCALE


@ovl.operator
def filled(x, source=None):
    y = ovl.output_like(x)
    y[ovl.position_in(1)] = source()
    return y


def traced(source):
    return ovl.evaluate(filled(X, source=source), "python")[0]


def test_a_trace_is_reused(capsys):
    @ovl.operator
    def loud(x):
        print("tracing")
        return filled.function(x, helper)

    loud(X), loud(X + 1)
    assert capsys.readouterr().out == "tracing\n"


def test_operators_from_one_factory():
    def make(value):
        return ovl.operator(lambda x: filled.function(x, lambda: value))

    assert [ovl.evaluate(make(value)(X))[0] for value in (3, 4, 3)] == [3, 4, 3]


def test_rebound_global_and_helper(monkeypatch):
    source = lambda: helper()  # noqa: E731
    assert traced(source) == 2
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert traced(source) == 5
    monkeypatch.setitem(globals(), "helper", lambda: 7)
    assert traced(source) == 7


class Record(typing.NamedTuple):
    unused: int

    def scale(self):
        return SCALE


class Mode(enum.Enum):
    ONLY = 1

    def scale(self):
        return SCALE


class Forwarder:
    __call__ = staticmethod(helper)


def in_a_class_body():
    class Local:
        scale = SCALE

    return Local.scale


@pytest.mark.parametrize(
    "source",
    [
        functools.partial(lambda holder: holder.scale(), Record(0)),
        functools.partial(lambda holder: holder.scale(), Mode.ONLY),
        Forwarder(),
        in_a_class_body,
        lambda: globals()["SCALE"],
        functools.partial(np.frompyfunc(lambda k: k * SCALE, 1, 1), 1),
        functools.partial(np.vectorize(lambda k: k * SCALE), 1),
    ],
)
def test_rebound_global_read_indirectly(source, monkeypatch):
    for value in (3, 4):
        monkeypatch.setitem(globals(), "SCALE", value)
        assert traced(source) == value


def read_table(path):
    return np.loadtxt(path)


def import_and_read(path):
    from numpy import genfromtxt

    return genfromtxt(path)


class Reader:
    __call__ = staticmethod(np.loadtxt)


READ, READER_NAME, LIBRARIES = np.loadtxt, "loadtxt", {"arrays": np}


@pytest.mark.parametrize(
    "read",
    [
        np.loadtxt,
        Reader(),
        import_and_read,
        lambda path: np.loadtxt(path),
        lambda path: loadtxt(path),
        lambda path: READ(path),
        lambda path: read_table(path),
        lambda path: getattr(np, READER_NAME)(path),
        lambda path, library=np: library.loadtxt(path),
        lambda path: LIBRARIES["arrays"].loadtxt(path),
        lambda path: (np if path else math).loadtxt(path),
        lambda path: np.memmap(path, np.uint8, "r")[0] - ord("0"),
        lambda path: np.fromregex(path, r"(\d)", [("n", int)])["n"][0],
        lambda path: int(pathlib.Path(path).read_text()),
        lambda path: os.path.getsize(path) - 1,
    ],
)
def test_changed_file(read, tmp_path):
    path = str(tmp_path / "table.txt")
    source = functools.partial(read, path)
    for value in (1, 2):
        pathlib.Path(path).write_text(str(value) + " " * value)
        assert traced(source) == value


def test_changed_file_that_a_gradient_reads(tmp_path):
    tf, path = pytest.importorskip("tensorflow"), str(tmp_path / "table.txt")
    scaled = ovl.operator(lambda x: filled.function(x, helper))
    ovl.gradient(scaled)(lambda x, dy: dy * float(loadtxt(path)))
    x = tf.Variable(X)
    for value in (1, 2):
        pathlib.Path(path).write_text(str(value))
        assert traced(lambda: float(tf.io.gfile.GFile(path).read())) == value
        with tf.GradientTape() as tape:
            y = ovl.as_tensorflow(scaled(x))
        assert tape.gradient(y, x) == value


def test_changed_settings_of_libraries(request):
    keras = pytest.importorskip("keras")
    epsilon = keras.backend.epsilon
    request.addfinalizer(functools.partial(keras.backend.set_epsilon, epsilon()))
    for value in (1, 2):
        keras.backend.set_epsilon(value)
        for source in (epsilon, lambda: epsilon(), lambda: keras.backend.epsilon()):
            assert traced(source) == value
        with np.printoptions(precision=value):
            assert traced(lambda: np.get_printoptions()["precision"]) == value


@pytest.mark.parametrize(
    ("module", "name", "source"),
    [
        (builtins, "divmod", lambda: divmod(7, 1)[0]),
        (builtins, "added", lambda: added()[0]),  # noqa: F821
        (math, "modf", lambda: math.modf(7)[0]),
        (np, "outer", lambda: np.outer(7, 1)[0]),
        (ovl, "arccos", lambda: ovl.arccos(1.0)[0]),
    ],
)
def test_rebound_function_of_a_library(module, name, source, monkeypatch):
    original = getattr(module, name, abs)
    before = fingerprint(source)
    for value in (1, 2):
        disguised = functools.wraps(original)(lambda *_, value=value: [value])
        monkeypatch.setattr(module, name, disguised, raising=False)
        assert traced(source) == value
        assert fingerprint(source) != before


@pytest.mark.parametrize(("module", "source"), [(math, lambda: math.e), (np, lambda: np.e)])
def test_rebound_constant_of_a_library(module, source, monkeypatch):
    for value in (1, 2):
        monkeypatch.setattr(module, "e", value)
        assert traced(source) == value


@pytest.mark.parametrize("holder", [types.ModuleType("m"), type("Options", (), {}), lambda: None])
@pytest.mark.parametrize("name", ["__gain__", "__doc__"])
def test_changed_dunder(holder, name):
    for value in (1, 2):
        setattr(holder, name, value)
        assert traced(eval(f"lambda: holder.{name}", {"holder": holder})) == value
        assert traced(eval(f"lambda: getattr(holder, {name!r})", {"holder": holder})) == value


@dataclasses.dataclass(frozen=True)
class Frozen:
    sizes: list = dataclasses.field(default_factory=list)
    value: float = 1.0


@contextlib.contextmanager
def unless(condition):
    with ovl.if_(ovl.logical_not(condition)):
        yield


@pytest.mark.parametrize(
    "source",
    [
        lambda: (math.pi, math.exp(1), np.inf, np.float32(1), np.sqrt(2), np.prod([1]), np.bool_),
        lambda: (range, len, min, max, abs, sum, zip, enumerate, isinstance, float, ValueError),
        lambda: (np.finfo(np.float32).eps, np.arange(3), functools.reduce, str.upper),
        lambda: (ovl.exp, ovl.if_, ovl.while_, ovl.float32, ovl.TensorType, ovl.stdops.add),
        lambda: (Record(0), Mode.ONLY, Settings(1), Frozen(), unless, filled),
        enum.IntEnum("Level", "LOW HIGH").LOW,
        enum.Enum("Style", {"PLAIN": "plain"}, type=str).PLAIN,
        types.SimpleNamespace(activation=np.tanh, dtype=np.dtype("f4")),
    ],
)
def test_what_is_pure_is_reused(source):
    assert fingerprint(source) == fingerprint(source) is not None


def test_tensorflows_dtypes_are_pure():
    tf = pytest.importorskip("tensorflow")
    assert fingerprint(lambda: (tf.float32, tf.dtypes.int8), tf.float64) is not None


@dataclasses.dataclass
class Settings:
    value: float


class Slotted:
    __slots__ = ("value",)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Settings(0),
        Slotted,
        types.SimpleNamespace,
        lambda: types.ModuleType("settings"),
        lambda: type("Options", (), {}),
        lambda: lambda: None,
        lambda: type("Sizes", (list,), {})(),
    ],
)
def test_changed_attribute(make):
    holder = make()
    for value in (1, 2):
        holder.value = value
        assert traced(lambda: holder.value) == value


@pytest.mark.parametrize(
    ("holder", "owner"),
    [
        (Record(0), Record),
        (Mode.ONLY, Mode),
        (Mode.ONLY, Mode.ONLY),
        (made := type("Maker", (type,), {})("Made", (), {}), type(made)),
    ],
)
def test_changed_attribute_of_a_record_an_enum_or_a_metaclass(holder, owner, monkeypatch):
    for value in (1, 2):
        monkeypatch.setattr(owner, "gain", value, raising=False)
        assert traced(lambda: holder.gain) == value


@pytest.mark.parametrize("holder", [types.ModuleType("settings"), type("Options", (), {})])
def test_renamed_attribute(holder):
    holder.before = 1
    assert traced(lambda: getattr(holder, "after", 5)) == 5
    holder.after = 1
    del holder.before
    assert traced(lambda: getattr(holder, "after", 5)) == 1


@pytest.mark.parametrize(
    "body", ["import outer.math; return outer.GAIN", "from .math import GAIN; return GAIN"]
)
def test_changed_module_that_is_imported_inside(body, monkeypatch):
    modules = [types.ModuleType(name) for name in ("outer", "outer.math")]
    for module in modules:
        module.GAIN = 1
        monkeypatch.setitem(sys.modules, module.__name__, module)
    scope = {"__name__": "outer.kernels", "__package__": "outer"}
    exec(f"def source(): {body}", scope)
    assert traced(scope["source"]) == 1
    modules[body.startswith("from")].GAIN = 2
    assert traced(scope["source"]) == 2


def test_changed_mask():
    array = np.ma.array([1.0, 2.0], mask=False, fill_value=2.0)
    assert traced(lambda: array.sum()) == 3
    array.mask[1] = True
    assert traced(lambda: array.sum()) == 1


def test_records_enums_and_ranges_can_be_compared():
    assert fingerprint(Record(0), Mode.ONLY, Settings(1), range(3)) is not None


@pytest.mark.parametrize("holder", [[0], {0: 0}, np.zeros(1), np.zeros(10_000), bytearray(1)])
def test_changed_element(holder):
    for value in (1, 2):
        holder[0] = value
        assert traced(lambda: holder[0]) == value


def test_changed_environment(monkeypatch):
    for value in (1, 2):
        monkeypatch.setenv("SOME_SETTING", str(value))
        assert traced(lambda: int(os.environ["SOME_SETTING"])) == value


def test_random_numbers_are_drawn_each_time(rng):
    for source in (lambda: rng.random(), lambda: np.random.rand(), np.random.normal):
        assert traced(source) != traced(source)


def test_equal_constants_of_other_types_or_signs():
    constants = [1, 1.0, True, 0.0, -0.0, np.float32(1), (1,), [1], (1.0,), "1"]
    constants += [range(1), range(0, 1, 2)]
    assert len({fingerprint(constant) for constant in constants}) == len(constants)


_SCRIPT = """
import sys, numpy as np, ovl_tf as ovl
@ovl.operator
def f(x, k=None):
    y = ovl.output_like(x)
    y[ovl.position_in(1)] = 1 / (x[0] * k) + len(type(k).__name__)
    return y
print([float(ovl.evaluate(f(np.float32([1]), k=k))[0]) for k in eval(sys.argv[1])])
"""


def test_constants_in_one_process_and_across_two():
    def run(constants):
        command = [sys.executable, "-c", _SCRIPT, constants]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    assert run("1, 1.0, True, 0.0, -0.0") == "[4.0, 6.0, 5.0, inf, -inf]"
    assert run("-0.0, 0.0, True, 1.0, 1") == "[-inf, inf, 5.0, 6.0, 4.0]"
