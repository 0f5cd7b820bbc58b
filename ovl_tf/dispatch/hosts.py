"""What applying an operator needs from the layers above it, which they fill in."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

from numpy.typing import NDArray

from ovl_tf.dispatch.inputs import Input, read_array


class Site(Protocol):
    """Where an operator was applied: what a host needs to run it later as if it ran there."""

    @property
    def is_differentiable(self) -> bool:
        """Whether a gradient may be taken through an op that runs there."""


class Host(Protocol):
    """A framework whose tensors operators take."""

    def read(self, value: Any) -> Input | None:
        """The input as it is now, or None if `value` holds none of the framework's tensors."""

    def plain_signature(self, values: Sequence[Any]) -> Sequence[Hashable] | None:
        """Their dtypes and shapes, if all are eager tensors and there is no site to remember."""

    def site_of(self, inputs: Sequence[Any]) -> Site | None:
        """For an operator that is being applied to these. None if there is nothing to remember."""

    def to_numpy(self, value: Any, name: str) -> NDArray[Any] | None:
        """None unless `value` is one of the framework's tensors or variables."""

    def is_variable(self, value: Any) -> bool: ...

    def assign(self, variable: Any, source: Any, array: Callable[..., NDArray[Any]]) -> None:
        """`array(shape, dtype)` is a new array with the source in it. No shape means its own."""


# None until the user has imported a framework, since nobody can hold its tensors before that.
current: Callable[[], Host | None] = lambda: None  # noqa: E731

# The operators behind a handle's `+`, `<` and so on, by their names in stdops.
infix: dict[str, Callable[..., Any]] = {}


def read_input(value: Any, name: str, beside: Sequence[Any]) -> Input:
    host = current()
    return (host and host.read(value)) or read_array(value, name, beside)


def site_of(inputs: Sequence[Any]) -> Site | None:
    host = current()
    return host.site_of(inputs) if host else None
