"""Kernels as a newcomer would write them, each beside its best forms in the peers."""

from benchmarks.workloads import classic, images, products, rows, sequences

# Each takes the factor by which to shrink its inputs.
WORKLOADS = {
    make.__name__: make
    for module in (classic, products, images, sequences, rows)
    for make in module.ALL
}
