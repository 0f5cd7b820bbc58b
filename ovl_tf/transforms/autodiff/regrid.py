"""Rewrites a sum so that the gradient of one of its loads gathers, where it would scatter.

The terms of a sum can be added in any order, so its loops and its grid are interchangeable. In the
copy each worker adds one term, and the leading axes of the grid say which element it has loaded.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, cast

from ovl_tf.analysis.accesses import determined
from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.reductions import Listing, Reduction
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import Buffer, Compute, Kernel, Load, Operand, Store, Value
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


def regridded(
    listing: Listing, reduction: Reduction, result: Store, load: Load, twin: Buffer
) -> Kernel:
    """Any other load from the same buffer reads `twin`, so as to be left out of the gradient."""
    forms, builder = Forms(listing.kernel.body), Builder()
    counts = {k: listing.counts[k] for k in (*listing.kernel.position, *reduction.summed)}
    index = [forms.of(component) for component in load.index]
    solved = {s.axis: s for axis in range(len(index)) if (s := _solve(index, axis, counts))}
    grid: dict[Value, Dim] = {}
    others: dict[Value, Dim] = {}
    replaced: dict[Value, Dim] = {}  # the old counters, in terms of the new
    for axis, form in enumerate(index):
        if axis in solved:
            replaced |= _change_counters(
                solved[axis], counts, load.buffer.shape[axis], grid, others
            )
        else:
            grid.update((k, counts[k]) for k in counts if k in values_in(form))
    grid |= {k: count for k, count in (counts | others).items() if k not in replaced}
    with builder.block() as body:
        copy = _OneLoad(listing, builder, {k: k for k in grid})
        copy.own, copy.twin, copy.forms, copy.replaced = load, twin, forms, replaced
        copy.values.update({k: emit_form(builder, x, copy.values) for k, x in replaced.items()})
        inside = all_in_range(builder, copy.operands(replaced), (counts[k] for k in replaced))
        with when(builder, inside), copy.under(reduction.guards):
            term = Term(builder, copy.value(reduction.term))
            term = -term if reduction.is_negated else term
            element = tuple(map(copy.value, result.index))
            builder.store(result.buffer, element, term.operand, result.location, accumulate=True)
    shape = tuple(dims.maximum(count, 0) for count in grid.values())
    return replace(listing.kernel, grid=shape, position=tuple(grid), body=tuple(body))


def _change_counters(
    solved: _Solved,
    counts: dict[Value, Dim],
    size: Dim,
    grid: dict[Value, Dim],
    others: dict[Value, Dim],
) -> dict[Value, Dim]:
    """Adds the counters that say which element is loaded to `grid`, and any more to `others`."""
    counter, factor, rest, _ = solved
    if abs(factor) == 1:
        grid[element := Value(int64)] = size
        return {counter: (dims.of(element) - rest) * factor}
    # In `stride * i + k`, only every stride-th `k` reaches a given element.
    (offset,), phase, step, quotient = values_in(rest), Value(int64), Value(int64), Value(int64)
    others[step] = steps = dims.divide_up(counts[offset], factor)
    grid[phase], grid[quotient] = factor, counts[counter] + steps - 1
    return {
        counter: dims.of(quotient) - dims.of(step),
        offset: dims.of(step) * factor + dims.of(phase),
    }


def _solve(index: list[Dim], axis: int, counts: dict[Value, Dim]) -> _Solved | None:
    """For the longest counter of a component that several iterations share, as in `i + k`."""
    used = set(values_in(index[axis]))
    if not used <= counts.keys() or used <= determined(index, counts):
        return None
    elsewhere = {k for form in (*index[:axis], *index[axis + 1 :]) for k in values_in(form)}
    options, own = [], used - elsewhere
    for counter in (k for k in counts if k in own):
        factor, rest = dims.split(index[axis], counter) or (0, 0)
        offsets = [dims.split(rest, k) if k in own else None for k in values_in(rest)]
        is_stride = isinstance(factor, int) and 1 < factor < 1 << 16 and len(offsets) == 1
        if factor in (1, -1) or (is_stride and offsets[0] and offsets[0][0] == 1):
            options.append(_Solved(counter, cast(int, factor), rest, axis))
    return max(options, key=lambda each: dims.typical(counts[each.counter]), default=None)


class _OneLoad(Slice):
    own: Load
    twin: Buffer
    forms: Forms
    replaced: dict[Value, Dim]

    def compute(self, statement: Compute) -> Operand:
        """An index is worked out anew, so that it does not seem to depend on what cancels."""
        form = self.forms.known.get(statement.result)
        if form is None or self.replaced.keys().isdisjoint(values_in(form)):
            return super().compute(statement)
        return emit_form(self.builder, dims.substitute(form, self.replaced), self.values)

    def element(self, access: Load | Store) -> tuple[Buffer, tuple[Operand, ...]]:
        buffer, index = super().element(access)
        return self.twin if buffer is self.own.buffer and access is not self.own else buffer, index
