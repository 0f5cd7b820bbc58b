// The kernel that puts an op into an XLA program, as the custom call that callee.h describes.
//
// Refusals are "unimplemented", on which an automatic cluster runs without XLA instead.
#ifndef HOSTS_XLA_OP_KERNEL_H_
#define HOSTS_XLA_OP_KERNEL_H_

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ovl/abi.h"
#include "ovl/host.h"
#include "hosts/tensorflow/errors.h"
#include "hosts/xla/callee.h"
#include "hosts/xla/tf2xla.h"

namespace ovl::xla_host {

using ::tensorflow::XlaOpKernelContext;

class OpKernel : public ::tensorflow::XlaOpKernel {
 public:
  OpKernel(::tensorflow::OpKernelConstruction* context, const OvlOp* op, const OvlGpuOp* gpu)
      : XlaOpKernel(context),
        callee_{type_string(), op, gpu},
        is_for_gpu_(context->device_type().type_string() == "XLA_GPU_JIT") {
    OP_REQUIRES_OK(context, context->GetAttr(tf::kMessagesAttribute, &callee_.messages));
  }

  void Compile(XlaOpKernelContext* context) override {
    Plan plan;
    absl::Status status = ReadInputs(context, &plan);
    if (status.ok()) status = PlanOutputs(&plan);
    if (!status.ok()) return context->SetStatus(status);
    Emit(context, plan);
  }

 private:
  using Shapes = std::vector<std::vector<int64_t>>;

  struct Tensors {
    Shapes sizes;   // kOvlUnknownSize where they depend on data
    Shapes bounds;  // of XLA's buffers
    bool is_padded() const { return sizes != bounds; }
  };

  struct Plan {
    Tensors inputs, outputs;
  };

  absl::Status ReadInputs(XlaOpKernelContext* context, Plan* plan) const {
    if (is_for_gpu_ && callee_.gpu == nullptr) {
      return absl::UnimplementedError(absl::StrCat(
          callee_.name, " has no kernel for this GPU, and XLA ignores tf.device inside a function. "
          "Call the whole function under tf.device('CPU'), or pass jit_compile=False."));
    }
    for (int input = 0; input < callee_.op->input_count; ++input) {
      const absl::StatusOr<::xla::Shape> shape = context->InputXlaShape(input);
      if (!shape.ok()) return shape.status();
      const auto bounds = shape->dimensions();
      plan->inputs.bounds.emplace_back(bounds.begin(), bounds.end());
      std::vector<int64_t>& sizes = plan->inputs.sizes.emplace_back(bounds.begin(), bounds.end());
      for (size_t axis = 0; axis < sizes.size(); ++axis) {
        if (shape->is_dynamic_dimension(axis)) sizes[axis] = kOvlUnknownSize;
      }
      const OvlTensorType& type = callee_.op->inputs[input];
      if (!ShapeMatches(type, sizes.size(), sizes.data())) {
        return tf::MismatchStatus(callee_.name, input, type, sizes.size(), sizes.data());
      }
    }
    return absl::OkStatus();
  }

  absl::Status PlanOutputs(Plan* plan) const {
    auto& [inputs, outputs] = *plan;
    absl::Status status = Infer(inputs.sizes, &outputs.sizes);
    if (!status.ok()) return status;
    outputs.bounds = outputs.sizes;
    if (!inputs.is_padded()) return absl::OkStatus();
    if (is_for_gpu_) return RefusePadding("on a GPU it takes none");
    if (Has(outputs.sizes, [](int64_t size) { return size == kOvlUnknownSize; })) {
      // A call whose outputs outgrow those of the largest inputs fails when it runs.
      status = Infer(inputs.bounds, &outputs.bounds);
      if (!status.ok()) {
        return RefusePadding(absl::StrCat("it refuses their bounds (", status.message(), ")"));
      }
    }
    const auto is_long = [](int64_t size) { return size < 0 || size > INT32_MAX; };
    if (Has(inputs.bounds, is_long) || Has(outputs.bounds, is_long)) {
      return RefusePadding("XLA counts such sizes in 32 bits, which do not suffice");
    }
    return absl::OkStatus();
  }

  absl::Status RefusePadding(absl::string_view reason) const {
    return absl::UnimplementedError(absl::StrCat(
        callee_.name, " is given sizes that depend on data, as after tf.boolean_mask, and ", reason,
        ". Mask with tf.where instead, or call it outside XLA."));
  }

  template <class Predicate>
  static bool Has(const Shapes& shapes, Predicate predicate) {
    return std::any_of(shapes.begin(), shapes.end(), [&](const std::vector<int64_t>& shape) {
      return std::any_of(shape.begin(), shape.end(), predicate);
    });
  }

