// The messages between proxy.cc and guest.cc, and their layout on the emulated machine's disk.
#ifndef TESTS_EMULATOR_MAILBOX_H_
#define TESTS_EMULATOR_MAILBOX_H_

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

// The first sector starts with the size of the message that follows it: positive for a request,
// and negative for a reply.
constexpr int64_t kSector = 512;

// A request starts with an Action and a library's name, and a reply with a Status.
enum class Action { kStoreLibrary, kInferShapes, kRunUnit, kCallCase };
enum class Status { kDone, kLacksLibrary, kCrashed };

struct Message {
  std::string bytes;
  size_t position = 0;

  template <class T>
  Message& Put(const T& value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
    return *this;
  }
  Message& PutArray(const void* data, int64_t size) {
    Put(size).bytes.append(static_cast<const char*>(data), size);
    return *this;
  }

  template <class T>
  T Take() {
    T value;
    std::memcpy(&value, &bytes[position], sizeof value);
    position += sizeof value;
    return value;
  }
  std::string_view TakeArray() {
    const size_t size = Take<int64_t>();
    position += size;
    return {&bytes[position - size], size};
  }
  void TakeArrayInto(void* target) {
    const std::string_view array = TakeArray();
    array.copy(static_cast<char*>(target), array.size());
  }
};

#endif  // TESTS_EMULATOR_MAILBOX_H_
