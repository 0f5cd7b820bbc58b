"""What in a kernel depends differentiably on the inputs whose gradients are wanted."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from ovl_tf.ir.nodes import Allocate, Block, Buffer, Compute, Load, Store, walk
from ovl_tf.transforms.autodiff.rules import is_differentiable


def active_in(body: Block, inputs: Iterable[Buffer]) -> set[object]:
    """The values and buffers that do."""
    feeds: dict[object, list[object]] = defaultdict(list)
    for statement in walk(body):
        if isinstance(statement, Compute) and is_differentiable(statement):
            for argument in statement.arguments:
                feeds[argument].append(statement.result)
        elif isinstance(statement, Load):
            feeds[statement.buffer].append(statement.result)
        elif isinstance(statement, Store):
            feeds[statement.value].append(statement.buffer)
        elif isinstance(statement, Allocate):
            feeds[statement.fill].append(statement.buffer)
    pending: list[object] = list(inputs)
    active = set(pending)
    while pending:
        found = [item for item in feeds[pending.pop()] if item not in active]
        active.update(found)
        pending += found
    return active
