"""Recurrent layers that return sequences. A training step is forward plus every gradient."""

import importlib.util
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import ovl_tf as ovl
from benchmarks.rows import row_parser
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
STEPS = (1, 1, 64, 64), (1, 1, 512, 1024), (8, 1, 512, 1024), (32, 1, 512, 1024), (64, 1, 256, 256)
HAS_PEERS = all(map(importlib.util.find_spec, ("torch", "onnx", "onnxruntime")))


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


def torch_run(kind: str, x: Any, dy: Any, training: bool) -> Run:
    import torch

    torch.set_num_threads(cpu.thread_count())
    layer = getattr(torch.nn, kind)(x.shape[2], dy.shape[2])  # time first, which suits it best
    x, dy = (torch.tensor(t.numpy()).transpose(0, 1).contiguous() for t in (x, dy))
    x.requires_grad_()

    def run() -> Any:
        with torch.set_grad_enabled(training):
            y, _ = layer(x)
            return torch.autograd.grad(y, [x, *layer.parameters()], dy) if training else y

    return run


def onnx_run(kind: str, x: Any, units: int) -> Run:
    """Its weights are constants of the model, so it packs them once."""
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    width, rng = {"LSTM": 4, "GRU": 3}[kind] * units, np.random.default_rng(0)
    shapes = {"W": (1, width, x.shape[2]), "R": (1, width, units), "B": (1, 2 * width)}
    weights = [
        numpy_helper.from_array(rng.uniform(-0.05, 0.05, shape).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    node = helper.make_node(kind, ["X", *shapes], ["Y"], hidden_size=units, **options)
    ends = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in "XY")
    model = helper.make_model(
        helper.make_graph([node], kind, *ends, weights),
        opset_imports=[helper.make_opsetid("", 14)],
        ir_version=8,
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = cpu.thread_count()
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
    inputs = {"X": np.ascontiguousarray(np.transpose(x, (1, 0, 2)))}
    return lambda: session.run(None, inputs)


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
    if kind == "LSTM" and steps > 1:
        runs["products"] = product_run(x, units, training)
    if kind in ("LSTM", "GRU") and HAS_PEERS:
        runs["PyTorch"] = torch_run(kind, x, dy, training)
        if not training:
            runs["ONNX"] = onnx_run(kind, x, units)
    return runs


def table(kind: str, training: bool, shapes: Sequence[tuple[int, ...]]) -> None:
    print(f"  {kind}, {'training' if training else 'inference'}: each peer's time over ours")
    ratios = defaultdict(list)
    for shape in shapes:
        times = in_turns(peers(kind, shape, training), rounds=5, pause=0.15)
        ours, times["Keras"] = times.pop("ovl_tf"), min(times["Keras"], times.pop("XLA"))
        if "ONNX" in times:
            times["the better of those two"] = min(times["PyTorch"], times["ONNX"])
        for name in sorted(times, key=lambda name: name not in ("Keras", "products")):
            ratios[name].append(times[name] / ours)
        row = "".join(f"  {name} {values[-1]:5.2f}x" for name, values in ratios.items())
        print(f"    {shape!s:<20}{ours * 1e3:8.2f} ms{row}", flush=True)
    row = "".join(f"  {n} {statistics.geometric_mean(v):5.2f}x" for n, v in ratios.items())
    print(f"    {'geometric mean':<31}{row}")


TABLES = {
    "lstm_training": ("LSTM", True, SHAPES),
    "lstm_inference": ("LSTM", False, SHAPES),
    "lstm_step": ("LSTM", False, STEPS),
    "gru_training": ("GRU", True, SHAPES),
    "gru_inference": ("GRU", False, SHAPES),
    "gru_step": ("GRU", False, STEPS),
    "layer_norm_training": ("layer-norm LSTM", True, SHAPES),
}


def main(arguments: Sequence[str] = ()) -> None:
    options = row_parser("recurrent", TABLES).parse_args(arguments)
    if not HAS_PEERS:
        print('  PyTorch and ONNX Runtime are left out: pip install ".[bench]"')
    for name in options.rows or TABLES:
        kind, training, shapes = TABLES[name]
        table(kind, training, shapes[:1] if options.small else shapes)
