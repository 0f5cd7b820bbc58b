// Moving elements between a dense tensor and the corner of a padded one.
#ifndef HOSTS_XLA_PADDING_H_
#define HOSTS_XLA_PADDING_H_

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "ovl/abi.h"
#include "ovl/host.h"

namespace ovl::xla_host {

// Padding along the first axis alone lies after all the elements.
inline bool HasGaps(int rank, const int64_t* shape, const int64_t* bounds) {
  return rank > 1 && !std::equal(shape + 1, shape + rank, bounds + 1);
}

struct Stored {
  void* data;
  const int64_t* shape;
};

// Copies the corner of shape `corner`, which both tensors have.
inline void CopyCorner(const OvlTensorType& type, const int64_t* corner, Stored to, Stored from) {
  if (!HasGaps(type.rank, to.shape, from.shape)) {
    int64_t bytes = 0;
    if (CountBytes(type, corner, &bytes) && bytes > 0) std::memcpy(to.data, from.data, bytes);
    return;
  }
  const OvlTensorType row_type = {type.dtype, type.rank - 1, nullptr};
  const auto row = [&](Stored tensor, int64_t number) {
    int64_t bytes = 0;
    CountBytes(row_type, tensor.shape + 1, &bytes);
    return Stored{static_cast<char*>(tensor.data) + number * bytes, tensor.shape + 1};
  };
  for (int64_t number = 0; number < corner[0]; ++number) {
    CopyCorner(row_type, corner + 1, row(to, number), row(from, number));
  }
}

}  // namespace ovl::xla_host

#endif  // HOSTS_XLA_PADDING_H_
