"""Which of a kernel's values are functions of its counters alone, and which are the same one."""

from __future__ import annotations

from collections.abc import Hashable, Set

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import Compute, Kernel, Load, Operand, Role, Value, operands, walk


class ValueNumbers:
    """A value that comes from a local buffer counts as a counter of its own."""

    def __init__(self, kernel: Kernel) -> None:
        self.definitions: dict[Operand, Compute] = {}
        self._forms = Forms(kernel.body)
        self._counters: dict[Operand, frozenset[Value]] = {}
        self._first: dict[Operand, Value] = {}
        by_meaning: dict[Hashable, Value] = {}
        for s in walk(kernel.body):
            if isinstance(s, Compute):
                self.definitions[s.result] = s
            elif not isinstance(s, Load) or s.buffer.role is Role.LOCAL:
                continue
            self._counters[s.result] = frozenset().union(*map(self.counters, operands(s)))
            kind = s.primitive if isinstance(s, Compute) else s.buffer
            meaning = kind, s.result.dtype, *map(self.first, operands(s))
            self._first[s.result] = by_meaning.setdefault(meaning, s.result)

    def counters(self, operand: Operand) -> frozenset[Value]:
        """Those that it may depend on."""
        if not isinstance(operand, Value):
            return frozenset()
        return self._counters.get(operand, frozenset([operand]))

    def is_fixed_by(self, operand: Operand, known: Set[Value]) -> bool:
        return operand in known or self.counters(operand) <= known

    def first(self, operand: Operand) -> Operand:
        """The first value that is computed in the same way, though perhaps in another block."""
        return self._first.get(operand, operand)

    def form(self, operand: Operand) -> Dim:
        """Over first values."""
        form = self._forms.of(operand)
        firsts = {v: dims.of(self._first[v]) for v in values_in(form) if v in self._first}
        return dims.substitute(form, firsts)
