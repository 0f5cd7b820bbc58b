// Registers cached units as TensorFlow ops while the process runs. ovl_tf.hosts.tensorflow.libraries calls it.
//
// TensorFlow aborts on a duplicate or illegal op, so everything is checked before it sees one.
#include <cstdint>
#include <cstdio>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "ovl/abi.h"
#include "ovl/load_unit.h"
#include "hosts/tensorflow/gpu_op_kernel.h"
#include "hosts/tensorflow/op_kernel.h"
#include "hosts/tensorflow/shape_function.h"
#include "tensorflow/core/framework/kernel_def_builder.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_def.pb.h"
#include "tensorflow/core/framework/op_def_util.h"
#include "hosts/tensorflow/xla_factory.h"

namespace ovl::tf {
namespace {

using ::tensorflow::OpDef;

// An exported library's kernels have priority 0, and a tie is an error. The placer compares
// priorities across devices too, so the CPU's and the GPU's must be equal.
constexpr int kRunTimePriority = 1;

class KernelFactory : public ::tensorflow::kernel_factory::OpKernelFactory {
 public:
  KernelFactory(const OvlOp* op, const OvlGpuOp* gpu) : op_(op), gpu_(gpu) {}

  ::tensorflow::OpKernel* Create(::tensorflow::OpKernelConstruction* context) override {
    if (context->device_type() == ::tensorflow::DEVICE_CPU) return new OpKernel(context, op_);
    return new GpuOpKernel(context, op_, gpu_);
  }

 private:
  const OvlOp* const op_;
  const OvlGpuOp* const gpu_;
};

template <typename Arguments>
std::string FormatTypes(const Arguments& arguments) {
  std::string text;
  for (const OpDef::ArgDef& argument : arguments) {
    const bool fixed = argument.type() != ::tensorflow::DT_INVALID && !argument.is_ref() &&
                       argument.number_attr().empty();
    absl::StrAppend(&text, text.empty() ? "" : ", ",
                    fixed ? ::tensorflow::DataTypeString(argument.type()) : "no fixed type");
  }
  return text;
}

std::string FormatTypes(const OvlTensorType* types, int count) {
  std::string text;
  for (int index = 0; index < count; ++index) {
    absl::StrAppend(&text, text.empty() ? "" : ", ",
                    ::tensorflow::DataTypeString(ToDataType(types[index].dtype)));
  }
  return text;
}

// `definition` is valid, so it has the unit's signature if it prints the same.
absl::Status MatchSignature(const OpDef& definition, const OvlOp& op) {
  const std::string defined = absl::StrCat("(", FormatTypes(definition.input_arg()), ") -> (",
                                           FormatTypes(definition.output_arg()), ")");
  const std::string built = absl::StrCat("(", FormatTypes(op.inputs, op.input_count), ") -> (",
                                         FormatTypes(op.outputs, op.output_count), ")");
  if (defined != built) {
    return absl::InvalidArgumentError(
        absl::StrCat("its signature is ", defined, ", but the library's is ", built));
  }
  const OpDef::AttrDef* messages = ::tensorflow::FindAttr(kMessagesAttribute, definition);
  if (messages == nullptr || messages->type() != "list(string)" || !messages->has_default_value()) {
    return absl::InvalidArgumentError(
        "it needs the attribute `messages: list(string)`, with a default");
  }
  return absl::OkStatus();
}

void RegisterDefinition(const OpDef& definition, const OvlOp* op) {
  ::tensorflow::OpRegistry::Global()->Register(
      [definition, op](::tensorflow::OpRegistrationData* data) {
        data->op_def = definition;
        data->shape_inference_fn = ShapeFunction(op);
        return absl::OkStatus();
      });
}

void RegisterKernel(const std::string& name, const char* device,
                    std::unique_ptr<::tensorflow::kernel_factory::OpKernelFactory> factory) {
  ::tensorflow::KernelDefBuilder kernel(name.c_str());
  kernel.Device(device).Priority(kRunTimePriority);
  ::tensorflow::kernel_factory::OpKernelRegistrar(kernel.Build(), "ovl::tf::OpKernel",
                                                  std::move(factory));
}

void RegisterKernels(const std::string& name, const OvlOp* op, const OvlGpuOp* gpu,
                     XlaLoader load_xla) {
  for (const char* device : {::tensorflow::DEVICE_CPU, ::tensorflow::DEVICE_GPU}) {
    RegisterKernel(name, device, std::make_unique<KernelFactory>(op, gpu));
  }
  for (const char* device : {"XLA_CPU_JIT", "XLA_GPU_JIT"}) {
    RegisterKernel(name, device, std::make_unique<XlaKernelFactory>(op, gpu, load_xla));
  }
}

// Asks TensorFlow, since a second copy of this library may have registered it.
bool HasRunTimeKernel(const std::string& name) {
  const ::tensorflow::KernelList kernels = ::tensorflow::GetRegisteredKernelsForOp(name);
  for (const ::tensorflow::KernelDef& kernel : kernels.kernel()) {
    if (kernel.priority() == kRunTimePriority) return true;
  }
  return false;
}

absl::Status Register(const std::string& serialized_definition, const std::string& library,
                      const OvlGpuOp* gpu, XlaLoader load_xla) {
  OpDef definition;
  if (!definition.ParseFromString(serialized_definition)) {
    return absl::InvalidArgumentError("its definition is not an OpDef");
  }
  // ValidateOpDef lets any text follow an underscore.
  if (definition.name()[0] == '_') {
    return absl::InvalidArgumentError("names that start with an underscore are TensorFlow's own");
  }
  TF_RETURN_IF_ERROR(::tensorflow::ValidateOpDef(definition));
  std::string error;
  const OvlOp* op = LoadUnit(library, &error);
  if (op == nullptr) return absl::NotFoundError(error);
  TF_RETURN_IF_ERROR(MatchSignature(definition, *op));

  static std::mutex* const mutex = new std::mutex;
  std::lock_guard<std::mutex> lock(*mutex);
  const std::string& name = definition.name();
  if (const auto* existing = ::tensorflow::OpRegistry::Global()->LookUp(name)) {
    if (const absl::Status status = MatchSignature(existing->op_def, *op); !status.ok()) {
      return absl::InvalidArgumentError(
          absl::StrCat("another op already has that name: ", status.message()));
    }
    if (HasRunTimeKernel(name)) return absl::OkStatus();
  } else {
    RegisterDefinition(definition, op);
  }
  RegisterKernels(name, op, gpu, load_xla);
  return absl::OkStatus();
}

}  // namespace
}  // namespace ovl::tf

// Returns an absl::StatusCode, and writes its message to `message`. `gpu` may be null.
extern "C" __attribute__((visibility("default"))) int ovl_register_op(
    const char* definition, size_t definition_size, const char* library, const OvlGpuOp* gpu,
    ovl::tf::XlaLoader load_xla, char* message, size_t message_capacity) {
  const absl::Status status =
      ovl::tf::Register(std::string(definition, definition_size), library, gpu, load_xla);
  std::snprintf(message, message_capacity, "%s", std::string(status.message()).c_str());
  return static_cast<int>(status.code());
}
