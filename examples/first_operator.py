"""A first operator, with its gradient.

Soft shrinkage moves each value towards zero by a fixed width, and stops at zero. In stock
TensorFlow that is five ops, each a pass over memory. As an operator it is one op and one pass.
"""

from typing import Any

import numpy as np
import tensorflow as tf

import ovl_tf as ovl


@ovl.operator()
def softshrink(x: Any, width: float = 0.5) -> Any:  # no default: a tensor; a default: a constant
    pos = ovl.position_in(x.shape)  # one worker for each element
    y = ovl.output_like(x)
    if abs(x[pos]) <= width:
        y[pos] = 0
    else:
        y[pos] = x[pos] - ovl.sign(x[pos]) * width
    return y


# A gradient takes the inputs, then the outputs' gradients, and returns the inputs' gradients.
@ovl.gradient(softshrink)
@ovl.operator()
def softshrink_grad(x: Any, dy: Any, width: float = 0.5) -> Any:
    pos = ovl.position_in(x.shape)
    dx = ovl.output_like(x)
    dx[pos] = 0 if abs(x[pos]) <= width else dy[pos]
    return dx


def stock_softshrink(x: tf.Tensor, width: float) -> tf.Tensor:
    return tf.sign(x) * tf.nn.relu(tf.abs(x) - width)


def main() -> None:
    values = np.array([-2.0, -0.25, 0.0, 0.25, 2.0])
    print(f"On NumPy arrays: softshrink({values}) = {ovl.evaluate(softshrink(values))}")

    # Odd sizes leave a part-filled vector at the end, which is where kernels tend to go wrong.
    x = tf.Variable(tf.random.stateless_normal([37, 1001], seed=[0, 0]))
    with tf.GradientTape(persistent=True) as tape:
        y = ovl.as_tensorflow(softshrink(x, width=0.3))
        stock_y = stock_softshrink(x, width=0.3)
        loss, stock_loss = tf.nn.l2_loss(y), tf.nn.l2_loss(stock_y)
    np.testing.assert_allclose(y, stock_y, rtol=1e-6)
    np.testing.assert_allclose(tape.gradient(loss, x), tape.gradient(stock_loss, x), rtol=1e-6)
    print(f"In TensorFlow: values and gradients match the stock ops on a {x.shape} tensor.")


if __name__ == "__main__":
    main()
