"""Rewrites a sum so that the gradient of one of its loads gathers, where it would scatter.

The terms of a sum can be added in any order, so its loops and its grid are interchangeable. In the
copy each worker adds one term, and the leading axes of the grid say which element it has loaded.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ovl_tf.analysis.accesses import determined
from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.reductions import Listing, Reduction
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import Kernel, Load, Operand, Store, Value, dim_operand
from ovl_tf.ir.types import int64
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.slices import Slice
from ovl_tf.transforms.terms import Term, all_in_range, emit_form, when


class _Solved(NamedTuple):
    """`counter * factor + rest` is the load's index along `axis`."""

    counter: Value
    factor: int
    rest: Dim
    axis: int


def regridded(listing: Listing, reduction: Reduction, result: Store, load: Load) -> Kernel:
    """Only this load is differentiable in it."""
    forms, builder = Forms(listing.kernel.body), Builder()
    counts = {k: listing.counts[k] for k in (*listing.kernel.position, *reduction.summed)}
    index = [forms.of(component) for component in load.index]
    solved = {s.axis: s for axis in range(len(index)) if (s := _solve(index, axis, counts))}
    elements = {axis: Value(int64) for axis in solved}
    grid: dict[Value, Dim] = {}
    for axis, form in enumerate(index):
        if axis in solved:
            grid[elements[axis]] = load.buffer.shape[axis]
        else:
            grid.update((k, counts[k]) for k in counts if k in values_in(form))
    gone = {each.counter for each in solved.values()}
    grid.update((k, count) for k, count in counts.items() if k not in gone)
    with builder.block() as body:
        copy = _OneLoad(listing, builder, {k: k for k in grid})
        copy.own, copy.elements = load, elements
        inside = all_in_range(builder, [], [])
        for counter, factor, rest, axis in solved.values():
            step = Term(builder, elements[axis]) - emit_form(builder, rest, copy.values)
            step = step if factor > 0 else -step
            if abs(factor) > 1:
                inside = builder.compute(p.AND, inside, step.mod(abs(factor)).equal(0).operand)
            copy.values[counter] = value = step.floor_divide(abs(factor)).operand
            is_counted = builder.compute(p.IN_RANGE, value, dim_operand(counts[counter]))
            inside = builder.compute(p.AND, inside, is_counted)
        with when(builder, inside), copy.under(reduction.guards):
            term = Term(builder, copy.value(reduction.term))
            term = -term if reduction.is_negated else term
            element = tuple(map(copy.value, result.index))
            builder.store(result.buffer, element, term.operand, result.location, accumulate=True)
    shape = tuple(dims.maximum(count, 0) for count in grid.values())
    return replace(listing.kernel, grid=shape, position=tuple(grid), body=tuple(body))


def _solve(index: list[Dim], axis: int, counts: dict[Value, Dim]) -> _Solved | None:
    """For the longest counter of a component that several iterations share, as in `i + k`."""
    used = set(values_in(index[axis]))
    if not used <= counts.keys() or used <= determined(index, counts):
        return None
    elsewhere = {k for form in (*index[:axis], *index[axis + 1 :]) for k in values_in(form)}
    options = []
    for counter in counts:
        factor, rest = dims.split(index[axis], counter) or (0, 0)
        if counter not in elsewhere and isinstance(factor, int) and 0 < abs(factor) < 1 << 16:
            options.append(_Solved(counter, factor, rest, axis))
    return max(options, key=lambda each: dims.typical(counts[each.counter]), default=None)


class _OneLoad(Slice):
    own: Load
    elements: dict[int, Value]

    def load(self, load: Load) -> Operand:
        if load is self.own:
            index = tuple(self.elements.get(k, x) for k, x in enumerate(self.operands(load.index)))
            return self.builder.load(load.buffer, index, load.location, load.result.name)
        value = super().load(load)
        is_same = load.buffer is self.own.buffer
        return self.builder.compute(p.STOP_GRADIENT, value) if is_same else value
