import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import ovl_tf as ovl
from ovl_tf.layers import OperatorLayer


@ovl.operator()
def scaled_square(x, scale=1.0):
    pos = ovl.position_in(x.shape)
    y = ovl.output_like(x)
    y[pos] = scale * x[pos] * x[pos]
    return y


@ovl.gradient(scaled_square)
@ovl.operator()
def scaled_square_grad(x, dy, scale=1.0):
    pos = ovl.position_in(x.shape)
    dx = ovl.output_like(x)
    dx[pos] = 2 * scale * x[pos] * dy[pos]
    return dx


class SumAndOrder(ovl.Operator):
    def op(self, a, b, shift):
        pos = ovl.position_in(a.shape)
        total, is_less = ovl.output_like(a), ovl.output(a.shape, ovl.bool_)
        total[pos], is_less[pos] = a[pos] + b[pos] + shift, a[pos] < b[pos]
        return total, is_less


@ovl.operator()
def convert(x, dtype=None):
    pos = ovl.position_in(x.shape)
    y = ovl.output(x.shape, dtype)
    y[pos] = ovl.cast(x[pos], dtype)
    return y


@ovl.operator()
def first_step(x):
    row, column = ovl.position_in([x.shape[0], x.shape[2]])
    y = ovl.output([x.shape[0], x.shape[2]], x.dtype)
    y[row, column] = x[row, 0, column]
    return y


@pytest.fixture
def x(rng):
    return rng.normal(size=(6, 3)).astype(np.float32)


def half_square(x):
    return ovl.as_tensorflow(scaled_square(x, scale=0.5))


class UsersLayer(keras.layers.Layer):
    def call(self, x):
        return half_square(x)


def weights_after_training(x, layer, loss):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3), layer])
    assert model.output_shape == (None, 3)
    model.compile(keras.optimizers.SGD(0.05), loss, jit_compile=False)
    model.fit(x, x, batch_size=4, epochs=2, shuffle=False, verbose=0)
    return np.vstack(model.get_weights())


def stock_layer():
    return keras.layers.Lambda(lambda x: 0.5 * x * x)


def stock_loss(wanted, predicted):
    return 0.5 * tf.square(wanted - predicted)


@pytest.mark.parametrize(
    ("make_layer", "loss"),
    [
        (lambda: OperatorLayer(scaled_square, scale=0.5), stock_loss),
        (UsersLayer, stock_loss),
        (lambda: keras.layers.Lambda(half_square), stock_loss),
        (stock_layer, lambda wanted, predicted: half_square(wanted - predicted)),
    ],
    ids=["OperatorLayer", "Layer.call", "Lambda", "loss"],
)
def test_training_equals_that_with_stock_ops(x, make_layer, loss):
    expected = weights_after_training(x, stock_layer(), stock_loss)
    assert_allclose(weights_after_training(x, make_layer(), loss), expected, atol=1e-6)


def test_a_user_s_layer_passes_its_weight_to_an_operator(x):
    class AddSquaredWeight(keras.layers.Layer):
        def build(self, shape):
            self.weight = self.add_weight(shape=shape[1:], initializer="ones")

        def call(self, x):
            return x + half_square(self.weight)

    model = keras.Sequential([keras.Input((3,)), AddSquaredWeight(dtype="mixed_float16")])
    with tf.GradientTape() as tape:
        y = model(x)
    assert_array_equal(y, x.astype(np.float16) + np.float16(0.5), strict=True)
    assert_array_equal(tape.gradient(y, model.weights), [[6, 6, 6]])


def test_class_form_with_several_inputs_and_outputs(x):
    a, b = keras.Input((3,)), keras.Input((3,))
    model = keras.Model([a, b], OperatorLayer(SumAndOrder, shift=2)([a, b]))
    total, is_less = model.predict([x, x[::-1]], verbose=0)
    assert_array_equal(total, x + x[::-1] + 2, strict=True)
    assert_array_equal(is_less, x < x[::-1], strict=True)


