"""Random programs with long sums, or with stores that conflict. `make fuzz` runs many more."""

import numpy as np
import pytest
from fuzz.random_programs import random_inputs, random_operator
from fuzz.storing_programs import stored_in_order, storing_inputs, storing_operator
from fuzz.test_programs import COMPILED, FIRST, LAST
from support.differentiable import graph_of, interpreted
from support.symbolic import unknown

import ovl_tf as ovl
from ovl_tf.analysis import sum_lengths
from ovl_tf.lowering.pipeline import lower
from ovl_tf.runtime.evaluate import run_graph


@COMPILED
def test_widened_sums_match_the_program_as_written(seed, monkeypatch):
    monkeypatch.setattr(sum_lengths, "SHORT", 1 + seed % 4)
    x, w, ids = random_inputs(seed)
    inputs = x.astype(np.float32), w.astype(np.float32), ids
    operator = ovl.operator(name=f"widened{seed}")(random_operator.function)
    graph, arrays = graph_of(operator(*(map(unknown, inputs) if seed % 2 else inputs), seed=seed))
    for found, expected in zip(run_graph(graph, arrays), interpreted(graph, arrays), strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def storing(seed, inputs, wrap):
    return ovl.operator(name=f"storing{seed}")(storing_operator)(*map(wrap, inputs), seed=seed)


@COMPILED
def test_the_last_worker_wins(seed, monkeypatch):
    monkeypatch.setenv("OVL_TF_THREADS", "3")
    for shape in ((5, 21), (130, 150)):
        inputs = storing_inputs(seed, shape)
        found = ovl.evaluate(storing(seed, inputs, unknown))
        np.testing.assert_array_equal(found, stored_in_order(*inputs, seed)[0])


@pytest.mark.parametrize("seed", range(10 * int(FIRST), 10 * int(LAST)))
def test_what_is_proved_of_stores_is_true(seed):
    inputs = storing_inputs(seed, (5, 7))
    try:
        graph, _ = graph_of(storing(seed, inputs, unknown if seed % 2 else np.asarray))
    except ovl.OperatorError:
        assert any(len(workers) > 1 for workers in stored_in_order(*inputs, seed)[1].values())
        return
    contests = list(lower(graph.steps[0].program, 3).contested.values())
    for workers in stored_in_order(*inputs, seed)[1].values():
        for axis, own in enumerate(zip(*workers, strict=True)):
            if all((contest.leading, contest.trailing)[axis] for contest in contests):
                assert len(set(own)) == 1
