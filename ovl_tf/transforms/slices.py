"""Copies just the statements that some values are computed by."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping

from ovl_tf.analysis.reductions import Guard, Listing
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import TRUE, Const, Load, Operand
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.terms import when


class Slice(KernelRewriter):
    """It copies each statement once, so use it in one block and in those that it nests in that."""

    def __init__(
        self, listing: Listing, builder: Builder, counters: Mapping[Operand, Operand]
    ) -> None:
        super().__init__()
        self.listing, self.builder = listing, builder
        self.values.update(counters)
        self._holding: list[Guard] = []

    def value(self, operand: Operand) -> Operand:
        for statement in self.listing.behind([operand]):
            if statement.result not in self.values:
                self.statement(statement)
        return self.operand(operand)

    def is_safe(self, load: Load) -> Operand:
        """Whether to carry it out."""
        guards = self.listing.places[load].guards
        return self.all_hold(guard for guard in guards if guard not in self._holding)

    def load(self, load: Load) -> Operand:
        builder, is_safe = self.builder, self.is_safe(load)
        if is_safe == TRUE:
            return super().load(load)
        value = builder.variable(Const(0, load.result.dtype), load.result.name)
        with when(builder, is_safe):
            builder.store(value, (), super().load(load))
        return builder.load(value)

    def test(self, guard: Guard) -> Operand:
        test = self.value(guard.value)
        if guard.limit is not None:
            test = self.builder.compute(p.LESS, test, self.value(guard.limit))
        return test if guard.holds else self.builder.compute(p.INVERT, test)

    def all_hold(self, guards: Iterable[Guard]) -> Operand:
        result: Operand = TRUE
        for guard in guards:
            result = self.builder.compute(p.AND, result, self.test(guard))
        return result

    @contextlib.contextmanager
    def under(self, guards: Iterable[Guard]) -> Iterator[None]:
        with contextlib.ExitStack() as branches:
            for guard in guards:
                branches.enter_context(when(self.builder, self.test(guard)))
                self._holding.append(guard)
                branches.callback(self._holding.pop)
            yield
