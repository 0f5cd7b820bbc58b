"""Recurrent layers that return sequences. A training step is forward plus every gradient."""

import importlib.util
import statistics
from collections import defaultdict
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import ovl_tf as ovl
from benchmarks.timing import Run, in_turns, normal
from ovl_tf.runtime import cpu

# batch, steps, inputs, units
SHAPES = (
    (32, 100, 64, 64),
    (32, 100, 128, 128),
    (20, 35, 200, 200),
    (64, 100, 256, 256),
    (20, 35, 650, 650),
    (1, 100, 256, 256),
    (32, 50, 77, 123),
)


class LayerNormCell(keras.layers.Layer):
    """The cell of `layers.LSTM(layer_norm=True)`, in Keras's own ops."""

    def __init__(self, units: int) -> None:
        super().__init__()
        self.state_size = [units, units]

    def build(self, shape: Any) -> None:
        units = self.state_size[0]
        shapes = [(shape[-1], 4 * units), (units, 4 * units), *[(4 * units,)] * 3, *[(units,)] * 2]
        self.all = [self.add_weight(shape) for shape in shapes]

    def call(self, x: Any, states: Any) -> Any:
        def normalised(v: Any) -> Any:
            mean, variance = tf.nn.moments(v, [1], keepdims=True)
            return (v - mean) * tf.math.rsqrt(variance + 1e-5)

        kernel, recurrent, bias, x_scale, h_scale, c_scale, c_shift = self.all
        h, c = states
        z = (
            normalised(tf.matmul(x, kernel)) * x_scale
            + normalised(tf.matmul(h, recurrent)) * h_scale
        )
        i, f, j, o = tf.split(z + bias, 4, axis=1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(j)
        h = tf.sigmoid(o) * tf.tanh(normalised(c) * c_scale + c_shift)
        return h, [h, c]


def layer_run(layer: Any, x: Any, dy: Any, training: bool, xla: bool = False) -> Run:
    @tf.function(jit_compile=xla)
    def run(x: Any, dy: Any) -> Any:
        if not training:
            return layer(x)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = layer(x, training=True)
        return y, tape.gradient(y, [x, *layer.trainable_variables], output_gradients=dy)

    return lambda: run(x, dy)


def torch_run(x: Any, dy: Any, training: bool) -> Run:
    import torch

    torch.set_num_threads(cpu.thread_count())
    layer = torch.nn.LSTM(x.shape[2], dy.shape[2])  # time first, which suits it best
    x, dy = (torch.tensor(t.numpy()).transpose(0, 1).contiguous() for t in (x, dy))
    x.requires_grad_()

    def run() -> Any:
        with torch.set_grad_enabled(training):
            y, _ = layer(x)
            return torch.autograd.grad(y, [x, *layer.parameters()], dy) if training else y

    return run


def product_run(x: Any, units: int, training: bool) -> Run:
    """As many multiply-adds as the layer's products have, in large products by NumPy."""
    batch, steps, inputs = x.shape
    left = np.ones((batch * steps, inputs + units), np.float32)
    right = np.ones((inputs + units, 4 * units), np.float32)
    result = left @ right
    return lambda: [np.matmul(left, right, out=result) for _ in range(3 if training else 1)]


def peers(kind: str, shape: tuple[int, ...], training: bool) -> dict[str, Run]:
    batch, steps, inputs, units = shape
    x, dy = normal([batch, steps, inputs], [batch, steps, units])
    if kind == "layer-norm LSTM":
        ours = ovl.layers.LSTM(units, return_sequences=True, layer_norm=True)
        theirs = keras.layers.RNN(LayerNormCell(units), return_sequences=True)
    else:
        ours, theirs = (
            getattr(m, kind)(units, return_sequences=True) for m in (ovl.layers, keras.layers)
        )
    ours.build(x.shape), theirs.build(x.shape)
    theirs.set_weights(ours.get_weights())
    # Layer norm amplifies rounding from step to step, so only the first steps are compared.
    np.testing.assert_allclose(ours(x[:, :3]), theirs(x[:, :3]), atol=1e-4)
    runs = {
        "ovl_tf": layer_run(ours, x, dy, training),
        "Keras": layer_run(theirs, x, dy, training),
        "XLA": layer_run(theirs, x, dy, training, xla=True),
    }
    if kind == "LSTM":
        runs["products"] = product_run(x, units, training)
        if importlib.util.find_spec("torch"):
            runs["PyTorch"] = torch_run(x, dy, training)
    return runs


def main() -> None:
    if not importlib.util.find_spec("torch"):
        print('  PyTorch is left out: pip install ".[bench]"')
    for kind, training in (
        ("LSTM", True),
        ("LSTM", False),
        ("GRU", True),
        ("layer-norm LSTM", True),
    ):
        print(f"  {kind}, {'training' if training else 'inference'}: each peer's time over ours")
        ratios = defaultdict(list)
        for shape in SHAPES:
            times = in_turns(peers(kind, shape, training), rounds=5, pause=0.15)
            ours, times["Keras"] = times.pop("ovl_tf"), min(times["Keras"], times.pop("XLA"))
            for name, seconds in times.items():
                ratios[name].append(seconds / ours)
            row = "".join(f"  {name} {values[-1]:5.2f}x" for name, values in ratios.items())
            print(f"    {shape!s:<20}{ours * 1e3:8.2f} ms{row}", flush=True)
        row = "".join(f"  {n} {statistics.geometric_mean(v):5.2f}x" for n, v in ratios.items())
        print(f"    {'geometric mean':<31}{row}")
