// Offers an op to XLA without any of XLA's headers.
//
// The kernels come from the library in cc/hosts/xla, which is slow to build. So it is asked for only
// when XLA first compiles one of the ops, and if it cannot be had, only that compilation fails.
#ifndef HOSTS_TENSORFLOW_XLA_FACTORY_H_
#define HOSTS_TENSORFLOW_XLA_FACTORY_H_

#include <atomic>
#include <cstddef>

#include "absl/status/status.h"
#include "ovl/abi.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace ovl::tf {

using XlaKernelMaker = ::tensorflow::OpKernel* (*)(::tensorflow::OpKernelConstruction* context,
                                                   const OvlOp* op, const OvlGpuOp* gpu);

// Builds and loads the library. Returns null, and writes why, if it cannot. It is Python code.
using XlaLoader = XlaKernelMaker (*)(char* message, size_t message_capacity);

class XlaKernelFactory : public ::tensorflow::kernel_factory::OpKernelFactory {
 public:
  XlaKernelFactory(const OvlOp* op, const OvlGpuOp* gpu, XlaLoader load)
      : op_(op), gpu_(gpu), load_(load) {}

  ::tensorflow::OpKernel* Create(::tensorflow::OpKernelConstruction* context) override {
    // Not a lock: a thread that waited for it with the GIL would deadlock the one that loads.
    static std::atomic<XlaKernelMaker> loaded = nullptr;
    XlaKernelMaker make = loaded;
    if (make == nullptr) {
      char message[8192] = "ovl_tf could not load its support for XLA";
      make = load_(message, sizeof(message));
      if (make == nullptr) {
        context->SetStatus(absl::UnimplementedError(message));
        return nullptr;
      }
      loaded = make;
    }
    return make(context, op_, gpu_);
  }

 private:
  const OvlOp* const op_;
  const OvlGpuOp* const gpu_;
  const XlaLoader load_;
};

}  // namespace ovl::tf

#endif  // HOSTS_TENSORFLOW_XLA_FACTORY_H_
