"""Python's operators over a Builder, for passes that write code of their own."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.dims import Dim, Poly
from ovl_tf.ir.nodes import FALSE, TRUE, Const, Operand, Value, dim_operand
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import int64
from ovl_tf.transforms.builder import Builder


def _infix(primitive: Primitive, reflected: bool = False) -> Callable[[Any, Any], Term]:
    def apply(self: Term, other: Any) -> Term:
        arguments = self.operand, self.like(other)
        return self.of(primitive, *(arguments[::-1] if reflected else arguments))

    return apply


class Term:
    """An operand. Any primitive is a method: `x.cos()`, `a.less(b)`."""

    def __init__(self, builder: Builder, operand: Operand) -> None:
        self.builder = builder
        self.operand = operand

    def like(self, other: Term | Operand | float) -> Operand:
        if isinstance(other, Term):
            return other.operand
        return (
            other if isinstance(other, (Value, Const, Poly)) else Const(other, self.operand.dtype)
        )

    def of(self, primitive: Primitive, *arguments: Operand) -> Term:
        return Term(self.builder, self.builder.compute(primitive, *arguments))

    def __getattr__(self, name: str) -> Callable[..., Term]:
        return lambda *others: self.of(p.BY_NAME[name], self.operand, *map(self.like, others))

    def only_if(self, condition: Term) -> Term:
        """This where the condition holds, and zero elsewhere."""
        return self.of(p.WHERE, condition.operand, self.operand, self.like(0))

    def __neg__(self) -> Term:
        return self.negative()

    __add__, __radd__ = _infix(p.ADD), _infix(p.ADD, reflected=True)
    __sub__, __rsub__ = _infix(p.SUBTRACT), _infix(p.SUBTRACT, reflected=True)
    __mul__, __rmul__ = _infix(p.MULTIPLY), _infix(p.MULTIPLY, reflected=True)
    __truediv__, __rtruediv__ = _infix(p.DIVIDE), _infix(p.DIVIDE, reflected=True)


def emit_form(builder: Builder, form: Dim, values: Mapping[Operand, Operand]) -> Operand:
    """Computes a polynomial over sizes and over values that `values` gives the copies of."""
    total = Term(builder, dim_operand(0))
    for monomial, factor in dims.terms(form):
        term = Term(builder, dim_operand(abs(factor)))
        for atom in monomial:
            term *= values[atom] if isinstance(atom, Value) else dims.of(atom)
        total = total + term if factor > 0 else total - term
    return total.operand


def all_in_range(builder: Builder, index: Iterable[Operand], shape: Iterable[Dim]) -> Operand:
    inside: Operand = TRUE
    for component, size in zip(index, shape, strict=True):
        test = builder.compute(p.IN_RANGE, component, dim_operand(size))
        inside = builder.compute(p.AND, inside, test)
    return inside


@contextlib.contextmanager
def when(builder: Builder, condition: Operand) -> Iterator[None]:
    """What is built in this context runs only where the condition holds."""
    condition = builder.decided(condition)
    if condition == TRUE:
        yield
        return
    with builder.arm(condition) as body:
        yield
    if condition != FALSE:
        builder.branch(condition, body)


@contextlib.contextmanager
def repeat(builder: Builder, count: Operand, name: str = "") -> Iterator[Value]:
    """What is built in this context is the body of a loop."""
    index = Value(int64, name)
    with builder.loop_body() as body:
        yield index
    builder.loop(index, count, body)


@contextlib.contextmanager
def each_index(builder: Builder, shape: Iterable[Dim]) -> Iterator[tuple[Value, ...]]:
    with contextlib.ExitStack() as loops:
        yield tuple(loops.enter_context(repeat(builder, dim_operand(size))) for size in shape)
