import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from support.units import probe
from support.units.probe import Action, command, values
from tensorflow.core.framework import op_def_pb2
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import kernels, op_def_library

from ovl_tf.hosts.tensorflow import libraries
from ovl_tf.runtime import build, cache

MESSAGES = ["naïve: $first and $second in $shapes", "$$first costs $5$$$", ""]


def definition(name):
    op_def = op_def_pb2.OpDef(name=name)
    for arguments, dtypes in [
        (op_def.input_arg, {"values": tf.float32, "command": tf.int64}),
        (op_def.output_arg, {"doubled": tf.float32, "flat": tf.float32, "threads": tf.int64}),
    ]:
        for argument, dtype in dtypes.items():
            arguments.add(name=argument, type=dtype.as_datatype_enum)
    messages = op_def.attr.add(name="messages", type="list(string)")
    messages.default_value.list.s.extend(message.encode() for message in MESSAGES)
    return op_def


def call(given, order=None, name="OvlProbe"):
    inputs = [tf.convert_to_tensor(x) for x in (given, command() if order is None else order)]
    if tf.executing_eagerly():
        context.ensure_initialized()
        return execute.execute(name.encode(), 3, inputs, (), context.context())
    return op_def_library.apply_op(name, values=inputs[0], command=inputs[1], messages=None)


def traced(shape):
    specs = tf.TensorSpec(shape), tf.TensorSpec(None, tf.int64)
    function = tf.function(lambda given, order: call(given, order), autograph=False)
    return function.get_concrete_function(*specs)


@pytest.fixture(scope="module", autouse=True)
def library():
    library = probe.library()
    libraries.register_op(definition("OvlProbe"), library)
    return library


@pytest.mark.parametrize("rows", [0, 5, 100_000])
def test_eager_and_in_a_function(rows):
    for function in (call, traced(None)):
        doubled, flat, _ = function(tf.constant(values(rows)), tf.constant(command()))
        assert_array_equal(doubled.numpy(), 2 * values(rows), strict=True)
        assert_array_equal(flat.numpy(), values(rows).ravel(), strict=True)


def test_scalars_of_every_dtype():
    library, arrays = probe.every_dtype()
    inputs = [tf.constant(array) for array in arrays]
    op_def = op_def_pb2.OpDef(name="OvlEveryDtype", attr=definition("").attr)
    for index, tensor in enumerate(inputs):
        op_def.input_arg.add(name=f"x{index}", type=tensor.dtype.as_datatype_enum)
        op_def.output_arg.add(name=f"y{index}", type=tensor.dtype.as_datatype_enum)
    libraries.register_op(op_def, library)
    outputs = execute.execute(b"OvlEveryDtype", len(inputs), inputs, (), context.context())
    for output, given in zip(outputs, arrays, strict=True):
        assert_array_equal(output.numpy(), given, strict=True)


def test_in_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        given = tf.compat.v1.placeholder(tf.float32)
        assert_array_equal(session.run(call(given)[0], {given: values()}), 2 * values())


def test_an_alias_shares_memory_yet_keeps_its_value():
    given = tf.constant(values())
    assert np.shares_memory(np.asarray(memoryview(call(given)[1])), np.asarray(memoryview(given)))
    variable = tf.Variable(values())
    flat = call(variable)[1]
    variable.assign_add(values())
    assert_array_equal(flat, values().ravel())


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ([5, 3], [[5, 3], [15], [2]]),
        ([5, None], [[5, 3], [15], [2]]),
        ([None, 3], [[None, 3], [None], [2]]),
        (None, [[None, 3], [None], [2]]),
    ],
)
def test_shape_inference(shape, expected):
    assert [output.shape.as_list() for output in traced(shape).outputs] == expected


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ([None], "input 0 has shape (None,), but the operator was built for (None, 3)"),
        ([None, 4], "input 0 has shape (None, 4)"),
        ([2**48 + 1, 3], "no dimension may exceed"),
        ([probe.REFUSED_ROWS, None], "naïve: 13 and 3 in (13, 3), (3,)"),
    ],
)
def test_shape_inference_failures(shape, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        traced(shape)


@pytest.mark.parametrize("shape", [(), (3,), (3, 4), (1, 3, 1)])
def test_mismatched_inputs(shape):
    message = f"input 0 of OvlProbe has shape {shape}, but the operator was built for (None, 3)"
    for function in (call, traced(None)):
        with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
            function(tf.zeros(shape), tf.constant(command()))


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (0, "naïve: 7 and -7 in (5, 3), (3,)"),
        (1, "$first costs $5$$ "),
        (2, "check 2 failed with the values 7 and -7; input shapes: (5, 3), (3,)"),
        (99, "check 99 failed"),
    ],
)
def test_failures_and_the_next_call_works(site, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=re.escape(message)):
        call(values(), command(Action.FAIL_AT_SITE, site, 7))
    assert_array_equal(call(values())[0], 2 * values())


