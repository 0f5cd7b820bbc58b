"""Derives a program's gradient, as a graph of ordinary programs."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ovl_tf.analysis.accesses import accesses_of, touch_each_once
from ovl_tf.analysis.affine import values_in
from ovl_tf.analysis.cost import work_per_worker
from ovl_tf.errors import GradientError
from ovl_tf.ir import dims
from ovl_tf.ir.dims import Shape
from ovl_tf.ir.graph import Argument, Graph, Result, Source, Step, unpaired
from ovl_tf.ir.nodes import (
    MAX_DEPTH,
    Buffer,
    Kernel,
    Program,
    Role,
    Value,
    nesting_depth,
)
from ovl_tf.ir.types import int64
from ovl_tf.ir.verify import verify
from ovl_tf.transforms.autodiff.activity import active_in
from ovl_tf.transforms.autodiff.adjoint_accumulation import Sinks, Target
from ovl_tf.transforms.autodiff.extremes import pick_extremes
from ovl_tf.transforms.autodiff.last_stores import Tickets, store_once_per_worker
from ovl_tf.transforms.autodiff.reverse import ReverseSweep
from ovl_tf.transforms.bounds_checks import decide_ranges
from ovl_tf.transforms.rewriter import KernelRewriter
from ovl_tf.transforms.signatures import program_of
from ovl_tf.transforms.simplify.canonical import simplify, with_signature_of
from ovl_tf.transforms.simplify.dead_code import prune, remove_dead_code
from ovl_tf.transforms.simplify.flat_views import view_flat
from ovl_tf.transforms.simplify.lone_terms import store_lone_terms
from ovl_tf.transforms.simplify.scalar_replacement import replace_with_scalars
from ovl_tf.transforms.terms import each_index, emit_form

# A worker that does more than this is not run a second time just to sum a broadcast's gradient.
_MAX_REPEATED_WORK = 64

_Axes = tuple[int, ...]


@functools.lru_cache(maxsize=256)
def derive(
    program: Program, wanted: tuple[bool, ...], given: tuple[bool, ...], is_serial: bool = False
) -> Graph:
    """The `wanted` inputs' gradients. The arguments are the inputs, then the outputs' gradients, of
    which only those `given` are used. If it `is_serial`, one thread will run it, and can
    sum over the workers without a kernel for that."""
    if len(program.kernels) != 1:
        raise GradientError(f"the gradient of operator '{program.name}' cannot be derived.")
    return _Derivation(program, wanted, given).graph(is_serial)


def derive_by_gathering(program: Program, wanted: Sequence[bool], given: Sequence[bool]) -> Graph:
    """For workers that each add one term, and so are too many to keep anything for each."""
    return _Derivation(program, wanted, given, are_terms=True).graph(is_serial=False)


class _Derivation:
    def __init__(
        self,
        source: Program,
        wanted: Sequence[bool],
        given: Sequence[bool],
        are_terms: bool = False,
    ) -> None:
        self._source, self._are_terms = source, are_terms
        self._program = program = remove_dead_code(
            decide_ranges(replace_with_scalars(simplify(source)))
        )
        self._wanted = [b for b, is_wanted in zip(program.inputs, wanted, strict=True) if is_wanted]
        self._one_to_one = _one_to_one(program)
        self._steps: list[Step] = []
        # Every buffer that a step may read, and where the graph has it.
        self._sources: dict[Buffer, Source] = {b: Argument(k) for k, b in enumerate(program.inputs)}
        self._seeds: dict[Buffer, Buffer] = {}
        for number, buffer in enumerate(program.outputs):
            if given[number] and buffer.dtype.is_float:
                seed = self._seeds[buffer] = replace(
                    buffer, name=f"d_{buffer.name}", role=Role.INPUT
                )
                self._sources[seed] = Argument(len(program.inputs) + number)

    def graph(self, is_serial: bool) -> Graph:
        kernel = self._with_single_stores(pick_extremes(self._program.kernels[0]))
        accesses = accesses_of(kernel)
        work = dims.typical(work_per_worker(kernel.body))
        is_heavy = not self._are_terms and work > _MAX_REPEATED_WORK
        gradients = {b: replace(b, name=f"d_{b.name}", role=Role.OUTPUT) for b in self._wanted}
        # An input that is broadcast along some axes gets a kernel that loops over those.
        groups: dict[_Axes, dict[Buffer, Target]] = defaultdict(dict)
        for buffer, gradient in gradients.items():
            loads = accesses[buffer]
            used = {value for load in loads for value in load.values}
            axes = tuple(
                k for k, n in enumerate(kernel.grid) if kernel.position[k] not in used and n != 1
            )
            if buffer in self._one_to_one:
                groups[()][buffer] = Target(gradient, is_read_once=True)
            elif is_serial or not (loads and axes and all(load.is_affine for load in loads)):
                groups[()][buffer] = Target(gradient)
            elif is_heavy and not used <= {*kernel.position}:
                groups[()][buffer] = Target(gradient)
            elif is_heavy and len({load.index for load in loads}) == 1:
                shares = Buffer(gradient.name, buffer.dtype.computed, kernel.grid, Role.OUTPUT)
                groups[()][buffer] = Target(shares, is_per_worker=True)
            else:
                groups[axes][buffer] = Target(gradient)
        for axes, targets in groups.items():
            self._add_sweep(kernel, self._seeds, targets, axes)
        for buffer, target in groups[()].items():
            if target.is_per_worker:
                self._add_sum(
                    kernel, accesses[buffer][0].index, buffer, target.gradient, gradients[buffer]
                )
        outputs = (
            self._sources[gradients[b]] if b in gradients else None for b in self._program.inputs
        )
        return Graph(tuple(self._steps), tuple(outputs)).pruned()

    def _with_single_stores(self, kernel: Kernel) -> Kernel:
        outputs = self._seeds.keys() - self._one_to_one
        kernel = store_once_per_worker(kernel, outputs)
        tickets = Tickets(kernel, outputs)
        if not tickets.outputs:
            return kernel
        recorder, tables = tickets.record()
        self._add_step("last_stores", recorder, tables)
        return tickets.skip_overwritten(tables)

    def _add_sweep(
        self,
        kernel: Kernel,
        seeds: Mapping[Buffer, Buffer],
        targets: Mapping[Buffer, Target],
        looped: _Axes,
    ) -> None:
        copy = KernelRewriter()
        kept = [axis for axis in range(len(kernel.grid)) if axis not in looped]
        position = tuple(Value(int64, kernel.position[axis].name) for axis in kept)
        copy.values.update(zip((kernel.position[axis] for axis in kept), position, strict=True))
        sinks = Sinks(kernel, copy, targets)
        sweep = ReverseSweep(
            kernel, copy, active_in(kernel.body, targets), seeds, sinks, self._are_terms
        )
        with (
            copy.builder.block() as body,
            sinks.scope(None),
            each_index(copy.builder, [kernel.grid[axis] for axis in looped]) as indices,
        ):
            copy.values.update(
                zip((kernel.position[axis] for axis in looped), indices, strict=True)
            )
            sweep.run(kernel.body)
        grid = tuple(kernel.grid[axis] for axis in kept)
        result = prune(Kernel(kernel.name, grid, position, tuple(body)))
        self._add_step("grad", result, [target.gradient for target in targets.values()])

    def _add_sum(
        self, kernel: Kernel, index: Shape, buffer: Buffer, shares: Buffer, gradient: Buffer
    ) -> None:
        """Summing the workers' shares is the gradient of handing each worker its element."""
        copy = KernelRewriter()
        handed = replace(shares)
        copy.values.update((component, component) for component in kernel.position)
        with copy.builder.block() as body:
            element = tuple(emit_form(copy.builder, form, copy.values) for form in index)
            copy.builder.store(handed, kernel.position, copy.builder.load(buffer, element))
        used = {value for form in index for value in values_in(form)}
        axes = tuple(k for k, component in enumerate(kernel.position) if component not in used)
        spread = replace(kernel, body=tuple(body))
        self._add_sweep(spread, {handed: shares}, {buffer: Target(gradient)}, axes)

    def _add_step(self, suffix: str, kernel: Kernel, outputs: Sequence[Buffer]) -> None:
        """The program takes all the forward inputs, for their sizes, and what else it reads."""
        source, name = self._source, f"{self._source.name}_{suffix}"
        if nesting_depth(kernel.body) > MAX_DEPTH:
            raise GradientError(
                f"the gradient of operator '{source.name}' nests too deep to derive."
            )
        program, read = program_of(source, replace(kernel, name=name), self._sources, outputs)
        program = _tidied(program)
        self._steps.append(Step(program, tuple(self._sources[b] for b in read), unpaired))
        self._sources.update((b, Result(len(self._steps) - 1, k)) for k, b in enumerate(outputs))


def _one_to_one(program: Program) -> set[Buffer]:
    """The buffers whose only access is not affine, yet repeats no element, as in a reshape."""
    accesses = accesses_of(program.kernels[0])
    lone = {buffer for buffer, own in accesses.items() if len(own) == 1 and not own[0].is_affine}
    if not lone:
        return lone
    flat = view_flat(program)
    viewed = accesses_of(flat.kernels[0])
    pairs = zip(program.buffers, flat.buffers, strict=True)
    return {buffer for buffer, view in pairs if buffer in lone and touch_each_once(viewed[view])}


def _tidied(program: Program) -> Program:
    tidy = remove_dead_code(store_lone_terms(decide_ranges(simplify(program))))
    return verify(with_signature_of(program, tidy))
