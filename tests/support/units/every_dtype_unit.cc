// A hand-written unit that copies one scalar of each dtype.
#include <string.h>

#include "ovl/abi.h"

namespace {

constexpr int kCount = 13;
constexpr int kBytes[kCount] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8};
const OvlTensorType kTypes[kCount] = {{kOvlBool},   {kOvlInt8},    {kOvlInt16},    {kOvlInt32},
                                      {kOvlInt64},  {kOvlUint8},   {kOvlUint16},   {kOvlUint32},
                                      {kOvlUint64}, {kOvlFloat16}, {kOvlBfloat16}, {kOvlFloat32},
                                      {kOvlFloat64}};

bool InferShapes(const int64_t* const*, int64_t* const*, OvlFailure*) { return true; }

bool Run(const OvlHost* host, const OvlTensor* inputs, OvlFailure* failure) {
  for (int index = 0; index < kCount; ++index) {
    void* output;
    if (!host->allocate_output(host->context, index, nullptr, &output)) {
      *failure = {kOvlOutOfMemory, 0, 0};
      return false;
    }
    memcpy(output, inputs[index].data, kBytes[index]);
  }
  return true;
}

const OvlOp kOp = {kOvlAbiVersion, kCount, kCount, kTypes, kTypes, InferShapes, Run};

}  // namespace

extern "C" __attribute__((visibility("default"))) const OvlOp* ovl_op() { return &kOp; }
