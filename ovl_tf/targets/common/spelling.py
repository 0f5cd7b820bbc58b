"""How types, constants, names and dimensions are written in C++ and CUDA."""

from __future__ import annotations

import math
from collections.abc import Callable

from ovl_tf.ir import dims
from ovl_tf.ir.dims import Atom, Call, Dim, Poly, Symbol
from ovl_tf.ir.names import Names
from ovl_tf.ir.nodes import Buffer, Const, Operand, Program, Value
from ovl_tf.ir.types import DType, bfloat16, bool_, float16, float32, float64, int64, wrap

_TYPES = {
    bool_: "bool",
    float16: "ovl::Half",
    bfloat16: "ovl::BFloat16",
    float32: "float",
    float64: "double",
}


def c_type(dtype: DType) -> str:
    return _TYPES.get(dtype, f"{dtype.name}_t")


def literal(constant: Const) -> str:
    """An expression of exactly the constant's type and bits."""
    dtype, number = constant.dtype, constant.value.item()
    if dtype is bool_:
        return "true" if number else "false"
    if dtype.is_integer:
        digits = "-9223372036854775807 - 1" if number == -(1 << 63) else str(number)
        return f"{c_type(dtype)}{{{digits}{'u' if number >= 1 << 63 else ''}}}"
    if math.isnan(number):
        return f"ovl::nan<{c_type(dtype)}>()"
    if math.isinf(number):
        return f"{'-' if number < 0 else ''}ovl::infinity<{c_type(dtype)}>()"
    if dtype is float64:
        return repr(number)
    texts = (repr(float(f"{number:.{digits}g}")) for digits in range(6, 10))
    return next(text for text in texts if Const(float(text), float32) == constant) + "f"


class Spelling:
    """The names in one unit. The user's end in an underscore, so they can clash with nothing."""

    def __init__(self, program: Program) -> None:
        self._names = Names(suffix="_")
        self._inputs = program.inputs

    def name(self, thing: Value | Buffer) -> str:
        return self._names.of(thing, thing.name)

    def fresh(self, wish: str) -> str:
        return self._names.fresh(wish)

    def atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self._names.of(atom, f"{self._inputs[atom.input].name}_size{atom.axis}")
        return self.name(atom) if isinstance(atom, Value) else self._names.of(atom, "size")

    def operand(self, operand: Operand) -> str:
        if isinstance(operand, Const):
            return literal(operand)
        return self.dim(operand) if isinstance(operand, Poly) else self.name(operand)

    def dim(self, dim: Dim, spell: Callable[[Atom], str] | None = None) -> str:
        """As wrapping int64 arithmetic, safe to use as an operand."""
        wrapped = dims.from_terms((atoms, wrap(k, int64)) for atoms, k in dims.terms(dim))
        if isinstance(wrapped, int):
            return literal(Const(wrapped, int64))
        text = dims.format_dim(wrapped, spell or self.atom)
        return text if text.isidentifier() else f"({text})"

    def checked(self, dim: Dim) -> str:
        """As an ovl::Size, which notices overflow and may be unknown."""
        if any(abs(k) >= 1 << 63 for _, k in dims.terms(dim)):
            return "ovl::Size::overflow()"
        return dims.format_dim(dim, self._checked_atom)

    def _checked_atom(self, atom: Atom) -> str:
        if isinstance(atom, Call):
            return (
                f"ovl::size::{atom.function}({self.checked(atom.left)}, {self.checked(atom.right)})"
            )
        return self.atom(atom)
