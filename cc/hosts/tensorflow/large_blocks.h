// Memory for large outputs and scratch on the CPU, which is kept for the next call of that size.
//
// malloc takes such blocks fresh from the system every time, and the system clears each page first:
// for a kernel that runs at memory's speed, that is over a third of the call.
//
// OVL_TF_POOL_MB limits the idle memory that is kept. At 0 nothing comes from here.
#ifndef HOSTS_TENSORFLOW_LARGE_BLOCKS_H_
#define HOSTS_TENSORFLOW_LARGE_BLOCKS_H_

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "tensorflow/core/framework/allocator.h"

namespace ovl::tf {

class LargeBlocks final : public ::tensorflow::Allocator {
 public:
  // Never destroyed, since tensors may outlive everything else.
  static LargeBlocks* Get() {
    static LargeBlocks* const instance = new LargeBlocks;
    return instance;
  }

  // What is wrong with OVL_TF_POOL_MB, if anything.
  const absl::Status& status() const { return status_; }

  // A block over the limit could never be kept, so it is left to TensorFlow.
  bool Serves(size_t bytes) const { return bytes >= kFewestBytes && bytes <= most_idle_bytes_; }

  std::string Name() override { return "ovl_large_blocks"; }

  void* AllocateRaw(size_t, size_t bytes) override {
    bytes = (bytes + kHugePage - 1) & -kHugePage;
    if (void* const kept = TakeIdle(bytes)) return kept;
    void* data = Map(bytes);
    if (data == nullptr) {
      KeepAtMost(0);
      if ((data = Map(bytes)) == nullptr) return nullptr;
    }
    const std::lock_guard<std::mutex> lock(mutex_);
    in_use_[data] = bytes;
    return data;
  }

  void DeallocateRaw(void* data) override { Release(data); }

  // False if the block is somebody else's.
  bool Release(void* data) {
    if (reinterpret_cast<uintptr_t>(data) % kHugePage != 0) return false;
    std::unique_lock<std::mutex> lock(mutex_);
    const auto entry = in_use_.extract(data);
    lock.unlock();
    if (entry.empty()) return false;
    // The system may take an idle block's pages back whenever it is short of memory.
    if (entry.mapped() > most_idle_bytes_ || madvise(data, entry.mapped(), MADV_FREE) != 0) {
      munmap(data, entry.mapped());
      return true;
    }
    lock.lock();
    idle_.push_back({data, entry.mapped()});
    idle_bytes_ += entry.mapped();
    lock.unlock();
    KeepAtMost(most_idle_bytes_);
    return true;
  }

 private:
  struct Block {
    void* data;
    size_t bytes;
  };

  static constexpr size_t kHugePage = 2 << 20, kFewestBytes = 4 << 20;
  static constexpr uint32_t kDefaultMib = 512;

  LargeBlocks() {
    const char* const variable = std::getenv("OVL_TF_POOL_MB");
    const absl::string_view setting = absl::StripAsciiWhitespace(variable ? variable : "");
    uint32_t mib = kDefaultMib;
    if (setting.empty() || absl::SimpleAtoi(setting, &mib)) {
      most_idle_bytes_ = size_t{mib} << 20;
      return;
    }
    // Escaped, since Python cannot show a message that is not UTF-8.
    status_ = absl::InvalidArgumentError(
        absl::StrCat("OVL_TF_POOL_MB is '", absl::CHexEscape(setting),
                     "'. Set it to a whole number of MiB up to ", UINT32_MAX,
                     ", or to 0 to turn the pool off, and start the process again."));
  }

  static void* Map(size_t bytes) {
    void* const mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED) return nullptr;
    const size_t lead = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
    char* const data = static_cast<char*>(mapped) + lead;
    if (lead > 0) munmap(mapped, lead);
    munmap(data + bytes, kHugePage - lead);
    return data;
  }

  // The latest that wastes no more than a quarter, as it is the likeliest to be in a cache.
  void* TakeIdle(size_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (size_t k = idle_.size(); k-- > 0;) {
      const Block block = idle_[k];
      if (block.bytes < bytes || block.bytes > bytes + bytes / 4) continue;
      idle_.erase(idle_.begin() + k);
      idle_bytes_ -= in_use_[block.data] = block.bytes;
      return block.data;
    }
    return nullptr;
  }

  void KeepAtMost(size_t bytes) {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (; idle_bytes_ > bytes; idle_.erase(idle_.begin())) {
      munmap(idle_.front().data, idle_.front().bytes);
      idle_bytes_ -= idle_.front().bytes;
    }
  }

  absl::Status status_;
  size_t most_idle_bytes_ = 0;
  std::mutex mutex_;
  std::unordered_map<void*, size_t> in_use_;
  std::vector<Block> idle_;  // oldest first
  size_t idle_bytes_ = 0;
};

}  // namespace ovl::tf

#endif  // HOSTS_TENSORFLOW_LARGE_BLOCKS_H_
