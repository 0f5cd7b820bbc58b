// All that the file which registers exported ops includes.
#ifndef HOSTS_TENSORFLOW_STATIC_REGISTRATION_H_
#define HOSTS_TENSORFLOW_STATIC_REGISTRATION_H_

#include "ovl/dispatch.h"
#include "hosts/tensorflow/op_kernel.h"
#include "hosts/tensorflow/static_gpu_op_kernel.h"
#include "tensorflow/core/framework/op.h"

namespace ovl_gpu {
extern const char kCudaHeaders[];
}

// Defines the OpKernel ovl_gpu::<unit>_Kernel.
#define OVL_GPU_UNIT(unit)                                                           \
  namespace ovl_gpu {                                                                \
  const OvlOp* unit();                                                               \
  extern const char unit##_cuda[];                                                   \
  using unit##_Kernel = ovl::tf::StaticGpuOpKernel<unit, kCudaHeaders, unit##_cuda>; \
  }

namespace ovl::tf {

// Whether ovl_tf or another export has registered this op. A second definition can abort the
// process, and a second kernel makes the op unusable. It asks for kernels because looking up a
// definition while a program starts would have TensorFlow check its registries half filled.
inline bool IsRegistered(const char* name) {
  return ::tensorflow::GetRegisteredKernelsForOp(name).kernel_size() > 0;
}

}  // namespace ovl::tf

#endif  // HOSTS_TENSORFLOW_STATIC_REGISTRATION_H_