  // The unit relies on the sizes in its signature, so those replace the ones given.
  absl::Status Infer(Shapes input_shapes, Shapes* output_shapes) const {
    const OvlOp& op = *callee_.op;
    std::vector<int64_t*> inputs, outputs;
    for (int input = 0; input < op.input_count; ++input) {
      int64_t* const shape = inputs.emplace_back(input_shapes[input].data());
      for (int axis = 0; axis < op.inputs[input].rank; ++axis) {
        const int64_t fixed = op.inputs[input].shape[axis];
        if (fixed != kOvlUnknownSize) shape[axis] = fixed;
      }
    }
    output_shapes->resize(op.output_count);
    for (int output = 0; output < op.output_count; ++output) {
      (*output_shapes)[output].assign(op.outputs[output].rank, kOvlUnknownSize);
      outputs.push_back((*output_shapes)[output].data());
    }
    OvlFailure failure = {kOvlSizeOverflow, 0, 0};
    bool is_valid = op.infer_shapes(inputs.data(), outputs.data(), &failure);
    for (int output = 0; output < op.output_count; ++output) {
      is_valid = is_valid && CanExist(op.outputs[output], outputs[output]);
    }
    return is_valid ? absl::OkStatus()
                    : tf::FailureStatus(op, failure, callee_.messages, inputs.data());
  }

  static ::xla::Shape RowMajor(::xla::PrimitiveType type, const std::vector<int64_t>& sizes) {
    return ::xla::ShapeUtil::MakeShapeWithDescendingLayout(type, sizes);
  }

  void Emit(XlaOpKernelContext* context, const Plan& plan) const {
    const auto& [inputs, outputs] = plan;
    const ::xla::Shape size_shape = RowMajor(::xla::S32, {});
    std::vector<::xla::XlaOp> operands(inputs.sizes.size());
    std::vector<::xla::Shape> operand_shapes(operands.size()), result_shapes(outputs.sizes.size());
    for (size_t input = 0; input < inputs.sizes.size(); ++input) {
      operands[input] = context->Input(input);
      operand_shapes[input] = RowMajor(context->input_xla_type(input), inputs.bounds[input]);
      for (size_t axis = 0; axis < inputs.sizes[input].size() && inputs.is_padded(); ++axis) {
        operands.push_back(::xla::GetDimensionSize(context->Input(input), axis));
        operand_shapes.push_back(size_shape);
        if (inputs.sizes[input][axis] == kOvlUnknownSize) {
          operands[input] = ::xla::RemoveDynamicDimension(operands[input], axis);
        }
      }
    }
    bool has_elements = false;
    for (size_t output = 0; output < outputs.sizes.size(); ++output) {
      const std::vector<int64_t>& bounds = outputs.bounds[output];
      result_shapes[output] = RowMajor(context->output_xla_type(output), bounds);
      if (inputs.is_padded()) result_shapes.insert(result_shapes.end(), bounds.size(), size_shape);
      has_elements |= std::count(bounds.begin(), bounds.end(), 0) == 0;
    }

    // An op's name has only letters, digits, '_' and '>', so it needs no escaping.
    const std::string attributes = absl::StrCat("{op = \"", Callees::Global().Add(callee_), "\"}");
    // XLA would drop a call with only empty results, and so its errors.
    const ::xla::XlaOp call = ::xla::CustomCallWithLayout(
        context->builder(), kCallTarget, operands, ::xla::ShapeUtil::MakeTupleShape(result_shapes),
        operand_shapes, attributes, /*has_side_effect=*/!has_elements, {}, nullptr,
        ::xla::SCHEDULE_NONE, ::xla::API_VERSION_TYPED_FFI);
    if (call.valid()) NameForProfiles(call);

    int next_size = outputs.sizes.size();
    for (size_t output = 0; output < outputs.sizes.size(); ++output) {
      ::xla::XlaOp result = ::xla::GetTupleElement(call, output);
      for (size_t axis = 0; axis < outputs.sizes[output].size(); ++axis, ++next_size) {
        if (outputs.sizes[output][axis] == kOvlUnknownSize) {
          result = ::xla::SetDimensionSize(result, ::xla::GetTupleElement(call, next_size), axis);
        }
      }
      context->SetOutput(output, result);
    }
  }

  // Newer releases name the call after its node by themselves.
  void NameForProfiles(::xla::XlaOp call) const {
    constexpr std::string_view kUsualName = "custom-call";
    auto& instruction = *::xla::internal::XlaBuilderFriend::GetInstruction(call);
    const std::string name(instruction.name());
    if (name.rfind(kUsualName, 0) != 0) return;
    instruction.set_name(callee_.name + name.substr(kUsualName.size()));
  }

  Callee callee_;
  const bool is_for_gpu_;
};

}  // namespace ovl::xla_host

#endif  // HOSTS_XLA_OP_KERNEL_H_
