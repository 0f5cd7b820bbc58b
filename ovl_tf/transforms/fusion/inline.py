"""Puts producers' workers into their consumer's kernel."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    TRUE,
    Buffer,
    Const,
    Kernel,
    Load,
    Operand,
    Role,
    Statement,
    Store,
    dim_operand,
)
from ovl_tf.transforms.bounds_checks import check_as_accessed
from ovl_tf.transforms.fusion.inverse import Writer, Writers
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.terms import Term, all_in_range, when


class _Worker(KernelRewriter):
    """Leaves out the stores to outputs that nobody needs. Some stores also go to variables."""

    def __init__(self, kept: Collection[Buffer]) -> None:
        super().__init__()
        self._kept = kept
        self._held: Mapping[Statement, Buffer] = {}
        self._elements: dict[Buffer, Buffer] = {}  # the variables that replace buffers' loads

    def store(self, store: Store) -> None:
        if store in self._held:
            value, narrowing = self.operand(store.value), p.ROUND_TO.get(store.buffer.dtype)
            value = self.builder.compute(narrowing, value) if narrowing else value
            self.builder.store(self._held[store], (), value)
        if store.buffer.role is Role.LOCAL or store.buffer in self._kept:
            super().store(store)
        else:
            check_as_accessed(self.builder, store, self.operands(store.index))

    def load(self, load: Load) -> Operand:
        if load.buffer not in self._elements:
            return super().load(load)
        check_as_accessed(self.builder, load, self.operands(load.index))
        return self.builder.load(self._elements[load.buffer])

    def _variable(self, buffer: Buffer) -> Buffer:
        return self.builder.variable(Const(0, buffer.dtype.computed), buffer.name)

    def _run(
        self, producer: Kernel, position: Sequence[Operand], held: Mapping[Statement, Buffer]
    ) -> None:
        worker = _Worker(self._kept)
        worker.builder, worker._elements, worker._held = self.builder, self._elements, held
        worker.added += held.values()
        worker.values.update(zip(producer.position, position, strict=True))
        worker.block(producer.body)


class Sequencer(_Worker):
    """Copies the consumer after its producers, whose workers pass on only their own elements."""

    def __init__(self, producers: Mapping[Kernel, Writers], kept: Collection[Buffer]) -> None:
        super().__init__(kept)
        self._producers = producers

    def body(self, kernel: Kernel) -> None:
        for producer, writers in self._producers.items():
            self._elements.update((buffer, self._variable(buffer)) for buffer in writers)
            held = {
                store: self._elements[buffer]
                for buffer, (writer,) in writers.items()
                for store in writer.stores
            }
            self._run(producer, self.operands(kernel.position), held)
        super().body(kernel)


class Inliner(_Worker):
    """Copies the consumer, with the producer's worker for the element in place of each load."""

    def __init__(self, producer: Kernel, writers: Writers, kept: Collection[Buffer]) -> None:
        super().__init__(kept)
        self._producer, self._writers = producer, writers

    def load(self, load: Load) -> Operand:
        if load.buffer not in self._writers:
            return super().load(load)
        check_as_accessed(self.builder, load, self.operands(load.index))
        element = self._variable(load.buffer)
        for writer in self._writers[load.buffer]:
            position, exists = self._worker_of(load, writer)
            with when(self.builder, exists):
                self._run(self._producer, position, dict.fromkeys(writer.stores, element))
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
