"""Where the adjoints of loads from inputs go.

Loads whose index depends only on counters gather their adjoints in one variable, which is added
to the gradient once, outside the loops that the index does not depend on. Any other load scatters,
unless it is known to read each element once.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ovl_tf.analysis.accesses import accesses_of
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import TRUE, Buffer, Const, Kernel, Load, Operand, Statement, Value
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.terms import all_in_range, emit_form, when


def add_to(builder: Builder, buffer: Buffer, index: tuple[Operand, ...], term: Operand) -> None:
    """Adds to an element of a local buffer."""
    old = builder.load(buffer, index)
    is_first = old == Const(0, old.dtype)
    builder.store(buffer, index, term if is_first else builder.compute(p.ADD, old, term))


class Target(NamedTuple):
    gradient: Buffer
    is_per_worker: bool = False  # it has the grid's shape, and is summed by another op
    is_read_once: bool = False  # no element of the input is loaded twice, so nothing is summed


_Element = tuple[Buffer, tuple[Dim, ...]]


class Sinks:
    def __init__(
        self, kernel: Kernel, copy: KernelRewriter, targets: Mapping[Buffer, Target]
    ) -> None:
        self._kernel, self._copy, self._builder = kernel, copy, copy.builder
        self._targets = targets
        self._elements: dict[Statement, _Element] = {}
        # By the innermost loop index that they depend on; with whether they are surely in range.
        self._scopes: dict[Value | None, dict[_Element, bool]] = defaultdict(dict)
        self._sums: dict[_Element, Buffer] = {}
        accesses = accesses_of(kernel)
        for access in (a for buffer in targets for a in accesses[buffer] if a.is_affine):
            loops = [c for c in access.counters if c not in kernel.position]
            anchor = next((c for c in reversed(loops) if c in access.values), None)
            element = self._elements[access.statement] = access.statement.buffer, access.index
            always_runs = not access.arms and anchor is not None and anchor is loops[-1]
            self._scopes[anchor][element] = self._scopes[anchor].get(element) or always_runs

    @contextlib.contextmanager
    def scope(self, anchor: Value | None) -> Iterator[None]:
        """Around the reverse of a loop's body, or with None, of the worker."""
        builder = self._builder
        for element in self._scopes[anchor]:
            zero = Const(0, element[0].dtype.computed)
            self._sums[element] = builder.variable(zero, f"d_{element[0].name}")
        yield
        for element, is_in_range in self._scopes[anchor].items():
            (buffer, forms), total = element, builder.load(self._sums[element])
            gradient, is_per_worker, _ = self._targets[buffer]
            if is_per_worker:
                builder.store(gradient, self._copy.operands(self._kernel.position), total)
                continue
            index = tuple(emit_form(builder, form, self._copy.values) for form in forms)
            with when(builder, TRUE if is_in_range else all_in_range(builder, index, buffer.shape)):
                builder.store(gradient, index, total, accumulate=True)

    def add(self, load: Load, adjoint: Operand) -> None:
        if load in self._elements:
            add_to(self._builder, self._sums[self._elements[load]], (), adjoint)
        else:
            gradient, _, is_read_once = self._targets[load.buffer]
            index = self._copy.operands(load.index)
            self._builder.store(gradient, index, adjoint, load.location, not is_read_once)
