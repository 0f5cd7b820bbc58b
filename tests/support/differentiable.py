"""Operators that between them use everything a gradient can be derived through."""

from typing import NamedTuple

import numpy as np
from support import programs
from support.programs import integers, outputs

import ovl_tf as ovl
from ovl_tf.dispatch.handles import Arguments, outputs_of, to_graph
from ovl_tf.ir.interpreter import interpret
from ovl_tf.ir.types import DType
from ovl_tf.transforms.autodiff.chain import backward
from ovl_tf.transforms.fusion.fuse import fuse


def graph_of(outs, opt_level=3):
    arguments = Arguments()
    graph = fuse(to_graph(outputs_of(outs), arguments)[0], opt_level).graph
    return graph, [np.array(item.value) for item in arguments.inputs]


def interpreted(graph, arrays):
    return graph.run(arrays, lambda step, inputs: interpret(step.program, inputs), np.asarray)


def is_float(array):
    return array is not None and DType(array.dtype).is_float


def gradient_graph(graph, arrays, results, opt_level=3):
    graph = backward(graph, tuple(map(is_float, arrays)), tuple(map(is_float, results)))
    return fuse(graph, opt_level).graph


def assert_gradient_is_right(outs, order=1, run=interpreted, opt_level=3):
    """Checks the gradient of the given order along random directions, one input at a time."""
    rng = np.random.default_rng(order)
    graph, arrays = graph_of(outs, opt_level)
    for _ in range(order):
        forward, inputs, results = graph, arrays, run(graph, arrays)
        seeds = [np.asarray(rng.normal(size=y.shape)) if is_float(y) else y for y in results]
        graph, arrays = gradient_graph(forward, inputs, results, opt_level), [*inputs, *seeds]
    for number, gradient in enumerate(run(graph, arrays)):
        if not is_float(inputs[number]):
            continue
        direction, totals = rng.normal(size=inputs[number].shape), []
        for sign in (1, -1):
            moved = list(inputs)
            moved[number] = np.asarray(inputs[number] + sign * 1e-6 * direction)
            pairs = zip(run(forward, moved), seeds, strict=True)
            totals.append(sum(np.sum(y * seed) for y, seed in pairs if is_float(y)))
        slope = 0 if gradient is None else np.sum(gradient * direction)
        estimate = (totals[0] - totals[1]) / 2e-6
        np.testing.assert_allclose(slope, estimate, 1e-5, 1e-6, err_msg=f"input {number}")


class Differentiable(NamedTuple):
    operator: object
    inputs: tuple
    name: str
    twice: bool


DIFFERENTIABLE = []


def doubles(*shape):
    return programs.floats(*shape, dtype=np.float64)


def differentiable(*inputs, twice=True, tag=""):
    def register(function):
        operator = function if hasattr(function, "parameters") else ovl.operator(function)
        DIFFERENTIABLE.append(Differentiable(operator, inputs, function.__name__ + tag, twice))
        return operator

    return register


differentiable(doubles(2, 9))(programs.softshrink)
differentiable(doubles(), tag="_rank0")(programs.softshrink)
differentiable(doubles(3, 4))(programs.size_arithmetic)
differentiable(doubles(3, 5))(programs.transpose_and_reverse)
differentiable(doubles(11, 3), doubles(3), doubles())(programs.short_last_axis)
differentiable(doubles(0, 3), doubles(3), doubles(), tag="_empty")(programs.short_last_axis)
differentiable(doubles(4, 3), integers(0, 4, 9))(programs.gather)
differentiable(doubles(11))(programs.stencil)
differentiable(doubles(9) * 2)(programs.partly_written)
differentiable(integers(0, 9, 19), doubles(19))(programs.histogram)
differentiable(doubles(2, 11))(programs.row_statistics)
differentiable(doubles(2, 11))(programs.softmax)
differentiable(doubles(2, 11))(programs.scans)
differentiable(doubles(3, 4), doubles(4, 9))(programs.matmul)
differentiable(doubles(9))(programs.values_are_taken_where_written)
differentiable(doubles(), doubles(11))(programs.single_worker)
differentiable(doubles(3, 5), twice=False)(programs.insertion_sort)


@differentiable(doubles(6, 2, 9), doubles(9), doubles(2, 9))
def gated_scan(x, decay, start):
    row, channel = ovl.position_in(start.shape)
    y, h = ovl.output_like(x), ovl.variable(start[row, channel])
    for t in ovl.arange(x.shape[0]):
        gate = ovl.sigmoid(x[t, row, channel] + decay[channel])
        h <<= gate * h + (1 - gate) * ovl.tanh(x[t, row, channel])
        y[t, row, channel] = h
    return y


