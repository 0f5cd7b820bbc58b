"""The ops in examples/ that TensorFlow lacks, forward plus derived gradient."""

import tensorflow as tf

from benchmarks.timing import compare
from examples import bilinear_sampling, soft_dtw


def main() -> None:
    cost = tf.random.stateless_uniform([32, 100, 100], seed=[0, 0])
    runs = {
        "ovl_tf": soft_dtw.with_gradient(soft_dtw.soft_dtw, cost),
        "stock ops": soft_dtw.with_gradient(soft_dtw.stock_soft_dtw, cost),
        "stock ops under XLA": soft_dtw.with_gradient(
            soft_dtw.stock_soft_dtw, cost, jit_compile=True
        ),
    }
    compare("soft DTW, 32 x 100 x 100", runs, tolerance=1e-3)
    inputs, build = (
        bilinear_sampling.random_inputs((8, 64, 64, 32)),
        bilinear_sampling.with_gradients,
    )
    runs = {
        "ovl_tf": build(bilinear_sampling.sample, *inputs),
        "stock ops": build(bilinear_sampling.stock_sample, *inputs),
        "stock ops under XLA": build(bilinear_sampling.stock_sample, *inputs, jit_compile=True),
    }
    compare("bilinear sampling, 8 x 64 x 64 x 32", runs)
