"""Long float32 sums in the emitted CUDA source, under the emulated grid."""

import numpy as np
import pytest
from support.cuda import stand_in
from support.long_sum_programs import summed
from support.symbolic import unknown

WAYS = ["one_loop", "while", "local_element", "rows", "own_element"]


@pytest.fixture(scope="module")
def gpu():
    handles = (summed(way, 100, 2, unknown)[0] for way in WAYS)
    return stand_in.StandIn((stand_in.program_of(handle), 3) for handle in handles)


@pytest.mark.parametrize("way", WAYS)
def test_long_and_short_sums(gpu, way):
    for rows in (40_000, 300):
        handle, expected = summed(way, rows, 2, unknown)
        for deterministic in (False, True):
            gpu.reset()
            (found,) = gpu.run(handle, deterministic=deterministic)
            gpu.take_log()
            np.testing.assert_allclose(found, expected, rtol=1e-5)
