"""The standard operators compiled, for matrix.py, since their own tests need TensorFlow."""

import pytest
from support.differentiable import gradient_graph
from support.stdops_table import TABLE

from ovl_tf.dispatch.handles import Arguments, outputs_of, to_graph
from ovl_tf.runtime.evaluate import array_of, run_graph
from ovl_tf.transforms.fusion.fuse import fuse


@pytest.mark.parametrize("entry", TABLE, ids=lambda entry: entry.name)
def test_values_and_gradients(entry):
    for batch in (5, 0, 1, 301):
        case, arguments = entry.case(batch), Arguments()
        outputs = outputs_of(entry.with_unknown_batch(case.inputs))
        graph = fuse(to_graph(outputs, arguments)[0], 3).graph
        arrays = list(map(array_of, arguments.inputs))
        results = run_graph(graph, arrays)
        case.verify(results)

        seeds = entry.seeds(case.inputs)
        found = run_graph(gradient_graph(graph, arrays, results), [*arrays, *seeds])
        gradients = {id(item.value): x for item, x in zip(arguments.inputs, found, strict=True)}
        entry.verify_gradients(case.inputs, seeds, [gradients.get(id(x)) for x in case.inputs])
