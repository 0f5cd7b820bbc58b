"""Puts a producer's workers into its consumer's kernel."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ovl_tf.ir import faults
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    TRUE,
    Buffer,
    Check,
    Const,
    Fault,
    Kernel,
    Load,
    Operand,
    Role,
    Statement,
    Store,
    dim_operand,
)
from ovl_tf.passes.fusion.inverse import Writer
from ovl_tf.passes.rewriter import KernelRewriter
from ovl_tf.passes.terms import Term, all_in_range, when


class _Dropping(KernelRewriter):
    """Leaves out the stores to outputs that nobody needs."""

    def __init__(self, kept: Collection[Buffer]) -> None:
        super().__init__()
        self.kept = kept

    def store(self, store: Store) -> None:
        if store.buffer.role is Role.LOCAL or store.buffer in self.kept:
            super().store(store)
        else:
            self.check_index(store)

    def check_index(self, access: Load | Store) -> None:
        """An access that fusion removes must still fail where it would have."""
        for axis, size in enumerate(access.buffer.shape):
            reported = self.operand(access.index[axis]), dim_operand(size)
            condition = self.builder.compute(p.IN_RANGE, *reported)
            message = faults.axis_description(access.buffer, axis)
            self.builder.check(Check(condition, Fault.INDEX, message, access.location, reported))


class _Producer(_Dropping):
    """One worker of the producer, some of whose stores also go to variables."""

    def __init__(self, parent: _Dropping, held: Mapping[Statement, Buffer]) -> None:
        super().__init__(parent.kept)
        self.builder = parent.builder
        self.added += held.values()
        self._held = held

    def store(self, store: Store) -> None:
        if store in self._held:
            value, narrowing = self.operand(store.value), p.ROUND_TO.get(store.buffer.dtype)
            value = self.builder.compute(narrowing, value) if narrowing else value
            self.builder.store(self._held[store], (), value)
        super().store(store)


class Inliner(_Dropping):
    """Copies the consumer. `writers` has every buffer that the producer passes to it."""

    def __init__(
        self,
        producer: Kernel,
        writers: Mapping[Buffer, Sequence[Writer]],
        kept: Collection[Buffer],
        is_aligned: bool,
    ) -> None:
        super().__init__(kept)
        self._producer, self._writers, self._is_aligned = producer, writers, is_aligned
        self._elements: dict[Buffer, Buffer] = {}

    def _variable(self, buffer: Buffer) -> Buffer:
        return self.builder.variable(Const(0, buffer.dtype.computed), buffer.name)

    def _run_producer(self, position: Sequence[Operand], held: Mapping[Statement, Buffer]) -> None:
        worker = _Producer(self, held)
        worker.values.update(zip(self._producer.position, position, strict=True))
        worker.block(self._producer.body)

    def body(self, kernel: Kernel) -> None:
        if self._is_aligned:
            self._elements = {buffer: self._variable(buffer) for buffer in self._writers}
            held = {
                store: self._elements[buffer]
                for buffer, writers in self._writers.items()
                for writer in writers
                for store in writer.stores
            }
            self._run_producer(self.operands(kernel.position), held)
        super().body(kernel)

    def load(self, load: Load) -> Operand:
        if load.buffer not in self._writers:
            return super().load(load)
        self.check_index(load)
        if self._is_aligned:
            return self.builder.load(self._elements[load.buffer])
        element = self._variable(load.buffer)
        for writer in self._writers[load.buffer]:
            position, exists = self._worker_of(load, writer)
            with when(self.builder, exists):
                self._run_producer(position, dict.fromkeys(writer.stores, element))
        return self.builder.load(element)

    def _worker_of(self, load: Load, writer: Writer) -> tuple[list[Operand], Operand]:
        """The worker that could write the loaded element, and whether there is such a worker."""
        builder, grid = self.builder, self._producer.grid
        position, exists = [dim_operand(0)] * len(grid), Term(builder, TRUE)
        for index, component in zip(self.operands(load.index), writer.components, strict=True):
            distance = Term(builder, index) - dim_operand(component.offset)
            if component.axis is None:
                exists = exists.bitwise_and(distance.equal(0))
            else:
                position[component.axis] = (distance if component.sign == 1 else -distance).operand
        return position, exists.bitwise_and(all_in_range(builder, position, grid)).operand
