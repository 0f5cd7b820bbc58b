"""Moves loads to the start of their block, so that a GPU thread has several in flight at once.

NVRTC does not move a load above a branch, and divisions and most math functions contain one.
"""

from __future__ import annotations

from dataclasses import replace

from ovl_tf.ir.nodes import (
    Block,
    Check,
    Compute,
    If,
    Load,
    Loop,
    Operand,
    Role,
    Statement,
    operands,
    walk,
)

_MAX_IN_FLIGHT = 12  # each holds up to four registers until it is used


def load_early(block: Block) -> Block:
    """No kernel writes a shared buffer that it reads, so only a check pins a load in place."""
    result: list[Statement] = []
    run: list[Statement] = []
    for statement in block:
        if isinstance(statement, If):
            arms = load_early(statement.then), load_early(statement.otherwise)
            statement = If(statement.condition, *arms)
        elif isinstance(statement, Loop):
            statement = replace(statement, body=load_early(statement.body))
        run.append(statement)
        if isinstance(statement, Loop) or any(isinstance(s, Check) for s in walk((statement,))):
            result += _loads_first(run)
            run = []
    return (*result, *_loads_first(run))


def _loads_first(run: list[Statement]) -> list[Statement]:
    definitions: dict[Operand, Compute | Load] = {}
    pinned: set[Operand] = set()  # these depend on a local buffer, which the run may write
    loads = []
    for statement in run:
        if isinstance(statement, (Compute, Load)):
            definitions[statement.result] = statement
            is_local = isinstance(statement, Load) and statement.buffer.role is Role.LOCAL
            if is_local or pinned.intersection(operands(statement)):
                pinned.add(statement.result)
            elif isinstance(statement, Load):
                loads.append(statement)
    early: set[Statement] = set()
    pending: list[Statement] = [*loads[:_MAX_IN_FLIGHT]]
    while pending:
        statement = pending.pop()
        if statement not in early:
            early.add(statement)
            pending += [definitions[item] for item in operands(statement) if item in definitions]
    return sorted(run, key=lambda statement: statement not in early)
