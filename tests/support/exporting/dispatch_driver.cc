// Runs the exported unit UNIT with no TensorFlow, and so on any x86-64 processor.
//
// With no arguments, it reads each input's sizes and then its bytes from stdin. It writes a line
// that names the build which ran, and then the outputs' bytes. Given the four fields of
// ovl::CpuFeatures, it only names the widest instruction set of that processor.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "ovl/dispatch.h"
#include "ovl/host.h"

OVL_CPU_UNIT(UNIT)

namespace {

const OvlOp* const op = ovl_cpu::UNIT();
std::vector<std::vector<char>> outputs(op->output_count);

void* Allocate(void*, int64_t bytes) { return std::aligned_alloc(64, (bytes + 63) / 64 * 64); }

bool AllocateOutput(void*, int32_t output, const int64_t* shape, void** data) {
  int64_t bytes;
  if (!ovl::CountBytes(op->outputs[output], shape, &bytes)) return false;
  outputs[output].resize(bytes);
  *data = outputs[output].data();
  return true;
}

void RunTasks(void*, int64_t tasks, void (*body)(void*, int64_t), void* closure) {
  for (int64_t task = 0; task < tasks; ++task) body(closure, task);
}

void* Read(int64_t bytes) {
  void* const data = Allocate(nullptr, bytes + 1);
  if (std::fread(data, 1, bytes, stdin) != size_t(bytes)) std::exit(2);
  return data;
}

}  // namespace

int main(int count, char** arguments) {
  if (count == 5) {
    const auto field = [&](int k) { return unsigned(std::strtoul(arguments[k], nullptr, 10)); };
    const ovl::CpuFeatures cpu = {field(1), field(2), field(3), field(4)};
    std::puts(ovl::kInstructionSetNames[ovl::WidestInstructionSet(cpu)]);
    return 0;
  }
  std::vector<OvlTensor> inputs;
  for (int k = 0; k < op->input_count; ++k) {
    const auto* shape = static_cast<int64_t*>(Read(op->inputs[k].rank * sizeof(int64_t)));
    int64_t bytes;
    if (!ovl::CountBytes(op->inputs[k], shape, &bytes)) return 2;
    inputs.push_back({Read(bytes), shape});
  }
  const auto release = [](void*, void* memory) { std::free(memory); };
  const OvlHost host = {nullptr, AllocateOutput, nullptr, Allocate, release, RunTasks, 1};
  OvlFailure failure;
  if (!op->run(&host, inputs.data(), &failure)) return 1;
  // In this order, no build is asked that the processor cannot run.
  std::puts(op == ovl_sse2::UNIT() ? "sse2" : op == ovl_avx2::UNIT() ? "avx2" : "avx512");
  for (const auto& output : outputs) std::fwrite(output.data(), 1, output.size(), stdout);
}
