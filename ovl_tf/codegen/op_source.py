"""Prints programs as one C++ file of ordinary, statically registered TensorFlow ops."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from ovl_tf.codegen import cuda_unit
from ovl_tf.codegen.unit import INCLUDES, emit_cpu_unit
from ovl_tf.codegen.writer import Writer
from ovl_tf.ir.names import identifier
from ovl_tf.ir.nodes import Buffer, Program
from ovl_tf.ir.types import DType, float16, float32, float64

_TENSORFLOW_TYPES = {float16: "half", float32: "float", float64: "double"}
_LITERAL_WIDTH = 84

_HEAD = f"""\
// TensorFlow ops exported by ovl_tf.
#include "ovl/tensorflow/op_kernel.h"
#include "ovl/tensorflow/static_gpu_op_kernel.h"
#include "tensorflow/core/framework/op.h"

// After TensorFlow's headers, which need all of <immintrin.h>.
{INCLUDES}{cuda_unit.INCLUDES}
namespace {{
extern const char kCudaHeaders[];  // at the end of this file
}}
"""


class NamedOp(NamedTuple):
    name: str
    program: Program
    opt_level: int

    @property
    def messages(self) -> list[str]:
        return [site.template for site in emit_cpu_unit(self.program, self.opt_level).sites]


def emit_op_source(ops: Sequence[NamedOp], cuda_headers: str) -> str:
    """All in one file, since TensorFlow's headers take longer to compile than any op."""
    writer = Writer()
    writer.line(_HEAD)
    for op in ops:
        inputs, outputs = _described(op.program.inputs), _described(op.program.outputs)
        heading = f"{op.name}: ({inputs}) -> ({outputs})"
        writer.line(textwrap.fill(heading, 100, initial_indent="// ", subsequent_indent="// "))
        writer.line(f"namespace {{\nnamespace {op.name} {{\n")
        writer.line(emit_cpu_unit(op.program, op.opt_level).definitions)
        _print_gpu_kernel(writer, op)
        _print_definition(writer, op)
        _print_kernel_registrations(writer, op)
        writer.line(f"}}  // namespace {op.name}\n}}  // namespace\n")
    writer.line(f"namespace {{\nconst char kCudaHeaders[] = {_raw_string(cuda_headers)};\n}}")
    return writer.text()


def describe_type(buffer: Buffer) -> str:
    sizes = (str(dim) if isinstance(dim, int) else "None" for dim in buffer.shape)
    return f"{buffer.dtype.name}[{', '.join(sizes)}]"


def _described(buffers: Sequence[Buffer]) -> str:
    return ", ".join(f"{identifier(b.name)} {describe_type(b)}".lstrip() for b in buffers)


def _raw_string(cuda: str) -> str:
    """CUDA source holds no text of the user's, so nothing in it can end the literal."""
    return f'R"cuda(\n{cuda})cuda"'


def _print_gpu_kernel(writer: Writer, op: NamedOp) -> None:
    unit = cuda_unit.emit_cuda_unit(op.program, op.opt_level)
    writer.line(f"namespace gpu {{\n\nconst char kCudaKernels[] = {_raw_string(unit.kernels)};\n")
    writer.line(unit.definitions)
    writer.line("using Kernel = ovl::tf::StaticGpuOpKernel<GetOp, kCudaHeaders, kCudaKernels>;\n")
    writer.line("}  // namespace gpu\n")


def _print_definition(writer: Writer, op: NamedOp) -> None:
    writer.line(f'REGISTER_OP("{op.name}")')
    for role, buffers in (("Input", op.program.inputs), ("Output", op.program.outputs)):
        for number, buffer in enumerate(buffers):
            writer.line(f'    .{role}("{role.lower()}{number}: {_tensorflow_type(buffer.dtype)}")')
    writer.line('    .Attr("messages: list(string) = ["')
    for number, message in enumerate(op.messages):
        for piece in _string_literals(message, ", " if number else ""):
            writer.line(f"          {piece}")
    writer.line('          "]")')
    writer.line("    .SetShapeFn(ovl::tf::ShapeFunction(GetOp()));\n")


def _print_kernel_registrations(writer: Writer, op: NamedOp) -> None:
    # TensorFlow refuses to choose between two kernels of equal priority.
    writer.line("// Yields to any copy of this op that was loaded earlier.")
    writer.line("const int kPriority =")
    writer.line(f'    -tensorflow::GetRegisteredKernelsForOp("{op.name}").kernel_size();')
    for device, kernel in (("CPU", "ovl::tf::StaticOpKernel<GetOp>"), ("GPU", "gpu::Kernel")):
        builder = f'Name("{op.name}").Device(tensorflow::DEVICE_{device}).Priority(kPriority)'
        writer.line(writer.call("REGISTER_KERNEL_BUILDER", [builder, kernel]) + ";\n")


def _tensorflow_type(dtype: DType) -> str:
    return _TENSORFLOW_TYPES.get(dtype, dtype.name)


def _string_literals(text: str, prefix: str) -> list[str]:
    """C++ literals that join to `prefix` and then `text` as a string in protobuf's text format."""
    pieces = [f"{prefix}'"]
    for byte in text.encode():
        is_plain = 32 <= byte < 127 and chr(byte) not in "\"'\\?"
        if len(pieces[-1]) >= _LITERAL_WIDTH:
            pieces.append("")
        pieces[-1] += chr(byte) if is_plain else _escaped(byte)
    pieces[-1] += "'"
    return [f'"{piece}"' for piece in pieces]


def _escaped(byte: int) -> str:
    """Once for C++ and once for protobuf."""
    return r"\\'" if chr(byte) == "'" else rf"\\{byte:03o}"
