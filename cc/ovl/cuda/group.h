// For CUDA kernels in which a group of threads runs each worker and shares out its long loops.
//
// A group is one row of a block: either a warp, or else all of a block that has a single row.
// Every thread of a group must reach each call of sync_group, any_in_group and reduce_group.
#ifndef OVL_CUDA_GROUP_H_
#define OVL_CUDA_GROUP_H_

#include "ovl/cuda/task.h"
#include "ovl/scalar.h"

#define OVL_COMBINE(name) [](auto a, auto b) { return ovl::name(a, b); }

namespace ovl {

constexpr uint32_t kWholeWarp = 0xffffffffu;

OVL_INLINE uint32_t group_number() { return blockIdx.x * blockDim.y + threadIdx.y; }
OVL_INLINE uint32_t group_count() { return gridDim.x * blockDim.y; }
OVL_INLINE uint32_t group_size() { return blockDim.x; }
OVL_INLINE uint32_t rank_in_group() { return threadIdx.x; }

// Orders the stores that the group's threads make before it and after it.
OVL_INLINE void sync_group() {
  if (group_size() == kWarpThreads) {
    __syncwarp(kWholeWarp);
  } else {
    __syncthreads();
  }
}

OVL_INLINE bool any_in_group(bool holds) {
  if (group_size() == kWarpThreads) return __any_sync(kWholeWarp, holds) != 0;
  return __syncthreads_or(holds) != 0;
}

template <class T, int N, class Combine>
OVL_INLINE T reduce_lanes(const T (&values)[N], Combine combine) {
  T total = values[0];
#pragma unroll
  for (int lane = 1; lane < N; ++lane) total = combine(total, values[lane]);
  return total;
}

// Every thread gets the very same bits, so that the group goes on to take the same branches.
template <class T, class Combine>
OVL_INLINE T reduce_group(T value, Combine combine) {
  using Word = decltype(+value);  // shuffles move nothing narrower than an int
#pragma unroll
  for (int distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    value = combine(value, T(__shfl_down_sync(kWholeWarp, Word(value), distance)));
  }
  if (group_size() == kWarpThreads) return T(__shfl_sync(kWholeWarp, Word(value), 0));

  __shared__ T of_warp[kMaxGroupThreads / kWarpThreads];
  if (rank_in_group() % kWarpThreads == 0) of_warp[rank_in_group() / kWarpThreads] = value;
  __syncthreads();
  value = of_warp[0];
  for (uint32_t warp = 1; warp < group_size() / kWarpThreads; ++warp) {
    value = combine(value, of_warp[warp]);
  }
  __syncthreads();  // before the next reduction writes
  return value;
}

}  // namespace ovl

#endif  // OVL_CUDA_GROUP_H_
