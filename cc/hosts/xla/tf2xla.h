// TensorFlow's XlaOpKernel and XLA's builder, without the rest of the compiler.
//
// xla_op_kernel.h includes headers that take a minute to parse, and some that TensorFlow 2.19 ships
// incomplete. It only refers to their classes, so their include guards are defined here instead.
#ifndef HOSTS_XLA_TF2XLA_H_
#define HOSTS_XLA_TF2XLA_H_

#define TENSORFLOW_COMPILER_TF2XLA_XLA_COMPILER_H_
#define TENSORFLOW_COMPILER_TF2XLA_XLA_CONTEXT_H_
#define TENSORFLOW_COMPILER_TF2XLA_XLA_EXPRESSION_H_
#define TENSORFLOW_COMPILER_TF2XLA_XLA_RESOURCE_H_
#define XLA_HLO_BUILDER_VALUE_INFERENCE_H_

namespace tensorflow {
class XlaCompiler;
class XlaContext;
class XlaExpression;
class XlaResource;
}  // namespace tensorflow

namespace xla {
// The last member of XlaOpKernelContext, which only TensorFlow makes, so its size does not matter.
class ValueInference {};
// Only for default arguments of functions that are never called here.
enum class ValueInferenceMode { kValue };
}  // namespace xla

#include "tensorflow/compiler/tf2xla/xla_op_kernel.h"  // IWYU pragma: export
#include "xla/hlo/builder/xla_builder.h"               // IWYU pragma: export
#include "xla/shape_util.h"                            // IWYU pragma: export

#endif  // HOSTS_XLA_TF2XLA_H_
