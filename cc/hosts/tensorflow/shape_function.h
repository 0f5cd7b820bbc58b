// TensorFlow's shape inference for a unit:
//
//   REGISTER_OP("Name")....SetShapeFn(ovl::tf::ShapeFunction(&kOp));
#ifndef HOSTS_TENSORFLOW_SHAPE_FUNCTION_H_
#define HOSTS_TENSORFLOW_SHAPE_FUNCTION_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ovl/abi.h"
#include "ovl/host.h"
#include "hosts/tensorflow/errors.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace ovl::tf {

using ::tensorflow::shape_inference::InferenceContext;

static_assert(InferenceContext::kUnknownDim == kOvlUnknownSize);

class ShapeFunction {
 public:
  explicit ShapeFunction(const OvlOp* op) : op_(op) {}

  absl::Status operator()(InferenceContext* context) const {
    if (context->num_inputs() != op_->input_count || context->num_outputs() != op_->output_count) {
      return absl::InvalidArgumentError("the node's inputs and outputs are not the operator's");
    }
    std::vector<std::vector<int64_t>> shapes;
    shapes.reserve(op_->input_count + op_->output_count);
    std::vector<int64_t*> inputs;
    for (int input = 0; input < op_->input_count; ++input) {
      const absl::Status status = ReadInput(context, input, &shapes.emplace_back());
      if (!status.ok()) return status;
      inputs.push_back(shapes.back().data());
    }
    std::vector<int64_t*> outputs;
    for (int output = 0; output < op_->output_count; ++output) {
      outputs.push_back(shapes.emplace_back(op_->outputs[output].rank, kOvlUnknownSize).data());
    }

    OvlFailure failure = {kOvlSizeOverflow, 0, 0};
    if (!op_->infer_shapes(inputs.data(), outputs.data(), &failure)) {
      return Report(context, failure, inputs.data());
    }
    for (int output = 0; output < op_->output_count; ++output) {
      if (!WriteOutput(context, output, outputs[output])) {
        return Report(context, {kOvlSizeOverflow, 0, 0}, inputs.data());
      }
    }
    return absl::OkStatus();
  }

 private:
  // What the graph does not know of an input comes from the signature.
  absl::Status ReadInput(InferenceContext* context, int input, std::vector<int64_t>* shape) const {
    const OvlTensorType& type = op_->inputs[input];
    const auto handle = context->input(input);
    if (InferenceContext::RankKnown(handle)) {
      for (int axis = 0; axis < InferenceContext::Rank(handle); ++axis) {
        shape->push_back(InferenceContext::Value(InferenceContext::DimKnownRank(handle, axis)));
      }
    } else {
      shape->assign(type.rank, kOvlUnknownSize);
    }
    if (!ShapeMatches(type, shape->size(), shape->data())) {
      return absl::InvalidArgumentError(
          absl::StrCat("input ", input, " ", DescribeMismatch(type, shape->size(), shape->data())));
    }
    for (int axis = 0; axis < type.rank; ++axis) {
      if ((*shape)[axis] == kOvlUnknownSize) (*shape)[axis] = type.shape[axis];
    }
    return absl::OkStatus();
  }

  bool WriteOutput(InferenceContext* context, int output, const int64_t* shape) const {
    const OvlTensorType& type = op_->outputs[output];
    if (!CanExist(type, shape)) return false;
    std::vector<::tensorflow::shape_inference::DimensionHandle> sizes;
    for (int axis = 0; axis < type.rank; ++axis) sizes.push_back(context->MakeDim(shape[axis]));
    context->set_output(output, context->MakeShape(sizes));
    return true;
  }

  absl::Status Report(InferenceContext* context, const OvlFailure& failure,
                      const int64_t* const* input_shapes) const {
    std::vector<std::string> messages;
    context->GetAttr(kMessagesAttribute, &messages).IgnoreError();
    return FailureStatus(*op_, failure, messages, input_shapes);
  }

  const OvlOp* op_;
};

}  // namespace ovl::tf

#endif  // HOSTS_TENSORFLOW_SHAPE_FUNCTION_H_