@differentiable(abs(doubles(9)) * 30 + 0.1)
def newton_root(x):
    pos = ovl.position_in(x.shape)
    root, tries = ovl.variable(x[pos] + 1), ovl.variable(0, ovl.int32)
    with ovl.while_(lambda: abs(root * root - x[pos]) > 1e-2):
        root <<= (root + x[pos] / root) / 2
        tries += 1
    return outputs(pos, x.shape, root * ovl.cast(tries, x.dtype))


@differentiable(doubles(7, 9))
def product_with_exits(x):
    column = ovl.position_in(x.shape[1])
    product = ovl.variable(1, x.dtype)
    for row in ovl.arange(x.shape[0] - 1, -1, -1):
        with ovl.if_(x[row, column] > 1.2):
            ovl.break_()
        with ovl.elif_(x[row, column] < -1):
            ovl.continue_()
        product *= x[row, column] + ovl.sin(product)
    return outputs(column, x.shape[1], product)


@differentiable(np.int32([0, 3, 3, 9, 10]), doubles(10), doubles(2))
def segments(starts, x, weights):
    """Trip counts from data, around and inside a loop with a known one, with a local tensor."""
    segment = ovl.position_in(starts.shape[0] - 1)
    y, state = ovl.output([starts.shape[0] - 1, 2], x.dtype), ovl.ones(weights.shape, x.dtype)
    for rounds in ovl.arange(2):
        for k in ovl.arange(starts[segment], starts[segment + 1]):
            for unit in ovl.arange(weights.shape[0]):
                state[unit] = ovl.tanh(state[1 - unit] * weights[unit] + x[k])
        y[segment, rounds] = state[rounds]
    return y


@differentiable(doubles(3), np.int32([3, 0, 4]), twice=False)
def nested_unknown_counts(x, counts):
    pos = ovl.position_in(x.shape)
    v = ovl.variable(x[pos])
    for i in ovl.arange(counts[pos]):
        inner = ovl.variable(0, ovl.int64)
        with ovl.while_(lambda: inner <= i):  # noqa: B023
            v <<= ovl.sin(v) + x[pos] * v / 3
            inner += 1
    return outputs(pos, x.shape, v)


@differentiable(doubles(2, 3, 4))
def soft_alignment(cost):
    pair, n, m = ovl.position_in(cost.shape[0]), cost.shape[1], cost.shape[2]
    row = ovl.zeros(m + 1, cost.dtype)  # overwritten for every i
    for i in ovl.arange(n):
        for j in ovl.arange(i, m):
            row[j + 1] = cost[pair, i, j] + ovl.log(ovl.exp(row[j]) + ovl.exp(row[j + 1]))
    return outputs(pair, cost.shape[0], row[m])


@differentiable(doubles(3, 2), doubles(2, 2))
def small_rnn(x, weights):
    ovl.position_in(1)
    n = weights.shape[0]
    y, h, new = ovl.output_like(x), ovl.zeros(n, x.dtype), ovl.zeros(n, x.dtype)
    for t in ovl.arange(x.shape[0]):
        for i in ovl.arange(n):
            total = ovl.variable(x[t, i])
            for j in ovl.arange(n):
                total += weights[i, j] * h[j]
            new[i] = ovl.tanh(total)
        for i in ovl.arange(n):
            h[i] = y[t, i] = new[i]
    return y


@differentiable(doubles(3, 4))
def overwritten_stores(x):
    """By the same worker, in a loop, with sums in between, and by workers that agree."""
    row = ovl.position_in(x.shape[0])
    last, mixed = ovl.output(x.shape[0], x.dtype), ovl.output_like(x)
    shared = ovl.output(1, x.dtype)
    for k in ovl.arange(x.shape[1]):
        last[row] = x[row, k] ** 2
        ovl.scatter_add(mixed, (row, k // 2), ovl.sin(x[row, k]))
        mixed[row, (k + 1) % 3] = x[row, k] ** 3
    shared[0] = x[0, 0] * x[1, 1]
    return last, mixed, shared


@differentiable(doubles(5), np.int32([3, 0, 4, 1, 2]))
def permute(x, order):
    pos, y = ovl.position_in(x.shape), ovl.output_like(x)
    y[order[pos]] = ovl.exp(x[pos])
    return y
