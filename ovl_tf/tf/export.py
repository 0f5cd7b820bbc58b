"""Writes the ops behind handles as standalone sources, and builds them into one library."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from ovl_tf.codegen.op_build import emit_op_build
from ovl_tf.codegen.op_source import NamedOp, emit_op_source
from ovl_tf.codegen.op_wrapper import NamedGradient, emit_op_wrapper
from ovl_tf.errors import OperatorValueError
from ovl_tf.ir.graph import Graph, Step
from ovl_tf.language.frames import here
from ovl_tf.language.handles import Arguments, outputs_of, to_graph
from ovl_tf.passes.fusion.fuse import fuse
from ovl_tf.runtime import build, cache, sources
from ovl_tf.runtime.cuda_installation import device_prelude
from ovl_tf.tf import host, ops
from ovl_tf.tf.export_folder import adding_files

_SOURCE = "ovl_ops.cc"
_WRAPPER = "ovl_ops.py"
_LIBRARY = "libovl_ops.so"  # Python would import an ovl_ops.so in place of the wrapper
_HEADERS = "include"
_OPT_LEVEL = 3  # the default of as_tensorflow, so that the ops have the same names


def export_handles(source: Any, directory: Path) -> Path:
    files = source_files(source)
    artefact = host.tensorflow_library(
        "export", files[_SOURCE], "the exported ops", build.unit_flags()
    )
    with adding_files(directory) as add:
        # The sources go first, so that a bad folder is reported before the slow build.
        for name, text in files.items():
            add(name, text.encode())
        add(_LIBRARY, cache.load(cache.find_or_build(artefact), Path.read_bytes))
    return directory.absolute() / _LIBRARY


def source_files(handles: Any) -> dict[str, str]:
    """The text of every exported file but the library, by its path in the folder."""
    named_ops, gradients = _ops_and_gradients(handles)
    source = emit_op_source(named_ops, device_prelude())
    flags = ["-std=c++17", "-fvisibility=hidden", "-DNDEBUG", "-w", "-ldl", *build.unit_flags()]
    return {
        _SOURCE: source,
        _WRAPPER: emit_op_wrapper(named_ops, gradients, _LIBRARY),
        "BUILD": emit_op_build(_SOURCE, _WRAPPER, _LIBRARY, _HEADERS, flags),
        **{f"{_HEADERS}/{name}": text for name, text in sources.included_files(source).items()},
    }


def _ops_and_gradients(handles: Any) -> tuple[list[NamedOp], dict[str, NamedGradient]]:
    graph = fuse(to_graph(outputs_of(handles), Arguments())[0], _OPT_LEVEL).graph
    if not graph.steps:
        raise OperatorValueError("there is nothing to export. Pass at least one handle.", here())
    named_ops: dict[str, NamedOp] = {}

    def include(step: Step) -> str:
        name = ops.op_name(step.program, step.rule(), _OPT_LEVEL)
        named_ops.setdefault(name, NamedOp(name, step.program, _OPT_LEVEL))
        return name

    steps = {include(step): step for step in graph.steps}
    gradients: dict[str, NamedGradient] = {}
    for name, step in steps.items():
        gradient = _gradient_graph(step)
        gradients[name] = gradient, [include(each) for each in gradient.steps]
    return list(named_ops.values()), gradients


def _gradient_graph(step: Step) -> Graph:
    """The graph over the step's inputs and its outputs' gradients."""
    program = step.program
    wanted, given = (True,) * len(program.inputs), (True,) * len(program.outputs)
    return ops.gradient_graph(program, step.rule(), _OPT_LEVEL, wanted, given)
