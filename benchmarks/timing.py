"""Times peers in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Run = Callable[[], Any]


def in_turns(
    runs: Mapping[str, Run], rounds: int = 15, seconds: float = 0.1, pause: float = 0
) -> dict[str, float]:
    """Median seconds per call. In each round, each peer repeats for about `seconds`.

    A `pause` before each turn lets the previous peer's threads stop spinning.
    """
    repeats = {}
    for name, run in runs.items():
        run()
        repeats[name] = max(1, round(seconds / _seconds_per_call(run, 2)))
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(pause)
            samples[name].append(_seconds_per_call(run, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _seconds_per_call(run: Run, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def compare(
    title: str, runs: Mapping[str, Run], tolerance: float | None = 1e-4
) -> dict[str, float]:
    """Prints each peer's time, and its ratio to the first's, having checked that they agree."""
    if tolerance is not None:
        first, *others = (tf.nest.flatten(run()) for run in runs.values())
        for other in others:
            for found, expected in zip(first, other, strict=True):
                scale = max(float(np.max(np.abs(expected))), 1)
                np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)
    times = in_turns(runs)
    base = next(iter(times.values()))
    print(f"  {title}")
    for name, seconds in times.items():
        print(f"    {name:<34}{seconds * 1e3:>10.3f} ms{seconds / base:>8.2f}x", flush=True)
    return times


def forward_and_gradient(
    function: Callable[..., Any], inputs: Sequence[Any], seeds: Sequence[Any], xla: bool = False
) -> Run:
    """One `tf.function` that gives the outputs and, for these seeds, every input's gradient."""

    @tf.function(jit_compile=xla)
    def run(*tensors: Any) -> Any:
        sources, gradients = tensors[: len(inputs)], list(tensors[len(inputs) :])
        with tf.GradientTape() as tape:
            tape.watch(sources)
            outputs = tf.nest.flatten(function(*sources))
        return *outputs, *tape.gradient(outputs, sources, output_gradients=gradients)

    return lambda: run(*inputs, *seeds)


def normal(*shapes: Sequence[int]) -> list[tf.Tensor]:
    return [tf.random.stateless_normal(shape, seed=[0, k]) for k, shape in enumerate(shapes)]
