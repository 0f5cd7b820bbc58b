// The innermost loop of every product: a tile of results that stays in registers.
#ifndef OVL_GEMM_TILE_H_
#define OVL_GEMM_TILE_H_

#include "ovl/simd.h"

namespace ovl::gemm {
namespace {

template <class T>
constexpr int kLanesOf = kVectorBytes / sizeof(T);

// A tile takes 12 of AVX2's 16 registers, or 24 of AVX-512's 32.
constexpr int kTileVectors = kVectorBytes == 64 ? 24 : 12;
constexpr int kPanelVectors = kVectorBytes == 64 ? 4 : 2;
constexpr int kTileRows = kTileVectors / kPanelVectors;

template <class T, int N>
OVL_INLINE Vec<T, N> multiply_add(Vec<T, N> a, Vec<T, N> b, Vec<T, N> c) {
  c.raw = reg::multiply_add(a.raw, b.raw, c.raw);
  return c;
}

// For each k, sums[r][v] = step(sums[r][v], left(k, r), right(k, v), r, v).
template <class V, int Rows, int Vectors, class Left, class Right, class Step>
OVL_INLINE void run_tile(V (&sums)[Rows][Vectors], int64_t depth, Left left, Right right,
                         Step step) {
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k) {
    decltype(right(k, 0)) columns[Vectors];
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) columns[v] = right(k, v);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const auto row = left(k, r);
#pragma GCC unroll 16
      for (int v = 0; v < Vectors; ++v) sums[r][v] = step(sums[r][v], row, columns[v], r, v);
      asm volatile("");  // a compiler that loads later rows' operands early runs out of registers
    }
  }
}

}  // namespace
}  // namespace ovl::gemm

#endif  // OVL_GEMM_TILE_H_
