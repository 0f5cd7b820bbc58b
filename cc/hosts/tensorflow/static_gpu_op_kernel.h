// The GPU OpKernel of an exported op, which carries its CUDA source and compiles it at first use:
//
//   using Kernel = ovl::tf::StaticGpuOpKernel<GetGpuUnit, kCudaHeaders, kCudaKernels>;
//   REGISTER_KERNEL_BUILDER(Name("Name").Device(DEVICE_GPU), Kernel);
#ifndef HOSTS_TENSORFLOW_STATIC_GPU_OP_KERNEL_H_
#define HOSTS_TENSORFLOW_STATIC_GPU_OP_KERNEL_H_

#include <dlfcn.h>

#include <string>
#include <vector>

#include "ovl/abi.h"
#include "ovl/cuda/launcher.h"
#include "hosts/tensorflow/gpu_op_kernel.h"

namespace ovl::tf {

// pip puts the package `nvidia` beside the package `tensorflow`.
inline std::vector<std::string> NvidiaFolders() {
  Dl_info library;
  const auto in_tensorflow = reinterpret_cast<void*>(&::tensorflow::OpDeterminismRequired);
  if (dladdr(in_tensorflow, &library) == 0) return {};
  const std::string path = library.dli_fname;
  return {path.substr(0, path.rfind('/') + 1) + "../nvidia"};
}

inline const cuda::Installation* InstalledCuda() {
  static const auto* const installed = new cuda::Installation{cuda::Driver(), NvidiaFolders()};
  return installed;
}

template <OvlEntryPoint GetUnit, const char* Headers, const char* Kernels>
class StaticGpuOpKernel : public GpuOpKernel {
 public:
  explicit StaticGpuOpKernel(::tensorflow::OpKernelConstruction* context)
      : GpuOpKernel(context, GetUnit(), GetGpuOp()) {}

 private:
  static const OvlGpuOp* GetGpuOp() {
    static const auto* const launcher =
        new cuda::Launcher(InstalledCuda(), GetUnit(), std::string(Headers) + Kernels);
    return launcher->op();
  }
};

}  // namespace ovl::tf

#endif  // HOSTS_TENSORFLOW_STATIC_GPU_OP_KERNEL_H_
