"""Sparse matrices in compressed rows, as SciPy's `csr_array((values, indices, indptr))`.

The entries of row r are those from `indptr[r]` up to `indptr[r + 1]`. Their columns, in `indices`,
may come in any order, and those that repeat add up.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ovl_tf as ovl
from ovl_tf.stdops._arguments import integer, require, require_equal
from ovl_tf.stdops._indices import (
    checked_span,
    count_spans,
    position_even_if_empty,
    require_integers,
)


class _Matrix:
    """Reads the three tensors, and checks all that it reads."""

    def __init__(self, indptr: Any, indices: Any, values: Any, columns: Any, limit: str) -> None:
        expectation = "`indices` and `values` must be vectors of one length"
        require(values.rank == 1, expectation, indices=indices, values=values)
        require_equal(indices.shape, values.shape, expectation, indices=indices, values=values)
        require_integers(indices, "indices")
        self.rows, self.columns = count_spans(indptr, "indptr"), columns
        self._indptr, self._indices, self._limit = indptr, indices, limit

    def span(self, row: Any) -> tuple[Any, Any]:
        return checked_span(self._indptr, "indptr", row, self._indices.size, "`values`")

    def column(self, entry: Any) -> Any:
        column = int(self._indices[entry])
        is_valid = 0 <= column < self.columns
        ovl.check(is_valid, f"`indices` must be at least 0 and less than {self._limit}")
        return column


def _with_columns(indptr: Any, indices: Any, values: Any, columns: Any) -> _Matrix:
    columns = integer(columns, "columns", 0, indptr=indptr, indices=indices)
    return _Matrix(indptr, indices, values, columns, f"`columns`={columns}")


@ovl.operator()
def csr_matmul(indptr: Any, indices: Any, values: Any, dense: Any) -> Any:
    """The sparse matrix times `dense`, which is a matrix or a vector.

    >>> ovl.evaluate(csr_matmul([0, 2, 2], [0, 1], [10, 1], [[1, 2], [3, 4]])).tolist()
    [[13, 24], [0, 0]]
    """
    require(dense.rank in (1, 2), "`dense` must be a matrix or a vector", dense=dense)
    matrix = _Matrix(indptr, indices, values, dense.shape[0], "the number of rows of `dense`")
    shape = [matrix.rows, *dense.shape[1:]]
    pos, is_element = position_even_if_empty(shape)
    total = 0
    for entry in range(*matrix.span(pos[0])):
        column = matrix.column(entry)
        if is_element:
            total += values[entry] * dense[(column, *pos[1:])]
    product = ovl.output(shape, values.dtype)
    if is_element:
        product[pos] = total
    return product


@ovl.operator()
def csr_to_dense(indptr: Any, indices: Any, values: Any, columns: Any = None) -> Any:
    """The sparse matrix with its zeros written out.

    >>> ovl.evaluate(csr_to_dense([0, 2, 3], [2, 0, 1], [7, 8, 9], columns=3)).tolist()
    [[8, 0, 7], [0, 9, 0]]
    """
    matrix = _with_columns(indptr, indices, values, columns)
    (row,), _ = position_even_if_empty([matrix.rows])
    dense = ovl.output([matrix.rows, matrix.columns], values.dtype)
    for entry in range(*matrix.span(row)):
        ovl.scatter_add(dense, (row, matrix.column(entry)), values[entry])
    return dense


def _sort_by_column(matrix: _Matrix, move: Callable[[Any, Any, Any], None]) -> Any:
    """A counting sort, by one worker. Gives where each column ends.

    `move(row, entry, place)` is told each entry's place in the order of columns, and then of rows.
    """
    ovl.position_in([])
    places = ovl.zeros(matrix.columns, ovl.int64)
    rows = max(matrix.rows, 1)  # with none, `indptr` is still checked
    for row in range(rows):
        for entry in range(*matrix.span(row)):
            places[matrix.column(entry)] += 1
    start = 0
    for column in ovl.arange(matrix.columns):
        places[column], start = start, start + places[column]
    for row in range(rows):
        for entry in range(*matrix.span(row)):
            column = matrix.column(entry)
            move(row, entry, places[column])
            places[column] += 1
    return places


@ovl.operator()
def csr_transpose(indptr: Any, indices: Any, values: Any, columns: Any = None) -> Any:
    """The `indptr, indices, values` of the transpose, and so of the matrix in compressed columns.

    >>> ovl.evaluate(csr_transpose([0, 2, 3], [2, 0, 1], [7, 8, 9], columns=3))
    [array([0, 1, 2, 3]), array([0, 1, 0]), array([8, 9, 7])]
    """
    matrix = _with_columns(indptr, indices, values, columns)
    new_indptr = ovl.output(matrix.columns + 1, indptr.dtype)
    new_indices, new_values = ovl.output_like(indices), ovl.output_like(values)

    def move(row: Any, entry: Any, place: Any) -> None:
        fits = ovl.cast(row, indices.dtype) == row
        ovl.check(fits, f"`indices` must be wider than {indices.dtype} to hold the rows' numbers")
        new_indices[place], new_values[place] = row, values[entry]

    ends = _sort_by_column(matrix, move)
    for column in ovl.arange(matrix.columns):
        new_indptr[column + 1] = ovl.cast(ends[column], indptr.dtype)
    return new_indptr, new_indices, new_values


# The derived gradient would keep a copy of the sort's counters for every entry.
@ovl.gradient(csr_transpose)
@ovl.operator()
def csr_transpose_grad(
    indptr: Any, indices: Any, values: Any, *d_outputs: Any, columns: Any = None
) -> Any:
    d_values = ovl.output_like(values)

    def move_back(row: Any, entry: Any, place: Any) -> None:
        d_values[entry] = d_outputs[2][place]

    _sort_by_column(_with_columns(indptr, indices, values, columns), move_back)
    return None, None, d_values
