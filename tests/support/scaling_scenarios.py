"""What needs a process of its own, since TensorFlow's devices and cluster are set up once."""

import json
import logging
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose
from support.recurrent_checks import UNITS, randomise

import ovl_tf as ovl
from ovl_tf.hosts.tensorflow import libraries
from ovl_tf.runtime.toolchain import ToolchainError

X = np.random.default_rng(0).normal(size=(6, 4, 5)).astype(np.float32)


@ovl.operator
def scaled_cube(x, scales):
    (row, unit), y = ovl.position_in(x.shape), ovl.output_like(x)
    y[row, unit] = scales[unit] * x[row, unit] * x[row, unit] * x[row, unit]
    return y


class Model(keras.layers.Layer):
    def __init__(self, is_ours):
        super().__init__()
        self.is_ours, self.lstm = is_ours, (ovl if is_ours else keras).layers.LSTM(UNITS)
        self.lstm.build(X.shape)
        self.scales = self.add_weight([UNITS])
        randomise(self)

    def call(self, x):
        h = self.lstm(x)
        return (
            ovl.as_tensorflow(scaled_cube(h, self.scales)) if self.is_ours else self.scales * h**3
        )

    def gradients(self, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(self(x)))
        return tape.gradient(loss, self.trainable_variables)


def assert_single_device_gradients(strategy, *wrappers):
    """Each of two replicas takes half of the batch."""
    assert strategy.num_replicas_in_sync == 2
    with strategy.scope():
        model = Model(is_ours=True)
    halves = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(X[context.replica_id_in_sync_group :: 2])
    )
    expected = Model(is_ours=False).gradients(tf.constant(X))
    for wrap in wrappers:
        gradients = wrap(strategy, model.gradients)(halves)
        for found, wanted in zip(gradients, expected, strict=True):
            assert_allclose(strategy.reduce("sum", found, None), wanted, 0, 2e-5)


def eagerly(strategy, step):
    return lambda x: strategy.run(step, (x,))


def in_a_function(strategy, step):
    return tf.function(eagerly(strategy, step), autograph=False)


def under_xla(strategy, step):
    """Each replica has its own trace, since a shared one reads Keras's variables on one device."""
    return in_a_function(strategy, lambda x: tf.function(step, jit_compile=True)(x))


def assert_xla_is_loaded_late_and_its_failure_costs_only_xla(use_without_xla):
    def cube(x):
        return ovl.as_tensorflow(scaled_cube(tf.sin(x) + 1, tf.ones(UNITS))) * 2 - 1

    def check(function):
        x = np.linspace(0, 1, 2 * UNITS, dtype=np.float32).reshape(2, UNITS)
        spec = tf.TensorSpec([None, UNITS])
        found = function.get_concrete_function(spec)(tf.constant(x))
        assert_allclose(found, (np.sin(x) + 1) ** 3 * 2 - 1, 1e-5)

    with mock.patch.object(
        libraries, "build_xla", side_effect=ToolchainError("no header é")
    ) as build:
        use_without_xla()
        assert not build.called
        with pytest.raises(tf.errors.UnimplementedError, match=r"jit_compile=False.*no header é"):
            check(tf.function(cube, jit_compile=True))
        tf.config.optimizer.set_jit("autoclustering")
        build.reset_mock()
        check(tf.function(cube))
        assert build.called  # so the op was in a cluster, which ran without XLA instead
        tf.config.optimizer.set_jit(False)

    def compile_in_a_thread(number):
        function = tf.function(lambda x: cube(x + 0 * number), jit_compile=True, autograph=False)
        if number == 0:  # this holds the GIL while it compiles
            assert "ovl_tf" in function.experimental_get_compiler_ir(tf.ones([2, UNITS]))()
        check(function)

    with ThreadPoolExecutor(3) as executor:
        list(executor.map(compile_in_a_thread, range(3)))


def mirrored():
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    assert_xla_is_loaded_late_and_its_failure_costs_only_xla(
        lambda: assert_single_device_gradients(strategy, eagerly, in_a_function)
    )
    assert_single_device_gradients(strategy, under_xla)
    print("done")


def worker(index, ports):
    logger = logging.getLogger("ovl_tf")  # which reports each run of the compiler
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.setLevel(logging.DEBUG)
    cluster = {"worker": [f"localhost:{port}" for port in ports]}
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    assert_single_device_gradients(tf.distribute.MultiWorkerMirroredStrategy(), in_a_function)
    print("done")
