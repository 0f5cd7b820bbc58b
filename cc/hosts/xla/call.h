// What the CPU's and the GPU's side of a custom call share.
#ifndef HOSTS_XLA_CALL_H_
#define HOSTS_XLA_CALL_H_

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ovl/abi.h"
#include "ovl/host.h"
#include "hosts/tensorflow/errors.h"
#include "hosts/xla/callee.h"
#include "hosts/xla/ffi.h"

namespace ovl::xla_host {

class Call {
 public:
  Call(const XLA_FFI_CallFrame& frame, const Callee& callee)
      : frame_(frame), api_(*frame.api), callee_(callee), op_(*callee.op) {
    inputs_.reserve(op_.input_count);
    for (int input = 0; input < op_.input_count; ++input) {
      inputs_.push_back({Operand(input).data, Operand(input).dims});
    }
  }
  Call(const Call&) = delete;

 protected:
  const XLA_FFI_Buffer& Operand(int number) const {
    return *static_cast<const XLA_FFI_Buffer*>(frame_.args.args[number]);
  }

  const XLA_FFI_Buffer& Result(int number) const {
    return *static_cast<const XLA_FFI_Buffer*>(frame_.rets.rets[number]);
  }

  // Whether the memory that XLA planned for an output can hold this shape.
  bool Fits(int output, const int64_t* shape, int64_t* bytes) {
    const XLA_FFI_Buffer& result = Result(output);
    const auto is_within = [](int64_t size, int64_t planned) { return size <= planned; };
    if (CountBytes(op_.outputs[output], shape, bytes) &&
        std::equal(shape, shape + result.rank, result.dims, is_within)) {
      return true;
    }
    return Refuse(absl::UnimplementedError(absl::StrCat(
        "output ", output, " of ", callee_.name, " has shape ", FormatShape(result.rank, shape),
        ", but XLA planned for at most ", FormatShape(result.rank, result.dims),
        ". Give the op inputs whose sizes do not depend on data, or call it outside XLA.")));
  }

  // Records a reason that the unit cannot know.
  bool Refuse(absl::Status status) {
    refusal_ = std::move(status);
    return false;
  }

  absl::Status Explain(const OvlFailure& failure) const {
    if (!refusal_.ok()) return refusal_;
    std::vector<const int64_t*> shapes;
    for (const OvlTensor& input : inputs_) shapes.push_back(input.shape);
    return tf::FailureStatus(op_, failure, callee_.messages, shapes.data());
  }

  const XLA_FFI_CallFrame& frame_;
  const XLA_FFI_Api& api_;
  const Callee& callee_;
  const OvlOp& op_;
  std::vector<OvlTensor> inputs_;

 private:
  absl::Status refusal_;
};

}  // namespace ovl::xla_host

#endif  // HOSTS_XLA_CALL_H_
