"""Chooses the traces that a layer stores, so that they serve as many sizes as its operator does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MethodType
from typing import Any, cast

from ovl_tf.dispatch.fingerprint import fingerprint
from ovl_tf.dispatch.operators import OperatorFunction
from ovl_tf.dispatch.pairing import Pairing
from ovl_tf.errors import StoredOperatorError
from ovl_tf.ir.stored.documents import Variant
from ovl_tf.ir.types import DType
from ovl_tf.ir.wiring import Kind, Spec, may_serve, result_kinds

_MAX_SEEN = 256  # sets of sizes, for each set of dtypes and ranks

Arguments = Sequence[Spec]
# For the first arguments, which may leave unknown some sizes that the second have.
Trace = Callable[[Arguments, Arguments], Variant]


class SeenInputs:
    """The types that a layer has been called with."""

    def __init__(self, known: Iterable[Arguments]) -> None:
        self._by_kinds: dict[tuple[Kind, ...], dict[Arguments, None]] = {}
        for arguments in known:
            self._add(tuple(arguments))

    def add(self, tensors: Sequence[Any]) -> None:
        # A plain function may take what no operator does. That can run, but not be stored.
        with contextlib.suppress(AttributeError, TypeError, ValueError):
            self._add(tuple(Spec(DType(x.dtype), tuple(x.shape)) for x in tensors))

    def _add(self, arguments: Arguments) -> None:
        alike = self._by_kinds.setdefault(tuple(spec.kind for spec in arguments), {})
        if len(alike) < _MAX_SEEN:
            alike[arguments] = None

    def specs(self) -> list[Arguments]:
        return [arguments for alike in list(self._by_kinds.values()) for arguments in list(alike)]


def has_kinds(variant: Variant, arguments: Arguments) -> bool:
    return [spec.kind for spec in variant.arguments] == [spec.kind for spec in arguments]


def fixed_sizes(variant: Variant, arguments: Arguments) -> Iterator[tuple[int, int | None]]:
    """Each size that the variant was traced for, with the one that it is given."""
    for own, given in zip(variant.arguments, arguments, strict=True):
        yield from ((a, b) for a, b in zip(own.sizes, given.sizes, strict=True) if a is not None)


def serves(variant: Variant, arguments: Arguments, with_gradients: bool) -> bool:
    return (
        has_kinds(variant, arguments)
        and all(own == given for own, given in fixed_sizes(variant, arguments))
        and may_serve(variant.graph, arguments, with_gradients)
    )


def best_variant(variants: Sequence[Variant], arguments: Arguments) -> Variant | None:
    fitting = (v for flag in (True, False) for v in variants if serves(v, arguments, flag))
    return next(fitting, None)


def variants_serving(seen: Iterable[Arguments], trace: Trace) -> list[Variant]:
    """A trace for the sizes seen, which is the fastest, and more with sizes left unknown."""
    variants: dict[Arguments, Variant] = {}
    for arguments in seen:
        exact = trace(arguments, arguments)
        has_gradients = serves(exact, arguments, True)
        chosen = best_variant(_narrowest_first(variants.values()), arguments)
        if chosen is None or not _stands_for(chosen, exact, has_gradients):
            # A paired gradient may need a size that the operator itself does not.
            widened = (_widened(exact, trace, flag) for flag in (has_gradients, False))
            variants.update((variant.arguments, variant) for variant in (exact, *widened))
    if not variants:
        raise StoredOperatorError("its inputs are not all tensors that an operator can take.")
    return _narrowest_first(variants.values())


def _narrowest_first(variants: Iterable[Variant]) -> list[Variant]:
    return sorted(variants, key=lambda v: sum(spec.sizes.count(None) for spec in v.arguments))


def _stands_for(wider: Variant, exact: Variant, with_gradients: bool) -> bool:
    """With sizes unknown, Python may have taken another path, in an operator or around them."""
    return (
        _outline(wider) == _outline(exact)
        and all(map(_are_alike, _makings(wider), _makings(exact)))
        and serves(wider, exact.arguments, with_gradients)
    )


def _widened(exact: Variant, trace: Trace, with_gradients: bool) -> Variant:
    """Forgets all sizes if it can, or else those of an axis at a time, and then single ones."""
    places = [(n, k) for n, spec in enumerate(exact.arguments) for k in range(len(spec.sizes))]
    axes = (
        [place for place in places if place[1] == axis] for axis in sorted({k for _, k in places})
    )
    widest = exact
    for forgotten in (places, *axes, *([place] for place in places)):
        arguments = tuple(
            Spec(
                dtype, tuple(None if (n, k) in forgotten else size for k, size in enumerate(sizes))
            )
            for n, (dtype, sizes) in enumerate(widest.arguments)
        )
        if arguments == widest.arguments:
            continue
        try:
            wider = trace(arguments, exact.arguments)
        except Exception:  # the operator needs one of these sizes
            continue
        if _stands_for(wider, exact, with_gradients):
            widest = wider
    return widest


def _outline(variant: Variant) -> object:
    graph = variant.graph
    steps = [(step.program.name, repr(step.inputs)) for step in graph.steps]
    return steps, graph.outputs, result_kinds(graph, [spec.kind for spec in variant.arguments])


def _makings(variant: Variant) -> Iterator[dict[str, Any]]:
    """What each step was traced from, other than sizes."""
    for step in variant.graph.steps:
        pairing = cast(Pairing, step.rule)
        function = cast(OperatorFunction, pairing._operator).function
        yield pairing.constants
        if isinstance(function, MethodType):  # the class form makes a new one for each application
            instance = function.__self__
            yield {**getattr(instance, "__dict__", {}), "": type(instance), ".": function.__func__}
        else:
            yield {"": function}


def _are_alike(one: dict[str, Any], other: dict[str, Any]) -> bool:
    def is_same(a: Any, b: Any) -> bool:
        return a is b or ((mark := fingerprint(a)) is not None and mark == fingerprint(b))

    return one.keys() == other.keys() and all(is_same(one[name], other[name]) for name in one)
