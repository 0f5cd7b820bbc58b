// One block of a contraction, whose operands an emitted kernel has packed.
//
// Each side has one or more planes of values. `Layout` has these constants:
//   kWidth                        columns in a row of a panel, and of the results
//   kRowStride, kTermStride       within a plane of the left side
//   kLeft, kRight, kOwn           the number of planes
//   kLeftSize, kRightSize, kOwnSize   the elements in each of them
#ifndef OVL_GEMM_CONTRACT_H_
#define OVL_GEMM_CONTRACT_H_

#include "ovl/gemm/tile.h"

namespace ovl::gemm {
namespace {

template <class V, int Count>
struct Planes {
  V at[Count > 0 ? Count : 1];
};

template <int Count, class Get>
OVL_INLINE auto planes_of(Get get) {
  Planes<decltype(get(0)), Count> planes;
#pragma GCC unroll 4
  for (int n = 0; n < Count; ++n) planes.at[n] = get(n);
  return planes;
}

// The results have room for whole tiles. `step(total, left, right, own)` takes one more term, and
// `combine` joins this block's total with the earlier blocks'.
template <class Layout, class T, class Result, class Step, class Combine>
__attribute__((noinline)) void contract(const T* left, T* right, const T* own, Result* results,
                                        int64_t rows, int64_t columns, int64_t depth, bool is_first,
                                        T identity, Step step, Combine combine) {
  constexpr int kLanes = kLanesOf<T>, kWidth = Layout::kWidth;
  constexpr int kVectors = kWidth / kLanes < kPanelVectors ? kWidth / kLanes : kPanelVectors;
  constexpr int kRows = kTileVectors / kVectors < 12 ? kTileVectors / kVectors : 12;
  using V = Vec<T, kLanes>;
  // What was left in the spare columns could be subnormal, and so slow.
  for (int64_t k = 0; k < (columns < kWidth ? Layout::kRight * depth : 0); ++k) {
    T* const row = right + k / depth * Layout::kRightSize + k % depth * kWidth;
    __builtin_memset(row + columns, 0, (kWidth - columns) * sizeof(T));
  }
  for (int64_t column = 0; column < columns; column += kVectors * kLanes) {
    for (int64_t first = 0; first < rows; first += kRows) {
      const int64_t corner = first * kWidth + column;
      const T* starts[kRows];
      V sums[kRows][kVectors];
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        starts[r] = left + minimum(first + r, rows - 1) * Layout::kRowStride;
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) sums[r][v] = splat<kLanes>(identity);
      }
      run_tile(
          sums, depth,
          [&](int64_t k, int r) __attribute__((always_inline)) {
            return planes_of<Layout::kLeft>([&](int n) __attribute__((always_inline)) {
              return splat<kLanes>(starts[r][n * Layout::kLeftSize + k * Layout::kTermStride]);
            });
          },
          [&](int64_t k, int v) __attribute__((always_inline)) {
            return planes_of<Layout::kRight>([&](int n) __attribute__((always_inline)) {
              const int64_t place = n * Layout::kRightSize + k * kWidth + column + v * kLanes;
              return load<kLanes>(right + place, All{});
            });
          },
          [&](V total, const auto& a, const auto& b, int r, int v) __attribute__((always_inline)) {
            const auto c = planes_of<Layout::kOwn>([&](int n) __attribute__((always_inline)) {
              const int64_t place = n * Layout::kOwnSize + corner + r * kWidth + v * kLanes;
              return load<kLanes>(own + place, All{});
            });
            return step(total, a.at, b.at, c.at);
          });
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
        for (int v = 0; v < kVectors; ++v) {
          Result* const place = results + corner + r * kWidth + v * kLanes;
          const auto total = cast<Result>(sums[r][v]);
          store(place, is_first ? total : combine(load<kLanes>(place, All{}), total), All{});
        }
      }
    }
  }
}

}  // namespace
}  // namespace ovl::gemm

#endif  // OVL_GEMM_CONTRACT_H_
