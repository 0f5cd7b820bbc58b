"""Blocks a contraction for the caches and the registers.

Each worker of the new kernel takes a block of rows and some panels of columns. For each block of
terms it packs the operands, with all the work that depends on one side only, and has the engine in
cc/ovl/gemm combine them. It then runs the rest of the old kernel for each of its results.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovl_tf.analysis.affine import Forms
from ovl_tf.analysis.contractions import Contraction, contractions_in
from ovl_tf.analysis.cost import Bounded, extent
from ovl_tf.analysis.reductions import Guard, Listing
from ovl_tf.ir import dims
from ovl_tf.ir import primitives as p
from ovl_tf.ir.nodes import (
    TRUE,
    Buffer,
    Check,
    Compute,
    Const,
    Kernel,
    Load,
    Loop,
    Operand,
    Role,
    Store,
    Value,
    dim_operand,
)
from ovl_tf.ir.primitives import Primitive
from ovl_tf.ir.types import int64
from ovl_tf.targets.cpu.blocking import Block, Blocking
from ovl_tf.targets.cpu.operands import Operands, Side, UnfitError
from ovl_tf.transforms.builder import Builder
from ovl_tf.transforms.fission import stands_alone
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.slices import Slice
from ovl_tf.transforms.terms import Term, all_in_range, repeat, when

_PANEL_BYTES = 256  # of one row
_VECTOR_BYTES = 64
_DEPTH = 128  # so that a panel stays in the first cache
_TILE_ROWS = 24  # a multiple of the rows that the engine keeps in registers
# Rows and panels for each worker, from the best for the caches to the best for sharing out.
_WORKER_SHAPES = (192, 4), (96, 4), (96, 2), (48, 2), (48, 1)
_FEWEST_WORKERS = 8
_SHORTEST = 5  # of an axis for vectors
_DENSE = (-1, 1, 2, 3, 4)  # strides


@dataclass(frozen=True, eq=False)
class Product:
    """A call of the engine, which is printed in place of the loop that stands for it."""

    operands: Operands
    primitive: Primitive
    identity: Const
    buffers: dict[Side, Buffer]  # the results are under STEP
    offset: Operand  # of this panel in the results, and in each of OWN's planes
    is_first: Operand  # so the results hold nothing yet
    sizes: tuple[Operand, Operand, Operand]  # rows, columns and terms
    width: int
    left_strides: tuple[int, int]  # between rows, and between terms


@dataclass(frozen=True, eq=False)
class Blocked:
    kernel: Kernel
    products: dict[Loop, Product]
    vector_loops: set[Value]
    buffers: set[Buffer]  # which need no filling
    originals: dict[Check, Check]
    is_sound: Buffer  # cleared if a check of the nest would fail


def block_contraction(kernel: Kernel) -> Blocked | None:
    listing, found = contractions_in(kernel)
    if listing is None or len(found) != 1 or not stands_alone(listing, found[0].reduction):
        return None
    try:
        return _Blocker(listing, found[0]).blocked()
    except UnfitError:
        return None


class _Blocker:
    def __init__(self, listing: Listing, contraction: Contraction) -> None:
        self._listing, self._builder = listing, Builder()
        self._forms, self._reduction = Forms(listing.kernel.body), contraction.reduction
        _, rows, columns = contraction
        stores = [s for s in listing.places if isinstance(s, Store) and s.index]
        along = self._along([s for s in stores if s.buffer.role is not Role.LOCAL])
        if along and along.isdisjoint(rows + columns):
            raise UnfitError
        if not along.isdisjoint(rows):
            rows, columns = columns, rows
        self._operands = operands = Operands(listing, Contraction(self._reduction, rows, columns))
        left, right = (self._along(self._loads(side)) for side in (Side.LEFT, Side.RIGHT))
        self._rows = self._counts(rows, left)
        self._columns = self._counts(columns, along or right)
        self._terms = self._counts(self._reduction.summed, left, right)
        self._is_by_rows = [*self._terms][-1] in left or [*self._rows][-1] not in left
        size = operands.dtype.size
        self._panel = Blocking(self._columns, _PANEL_BYTES // size, _VECTOR_BYTES // size)
        self._depth = Blocking(self._terms, _DEPTH, 1)
        self._batch = [k for k in listing.kernel.position if k not in rows + columns]
        self._band, self._panels = self._worker_shape()
        self._vector_loops: set[Value] = set()
        self._products: dict[Loop, Product] = {}
        self._originals: dict[Check, Check] = {}

    def _loads(self, side: Side) -> list[Load]:
        values = (plane.value for plane in self._operands.planes[side] if plane.value is not None)
        return [s for s in self._listing.behind(values) if isinstance(s, Load)]

    def _along(self, accesses: Sequence[Load | Store]) -> set[Value]:
        """The counters that are long enough for vectors, and along which these are dense."""
        forms = [self._forms.of(access.index[0]) for access in accesses]
        counters = (k for k, count in self._listing.counts.items() if extent(count) >= _SHORTEST)
        return {k for k in counters for form in forms if (dims.split(form, k) or (0,))[0] in _DENSE}

    def _counts(self, axes: Sequence[Value], *preferred: set[Value]) -> dict[Value, dims.Dim]:
        """The axes, with the best for vectors last."""
        counts = self._listing.counts
        last = max(axes, key=lambda k: ([k in each for each in preferred], extent(counts[k])))
        return {k: counts[k] for k in (*(k for k in axes if k is not last), last)}

    def _worker_shape(self) -> tuple[Blocking, int]:
        batch = self._listing.size(self._batch)
        for rows, most in _WORKER_SHAPES:
            band, blocks = Blocking(self._rows, rows, _TILE_ROWS), extent(self._panel.blocks)
            panels = -(-blocks // -(-blocks // most))
            if batch * extent(band.blocks) * -(-blocks // panels) >= _FEWEST_WORKERS:
                break
        return band, panels

    def blocked(self) -> Blocked:
        kernel, builder, operands = self._listing.kernel, self._builder, self._operands
        band, group = Value(int64, "rows"), Value(int64, "columns")
        area = self._band.capacity * self._panel.capacity
        # A row that is no multiple of a large power of two does not evict its neighbours.
        pitch = (self._depth if self._is_by_rows else self._band).capacity | 16
        self._strides = (pitch, 1) if self._is_by_rows else (1, pitch)
        self._plane_sizes = {
            Side.LEFT: pitch * (self._band if self._is_by_rows else self._depth).capacity,
            Side.RIGHT: self._depth.capacity * self._panel.capacity,
            Side.OWN: area * self._panels,
            Side.STEP: area * self._panels,
        }
        self._buffers: dict[Side, Buffer] = {}
        with builder.block() as body:
            for side, size in self._plane_sizes.items():
                planes = 1 if side is Side.STEP else len(operands.planes[side])
                dtype = self._reduction.target.dtype if side is Side.STEP else operands.dtype
                if planes:
                    name = self._reduction.target.name if side is Side.STEP else side.value
                    self._buffers[side] = Buffer(name, dtype, (planes * size,), Role.LOCAL)
                    builder.allocate(self._buffers[side], Const(0, dtype))
            self._is_sound = builder.variable(TRUE, "is_sound")
            self._worker(Block(builder, self._band, band), Term(builder, group) * self._panels)
        position = *self._batch, band, group
        batch = (self._listing.counts[k] for k in self._batch)
        grid = *batch, self._band.blocks, dims.divide_up(self._panel.blocks, self._panels)
        unfilled = {buffer for side, buffer in self._buffers.items() if side is not Side.OWN}
        blocked = Kernel(kernel.name, grid, position, tuple(body))
        return Blocked(
            blocked, self._products, self._vector_loops, unfilled, self._originals, self._is_sound
        )

    def _worker(self, rows: Block, first_panel: Term) -> None:
        builder, width = self._builder, self._panel.capacity
        count = Bounded(self._panels)
        left = (Term(builder, dim_operand(self._panel.blocks)) - first_panel).operand
        builder.append(Compute(count, p.MINIMUM, (left, dim_operand(self._panels))))

        @contextlib.contextmanager
        def each_panel() -> Iterator[tuple[Block, Term]]:
            with repeat(builder, count, "panel") as panel:
                offset = Term(builder, panel) * (self._band.capacity * width)
                yield Block(builder, self._panel, (first_panel + panel).operand), offset

        if self._operands.planes[Side.OWN] or self._operands.checks[Side.OWN]:
            with each_panel() as (columns, offset):
                self._pack(Side.OWN, rows, columns, width, offset)
        blocks = dim_operand(dims.maximum(self._depth.blocks, 1))
        with repeat(builder, blocks, "terms") as number:
            terms, start = Block(builder, self._depth, number), Term(builder, dim_operand(0))
            slow, fast = (rows, terms) if self._is_by_rows else (terms, rows)
            self._pack(Side.LEFT, slow, fast, max(self._strides), start)
            with each_panel() as (columns, offset):
                self._pack(Side.RIGHT, terms, columns, width, start)
                is_first = Term(builder, number).equal(0).operand
                self._multiply((rows.size, columns.size, terms.size), offset.operand, is_first)
        with each_panel() as (columns, offset), self._each(rows, columns, width) as (known, place):
            result = builder.load(self._buffers[Side.STEP], ((offset + place).operand,))
            tests = _Packer(self._listing, builder, known)
            tests.side, tests.parts = Side.OWN, self._operands
            is_taken = tests.all_hold(self._operands.final_guards)
            result = builder.compute(p.WHERE, is_taken, result, self._reduction.identity())
            copy = _Finisher(self._reduction.nest[0], self._reduction.target, result)
            copy.builder, copy.primitive = builder, self._reduction.primitive
            copy.values.update(known)
            copy.is_right = builder.load(self._is_sound) if self._has_checks() else TRUE
            if self._operands.may_add_nans:
                is_number = Term(builder, result).isnan().invert().operand
                copy.is_right = builder.compute(p.AND, copy.is_right, is_number)
            copy.block(self._listing.kernel.body)
            self._originals.update(copy.originals)

    def _has_checks(self) -> bool:
        return any(self._operands.checks.values())

    @contextlib.contextmanager
    def _each(
        self, slow: Block, fast: Block, pitch: int, is_by_columns: bool = False
    ) -> Iterator[tuple[dict[Operand, Operand], Term]]:
        """Loops over two blocks, with vectors along the second. Gives the counters and a place."""
        known: dict[Operand, Operand] = {k: k for k in self._batch}
        with contextlib.ExitStack() as loops:
            starts = {block: loops.enter_context(block.runs(known)) for block in (slow, fast)}
            order = (fast, slow) if is_by_columns else (slow, fast)
            places = {b: loops.enter_context(b.stretch(known, starts[b])) for b in order}
            self._vector_loops.add(fast.step)
            yield known, places[slow] * pitch + places[fast]

    def _pack(self, side: Side, slow: Block, fast: Block, pitch: int, offset: Term) -> None:
        builder, operands = self._builder, self._operands
        # Where packing transposes, each lane reads on along its row while that is in the cache.
        along = self._along(self._loads(side))
        is_by_columns = slow.blocking.inner in along and fast.blocking.inner not in along
        with self._each(slow, fast, pitch, is_by_columns) as (known, place):
            copy = _Packer(self._listing, builder, known)
            copy.side, copy.parts = side, operands
            for check in operands.checks[side]:
                skipped = Term(builder, copy.all_hold(copy.own_guards(check))).invert()
                passes = skipped.bitwise_or(copy.value(check.condition))
                builder.store(
                    self._is_sound, (), passes.bitwise_and(builder.load(self._is_sound)).operand
                )
            for number, (value, guards) in enumerate(operands.planes[side]):
                item = Const(1, operands.dtype) if value is None else copy.value(value)
                masked = Term(builder, item).only_if(Term(builder, copy.all_hold(guards)))
                index = offset + place + number * self._plane_sizes[side]
                builder.store(self._buffers[side], (index.operand,), masked.operand)

    def _multiply(
        self, sizes: tuple[Operand, Operand, Operand], offset: Operand, is_first: Operand
    ) -> None:
        """The loop only tells the launch how much work this is."""
        operands = self._operands
        work = self._band.capacity * self._panel.capacity * self._depth.capacity
        count = Bounded(work * len(operands.step) // 8)
        loop = Loop(Value(int64), count, (Compute(Value(int64), p.ADD, (count, count)),))
        identity = Const(self._reduction.identity().value, operands.dtype)
        self._products[loop] = Product(
            *(operands, self._reduction.primitive, identity, self._buffers, offset, is_first),
            *(sizes, self._panel.capacity, self._strides),
        )
        self._builder.append(loop)


class _Packer(Slice):
    """It runs whatever the other side's guards say, so each load has to be safe by itself."""

    side: Side
    parts: Operands

    def own_guards(self, statement: Load | Check) -> list[Guard]:
        guards = self.listing.places[statement].guards
        return [guard for guard in guards if self.parts.can_compute(self.side, guard.operands)]

    def is_safe(self, load: Load) -> Operand:
        listing, guards = self.listing, self.own_guards(load)
        place, (buffer, index) = listing.places[load], self.element(load)
        is_checked = any(listing.places[check].order < place.order for check in listing.checks)
        if is_checked or len(guards) < len(place.guards):
            return all_in_range(self.builder, index, buffer.shape)
        return self.all_hold(guards)


class _Finisher(KernelRewriter):
    """Copies the kernel with `result` in place of the nest, which runs only if that is in doubt."""

    primitive: Primitive
    is_right: Operand

    def __init__(self, nest: Loop, target: Buffer, result: Operand) -> None:
        super().__init__()
        self._nest, self._target, self._result = nest, target, result

    def loop(self, loop: Loop) -> None:
        if loop is not self._nest:
            return super().loop(loop)
        builder, total = self.builder, self.buffers[self._target]
        new = builder.compute(self.primitive, builder.load(total), self._result)
        builder.store(total, (), builder.compute(p.WHERE, self.is_right, new, builder.load(total)))
        with when(builder, builder.compute(p.INVERT, self.is_right)):
            super().loop(loop)
        return None