def test_a_plain_function_that_applies_operators(x):
    layer = OperatorLayer(lambda x, scale: scaled_square(x, scale=scale) - x, scale=0.5)
    assert_allclose(layer(x), 0.5 * x * x - x, atol=1e-6)


def test_output_specs_need_no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "nowhere")
    a = keras.Input((None, 11))
    outputs = OperatorLayer(SumAndOrder, shift=-8)([a, a])
    assert [(y.shape, y.dtype) for y in outputs] == [(a.shape, "float32"), (a.shape, "bool")]
    assert OperatorLayer(first_step).compute_output_shape((None, 2, 11)) == (None, 11)
    assert keras.layers.TimeDistributed(OperatorLayer(scaled_square))(a).shape == a.shape


@pytest.mark.parametrize(("policy", "dtype"), [("float64", "float64"), ("mixed_float16", "half")])
def test_the_layer_s_own_keywords(x, policy, dtype):
    layer = OperatorLayer(scaled_square, scale=0.5, name="square", dtype=policy)
    assert layer.name == "square"
    assert layer(keras.Input((3,))).dtype == np.dtype(dtype).name
    narrow = x.astype(dtype)
    assert_array_equal(layer(x), (0.5 * np.float64(narrow) ** 2).astype(dtype), strict=True)


def test_a_keyword_that_the_operator_names_is_a_constant(x):
    layer = OperatorLayer(convert, dtype=ovl.int32)
    for each in (layer, OperatorLayer.from_config(layer.get_config())):
        assert each.compute_dtype == "float32"
        assert_array_equal(each(x), x.astype(np.int32), strict=True)


def test_a_mask_reaches_the_next_layer(rng):
    x = rng.normal(size=(2, 3, 3)).astype(np.float32)
    x[0, 1:] = 0
    layers = [keras.layers.Masking(), OperatorLayer(scaled_square)]
    model = keras.Sequential([keras.Input((None, 3)), *layers, keras.layers.GlobalAvgPool1D()])
    expected = [x[0, 0] ** 2, np.mean(x[1] ** 2, axis=0)]
    assert_allclose(model(x), expected, rtol=1e-6)
    assert_allclose(model.predict(x, verbose=0), expected, rtol=1e-6)


def test_masks_of_several_inputs_combine_and_one_that_does_not_fit_is_dropped():
    x = tf.ones((1, 3, 3))
    masks = [tf.constant([[True, True, False]]), tf.constant([[False, True, True]])]
    layer = OperatorLayer(SumAndOrder, shift=0)
    assert_array_equal(layer.compute_mask([x, x], masks), [[[False, True, False]]] * 2)
    assert_array_equal(layer.compute_mask([x, x], [None, masks[1]]), [masks[1]] * 2)
    assert OperatorLayer(first_step).compute_mask(x, masks[0]) is None


def test_cloning_and_saving_within_the_process(x, tmp_path):
    model = keras.Sequential([keras.Input((3,)), OperatorLayer(scaled_square, scale=0.5, name="s")])
    model.save(tmp_path / "model.keras")
    for copy in (
        keras.models.clone_model(model),
        keras.saving.load_model(tmp_path / "model.keras"),
    ):
        assert copy.layers[0].name == "s"
        assert_allclose(copy(x), 0.5 * x * x, rtol=1e-6)


def test_a_config_from_another_process():
    config = json.loads(json.dumps(OperatorLayer(scaled_square, name="square").get_config()))
    with pytest.raises(ValueError, match="'square' was saved by another process"):
        OperatorLayer.from_config({**config, "reference": "0" * 32})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: OperatorLayer("scaled_square"), "takes an operator"),
        (lambda x: OperatorLayer(scaled_square(np.ones(3))), "takes an operator"),
        (lambda x: OperatorLayer(scaled_square, width=2)(x), "has no constant `width`"),
        (lambda x: OperatorLayer(scaled_square)([x, x]), "takes 1 input tensor"),
        (lambda x: scaled_square(x), r"OperatorLayer\(op\)\(x\)"),
    ],
)
def test_mistakes(mistake, message):
    with pytest.raises(TypeError, match=message):
        mistake(keras.Input((3,)))
