"""What the language needs from the layers above it, which they fill in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from ovl_tf.dispatch.inputs import Input, read_array


class Site(Protocol):
    """Where an operator was applied: what a framework needs to run it later as if it ran there."""

    @property
    def is_differentiable(self) -> bool:
        """Whether a gradient may be taken through an op that runs there."""


class Framework(Protocol):
    """TensorFlow, as far as applying an operator is concerned."""

    def read(self, value: Any) -> Input | None:
        """The input as it is now, or None if `value` holds none of the framework's tensors."""

    def site_of(self, inputs: Sequence[Any]) -> Site | None:
        """For an operator that is being applied to these. None if there is nothing to remember."""

    def plain_python(self) -> AbstractContextManager[object]:
        """A context in which the framework rewrites no Python function."""

    def convert(self, handle: Any) -> Any:
        """The framework's tensor for a handle with one output."""


# None until the user has imported TensorFlow.
framework: Callable[[], Framework | None] = lambda: None  # noqa: E731

# The operators behind a handle's `+`, `<` and so on, by their names in stdops.
infix: dict[str, Callable[..., Any]] = {}


def read_input(value: Any, name: str, beside: Sequence[Any]) -> Input:
    loaded = framework()
    return (loaded and loaded.read(value)) or read_array(value, name, beside)


def site_of(inputs: Sequence[Any]) -> Site | None:
    loaded = framework()
    return loaded.site_of(inputs) if loaded else None


def plain_python() -> AbstractContextManager[object]:
    """A context in which no framework rewrites a Python function."""
    loaded = framework()
    return loaded.plain_python() if loaded else nullcontext()
