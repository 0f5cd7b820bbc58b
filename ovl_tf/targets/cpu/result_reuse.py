"""Keeps costly results of one loop for a later loop that would compute them again.

A softmax is the usual case: outputs cannot be read, so its exponentials are written twice.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import replace

from ovl_tf.ir import dims
from ovl_tf.ir.nodes import (
    Allocate,
    Buffer,
    Compute,
    Const,
    Kernel,
    Load,
    Loop,
    Operand,
    Role,
    Statement,
    Store,
    operand_dim,
    stored_buffers,
)
from ovl_tf.transforms.simplify.dead_code import prune

_COSTLY = 15
_LONGEST_LOOP = 1 << 14
_MAX_KEPT = 4


def reuse_between_loops(kernel: Kernel) -> Kernel:
    meanings = _Meanings()
    first: dict[int, tuple[Loop, Compute]] = {}
    kept: dict[Statement, Buffer] = {}
    changed: dict[Statement, tuple[Statement, ...]] = {}
    for loop in kernel.body:
        count = operand_dim(loop.count) if isinstance(loop, Loop) and not loop.running else None
        if isinstance(loop, Loop) and count and 0 < dims.typical(count) <= _LONGEST_LOOP:
            for statement, meaning in meanings.in_loop(loop).items():
                source_loop, source = first.setdefault(meaning, (loop, statement))
                if source_loop is loop or (source not in kept and len(kept) == _MAX_KEPT):
                    continue
                value, shape = source.result, (dims.maximum(count, 0),)
                row = kept.setdefault(source, Buffer(value.name, value.dtype, shape, Role.LOCAL))
                changed[source] = source, Store(row, (source_loop.index,), value)
                changed[statement] = (Load(statement.result, row, (loop.index,)),)
        meanings.versions.update(stored_buffers((loop,)).keys())
    if not kept:
        return kernel
    body: list[Statement] = [Allocate(row, Const(0, row.dtype)) for row in kept.values()]
    for s in kernel.body:
        if isinstance(s, Loop):
            s = replace(s, body=tuple(new for old in s.body for new in changed.get(old, (old,))))
        body.append(s)
    return prune(replace(kernel, body=tuple(body)))


class _Meanings:
    """Numbers values so that those which are equal in the same iteration of two loops agree."""

    def __init__(self) -> None:
        self.versions: Counter[Buffer] = Counter()  # how many statements have written each so far
        self._numbers: dict[Hashable, int] = {}

    def in_loop(self, loop: Loop) -> dict[Compute, int]:
        """Those of the costly computations that every iteration makes."""
        found: dict[Operand, int] = {loop.index: self._number(("index", loop.count))}
        changing = stored_buffers(loop.body)
        for s in loop.body:
            if isinstance(s, Compute):
                key: Hashable = s.primitive, s.result.dtype, *(found.get(a, a) for a in s.arguments)
                found[s.result] = self._number(key)
            elif isinstance(s, Load) and s.buffer not in changing:
                key = s.buffer, self.versions[s.buffer], *(found.get(i, i) for i in s.index)
                found[s.result] = self._number(key)
        costly = (s for s in loop.body if isinstance(s, Compute) and s.primitive.cost >= _COSTLY)
        return {s: found[s.result] for s in costly}

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
