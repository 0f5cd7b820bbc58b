"""A recurrent cell that Keras lacks, trained as one fused op.

It is a minimal gated unit whose candidate is normalised across the units. The task is the adding
problem: give the sum of the two marked numbers in a long sequence.
"""

from typing import Any

import keras
import numpy as np

import ovl_tf as ovl


@ovl.operator()
def normalised_gated_unit(zx: Any, zh: Any, h: Any, gain: Any) -> Any:
    row, units = ovl.position_in(h.shape[0]), h.shape[1]  # one worker for each row
    squares = sum((zx[row, unit] + zh[row, unit]) ** 2 for unit in range(units))
    scale = ovl.rsqrt(squares / units + 1)
    new_h = ovl.output_like(h)
    for unit in range(units):
        candidate = ovl.tanh((zx[row, unit] + zh[row, unit]) * scale * gain[unit])
        gate = ovl.sigmoid(zx[row, units + unit] + zh[row, units + unit] - 4)
        new_h[row, unit] = h[row, unit] + gate * (candidate - h[row, unit])
    return new_h


def adding_problem(count: int, steps: int, rng: np.random.Generator) -> tuple[Any, Any]:
    numbers = rng.random((count, steps))
    marks = rng.permuted(np.tile(np.arange(steps) < 2, (count, 1)), axis=1)
    return np.stack([numbers, marks], axis=-1), (numbers * marks).sum(axis=1)


def main(epochs: int = 5) -> None:
    keras.utils.set_random_seed(0)
    rng, units, steps = np.random.default_rng(0), 32, 50
    params = {"gain": ([units], "ones")}
    cell = ovl.layers.Recurrent(normalised_gated_unit, units, gates=2, params=params)
    model = keras.Sequential([keras.Input((None, 2)), cell, keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    model.fit(*adding_problem(8192, steps, rng), epochs=epochs)
    error = model.evaluate(*adding_problem(1024, steps, rng), verbose=0)
    print(f"Error on new sequences: {error:.4f} (always answering 1 gives 0.1667)")


if __name__ == "__main__":
    main()
