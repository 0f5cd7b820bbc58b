// Reductions and scans across lanes. `op` is an associative, commutative function that takes two
// vectors or two masks of any length, such as [](auto a, auto b) { return ovl::add(a, b); }.

#ifndef OVL_SIMD_REDUCE_H_
#define OVL_SIMD_REDUCE_H_

#include "ovl/simd/mask.h"
#include "ovl/simd/vec.h"

namespace ovl {
namespace internal {

// Turns an operation on masks into one on their lanes.
template <class Op>
struct OnMasks {
  template <class T, int N>
  __attribute__((always_inline)) Vec<T, N> operator()(Vec<T, N> a, Vec<T, N> b) const {
    using MaskType = Mask<sizeof(T), N>;
    return MaskType(op(MaskType(a), MaskType(b))).lanes;
  }
  Op op;
};

// Each lane of v already combines the Span lanes that end at it.
template <int Span, class T, int N, class Op>
OVL_INLINE Vec<T, N> finish_scan(Vec<T, N> v, Op op) {
  if constexpr (Span == N) {
    return v;
  } else {
    using R = RegisterOf<T, N>;
    constexpr LanesOf<T, N> kLanes;
    const Vec<T, N> earlier = {reg::slice<reg::kLanes<R> - Span, 1>(R{}, v.raw, kLanes)};
    const Vec<T, N> combined = {reg::splice<Span, Span>(v.raw, op(earlier, v).raw, kLanes)};
    return finish_scan<2 * Span>(combined, op);
  }
}

}  // namespace internal

template <class T, int N, class Op>
OVL_INLINE T reduce(Vec<T, N> v, Op op) {
  if constexpr (N == 2) {
    return lane(op(v, splat<2>(lane(v, 1))), 0);
  } else {
    return reduce(op(internal::low_half(v), internal::high_half(v)), op);
  }
}

template <int Bytes, int N, class Op>
OVL_INLINE bool reduce(Mask<Bytes, N> mask, Op op) {
  return reduce(mask.lanes, internal::OnMasks<Op>{op}) != 0;
}

// Lane k of the result combines lanes 0 to k.
template <class T, int N, class Op>
OVL_INLINE Vec<T, N> scan(Vec<T, N> v, Op op) {
  if constexpr (Vec<T, N>::kSplit) {
    const Vec<T, N / 2> low = scan(v.low, op);
    return {low, op(splat<N / 2>(lane(low, N / 2 - 1)), scan(v.high, op))};
  } else {
    return internal::finish_scan<1>(v, op);
  }
}

template <int Bytes, int N, class Op>
OVL_INLINE Mask<Bytes, N> scan(Mask<Bytes, N> mask, Op op) {
  return Mask<Bytes, N>(scan(mask.lanes, internal::OnMasks<Op>{op}));
}

}  // namespace ovl

#endif  // OVL_SIMD_REDUCE_H_
