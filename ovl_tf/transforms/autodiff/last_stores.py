"""Rewrites a kernel so that each element of an output is stored at most once.

Only the store that an element ends up with may receive its gradient.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ovl_tf.analysis.accesses import Access, accesses_of, stay_with_one_worker, touch_each_once
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Dim
from ovl_tf.ir.nodes import (
    FALSE,
    TRUE,
    Buffer,
    Check,
    Const,
    Kernel,
    Operand,
    Role,
    Store,
    dim_operand,
)
from ovl_tf.ir.types import int64
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.simplify.dead_code import prune
from ovl_tf.transforms.terms import Term, each_index, emit_form, when


def _overwritten(kernel: Kernel, outputs: Collection[Buffer]) -> dict[Buffer, list[Access]]:
    return {
        buffer: accesses
        for buffer, accesses in accesses_of(kernel).items()
        if buffer in outputs
        and any(isinstance(a.statement, Store) and not a.statement.accumulate for a in accesses)
        and not touch_each_once(accesses)
    }


def store_once_per_worker(kernel: Kernel, outputs: Collection[Buffer]) -> Kernel:
    """Where a worker has one element of an output, it is kept in a variable and stored last."""
    indices = {
        buffer: accesses[0].index
        for buffer, accesses in _overwritten(kernel, outputs).items()
        if len({access.index for access in accesses}) == 1
        and accesses[0].values <= set(kernel.position)
        and stay_with_one_worker(accesses, kernel)
    }
    return _Deferred(indices).kernel(kernel) if indices else kernel


class _Deferred(KernelRewriter):
    def __init__(self, indices: dict[Buffer, tuple[Dim, ...]]) -> None:
        super().__init__()
        self._indices = indices
        self._held: dict[Buffer, tuple[Buffer, Buffer]] = {}

    def body(self, kernel: Kernel) -> None:
        builder = self.builder
        for buffer in self._indices:
            value = builder.variable(Const(0, buffer.dtype.computed), buffer.name)
            self._held[buffer] = value, builder.variable(FALSE, "is_stored")
            self.added += self._held[buffer]
        super().body(kernel)
        for buffer, (value, is_stored) in self._held.items():
            with when(builder, builder.load(is_stored)):
                index = tuple(emit_form(builder, f, self.values) for f in self._indices[buffer])
                builder.store(buffer, index, builder.load(value))

    def store(self, store: Store) -> None:
        if store.buffer not in self._held:
            return super().store(store)
        value, is_stored = self._held[store.buffer]
        new = Term(self.builder, self.operand(store.value))
        self.builder.store(
            value, (), (new + self.builder.load(value) if store.accumulate else new).operand
        )
        return self.builder.store(is_stored, (), TRUE)


class Tickets:
    """Numbers every store that runs. One kernel finds each element's last; a second skips the rest.

    If workers may share an element, the first kernel runs them in order, so the result repeats.
    """

    def __init__(self, kernel: Kernel, outputs: Collection[Buffer]) -> None:
        self._kernel = kernel
        overwritten = _overwritten(kernel, outputs)
        self._is_parallel = all(stay_with_one_worker(a, kernel) for a in overwritten.values())
        self.outputs = list(overwritten)

    def record(self) -> tuple[Kernel, list[Buffer]]:
        """The first kernel, with a table for each of `outputs`."""
        tables = [Buffer(f"last_{b.name}", int64, b.shape, Role.OUTPUT) for b in self.outputs]
        recorder = _Recorder(self.outputs, tables)
        kernel = (
            recorder.kernel(self._kernel) if self._is_parallel else recorder.serial(self._kernel)
        )
        return prune(kernel), tables

    def skip_overwritten(self, tables: Sequence[Buffer]) -> Kernel:
        return _Skipper(self.outputs, tables).kernel(self._kernel)


class _Ticketed(KernelRewriter):
    def __init__(self, outputs: Sequence[Buffer], tables: Sequence[Buffer]) -> None:
        super().__init__()
        self._tables = dict(zip(outputs, tables, strict=True))

    def body(self, kernel: Kernel) -> None:
        strides = zip(kernel.position, dims.strides(kernel.grid), strict=True)
        worker = sum((dims.of(index) * stride for index, stride in strides), start=1)
        self._next = self.builder.variable(emit_form(self.builder, worker, self.values), "ticket")
        self.added.append(self._next)
        self._workers = dim_operand(dims.product(kernel.grid))
        super().body(kernel)

    def take_ticket(self) -> Operand:
        ticket = Term(self.builder, self.builder.load(self._next))
        self.builder.store(self._next, (), (ticket + self._workers).operand)
        return ticket.operand


class _Recorder(_Ticketed):
    def serial(self, kernel: Kernel) -> Kernel:
        with self.builder.block() as body, each_index(self.builder, kernel.grid) as position:
            self.values.update(zip(kernel.position, position, strict=True))
            self.body(kernel)
        return Kernel(kernel.name, (), (), tuple(body))

    def store(self, store: Store) -> None:
        if store.buffer.role is Role.LOCAL:
            super().store(store)
        elif store.buffer in self._tables:
            ticket = self.take_ticket()
            if not store.accumulate:
                index = self.operands(store.index)
                self.builder.store(self._tables[store.buffer], index, ticket, store.location)

    def check(self, check: Check) -> None:
        pass


class _Skipper(_Ticketed):
    def store(self, store: Store) -> None:
        if store.buffer not in self._tables:
            return super().store(store)
        ticket, index = self.take_ticket(), self.operands(store.index)
        last = Term(
            self.builder, self.builder.load(self._tables[store.buffer], index, store.location)
        )
        with when(self.builder, (last.less if store.accumulate else last.equal)(ticket).operand):
            return super().store(replace(store, accumulate=True))
