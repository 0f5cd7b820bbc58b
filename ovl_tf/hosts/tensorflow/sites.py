"""Remembers where an operator was applied: the scope, and the tapes that would record an op there.

Tapes have no names. So each application has a marker, a tensor that exactly those tapes watch, and
sets of tapes are compared by counting the active ones that watch some markers.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from ovl_tf.dispatch.handles import Application, Output
from ovl_tf.dispatch.inputs import Input
from ovl_tf.errors import GradientError
from ovl_tf.frontend.frames import here
from ovl_tf.hosts.tensorflow import private


class Site:
    __slots__ = ("is_differentiable", "marker", "scope", "tapes")

    def __init__(self, scope: private.Scope, marker: Any = None, tapes: int = 0) -> None:
        self.scope = scope
        self.marker = marker
        self.tapes = tapes  # their number
        self.is_differentiable = tapes > 0 or scope.graph is not None


_PLAIN = Site(private.EAGER)


def site_of(inputs: Sequence[Input | Output]) -> Site | None:
    if private.is_plain():
        return None
    scope = private.current_scope()
    if not private.has_no_tapes():
        values, before = [], _PLAIN
        for item in inputs:
            if isinstance(item, Input):
                values.append(item.value)
            elif (tensor := converted(item)) is not None:
                values += tensor, site(item.application).marker
            elif site(item.application).tapes:
                before = site(item.application)
                values.append(before.marker)
        if before.tapes and _goes_on(before, scope, values):
            return before
        marker = private.new_marker()
        if tapes := private.count_tapes(values, marker):
            return Site(scope, marker, tapes)
    return None if scope is private.EAGER else Site(scope)


def _goes_on(before: Site, scope: private.Scope, values: Sequence[Any]) -> bool:
    """Most chains have one site from end to end, which leaves nothing to compare later."""
    if before.scope != scope or private.count_tapes([before.marker]) != before.tapes:
        return False
    return len(values) == 1 or private.count_tapes(values) == before.tapes


def site(application: Application) -> Site:
    return application.site or _PLAIN  # type: ignore[return-value]


def converted(output: Output) -> Any:
    """The tensor that an output has become, or None."""
    tensors = output.application.tensors
    tensor = None if tensors is None else tensors[output.number]
    return tensor() if type(tensor) is weakref.ref else tensor


def release(output: Output) -> None:
    """A long chain of handles must not keep the tensors along it that nobody else holds."""
    if type(tensor := converted(output)) is private.EagerTensor:
        output.application.tensors[output.number] = weakref.ref(tensor)


def is_still_at(place: Site, values: Sequence[Any]) -> bool:
    """Whether an op on these values, run now, would be one that ran there."""
    if place.scope != private.current_scope() or private.count_tapes(values) != place.tapes:
        return False
    # A tape never stops watching a tensor, so those that watch the marker watch the values too.
    return not place.tapes or private.count_tapes([place.marker]) == place.tapes


def lost_gradient(application: Application) -> GradientError:
    return GradientError(
        f"operator '{application.program.name}' was applied under a GradientTape or "
        "ForwardAccumulator that is no longer recording, so its gradient would be lost. Call "
        "`ovl.as_tensorflow` inside the `with` block, and outside `stop_recording`.",
        here(),
    )
