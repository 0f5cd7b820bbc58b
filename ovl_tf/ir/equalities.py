"""What a program's requirements say about its sizes."""

from __future__ import annotations

from collections.abc import Iterable

from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim, Symbol
from ovl_tf.ir.nodes import Requirement


def solve(requirements: Iterable[Requirement]) -> dict[Symbol, Dim]:
    """Replacements for symbols that are valid in any launch that meets the requirements.

    With them, sizes that are required to be equal are also written alike.
    """
    solved: dict[Symbol, Dim] = {}
    for requirement in requirements:
        if requirement.relation != "==":
            continue
        difference = dims.substitute(requirement.left - requirement.right, solved)
        candidates = {atom for atom in dims.atoms(difference) if isinstance(atom, Symbol)}
        options = []
        for symbol in candidates:
            factor, rest = dims.split(difference, symbol) or (0, 0)
            if factor in (1, -1):
                value = -factor * rest
                options.append((dims.is_nonnegative(value), symbol.order, symbol, value))
        if options:
            *_, symbol, value = max(options, key=lambda option: option[:2])
            solved = {s: dims.substitute(dim, {symbol: value}) for s, dim in solved.items()}
            solved[symbol] = value
    return solved
