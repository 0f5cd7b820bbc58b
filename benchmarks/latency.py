"""Waiting: for builds, from an empty cache, and for an eager call on a tiny tensor."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import tensorflow as tf

import ovl_tf as ovl
from benchmarks.timing import compare

# Prints the seconds from applying a new operator to having its result, and the processes started.
_FIRST_USE = """
import sys, time
import tensorflow as tf
import ovl_tf as ovl
started = []
sys.addaudithook(lambda event, _: event == "subprocess.Popen" and started.append(event))
concat, c = tf.ones([256, 4096]), tf.ones([256, 1024])
ovl.as_tensorflow(ovl.stdops.neg(c))
for operator, more in ((ovl.stdops.lstm, []), (ovl.stdops.lstm_grad, [c, c])):
    for bias in range(5):
        start = time.perf_counter()
        ovl.as_tensorflow(operator(concat, c, *more, forget_bias=bias + 0.5))
        print(time.perf_counter() - start)
for size in range(200, 205):
    x = tf.ones([size, size])
    product = ovl.operator(name=f"dot{size}")(ovl.stdops.dot.function)
    start = time.perf_counter()
    ovl.as_tensorflow(product(x, x))
    print(time.perf_counter() - start)
print(len(started))
"""


def builds() -> None:
    with tempfile.TemporaryDirectory() as cache:

        def python(*arguments: str) -> str:
            command, variables = [sys.executable, *arguments], {**os.environ, "OVL_TF_CACHE": cache}
            return subprocess.run(
                command, env=variables, capture_output=True, text=True, check=True
            ).stdout

        start = time.perf_counter()
        python("-m", "ovl_tf", "build")
        print(f"  python -m ovl_tf build: {time.perf_counter() - start:.1f} s")
        for state in ("new", "cached"):
            *seconds, processes = map(float, python("-c", _FIRST_USE).split())
            lstm, lstm_grad, dot = (statistics.median(seconds[k : k + 5]) for k in (0, 5, 10))
            print(
                f"  {state} operator: lstm {lstm:.3f} s, lstm_grad {lstm_grad:.3f} s, "
                f"dot {dot:.3f} s, {processes:.0f} processes started"
            )


@ovl.operator
def square(x):
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    y[pos] = x[pos] * x[pos]
    return y


def main() -> None:
    builds()
    concat, c = tf.ones([2, 8]), tf.ones([2, 2])
    runs = {
        "tf.square": lambda: tf.square(c),
        "tf.raw_ops.Square": lambda: tf.raw_ops.Square(x=c),
        "tf.multiply": lambda: tf.multiply(c, c),
        "ovl_tf square": lambda: ovl.as_tensorflow(square(c)),
        "ovl_tf lstm": lambda: ovl.as_tensorflow(ovl.stdops.lstm(concat, c, forget_bias=1.0)),
    }
    compare("an eager call", runs, tolerance=None)
