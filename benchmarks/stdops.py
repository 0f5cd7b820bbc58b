"""The standard operators in tf.function, against the stock op or its shortest composition."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

import ovl_tf as ovl
from benchmarks import stdops_rows, stock
from benchmarks.rows import row_parser
from benchmarks.stdops_rows import Row
from benchmarks.timing import Run, assert_agree, forward_and_gradient, in_turns_for

SIDE, SMALL_SIDE = 4000, 200
SECONDS = 0.9  # of timing, for each row
TOLERANCE = 1e-4
FAMILIES = (*stdops_rows.MEMORY_BOUND, stdops_rows.products, stdops_rows.cells)


def forward(function: Callable[..., Any], inputs: Sequence[Any]) -> Run:
    """Every tensor is an argument or a result, so nothing can be folded or pruned."""
    return functools.partial(tf.function(function, autograph=False), *inputs)


def training(function: Callable[..., Any], inputs: Sequence[Any]) -> Run:
    """Of a cell whose two outputs have the shape of its first input."""
    seeds = [stdops_rows.normal(inputs[0].shape, len(inputs) + k) for k in range(2)]
    return forward_and_gradient(function, inputs, seeds)


def table(
    rows: Mapping[str, Row], make_run: Callable[..., Run], seconds: float
) -> dict[str, float]:
    """Prints each row, and returns the stock time over ours."""

    def measure(name: str, row: Row) -> float:
        inputs = row.inputs()
        runs = {"ovl_tf": make_run(lambda *x: ovl.as_tensorflow(row.operator(*x)), inputs)}
        if row.csr_columns is None:
            runs["stock"] = make_run(row.stock, inputs)
        else:  # eagerly, which costs it less: a CSR matrix cannot be a tf.function's argument
            matrix = stock.csr_matrix(*inputs[:3], row.csr_columns)
            runs["stock"] = functools.partial(row.stock, matrix, *inputs[3:])
        assert_agree(runs["ovl_tf"](), runs["stock"](), TOLERANCE, name)
        ours, theirs = in_turns_for(seconds, runs).values()
        shape = " x ".join(map(str, max((x.shape for x in inputs), key=lambda s: s.num_elements())))
        times = f"{ours * 1e3:>9.2f} ms{theirs * 1e3:>9.2f} ms{theirs / ours:>8.2f}x"
        print(f"    {name:<22}{shape:<22}{times}", flush=True)
        return theirs / ours

    return {name: measure(name, row) for name, row in rows.items()}


def main(arguments: Sequence[str] = ()) -> None:
    names = [name for family in FAMILIES for name in (family.__name__, *family(SMALL_SIDE))]
    options = row_parser("stdops", names).parse_args(arguments)
    tf.get_logger().setLevel("ERROR")  # it takes the rows for one function that keeps retracing
    side, seconds = (SMALL_SIDE, 0) if options.small else (SIDE, SECONDS)

    def chosen(*families: Callable[[int], dict[str, Row]]) -> dict[str, Row]:
        return {
            name: row
            for family in families
            for name, row in family(side).items()
            if not options.rows or {name, family.__name__} & set(options.rows)
        }

    print("  Each row has its largest input, our time, the stock time, and that over ours.")
    if rows := chosen(*stdops_rows.MEMORY_BOUND):
        print("  memory-bound operators")
        ratios = table(rows, forward, seconds)
        mean, worst = statistics.geometric_mean(ratios.values()), sorted(ratios, key=ratios.get)[:3]
        print(f"    geometric mean of {len(ratios)}: {mean:.2f}x")
        print(f"    worst: {', '.join(f'{n} {ratios[n]:.2f}x' for n in worst)}")
    if rows := chosen(stdops_rows.products):
        print("  products, against tf.matmul; ta and tb transpose an operand")
        table(rows, forward, seconds)
    if rows := chosen(stdops_rows.cells):
        print("  cells, forward plus gradient")
        table(rows, training, 5 * seconds)
