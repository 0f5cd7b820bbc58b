"""What becomes of the steps of an argument: the elements along its leading axes."""

from __future__ import annotations

import enum
import functools
import itertools
import operator
from collections.abc import Sequence

from ovl_tf.analysis.affine import values_in
from ovl_tf.analysis.index_forms import Cause, Unknowns, solved
from ovl_tf.analysis.origins import Given, Index, Origins, TooIntricate
from ovl_tf.errors import OperatorValueError
from ovl_tf.ir import dims, equalities
from ovl_tf.ir.dims import Dim, Shape, Symbol
from ovl_tf.ir.graph import Argument, Graph, Source, Step
from ovl_tf.ir.nodes import Requirement


class Fate(enum.Enum):
    KEPT = "each step of the output is made from its own step, or from steps on both sides of it"
    MOVED = "steps are elsewhere in the output, or cannot be followed"
    SPREAD = "the output is as long as the argument, but any step may reach any other"
    GONE = "no axis of the output runs along the steps"
    UNREAD = "the output is not made from the argument"


class _Read(enum.IntFlag):
    """Where a read is, as seen from the output's element."""

    OWN = enum.auto()
    BEFORE = enum.auto()
    AFTER = enum.auto()
    MIRRORED = enum.auto()
    FOLLOWS = enum.auto()  # the step changes with the element
    PICKED = enum.auto()  # it is one step, which a constant or data chooses
    ANY = enum.auto()


class Steps:
    """The analysis of a graph, for arguments of these sizes."""

    def __init__(self, graph: Graph, sizes: Sequence[Sequence[int | None]]) -> None:
        self._graph = graph
        arguments = [dims.input_shape(number, shape) for number, shape in enumerate(sizes)]
        _, _, requirements = self._flow(arguments)
        equal = equalities.solve(requirements)
        self._arguments = [tuple(dims.substitute(n, equal) for n in shape) for shape in arguments]
        self._outputs, self._sizes, _ = self._flow(self._arguments)

    def _flow(
        self, arguments: Sequence[Shape]
    ) -> tuple[list[Shape | None], list[dict[Symbol, Dim]], list[Requirement]]:
        sizes: list[dict[Symbol, Dim]] = []
        requirements: list[Requirement] = []

        def call(step: Step, inputs: list[Shape]) -> list[Shape]:
            own = {Symbol(i, k): n for i, shape in enumerate(inputs) for k, n in enumerate(shape)}
            sizes.append(own)
            for need in step.program.requirements:
                zero = dims.substitute(need.left - need.right, own)
                requirements.append(Requirement(zero, need.relation, 0, ""))
            return [tuple(dims.substitute(n, own) for n in y.shape) for y in step.program.outputs]

        return self._graph.run(arguments, call, lambda array: array.shape), sizes, requirements

    def fate(self, argument: int, axes: int, output: int) -> Fate:
        """Of the steps along this many leading axes of an argument, in one of the outputs."""
        source, shape = self._graph.outputs[output], self._outputs[output]
        assert source is not None and shape is not None
        own = self._arguments[argument]
        fits = shape[:axes] == own[:axes] and _has_features(shape, own, axes)
        if 0 in own[:axes]:
            return Fate.KEPT if fits else Fate.GONE
        try:
            ways = self._ways(Argument(argument), axes, source, shape)
        except (TooIntricate, RecursionError, OperatorValueError):
            return Fate.MOVED
        if not ways:
            return Fate.UNREAD
        if len(shape) >= axes and all(map(_is_in_place, ways)):
            if all(self._is_as_long(shape[k], own[k], argument, k) for k in range(axes)):
                return Fate.KEPT
        reads = functools.reduce(operator.or_, ways)
        has_room = len(shape) >= len(own) and (len(shape) < axes or shape[axes - 1] != 1)
        if reads & _Read.FOLLOWS or (reads & _Read.PICKED and has_room):
            return Fate.MOVED
        lengths = {symbol for k in _time_axes(axes) for symbol in dims.symbols(own[k])}
        grows = any(lengths.intersection(dims.symbols(size)) for size in shape)
        is_broadcast = has_room and own[axes - 1] == 1
        return Fate.SPREAD if grows or fits or is_broadcast else Fate.GONE

    def _is_as_long(self, size: Dim, own: Dim, argument: int, axis: int) -> bool:
        """An operator may take its output's size from one input, and not assert the others'."""
        others = (s[axis] for k, s in enumerate(self._arguments) if k != argument and s[axis:])
        return size == own or (size in others and not (isinstance(size - own, int)))

    def _ways(self, argument: Argument, axes: int, source: Source, shape: Shape) -> frozenset[int]:
        own = self._arguments[argument.number]
        unknowns = Unknowns({own[k] for k in _time_axes(axes)})
        element = tuple(unknowns.new(k, Cause.ELEMENT, size) for k, size in enumerate(shape))
        # Where a sum over time has as many features as there are steps, those are not steps.
        may_pin = _has_features(shape, own, axes)

        def judge(index: Index, given: Given) -> int:
            seen = 0
            for k in _time_axes(axes):
                seen |= _Read.ANY if own[k] == 1 else _motion(index[k], unknowns)
            if len(shape) < axes:
                return seen
            # An axis of size 1 has no other place to read.
            places = (0 if own[k] == 1 else index[k] for k in range(axes))
            sides = [_side(i, element[k], given, unknowns, may_pin) for k, i in enumerate(places)]
            if all(sides):
                is_own = all(side == _Read.OWN for side in sides)
                seen |= _Read.OWN if is_own else functools.reduce(operator.or_, sides) & ~_Read.OWN
            return seen | (_Read.MIRRORED if _Read.MIRRORED in sides else 0)

        followed = [element[k] for k in _time_axes(axes) if k < len(shape)]
        origins = Origins(self._graph, self._sizes, unknowns, argument, judge, followed)
        return origins.of(source, element, Given())


