"""Writes the ops of handles or of a SavedModel as standalone sources, and builds one library."""

from __future__ import annotations

import errno
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovl_tf.dispatch.handles import Application, Arguments, outputs_of, to_graph
from ovl_tf.errors import OperatorValueError
from ovl_tf.frontend.frames import here
from ovl_tf.hosts.tensorflow import registry
from ovl_tf.hosts.tensorflow.export.build_file import (
    HEADERS,
    LIBRARY,
    SOURCE,
    WRAPPER,
    emit_op_build,
)
from ovl_tf.hosts.tensorflow.export.collect import ExportedOps
from ovl_tf.hosts.tensorflow.export.folder import adding_files
from ovl_tf.hosts.tensorflow.export.library import build_flags, build_library
from ovl_tf.hosts.tensorflow.export.registration import emit_op_source
from ovl_tf.hosts.tensorflow.export.units import emit_op_units
from ovl_tf.hosts.tensorflow.export.wrapper import emit_op_wrapper
from ovl_tf.hosts.tensorflow.saved_model import SavedModel
from ovl_tf.ir.graph import Step
from ovl_tf.ir.nodes import Requirement
from ovl_tf.ir.ops import Op, ProgramOp
from ovl_tf.runtime import cache, sources
from ovl_tf.runtime.cuda_installation import device_prelude
from ovl_tf.transforms.fusion.fuse import fuse

logger = logging.getLogger("ovl_tf")

_OPT_LEVEL = 3  # the default of as_tensorflow, so that the ops have the same names


def export_handles(source: Any, directory: Path) -> Path:
    return _export(source_files(source), directory)


def export_model(path: Path, directory: Path) -> Path:
    return _export(_files(_model_ops(path)), directory)


def source_files(handles: Any) -> dict[str, str]:
    """The text of every exported file but the library, by its path in the folder."""
    graph, applications = to_graph(outputs_of(handles), Arguments())
    steps = tuple(map(_for_its_shapes, graph.steps, applications))
    graph = fuse(replace(graph, steps=steps), _OPT_LEVEL, exposed=True).graph
    if not graph.steps:
        raise OperatorValueError("there is nothing to export. Pass at least one handle.", here())
    ops = (ProgramOp(step.program, step.rule(), _OPT_LEVEL) for step in graph.steps)
    return _files({registry.name_of(op): op for op in ops})


def _for_its_shapes(step: Step, application: Application) -> Step:
    """Eager calls share a kernel between sizes under guards, which an export cannot check."""
    message = "the op was exported for the shapes of the arrays that its operator was applied to"
    needs = tuple(
        Requirement(own, "==", size, message)
        for buffer, item in zip(step.program.inputs, application.inputs, strict=True)
        for own, size in zip(buffer.shape, item.sizes, strict=True)
        if application.is_eager and size is not None and not isinstance(own, int)
    )
    program = replace(step.program, requirements=(*step.program.requirements, *needs))
    return step._replace(program=program) if needs else step


def _model_ops(path: Path) -> dict[str, Op]:
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "there is no model to export", str(path))
    if path.suffix == ".keras" and not (path / "saved_model.pb").exists():
        raise OperatorValueError(
            f"{path} is a Keras model, and only a SavedModel can be exported. Make one with "
            f"`keras.saving.load_model({str(path)!r}).export(folder)`, and export that folder."
        )
    if not any(path.glob("saved_model.pb*")):
        raise OperatorValueError(
            f"{path} is not a SavedModel. Pass the folder that holds saved_model.pb, as "
            "`model.export` or `tf.saved_model.save` wrote it."
        )
    model = SavedModel(path)
    ops = {name: each.op for name, each in model.implementations().items()}
    if not ops:
        raise OperatorValueError(
            f"there is nothing to export: the model in {path} has no op of ovl_tf's."
        )
    if stale := model.ops_with_stale_messages():
        logger.warning(
            "The model numbers the checks of %s otherwise than this export does, so a failure "
            "could get the wrong message. Open it with `ovl.load_saved_model`, and save it again.",
            ", ".join(stale),
        )
    return dict(sorted(ops.items()))


def _files(given: Mapping[str, Op]) -> dict[str, str]:
    exported = ExportedOps(given)
    ops = list(exported.ops.values())
    code = {SOURCE: emit_op_source(ops), **emit_op_units(ops, device_prelude())}
    headers = sources.included_files("\n".join(code.values()))
    return {
        "BUILD": emit_op_build(build_flags()),
        WRAPPER: emit_op_wrapper(ops, exported.gradients, LIBRARY),
        **code,
        **{f"{HEADERS}/{name}": text for name, text in headers.items()},
    }


def _export(files: Mapping[str, str], directory: Path) -> Path:
    with adding_files(directory) as add:
        # The sources go first, so that a bad folder is reported before the slow build.
        for name, text in files.items():
            add(name, text.encode())
        add(LIBRARY, cache.load(build_library(files), Path.read_bytes))
    return directory.absolute() / LIBRARY
