"""Makes branches cheap for vector code, where lanes that disagree run both sides.

Stores that both sides make to one element become a single store after the branch, and a branch
with only a little arithmetic in it becomes a `where`.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    Compute,
    Const,
    If,
    Load,
    Loop,
    Program,
    Role,
    Statement,
    Store,
    Value,
    walk,
)

_MAX_SPECULATED_COST = 48


def remove_branches(program: Program) -> Program:
    kernels = (replace(kernel, body=_block(kernel.body)) for kernel in program.kernels)
    return replace(program, kernels=tuple(kernels))


def _block(block: Block) -> Block:
    result: list[Statement] = []
    for statement in block:
        if isinstance(statement, If):
            branch = If(statement.condition, _block(statement.then), _block(statement.otherwise))
            before, branch, after = _merge_stores(branch)
            result += *before, *(_select(branch) if _is_cheap(branch) else (branch,)), *after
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
    for statement in branch.then + branch.otherwise:
        if isinstance(statement, Compute):
            cost += statement.primitive.cost
        elif not (isinstance(statement, (Load, Store, Allocate)) and statement.buffer.is_variable):
            return False
    return cost <= _MAX_SPECULATED_COST


def _select(branch: If) -> Block:
    """Runs both sides, each assigning its variables only where it was taken."""
    result: list[Statement] = []
    for arm, is_then in ((branch.then, True), (branch.otherwise, False)):
        own = {statement.buffer for statement in arm if isinstance(statement, Allocate)}
        for statement in arm:
            if isinstance(statement, Store) and statement.buffer not in own:
                old, new = Value(statement.value.dtype), Value(statement.value.dtype)
                choices = (statement.value, old) if is_then else (old, statement.value)
                result += (
                    Load(old, statement.buffer, ()),
                    Compute(new, p.WHERE, (branch.condition, *choices)),
                    replace(statement, value=new),
                )
            else:
                result.append(statement)
    return tuple(result)
