"""Every way to write a float32 sum. Each operator adds up the columns of `x`, a worker for each."""

import numpy as np

import ovl_tf as ovl


def _one_loop(x, j, rows):
    total = ovl.variable(0, x.dtype)
    for k in ovl.arange(x.shape[0]):
        total += x[k, j]
    return total


def _nested(x, j, rows):
    total, side = ovl.variable(0, x.dtype), 100
    for a in ovl.arange(x.shape[0] // side):
        for b in ovl.arange(side):
            total += x[a * side + b, j]
    return total


def _branch(x, j, rows):
    total = ovl.variable(0, x.dtype)
    for k in ovl.arange(x.shape[0]):
        with ovl.if_(x[k, j] > 0):
            total += x[k, j]
        with ovl.else_():
            total -= 1
    return total


def _choice(x, j, rows):
    total = ovl.variable(0, x.dtype)
    for k in ovl.arange(x.shape[0]):
        total <<= ovl.where(x[k, j] > 0, x[k, j] + total, total)
    return total


def _counted_by_data(x, j, rows):
    total = ovl.variable(x[0, j])
    for k in ovl.arange(1, rows[j]):
        total += x[k, j]
    return total


def _nested_and_counted_by_data(x, j, rows):
    total = ovl.variable(0, x.dtype)
    for a in ovl.arange(rows[j] // 100):
        for b in ovl.arange(ovl.minimum(rows[j], 100)):
            total += x[a * 100 + b, j]
    return total


def _break(x, j, rows):
    total = ovl.variable(0, x.dtype)
    for k in ovl.arange(x.shape[0] + 5):
        with ovl.if_(k == rows[j]):
            ovl.break_()
        total += x[k, j]
    return total


def _while(x, j, rows):
    total, k = ovl.variable(0, x.dtype), ovl.variable(0, ovl.int64)
    with ovl.while_(lambda: k < rows[j]):
        total += x[k, j]
        k += 1
    return total


def _through_a_copy(x, j, rows):
    total = ovl.variable(0, x.dtype)
    for a in ovl.arange(rows[j] // 100):
        copy = ovl.variable(total)
        for b in ovl.arange(100):
            copy += x[a * 100 + b, j]
        total <<= copy
    return total


def _local_element(x, j, rows):
    totals = ovl.zeros(3, x.dtype)
    for k in ovl.arange(x.shape[0]):
        totals[rows[j] % 3] += x[k, j]
    return totals[rows[j] % 3]


def _local_prefixes(x, j, rows):
    prefixes = ovl.zeros(x.shape[0] + 1, x.dtype)
    for k in ovl.arange(x.shape[0]):
        prefixes[k + 1] = prefixes[k] + x[k, j]
    return prefixes[rows[j]]


IN_A_WORKER = {
    way.__name__[1:]: way
    for way in (
        *(_one_loop, _nested, _branch, _choice, _counted_by_data, _nested_and_counted_by_data),
        *(_break, _while, _through_a_copy, _local_element, _local_prefixes),
    )
}
SCATTERED = ["rows", "by_data", "own_element", "also_stored"]


def column_sums(x, rows, way="one_loop"):
    """`rows` has the number of rows, a multiple of 100, once for each column."""
    assert rows.shape == x.shape[1:]
    sums = ovl.output(x.shape[1], x.dtype)
    if way in IN_A_WORKER:
        (j,) = ovl.position_in(x.shape[1])
        sums[j] = IN_A_WORKER[way](x, j, rows)
    elif way in ("rows", "by_data"):
        k, j = ovl.position_in(x.shape)
        ovl.scatter_add(sums, j if way == "rows" else j + rows[j] % 100, x[k, j])
    else:
        (j,) = ovl.position_in(x.shape[1])
        if way == "also_stored":
            sums[j] = x[0, j]
        for k in ovl.arange(int(way == "also_stored"), x.shape[0]):
            ovl.scatter_add(sums, j, x[k, j])
    return sums


def summed(way, rows, columns, wrap=np.asarray, dtype=np.float32):
    """A handle, and its exact value. Equal terms round the same way, so their errors add up."""
    row = np.linspace(0.1, 0.2, columns).astype(dtype)
    inputs = np.tile(row, (rows, 1)), np.full(columns, rows, np.int64)
    # Under one name, sizes that change from call to call would become unknown.
    name = f"{way}_{rows}_{columns}" if wrap is np.asarray else way
    handle = ovl.operator(name=name)(column_sums)(*map(wrap, inputs), way=way)
    return handle, rows * row.astype(np.float64)
