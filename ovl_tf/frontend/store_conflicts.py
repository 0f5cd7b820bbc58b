"""Refuses a kernel whose workers certainly store values of their own to one element."""

from __future__ import annotations

from collections.abc import Iterator

from ovl_tf.analysis.affine import Forms, values_in
from ovl_tf.analysis.value_numbers import ValueNumbers
from ovl_tf.errors import ConflictingStoreError
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    Allocate,
    Block,
    Buffer,
    Compute,
    Const,
    If,
    Kernel,
    Load,
    Loop,
    Operand,
    Program,
    Role,
    Store,
    Value,
    operand_dim,
    stored_buffers,
    walk,
)
from ovl_tf.ir.types import int64
from ovl_tf.transforms.bounds_checks import decide_ranges
from ovl_tf.transforms.simplify.canonical import simplify


def refuse_conflicting_stores(program: Program) -> None:
    """For a program that has just been traced. One that was stored must still open."""
    if not any(any(_shared_elements(kernel)) for kernel in program.kernels):
        return
    for kernel in decide_ranges(simplify(program)).kernels:
        for store, axis in _shared_elements(kernel):
            if store.value in _Differences(kernel, kernel.position[axis]).values:
                raise ConflictingStoreError(
                    f"operator '{program.name}' has conflicting stores: the {kernel.grid[axis]} "
                    f"workers along axis {axis} of the grid each store a value of their own in "
                    f"the same element of `{store.buffer.name}`. Use `ovl.scatter_add` to add the "
                    "values up, or give each element one worker.",
                    store.location,
                )


def _always_runs(loop: Loop) -> bool:
    count = operand_dim(loop.count)
    return loop.running is None and count is not None and dims.is_nonnegative(count - 1)


def _last_stores(block: Block, later: set[Buffer]) -> Iterator[Store]:
    """The stores to outputs that every worker makes, and after which it makes no other there."""
    for statement in reversed(block):
        if isinstance(statement, Loop) and _always_runs(statement):
            yield from _last_stores(statement.body, later)
        elif isinstance(statement, Store) and statement.buffer.role is not Role.LOCAL:
            if not statement.accumulate and statement.buffer not in later:
                yield statement
        later.update(stored_buffers((statement,)))


def _shared_elements(kernel: Kernel) -> Iterator[tuple[Store, int]]:
    """Each last store, with the axes of several workers that its index ignores."""
    axes = [axis for axis, extent in enumerate(kernel.grid) if dims.is_nonnegative(extent - 2)]
    if not axes or 0 in kernel.grid:
        return
    stores = [s for s in _last_stores(kernel.body, set()) if s.index != kernel.position]
    if not stores:
        return
    numbers = ValueNumbers(kernel)
    counters = {*kernel.position, *(s.index for s in walk(kernel.body) if isinstance(s, Loop))}
    for store in stores:
        used = frozenset[Value]().union(*map(numbers.counters, store.index))
        if used <= counters:
            yield from ((store, axis) for axis in axes if kernel.position[axis] not in used)


class _Differences:
    """The values that differ along one axis, unless the inputs happen to make them equal."""

    def __init__(self, kernel: Kernel, component: Value) -> None:
        self.values: set[Operand] = {component}
        self._component, self._forms = component, Forms(kernel.body)
        self._from_data: set[Operand | Buffer] = set()
        self._block(kernel.body, set())

    def _block(self, block: Block, variables: set[Buffer]) -> set[Buffer]:
        """`variables` are those that differ before the block. Gives those that do after it."""
        variables = set(variables)
        for s in block:
            match s:
                case Compute(result) if self._differs(s):
                    self.values.add(result)
                    if not self._from_data.isdisjoint(s.arguments):
                        self._from_data.add(result)
                case Load(result, buffer, index):
                    is_input = buffer.role is Role.INPUT
                    if buffer in variables or (is_input and not self.values.isdisjoint(index)):
                        self.values.add(result)
                        if is_input or buffer in self._from_data:
                            self._from_data.add(result)
                case Store(buffer, _, value) | Allocate(buffer, value) if buffer.is_variable:
                    (variables.add if value in self.values else variables.discard)(buffer)
                    if value in self._from_data:
                        self._from_data.add(buffer)
                case If(_, then, otherwise):
                    variables = self._block(then, variables) & self._block(otherwise, variables)
                case Loop(_, _, body):
                    after = self._block(body, variables - stored_buffers(body).keys())
                    variables = after if _always_runs(s) else after & variables
        return variables

    def _differs(self, step: Compute) -> bool:
        primitive, arguments = step.primitive, step.arguments
        if step.result in self._forms.known:
            form = self._forms.of(step.result)
            atoms = [value for value in values_in(form) if value in self.values]
            return atoms == [self._component] or not self._from_data.isdisjoint(atoms)
        own = [argument for argument in arguments if argument in self.values]
        if not own or primitive is p.WHERE:
            return all(arm in self.values for arm in arguments[1:]) and bool(own)
        has_zero = any(isinstance(a, Const) and a.value == 0 for a in arguments)
        if len(set(arguments)) < len(arguments) and primitive not in (p.ADD, p.MULTIPLY):
            return False
        if has_zero and primitive in (p.MULTIPLY, p.AND):
            return False
        if not self._from_data.isdisjoint(own):
            return True
        # Functions of the position alone may well be constant, as `j // 8` is for 8 workers.
        is_float = step.result.dtype.is_float
        if primitive is p.CAST:
            return is_float or (arguments[0].dtype is int64 and step.result.dtype.is_integer)
        return is_float and primitive in (p.ADD, p.SUBTRACT, p.MULTIPLY, p.DIVIDE, p.NEGATIVE)
