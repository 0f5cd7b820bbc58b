"""Decides which of an operator's outputs get the masks of its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np

from ovl_tf._recent import Recent
from ovl_tf.analysis.time_steps import Fate, Steps
from ovl_tf.dispatch.handles import Arguments, Output, to_graph
from ovl_tf.dispatch.inputs import Input

_fates: Recent[Hashable, Fate] = Recent(4096)


class Masks:
    """The masks, each or None, of the `tensors` that gave these outputs."""

    def __init__(
        self, tensors: Sequence[Any], masks: Sequence[Any], outputs: Sequence[Output]
    ) -> None:
        self._masked = [(x, m) for x, m in zip(tensors, masks, strict=False) if m is not None]
        self._tensors, self._outputs = tensors, outputs
        arguments = Arguments()
        self._graph, _ = to_graph(outputs, arguments)
        self._inputs = arguments.inputs
        self._sizes = tuple(item.sizes for item in self._inputs)

    def passed_on(self, in_doubt: Callable[[int], None]) -> list[Any]:
        """Each output's. If `in_doubt` of an output returns, its mask goes by shape alone."""
        results = []
        for number, output in enumerate(self._outputs):
            verdicts = [self._gets(x, len(mask.shape), number) for x, mask in self._masked]
            if None in verdicts:
                in_doubt(number)
                verdicts = [_fits(x, len(mask.shape), output) for x, mask in self._masked]
            masks = [m for (_, m), gets in zip(self._masked, verdicts, strict=True) if gets]
            results.append(functools.reduce(_both, masks) if masks else None)
        return results

    def _gets(self, x: Any, axes: int, output: int) -> bool | None:
        """Whether the output gets the mask of `x`, or None if that cannot be told."""
        number = next((k for k, item in enumerate(self._inputs) if _is_from(item, x)), None)
        fate = Fate.UNREAD if number is None else self._fate(number, axes, output)
        if fate not in (Fate.SPREAD, Fate.UNREAD):
            return None if fate is Fate.MOVED else fate is Fate.KEPT
        others = {
            item: self._fate(k, axes, output)
            for k, item in enumerate(self._inputs)
            if k != number and len(item.sizes) >= axes
        }
        if fate is Fate.SPREAD:  # as the keys of an attention are, whose steps are its queries'
            return False if Fate.KEPT in others.values() else None
        is_unused = number is None
        for item, other in others.items():
            # TensorFlow's own ops may have made this from `x`, in any order.
            is_foreign = not (isinstance(item.value, np.ndarray) or item.variable is not None)
            is_foreign &= not any(_is_from(item, tensor) for tensor in self._tensors)
            if is_unused and is_foreign and other not in (Fate.GONE, Fate.UNREAD):
                return None
        if not _fits(x, axes, self._outputs[output]):
            return False
        alike = [other for item, other in others.items() if item.sizes[:axes] == x.shape[:axes]]
        if Fate.KEPT in alike:  # `x` lends its mask, unless it has an output of its own
            outputs = range(len(self._outputs))
            return number is None or all(
                self._fate(number, axes, k) is Fate.UNREAD for k in outputs
            )
        return None if Fate.MOVED in alike or Fate.SPREAD in alike else True

    def _fate(self, argument: int, axes: int, output: int) -> Fate:
        wiring = tuple((step.program, step.inputs) for step in self._graph.steps)
        key = wiring, self._graph.outputs[output], self._sizes, argument, axes
        return _fates.get(key) or _fates.setdefault(
            key, Steps(self._graph, self._sizes).fate(argument, axes, output)
        )


def _is_from(item: Input, x: Any) -> bool:
    return item.value is x or (
        item.variable is not None and item.variable is getattr(x, "_value", x)
    )


def _fits(x: Any, axes: int, output: Output) -> bool:
    # With no axis left after them, the sizes may match by chance, as in a sum over time.
    has_features = len(output.sizes) > axes or len(output.sizes) == len(x.shape)
    return has_features and tuple(x.shape)[:axes] == output.sizes[:axes]


def _both(one: Any, other: Any) -> Any:
    """A mask of fewer axes covers all that lies along the others."""
    short, long = sorted((one, other), key=lambda mask: len(mask.shape))
    for _ in range(len(long.shape) - len(short.shape)):
        short = keras.ops.expand_dims(short, -1)
    return keras.ops.logical_and(short, long)
