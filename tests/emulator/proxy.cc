// Stands in for the library at kLibrary, and has the emulated machine run it.
#include <fcntl.h>
#include <signal.h>
#include <sys/file.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <fstream>
#include <optional>
#include <sstream>
#include <vector>

#include "mailbox.h"
#include "ovl/host.h"
#include "ovl/load_unit.h"

extern "C" const char kLibrary[];

namespace {

void Require(bool condition, const std::string& problem) {
  if (condition) return;
  fprintf(stderr, "%s, in the emulator: %s\n", kLibrary, problem.c_str());
  abort();
}

int64_t AwaitReplySize(int disk) {
  int64_t size;
  for (int waits = 0;; usleep(500)) {
    Require(pread(disk, &size, 8, 0) == 8 && ++waits < 2'000'000, "it does not answer");
    if (size < 0) return -size;
  }
}

Message Exchange(const Message& request) {
  const int disk = open(getenv("OVL_TEST_EMULATOR_DISK"), O_RDWR | O_CLOEXEC);
  const pid_t emulator = atoi(getenv("OVL_TEST_EMULATOR_PID"));
  Require(flock(disk, LOCK_EX) == 0 && kill(emulator, SIGCONT) == 0, "it is not running");
  AwaitReplySize(disk);  // to a caller that was killed, perhaps
  int64_t size = request.bytes.size();
  Require(kSector + size < lseek(disk, 0, SEEK_END), "the arrays do not fit on its disk");
  Require(pwrite(disk, request.bytes.data(), size, kSector) == size, "cannot write");
  Require(pwrite(disk, &size, 8, 0) == 8, "cannot write");
  size = AwaitReplySize(disk);
  kill(emulator, SIGSTOP);  // or its polling would take a core
  Message reply = {std::string(size, 0)};
  Require(pread(disk, reply.bytes.data(), size, kSector) == size, "cannot read");
  close(disk);
  return reply;
}

Message Ask(Action action, const Message& arguments) {
  // TensorFlow's threads flush denormals, and so must the guest's.
  Message request = Message().Put(action).Put(std::hash<std::string>()(kLibrary)).Put(_mm_getcsr());
  request.bytes += arguments.bytes;
  Message reply = Exchange(request);
  const auto status = reply.Take<Status>();
  if (status == Status::kCrashed) Require(false, strsignal(reply.Take<int>()));
  if (status == Status::kDone) return reply;
  const std::string code = (std::ostringstream() << std::ifstream(kLibrary).rdbuf()).str();
  Ask(Action::kStoreLibrary, Message().PutArray(code.data(), code.size()));
  return Ask(action, arguments);
}

bool HasSucceeded(Message& reply, OvlFailure* failure) {
  const auto found = reply.Take<std::optional<OvlFailure>>();
  if (found) *failure = *found;
  return !found;
}

OvlOp op;

bool InferShapes(const int64_t* const* inputs, int64_t* const* outputs, OvlFailure* failure) {
  Message request;
  for (int k = 0; k < op.input_count; ++k) request.PutArray(inputs[k], 8 * op.inputs[k].rank);
  Message reply = Ask(Action::kInferShapes, request);
  if (!HasSucceeded(reply, failure)) return false;
  for (int k = 0; k < op.output_count; ++k) reply.TakeArrayInto(outputs[k]);
  return true;
}

bool Run(const OvlHost* host, const OvlTensor* inputs, OvlFailure* failure) {
  Message request;
  for (int k = 0; k < op.input_count; ++k) {
    int64_t bytes = 0;
    ovl::CountBytes(op.inputs[k], inputs[k].shape, &bytes);
    request.PutArray(inputs[k].shape, 8 * op.inputs[k].rank).PutArray(inputs[k].data, bytes);
  }
  Message reply = Ask(Action::kRunUnit, request.Put(host->threads));
  if (!HasSucceeded(reply, failure)) return false;
  for (int k = 0; k < op.output_count; ++k) {
    std::vector<int64_t> shape(op.outputs[k].rank);
    reply.TakeArrayInto(shape.data());
    void* data;
    if (!host->allocate_output(host->context, k, shape.data(), &data)) return false;
    reply.TakeArrayInto(data);
  }
  return true;
}

}  // namespace

extern "C" const OvlOp* ovl_op() {
  std::string error;
  const OvlOp* const real = ovl::LoadUnit(kLibrary, &error);  // for its signature alone
  Require(real != nullptr, error);
  op = {real->abi_version, real->input_count, real->output_count, real->inputs, real->outputs,
        InferShapes,       Run};
  return &op;
}

// For the cases of tests/cc.
extern "C" void call_case(const char* name, int64_t count, int arrays, void** places,
                          const int64_t* sizes) {
  Message request = Message().PutArray(name, strlen(name)).Put(arrays);
  for (int k = 0; k < arrays; ++k) request.PutArray(places[k], sizes[k]);
  Message reply = Ask(Action::kCallCase, request.Put(count));
  for (int k = 0; k < arrays; ++k) reply.TakeArrayInto(places[k]);
}