def _time_axes(axes: int) -> range:
    """The batch counts only where nothing else is masked."""
    return range(min(1, axes - 1), axes)


def _has_features(shape: Shape, own: Shape, axes: int) -> bool:
    return len(shape) > axes or len(shape) == len(own)


def _is_in_place(way: int) -> bool:
    is_centred = way & _Read.BEFORE and way & _Read.AFTER
    return bool(way & _Read.OWN or is_centred) and not way & _Read.MIRRORED


def _motion(index: Dim, unknowns: Unknowns) -> _Read:
    cause = unknowns.cause(*unknowns.ends(index, Cause.LOOP) or [index])
    if cause is Cause.ELEMENT:
        return _Read.FOLLOWS
    return _Read.ANY if values_in(index) and unknowns.cause(index) is Cause.LOOP else _Read.PICKED


def _side(index: Dim, own: Dim, given: Given, unknowns: Unknowns, may_pin: bool) -> int:
    """Where along one axis the read is, or 0 if that has no relation to the element."""
    if values_in(own) and values_in(index) and index - own in given.zeros:
        return _Read.OWN
    zeros, bounds, is_pinned = list(given.zeros), list(given.bounds), False
    while zeros:
        zero = zeros.pop()
        loops = [v for v in values_in(zero) if unknowns.cause(dims.of(v)) is Cause.LOOP]
        pins = values_in(own) if may_pin and values_in(zero) == values_in(own) else []
        if found := solved(zero, itertools.chain(reversed(loops), pins)):
            is_pinned |= not loops
            index, own = dims.substitute(index, found), dims.substitute(own, found)
            zeros, bounds = ([dims.substitute(f, found) for f in each] for each in (zeros, bounds))
    if index == own or (values_in(own) and (own - index in bounds or index - own in bounds)):
        return _Read.OWN
    strides = (dims.split(index, value) or (0, 0) for value in values_in(own))
    if any(isinstance(stride, int) and stride < 0 for stride, _ in strides):
        return _Read.MIRRORED
    # A loop over all the steps reaches this one too, but so it would in a sort.
    ends = unknowns.ends(index, Cause.LOOP)
    if ends is None or (not values_in(own) and (values_in(index) or not is_pinned)):
        return 0
    gaps = [dims.typical(end - own) for end in ends if not values_in(end - own)]
    if 0 in gaps or (len(gaps) == 2 and gaps[0] < 0 < gaps[1]):
        return _Read.OWN
    return 0 if not gaps else _Read.BEFORE if gaps[0] < 0 else _Read.AFTER
