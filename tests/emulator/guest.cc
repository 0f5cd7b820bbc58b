// The emulated machine's only program. It answers the requests that proxy.cc leaves on the disk.
#include <immintrin.h>
#include <sys/io.h>
#include <sys/wait.h>
#include <unistd.h>

#include <deque>
#include <fstream>

#include "mailbox.h"
#include "ovl/load_unit.h"
#include "runner/call.h"

// The ports of an ATA disk. Using them directly spares the kernel its modules and their versions.
enum Port { kData = 0x1f0, kCount = 0x1f2, kAddress, kCommand = 0x1f7, kControl = 0x3f6 };
enum Command { kRead = 0x20, kWrite = 0x30 };

void Transfer(Command command, uint32_t first, char* data, int64_t sectors) {
  constexpr uint32_t kLinearAddress = 0xe0000000, kBusy = 0x80, kMostSectors = 256;
  for (int64_t k = 0; k < sectors; ++k, data += kSector) {
    if (k % kMostSectors == 0) {
      outb(std::min<int64_t>(sectors - k, kMostSectors) % kMostSectors, kCount);
      for (int b = 0; b < 4; ++b) outb((kLinearAddress | (first + k)) >> 8 * b, kAddress + b);
      outb(command, kCommand);
    }
    while (inb(kCommand) & kBusy) continue;
    command == kRead ? insl(kData, data, kSector / 4) : outsl(kData, data, kSector / 4);
    asm volatile("" ::: "memory");  // which glibc's insl leaves out
  }
}

Message Receive() {
  int64_t header[kSector / 8] = {};
  while (header[0] <= 0) Transfer(kRead, 0, reinterpret_cast<char*>(header), 1);
  Message request = {std::string(header[0] + kSector, 0)};
  Transfer(kRead, 1, request.bytes.data(), request.bytes.size() / kSector);
  return request;
}

void Send(Message reply) {
  int64_t header[kSector / 8] = {-int64_t(reply.bytes.size())};
  reply.bytes.append(kSector, 0);
  Transfer(kWrite, 1, reply.bytes.data(), reply.bytes.size() / kSector);
  Transfer(kWrite, 0, reinterpret_cast<char*>(header), 1);
}

// A copy that ends at a page that faults, so that a lane that reads too far is fatal.
struct Guarded {
  static constexpr size_t kPage = 4096;

  explicit Guarded(std::string_view array) : size(array.size()), room(size + -size % kPage) {
    void* const pages = mmap(nullptr, room + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANON, -1, 0);
    start = static_cast<char*>(pages) + kPage;
    mprotect(start, room, PROT_READ | PROT_WRITE);
    array.copy(data = start + room - size, size);
  }
  ~Guarded() { munmap(start - kPage, room + 2 * kPage); }

  const size_t size, room;
  char *start, *data;
};

std::vector<int64_t> TakeShape(Message& request, const OvlTensorType& type) {
  std::vector<int64_t> shape(type.rank);
  request.TakeArrayInto(shape.data());
  return shape;
}

void InferShapes(const OvlOp& op, Message& request, Message& reply) {
  std::vector<std::vector<int64_t>> shapes;
  for (int k = 0; k < op.input_count; ++k) shapes.push_back(TakeShape(request, op.inputs[k]));
  for (int k = 0; k < op.output_count; ++k) shapes.emplace_back(op.outputs[k].rank);
  std::vector<int64_t*> places;
  for (auto& shape : shapes) places.push_back(shape.data());
  OvlFailure failure;
  const bool fits = op.infer_shapes(places.data(), places.data() + op.input_count, &failure);
  reply.Put(fits ? std::nullopt : std::optional(failure));
  for (int k = 0; k < op.output_count; ++k) {
    reply.PutArray(places[op.input_count + k], 8 * op.outputs[k].rank);
  }
}

void RunUnit(const OvlOp& op, Message& request, Message& reply) {
  std::deque<std::vector<int64_t>> shapes;
  std::deque<Guarded> arrays;
  std::vector<OvlTensor> inputs;
  for (int k = 0; k < op.input_count; ++k) {
    shapes.push_back(TakeShape(request, op.inputs[k]));
    inputs.push_back({arrays.emplace_back(request.TakeArray()).data, shapes[k].data()});
  }
  ovl::runner::Call call(&op, inputs, request.Take<int32_t>());
  reply.Put(call.Run());
  for (const auto& output : call.outputs()) {
    reply.PutArray(output.shape.data(), 8 * output.shape.size());
    reply.PutArray(output.memory.get(), output.bytes);
  }
}

void CallCase(void* library, Message& request, Message& reply) {
  void* const function = dlsym(library, std::string(request.TakeArray()).c_str());
  std::deque<Guarded> arrays;
  std::vector<void*> places(request.Take<int>());
  for (void*& place : places) place = arrays.emplace_back(request.TakeArray()).data;
  reinterpret_cast<void (*)(int64_t, void**)>(function)(request.Take<int64_t>(), places.data());
  for (const Guarded& array : arrays) reply.PutArray(array.data, array.size);
}

Message Answer(Message request) {
  const auto action = request.Take<Action>();
  const std::string path = "/" + std::to_string(request.Take<size_t>());
  _mm_setcsr(request.Take<unsigned>());
  if (action == Action::kStoreLibrary) std::ofstream(path) << request.TakeArray();
  if (access(path.c_str(), F_OK) != 0) return Message().Put(Status::kLacksLibrary);
  Message reply = Message().Put(Status::kDone);
  std::string error;
  if (action == Action::kInferShapes) InferShapes(*ovl::LoadUnit(path, &error), request, reply);
  if (action == Action::kRunUnit) RunUnit(*ovl::LoadUnit(path, &error), request, reply);
  if (action == Action::kCallCase) CallCase(dlopen(path.c_str(), RTLD_NOW), request, reply);
  return reply;
}

// Bochs 2.7 gets both of these wrong, and 3.0 the first. Only libmvec uses the two instructions.
__attribute__((target("avx512f"))) bool CanRunWideLibmvec() {
  volatile double two = 2, subnormal = 5e-324;
  return _mm512_rsqrt14_pd(_mm512_set1_pd(two))[0] < 0.71 &&
         _mm512_getmant_pd(_mm512_set1_pd(subnormal), _MM_MANT_NORM_1_2, _MM_MANT_SIGN_src)[0] == 1;
}

int main(int, char** arguments) {
  // Anywhere else, these ports would be a real disk's.
  if (getpid() != 1 || !__builtin_cpu_supports("avx512vl") || iopl(3) != 0) return 1;
  const bool is_narrowed = getenv("GLIBC_TUNABLES") != nullptr;
  if (!is_narrowed && !CanRunWideLibmvec()) {
    setenv("GLIBC_TUNABLES", "glibc.cpu.hwcaps=-AVX512F,-AVX512DQ", 1);
    execv(arguments[0], arguments);
  }
  outb(2, kControl);  // no interrupts
  Send(Message().Put(is_narrowed));
  for (int status;; Send(Message().Put(Status::kCrashed).Put(WTERMSIG(status)))) {
    if (fork() == 0) {
      for (;;) Send(Answer(Receive()));
    }
    wait(&status);
  }
}