@pytest.mark.parametrize(
    ("order", "error"),
    [
        (command(Action.RESIZE_OUTPUT, 2**58, 1), tf.errors.ResourceExhaustedError),
        (command(Action.REQUEST_SCRATCH, 2**63 - 1), tf.errors.ResourceExhaustedError),
        (command(Action.RESIZE_OUTPUT, 2**40, 2**40), tf.errors.InvalidArgumentError),
        (command(Action.RESIZE_OUTPUT, -1, 3), tf.errors.InvalidArgumentError),
        (command(Action.FAIL_AT_SITE, -2), tf.errors.InvalidArgumentError),
    ],
)
def test_impossible_sizes(order, error):
    with pytest.raises(error, match=r"out of memory|64 bits"):
        call(values(), order)


def test_tasks_run_on_the_intra_op_pool():
    offered, seen = call(values(), command(Action.SLEEP, 50_000))[2].numpy()
    assert min(offered, 2) <= seen <= offered


def test_tf_data_limits_the_threads():
    options = tf.data.Options()
    options.threading.max_intra_op_parallelism = 1
    dataset = tf.data.Dataset.from_tensors(values()).repeat(4)
    dataset = dataset.map(lambda x: call(x)[2], num_parallel_calls=2).with_options(options)
    assert [threads.numpy().tolist() for threads in dataset] == [[1, 1]] * 4


def test_registering_from_many_threads(library):
    names = [f"OvlProbeThreaded{index // 8}" for index in range(32)]

    def register_and_call(name):
        libraries.register_op(definition(name), library)
        return call(values(), name=name)[0]

    with ThreadPoolExecutor(8) as executor:
        assert_array_equal(list(executor.map(register_and_call, names)), [2 * values()] * 32)
    found = (kernels.get_registered_kernels_for_op(name).kernel for name in names)
    devices = "CPU", "GPU", "XLA_CPU_JIT", "XLA_GPU_JIT"
    assert {tuple(sorted(k.device_type for k in each)) for each in found} == {devices}


@pytest.mark.parametrize("name", ["", "relu", "Naïve", 'A"b', "A b", "A\0b", "_a\0b", "_private"])
def test_illegal_names(name, library):
    with pytest.raises(ValueError, match="cannot register the op"):
        libraries.register_op(definition(name), library)


def test_a_name_that_is_taken(library):
    with pytest.raises(ValueError, match="another op already has that name"):
        libraries.register_op(definition("Relu"), library)
    assert tf.nn.relu(-1.0) == 0


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d.input_arg.pop(), r"is \(float\) -> .* library's is \(float, int64\) ->"),
        (lambda d: setattr(d.output_arg[0], "type", tf.int8.as_datatype_enum), r"-> \(int8,"),
        (lambda d: setattr(d.input_arg[0], "is_ref", True), "no fixed type"),
        (lambda d: setattr(d.input_arg[0], "type", 99), "signature"),
        (lambda d: setattr(d.input_arg[0], "name", "command"), "Duplicate name"),
        (lambda d: d.attr.pop(), "messages"),
        (lambda d: d.attr[0].ClearField("default_value"), "with a default"),
    ],
)
def test_definitions_that_do_not_fit(spoil, message, library):
    op_def = definition("OvlProbeSpoilt")
    spoil(op_def)
    with pytest.raises(ValueError, match=message):
        libraries.register_op(op_def, library)


def test_a_missing_library(tmp_path):
    with pytest.raises(OSError, match=r"missing\.so"):
        libraries.register_op(definition("OvlProbeMissing"), tmp_path / "missing.so")


def test_a_library_cleared_before_it_is_registered(tmp_path, monkeypatch):
    monkeypatch.setenv("OVL_TF_CACHE", str(tmp_path))
    library = probe.library()
    cache.clear_op_cache()
    libraries.register_op(definition("OvlProbeCleared"), library)
    assert_array_equal(call(values(), name="OvlProbeCleared")[0], 2 * values())


@pytest.mark.parametrize(
    ("module", "name"), [(tf, "__version__"), (tf.version, "GIT_VERSION")], ids=["release", "build"]
)
def test_upgrading_tensorflow_rebuilds_the_hosts_and_no_unit(module, name, monkeypatch):
    unit = probe.library()
    assert libraries.build_host() and libraries.build_xla()
    monkeypatch.setattr(module, name, "2.99.0")
    assert cache.find(libraries.host_artefact()) is None
    assert cache.find(libraries.xla_artefact()) is None
    assert cache.find(build.unit_artefact(probe.SOURCE, "the probe unit")) == unit
