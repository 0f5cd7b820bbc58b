// A hand-written unit that uses every service of a host.
//
// Inputs: `values` float32 [n, 3], and `command` int64 [3], which holds an action and two numbers.
// Outputs: twice the values; the values themselves, flat, aliased if possible; and the int64 [2] of
// threads offered and threads seen.
#include <pthread.h>
#include <unistd.h>

#include "ovl/abi.h"

namespace {

enum Action : int64_t {
  kCompute,
  kFailAtSite,      // the site, and the failure's first value
  kResizeOutput,    // the two sizes of the first output
  kRequestScratch,  // bytes
  kSleep,           // microseconds per task
};

constexpr int64_t kColumns = 3;
constexpr int64_t kTasks = 8;
constexpr int64_t kRefusedRows = 13;

const int64_t kValuesShape[] = {kOvlUnknownSize, kColumns};
const int64_t kCommandShape[] = {3};
const int64_t kFlatShape[] = {kOvlUnknownSize};
const int64_t kThreadsShape[] = {2};
const OvlTensorType kInputs[] = {{kOvlFloat32, 2, kValuesShape}, {kOvlInt64, 1, kCommandShape}};
const OvlTensorType kOutputs[] = {
    {kOvlFloat32, 2, kValuesShape}, {kOvlFloat32, 1, kFlatShape}, {kOvlInt64, 1, kThreadsShape}};

struct Work {
  const OvlHost* host;
  const float* values;
  float* doubled;
  int64_t count;
  int64_t sleep;
  pthread_t threads[kTasks];
};

bool Fail(OvlFailure* failure, int64_t site, int64_t first = 0, int64_t second = 0) {
  *failure = {static_cast<int32_t>(site), first, second};
  return false;
}

// Goes through scratch memory, and leaves zeros if that is misaligned.
void DoubleSlice(void* closure, int64_t task) {
  Work& work = *static_cast<Work*>(closure);
  const int64_t begin = work.count * task / kTasks;
  const int64_t count = work.count * (task + 1) / kTasks - begin;
  auto* scratch = static_cast<float*>(work.host->allocate(work.host->context, 4 * count + 1));
  const float factor = reinterpret_cast<uintptr_t>(scratch) % 64 == 0 ? 2 : 0;
  for (int64_t i = 0; i < count; ++i) scratch[i] = factor * work.values[begin + i];
  if (work.sleep > 0) usleep(work.sleep);
  for (int64_t i = 0; i < count; ++i) work.doubled[begin + i] = scratch[i];
  work.host->release(work.host->context, scratch);
  work.threads[task] = pthread_self();
}

int64_t CountDistinct(const pthread_t* threads) {
  int64_t distinct = 0;
  for (int64_t task = 0; task < kTasks; ++task) {
    int64_t first = 0;
    while (!pthread_equal(threads[first], threads[task])) ++first;
    distinct += first == task;
  }
  return distinct;
}

bool InferShapes(const int64_t* const* inputs, int64_t* const* outputs, OvlFailure* failure) {
  const int64_t rows = inputs[0][0];
  if (rows == kRefusedRows) return Fail(failure, 0, rows, inputs[0][1]);
  outputs[0][0] = rows;
  outputs[0][1] = inputs[0][1];
  outputs[1][0] = rows == kOvlUnknownSize ? kOvlUnknownSize : rows * kColumns;
  outputs[2][0] = 2;
  return true;
}

bool Run(const OvlHost* host, const OvlTensor* inputs, OvlFailure* failure) {
  const auto* command = static_cast<const int64_t*>(inputs[1].data);
  if (command[0] == kFailAtSite) return Fail(failure, command[1], command[2], -command[2]);
  if (command[0] == kRequestScratch) {
    void* scratch = host->allocate(host->context, command[1]);
    if (scratch == nullptr) return Fail(failure, kOvlOutOfMemory, command[1]);
    host->release(host->context, scratch);
  }

  const int64_t count = inputs[0].shape[0] * kColumns;
  const int64_t* shape = command[0] == kResizeOutput ? command + 1 : inputs[0].shape;
  void* doubled;
  void* flat = nullptr;
  void* threads;
  if (!host->allocate_output(host->context, 0, shape, &doubled) ||
      !(host->alias_output ? host->alias_output(host->context, 1, &count, 0, 0)
                           : host->allocate_output(host->context, 1, &count, &flat)) ||
      !host->allocate_output(host->context, 2, kThreadsShape, &threads)) {
    return Fail(failure, kOvlOutOfMemory);
  }

  const auto* values = static_cast<const float*>(inputs[0].data);
  for (int64_t k = 0; flat != nullptr && k < count; ++k) static_cast<float*>(flat)[k] = values[k];
  const int64_t sleep = command[0] == kSleep ? command[1] : 0;
  Work work = {host, values, static_cast<float*>(doubled), count, sleep, {}};
  host->parallel_for(host->context, kTasks, DoubleSlice, &work);
  static_cast<int64_t*>(threads)[0] = host->threads;
  static_cast<int64_t*>(threads)[1] = CountDistinct(work.threads);
  return true;
}

const OvlOp kOp = {kOvlAbiVersion, 2, 3, kInputs, kOutputs, InferShapes, Run};

}  // namespace

extern "C" __attribute__((visibility("default"))) const OvlOp* ovl_op() { return &kOp; }
