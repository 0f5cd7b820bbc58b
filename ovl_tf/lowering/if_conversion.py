"""Makes branches cheap for vector code, where lanes that disagree run both sides.

Stores that both sides make to one element become a single store after the branch, and a branch
with only a little arithmetic in it becomes a `where`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    TRUE,
    Allocate,
    Block,
    Buffer,
    Compute,
    Const,
    If,
    Load,
    Loop,
    Operand,
    Program,
    Role,
    Statement,
    Store,
    Value,
    stored_buffers,
    walk,
)
from ovl_tf.ir.types import bool_

_MAX_SPECULATED_COST = 48


def convert_ifs(program: Program) -> Program:
    kernels = (replace(kernel, body=_block(kernel.body)) for kernel in program.kernels)
    return replace(program, kernels=tuple(kernels))


def _block(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, If) and _is_cheap(statement):
            result += _flattened((statement,), None)
        elif isinstance(statement, If):
            branch = If(statement.condition, _block(statement.then), _block(statement.otherwise))
            before, branch, after = _merge_stores(branch)
            middle = _flattened((branch,), None) if _is_cheap(branch) else (branch,)
            result += *before, *middle, *after
        elif isinstance(statement, Loop):
            result.append(replace(statement, body=_block(statement.body)))
        else:
            result.append(statement)
    return tuple(result)


def _sole_stores(block: Block) -> dict[Buffer, Store]:
    """The plain stores that always happen and are the block's only ones to their output."""
    counts = Counter(s.buffer for s in walk(block) if isinstance(s, Store))
    return {
        s.buffer: s
        for s in block
        if isinstance(s, Store)
        and s.buffer.role is not Role.LOCAL
        and counts[s.buffer] == 1
        and not s.accumulate
    }


def _merge_stores(branch: If) -> tuple[Block, If, Block]:
    before: list[Statement] = []
    after: list[Statement] = []
    replaced: dict[Statement, Statement] = {}
    others = _sole_stores(branch.otherwise)
    for buffer, store in _sole_stores(branch.then).items():
        if buffer in others and others[buffer].index == store.index:
            chosen = Buffer("", store.value.dtype, (), Role.LOCAL)
            value = Value(chosen.dtype)
            before.append(Allocate(chosen, Const(0, chosen.dtype)))
            replaced.update({s: Store(chosen, (), s.value) for s in (store, others[buffer])})
            after += Load(value, chosen, ()), replace(store, value=value)
    then, otherwise = (
        tuple(replaced.get(s, s) for s in arm) for arm in (branch.then, branch.otherwise)
    )
    return tuple(before), If(branch.condition, then, otherwise), tuple(after)


def _is_cheap(branch: If) -> bool:
    cost = 0
    for s in walk(branch.then + branch.otherwise):
        if isinstance(s, (Compute, If)):
            cost += s.primitive.cost if isinstance(s, Compute) else 1
        elif not (isinstance(s, (Load, Store, Allocate)) and s.buffer.is_variable):
            return False
    return cost <= _MAX_SPECULATED_COST


def _flattened(block: Block, mask: Operand | None) -> Iterator[Statement]:
    """Nested branches combine their conditions, so each store chooses only once."""
    own = {s.buffer for s in block if isinstance(s, Allocate)}
    for s in block:
        if isinstance(s, If) and not any(isinstance(x, If) for x in s.then + s.otherwise):
            yield from _flattened(_select(s), mask)
        elif isinstance(s, If):
            opposite = Value(bool_)
            yield Compute(opposite, p.INVERT, (s.condition,))
            for arm, condition in ((s.then, s.condition), (s.otherwise, opposite)):
                both = Value(bool_)
                yield Compute(both, p.AND, (mask or TRUE, condition))
                yield from _flattened(arm, both)
        elif isinstance(s, Store) and mask is not None and s.buffer not in own:
            old, chosen = Value(s.buffer.dtype), Value(s.buffer.dtype)
            yield Load(old, s.buffer, ())
            yield Compute(chosen, p.WHERE, (mask, s.value, old))
            yield replace(s, value=chosen)
        else:
            yield s


def _select(branch: If) -> Block:
    """Runs each side on copies of the variables that it assigns, and then chooses between those."""
    statements = branch.then + branch.otherwise
    own = {statement.buffer for statement in statements if isinstance(statement, Allocate)}
    assigned = [variable for variable in stored_buffers(statements) if variable not in own]
    result: list[Statement] = []
    finals: list[dict[Buffer, Value]] = []
    for arm in (branch.then, branch.otherwise):
        copies = {variable: replace(variable) for variable in assigned}
        for variable, copy in copies.items():
            initial = Value(variable.dtype)
            result += Load(initial, variable, ()), Allocate(copy, initial)
        for s in arm:
            if isinstance(s, (Load, Store)) and s.buffer in copies:
                s = replace(s, buffer=copies[s.buffer])
            result.append(s)
        finals.append({variable: Value(variable.dtype) for variable in assigned})
        result += (Load(final, copies[variable], ()) for variable, final in finals[-1].items())
    for variable in assigned:
        chosen, choices = Value(variable.dtype), (final[variable] for final in finals)
        result += (
            Compute(chosen, p.WHERE, (branch.condition, *choices)),
            Store(variable, (), chosen),
        )
    return tuple(result)
