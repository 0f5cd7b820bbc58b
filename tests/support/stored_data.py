"""Opens stored IR for editing, as damage or a forger might."""

import json

import numpy as np
from support.differentiable import graph_of

import ovl_tf as ovl
from ovl_tf.dispatch.handles import outputs_of, to_graph
from ovl_tf.dispatch.pairing import Placeholder, graph_source
from ovl_tf.ir.graph import Argument
from ovl_tf.ir.ops import RecurrenceOp
from ovl_tf.ir.recurrence import Call, Options, Recurrence
from ovl_tf.ir.stored import documents, envelope
from ovl_tf.ir.stored.documents import Variant
from ovl_tf.ir.types import DType
from ovl_tf.ir.wiring import Spec
from ovl_tf.recurrent.cells import cell_gradient, form_of

NAME = "OvlSample_" + "0" * 16


def specs_of(arrays):
    return tuple(Spec(DType(x.dtype), (None,) * x.ndim) for x in arrays)


def stored(graph, arrays):
    """As a file holds it."""
    return json.loads(
        json.dumps(documents.write_layer("f", [Variant(None, specs_of(arrays), graph)]))
    )


def stored_handles(outs, opt_level=3):
    """With the arrays that they were applied to."""
    graph, arrays = graph_of(outs, opt_level)
    return stored(graph, arrays), arrays


@ovl.operator()
def noisy_cell(zx, zh, h, rate, noise, scale):
    row, unit = ovl.position_in(h.shape)
    new_h = ovl.output_like(h)
    gate = zx[row, unit + 2] + zh[row, unit + 2]
    new_h[row, unit] = gate * rate[unit] * h[row, unit] + noise[row, unit] * scale[unit]
    return new_h


def stored_recurrence(is_backward):
    shapes = (None, 4), (None, 4), (None, 2), (2,), (None, 2)
    given = [Placeholder(Argument(k), ovl.float64, s, False) for k, s in enumerate(shapes)]
    cell, _ = to_graph(outputs_of(noisy_cell(*given, np.ones(2))), graph_source)
    recurrence = Recurrence(cell, (cell,), "cell", ovl.float64, 2, 4, 1, ((2,),), 1)
    form = form_of(recurrence)
    call = Call(recurrence, form, Options(True, False, False), 1, False, False, (True,))
    gradient = cell_gradient(recurrence, form) if is_backward else None
    return documents.write_op(NAME, RecurrenceOp(call, gradient, True))


def loaded(sealed):
    with documents.reading("the sample"):
        return documents.read_layer(sealed)[1][0].graph


def edited(sealed, edit):
    """With a right checksum."""
    document, arrays = envelope.unseal(sealed)
    edit(document)
    return envelope.seal(document, arrays)
