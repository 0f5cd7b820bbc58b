// Makes TensorFlow run an op's registered GPU OpKernel on a machine with no GPU, where the stand-in
// driver's memory is the CPU's. It is compiled after an exported source.
#include <algorithm>
#include <memory>

#include "tensorflow/core/framework/kernel_def_builder.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace {

namespace tf = tensorflow;

void* current_stream;

// Stream's virtual functions change between releases, and only platform_specific_handle is called.
class PretendContext : public tf::DeviceContext {
 public:
  PretendContext() {
    std::fill(std::begin(functions_), std::end(functions_), +[] { return current_stream; });
  }
  stream_executor::Stream* stream() const override { return (stream_executor::Stream*)&object_; }

 private:
  void* (*functions_[256])();
  const void* const object_ = functions_;
};

class Proxy : public tf::OpKernel {
 public:
  explicit Proxy(tf::OpKernelConstruction* context) : OpKernel(context) {
    absl::Status status;
    gpu_kernel_ = tf::CreateOpKernel(tf::DEVICE_GPU, context->device(), tf::cpu_allocator(), def(),
                                     context->graph_def_version(), &status);
    OP_REQUIRES_OK(context, status);
    for (auto types : {gpu_kernel_->input_memory_types(), gpu_kernel_->output_memory_types()}) {
      for (const tf::MemoryType type : types) {
        OP_REQUIRES(context, type == tf::DEVICE_MEMORY, absl::InternalError("in host memory"));
      }
    }
  }

  void Compute(tf::OpKernelContext* context) override {
    static auto* const device_context = new PretendContext;
    tf::DeviceBase::AcceleratorDeviceInfo info;
    info.default_context = device_context;
    context->device()->set_tensorflow_accelerator_device_info(&info);
    gpu_kernel_->Compute(context);
    context->device()->set_tensorflow_accelerator_device_info(nullptr);
  }

 private:
  std::unique_ptr<tf::OpKernel> gpu_kernel_;
};

}  // namespace

#pragma GCC visibility push(default)

extern "C" void use_stream(void* stream) { current_stream = stream; }

extern "C" void pretend_gpu(const char* op) {
  tf::kernel_factory::OpKernelRegistrar(
      tf::KernelDefBuilder(op).Device(tf::DEVICE_CPU).Priority(9).Build(), "Proxy",
      [](tf::OpKernelConstruction* context) -> tf::OpKernel* { return new Proxy(context); });
}
