"""Dimensions: plain ints, or polynomials over the sizes that are only known at launch.

Polynomials are kept in one canonical form, so `==` on them means "provably equal". Passes also
build them over a kernel's values, to reason about indices.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

from ovl_tf.errors import OperatorValueError
from ovl_tf.ir.types import int64

MAX_SIZE = 1 << 48  # kOvlMaxSize in cc/ovl/abi.h

# Products and substitutions can double a polynomial at every step, so they stop at these.
_MAX_WEIGHT = 100_000
_MAX_BITS = 4096


class Atom:
    """An integer that a polynomial does not look into."""

    __slots__ = ()

    @property
    def weight(self) -> int:
        """How many atoms it takes to write this one out."""
        return 1

    @property
    def order(self) -> tuple[Any, ...]:
        """A sort key that tells this atom from every other."""
        raise NotImplementedError


@dataclass(frozen=True)
class Symbol(Atom):
    """The size of one axis of one input."""

    input: int
    axis: int

    @property
    def order(self) -> tuple[Any, ...]:
        return 0, self.input, self.axis


@dataclass(frozen=True)
class Call(Atom):
    """`floor_divide` (by a positive divisor), `minimum` or `maximum` of two dimensions."""

    function: str
    left: Dim
    right: Dim

    @cached_property
    def weight(self) -> int:
        return 1 + weight(self.left) + weight(self.right)

    @cached_property
    def order(self) -> tuple[Any, ...]:
        return 1, self.function, _order(self.left), _order(self.right)


Monomial: TypeAlias = tuple[Atom, ...]


class Poly:
    """A sum of products of atoms, with integer coefficients. Never a constant: that is an int."""

    __slots__ = ("_hash", "terms", "weight")
    dtype = int64

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms
        self.weight = sum([atom.weight for monomial, _ in terms for atom in monomial])
        _check_growth(self.weight <= _MAX_WEIGHT)
        self._hash = hash(terms)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        return from_terms((*self.terms, *terms(other)))

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Poly):
            expanded = self.weight * len(other.terms) + other.weight * len(self.terms)
            _check_growth(expanded <= _MAX_WEIGHT)
        return from_terms(
            (tuple(sorted(left + right, key=lambda atom: atom.order)), a * b)
            for left, a in self.terms
            for right, b in terms(other)
        )

    def __neg__(self) -> Poly:
        return Poly(tuple((monomial, -factor) for monomial, factor in self.terms))

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return format_dim(self, repr)


Dim: TypeAlias = int | Poly
Shape: TypeAlias = tuple[Dim, ...]
StaticShape: TypeAlias = tuple[int | None, ...]  # as a caller knows it


def _check_growth(is_moderate: bool) -> None:
    if not is_moderate:
        raise OperatorValueError("the arithmetic on an operator's sizes grows too large to follow.")


def weight(dim: Dim) -> int:
    return dim.weight if isinstance(dim, Poly) else 0


def of(atom: Atom) -> Poly:
    return Poly((((atom,), 1),))


def input_shape(number: int, sizes: Iterable[int | None]) -> Shape:
    """The shape of an input, with its own symbol for each size that is None."""
    return tuple(of(Symbol(number, k)) if size is None else size for k, size in enumerate(sizes))


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(dim, Poly):
        return dim.terms
    return (((), dim),) if dim else ()


def from_terms(items: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[Monomial, int] = {}
    for monomial, factor in items:
        sums[monomial] = sums.get(monomial, 0) + factor
    kept = [term for term in sums.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return sums.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [atom.order for atom in term[0]]))
    return Poly(tuple(kept))


def _order(dim: Dim) -> tuple[Any, ...]:
    return tuple((tuple(atom.order for atom in monomial), k) for monomial, k in terms(dim))


def atoms(dim: Dim) -> Iterator[Atom]:
    """The atoms that `dim` multiplies and adds, with repeats."""
    return (atom for monomial, _ in terms(dim) for atom in monomial)


def symbols(dim: Dim) -> Iterator[Symbol]:
    """Every symbol that `dim` depends on, with repeats."""
    for atom in atoms(dim):
        if isinstance(atom, Symbol):
            yield atom
        elif isinstance(atom, Call):
            yield from symbols(atom.left)
            yield from symbols(atom.right)


def product(factors: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for factor in factors:
        result = result * factor
    return result


def strides(shape: Sequence[Dim]) -> list[Dim]:
    """The distance in elements between neighbours along each axis of a dense tensor."""
    return [product(shape[axis + 1 :]) for axis in range(len(shape))]


def split(dim: Dim, atom: Atom) -> tuple[Dim, Dim] | None:
    """The `factor` and `rest` with `dim == factor * atom + rest`, if `dim` is linear in `atom`."""
    if any(monomial.count(atom) > 1 for monomial, _ in terms(dim)):
        return None
    factor = from_terms(
        (tuple(other for other in monomial if other != atom), k)
        for monomial, k in terms(dim)
        if atom in monomial
    )
    return factor, from_terms(term for term in terms(dim) if atom not in term[0])


def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """The caller sees to it that a symbolic divisor is positive."""
    if isinstance(divisor, int):
        if isinstance(dividend, int):
            return dividend // divisor
        if divisor < 0:
            return floor_divide(-dividend, -divisor)
    if dividend == divisor:
        return 1
    whole, rest = _divide_terms(dividend, divisor)
    if isinstance(rest, int) and isinstance(divisor, int):
        return whole + rest // divisor
    return whole if rest == 0 else whole + of(Call("floor_divide", rest, divisor))


def _divide_terms(dividend: Dim, divisor: Dim) -> tuple[Dim, Dim]:
    """The quotient of the terms that `divisor` divides exactly, and the sum of the others."""
    if len(terms(divisor)) != 1:
        return 0, dividend
    ((divisor_atoms, divisor_factor),) = terms(divisor)
    whole, rest = [], []
    for monomial, factor in terms(dividend):
        left = list(monomial)
        for atom in divisor_atoms:
            if atom in left:
                left.remove(atom)
        if factor % divisor_factor == 0 and len(left) == len(monomial) - len(divisor_atoms):
            whole.append((tuple(left), factor // divisor_factor))
        else:
            rest.append((monomial, factor))
    return from_terms(whole), from_terms(rest)


def divide_up(dividend: Dim, divisor: Dim) -> Dim:
    return floor_divide(dividend + divisor - 1, divisor)


def mod(dividend: Dim, divisor: Dim) -> Dim:
    return dividend - divisor * floor_divide(dividend, divisor)


def minimum(left: Dim, right: Dim) -> Dim:
    if is_nonnegative(right - left):
        return left
    return right if is_nonnegative(left - right) else of(Call("minimum", left, right))


def maximum(left: Dim, right: Dim) -> Dim:
    if is_nonnegative(left - right):
        return left
    return right if is_nonnegative(right - left) else of(Call("maximum", left, right))


CALLS: Mapping[str, Callable[[Dim, Dim], Dim]] = {
    "floor_divide": floor_divide,
    "minimum": minimum,
    "maximum": maximum,
}


def substitute(dim: Dim, values: Mapping[Any, Dim]) -> Dim:
    """`dim` with atoms replaced, all at once."""
    if isinstance(dim, int):
        return dim

    def replaced(atom: Atom) -> Dim:
        if atom in values:
            return values[atom]
        if isinstance(atom, Call):
            left, right = substitute(atom.left, values), substitute(atom.right, values)
            # The requirement that a divisor be positive fails before anybody uses this.
            if atom.function == "floor_divide" and right == 0:
                return 0
            return CALLS[atom.function](left, right)
        return of(atom)

    parts: list[tuple[Monomial, int]] = []
    written = 0
    for monomial, factor in dim.terms:
        part: Dim = factor
        for atom in monomial:
            part = part * replaced(atom)
            _check_growth(all(k.bit_length() <= _MAX_BITS for _, k in terms(part)))
        parts += terms(part)
        written += weight(part)
        _check_growth(written <= _MAX_WEIGHT)
    return from_terms(parts)


def evaluate(dim: Dim, shapes: Sequence[Sequence[int]]) -> int:
    """The value of `dim` for inputs of these shapes."""
    value = substitute(dim, {s: shapes[s.input][s.axis] for s in symbols(dim)})
    assert isinstance(value, int)
    return value


Interval: TypeAlias = tuple[int, int]


def interval(dim: Dim, known: Mapping[Any, Interval] | None = None) -> Interval:
    """Bounds on `dim` for any inputs. `known` bounds the atoms that are not sizes."""
    low = high = 0
    for monomial, factor in terms(dim):
        term = factor, factor
        for atom in monomial:
            corners = [a * b for a in term for b in _atom_interval(atom, known)]
            term = min(corners), max(corners)
        low, high = low + term[0], high + term[1]
    return low, high


def _atom_interval(atom: Atom, known: Mapping[Any, Interval] | None) -> Interval:
    if isinstance(atom, Symbol):
        return 0, MAX_SIZE
    if not isinstance(atom, Call):
        assert known is not None
        return known[atom]
    left, right = interval(atom.left, known), interval(atom.right, known)
    if atom.function == "floor_divide":
        corners = [a // max(b, 1) for a in left for b in right]
        return min(corners), max(corners)
    pick = min if atom.function == "minimum" else max
    return pick(left[0], right[0]), pick(left[1], right[1])


def is_nonnegative(dim: Dim) -> bool:
    """Whether `dim` is provably at least zero."""
    return all(isinstance(a, (Symbol, Call)) for a in atoms(dim)) and interval(dim)[0] >= 0


def typical(dim: Dim) -> int:
    """A plausible value, for choosing between plans."""
    value = substitute(dim, dict.fromkeys(symbols(dim), 1024))
    assert isinstance(value, int)
    return value


def format_dim(dim: Dim, spell: Callable[[Any], str]) -> str:
    """`dim` as text that Python and C read alike, given the spelling of its atoms."""
    text = ""
    for monomial, factor in terms(dim):
        parts = [spell(atom) for atom in monomial]
        if abs(factor) != 1 or not parts:
            parts.insert(0, str(abs(factor)))
        sign = "-" if factor < 0 else "+"
        text += (f" {sign} " if text else sign.strip("+")) + " * ".join(parts)
    return text or "0"
