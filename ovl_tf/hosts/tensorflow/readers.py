"""Remembers who read an output that got no tensor, in case it is converted after them.

Readers are held weakly. The tapes and graphs that could still take a gradient keep them alive.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from ovl_tf.dispatch.handles import Application, Output
from ovl_tf.hosts.tensorflow.sites import converted


def note(output: Output, reader: Application) -> None:
    application = output.application
    application.readers = application.readers or {}
    known = application.readers.setdefault(output.number, [])
    while known and known[-1]() is None:  # a handle may be read at every step of training
        known.pop()
    known.append(weakref.ref(reader))


def _readers(output: Output) -> list[Application]:
    references = (output.application.readers or {}).get(output.number, ())
    return [reader for reference in references if (reader := reference()) is not None]


def was_fused_away(output: Output) -> bool:
    return output.application.readers is not None and bool(_readers(output))


def take_results_after(outputs: Sequence[Output]) -> list[list[Output]]:
    """The tensors that were computed through these outputs, and not from them, by application."""
    pending = [reader for output in outputs for reader in _readers(output)]
    for output in outputs:
        (output.application.readers or {}).pop(output.number, None)
    found: dict[Application, list[Output]] = {}
    while pending:
        reader = pending.pop()
        if reader not in found:
            own = [Output(reader, k) for k in range(len(reader.program.outputs))]
            found[reader] = [y for y in own if y.dtype.is_float and converted(y) is not None]
            pending += [later for y in own for later in _readers(y)]
    return [results for results in found.values() if results]
