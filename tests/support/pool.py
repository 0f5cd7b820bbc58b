"""What a new process sees of the pool of large blocks. Each function prints its findings."""

import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import ovl_tf as ovl

HUGE_PAGE = 2 << 20


def add_one(x):
    return ovl.as_tensorflow(ovl.stdops.add(x, 1))


def is_mapped(address):
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines)
    return any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)


def use_blocks(count, mib):
    """How many outputs came from the pool, and how many of those it keeps once they are dropped."""
    x = tf.ones(mib << 18)
    outputs = [add_one(x)]
    os.environ["OVL_TF_POOL_MB"] = "too late to matter"
    outputs += [add_one(x) for _ in range(count - 1)]
    assert all((y.numpy() == 2).all() for y in outputs)
    addresses = [np.asarray(memoryview(y)).ctypes.data for y in outputs]
    # Only the pool starts its blocks on a huge page.
    pooled = [address for address in addresses if address % HUGE_PAGE == 0]
    del outputs
    print(len(pooled), sum(map(is_mapped, pooled)))


def show_errors():
    for function in (add_one, tf.function(add_one)):
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            function(tf.ones(3))
        print(caught.value.message.replace("\n", " "))
