"""Times peers in turns, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

Run = Callable[[], Any]

_SHORT_TURN, _SHORT_PAUSE = 0.05, 0.02  # OpenMP's idle threads spin for several milliseconds


def in_turns(
    runs: Mapping[str, Run], rounds: int = 15, seconds: float = 0.1, pause: float = 0
) -> dict[str, float]:
    """Median seconds per call. In each round, each peer repeats for about `seconds`.

    A `pause` before each turn lets the previous peer's threads stop spinning.
    """
    repeats = {}
    for name, run in runs.items():
        run()
        repeats[name] = max(1, round(seconds / seconds_per_call(run, 2)))
    return _medians(runs, repeats, rounds, pause)


def in_turns_for(seconds: float, runs: Mapping[str, Run]) -> dict[str, float]:
    """As `in_turns`, for long calls that are already warm: 3 to 25 rounds, in about `seconds`."""
    trials = {name: seconds_per_call(run, 1) for name, run in runs.items()}
    repeats = {name: max(1, round(_SHORT_TURN / trial)) for name, trial in trials.items()}
    each_round = sum(trials[name] * repeats[name] + _SHORT_PAUSE for name in runs)
    return _medians(runs, repeats, min(max(int(seconds / each_round), 3), 25), _SHORT_PAUSE)


def _medians(
    runs: Mapping[str, Run], repeats: Mapping[str, int], rounds: int, pause: float
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(pause)
            samples[name].append(seconds_per_call(run, repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def seconds_per_call(run: Run, repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    return (time.perf_counter() - start) / repeats


def assert_agree(found: Any, expected: Any, tolerance: float, name: str) -> None:
    """Floats agree to `tolerance` times the largest expected (at least 1), and the rest exactly."""
    for pair in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        a, b = map(np.asarray, pair)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            raise AssertionError(f"{name}: {a.dtype} {a.shape} against {b.dtype} {b.shape}")
        if np.array_equal(a, b):
            continue
        if a.dtype.kind != "f":
            raise AssertionError(f"{name}: {np.sum(a != b)} of {a.size} elements differ")
        error, bound = np.max(np.abs(a - b)), tolerance * max(np.max(np.abs(b)), 1)
        if not error <= bound < np.inf:
            raise AssertionError(f"{name}: results differ by {error:.3g}, above {bound:.3g}")


def compare(
    title: str, runs: Mapping[str, Run], tolerance: float | None = 1e-4
) -> dict[str, float]:
    """Prints each peer's time, and its ratio to the first's, having checked that they agree."""
    if tolerance is not None:
        (_, ours), *others = runs.items()
        for name, run in others:
            assert_agree(ours(), run(), tolerance, name)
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
