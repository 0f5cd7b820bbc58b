// Mask, the vector of bool: comparisons, logic, selection, and questions about active lanes.

#ifndef OVL_SIMD_MASK_H_
#define OVL_SIMD_MASK_H_

#include "ovl/simd/resize.h"
#include "ovl/simd/vec.h"

namespace ovl {

// N lanes of Bytes bytes, each with all of its bits set or none.
template <int Bytes, int N>
struct Mask {
  static constexpr int kLanes = N;
  using Lane = internal::Signed<Bytes>;

  Mask() = default;
  __attribute__((always_inline)) explicit Mask(Vec<Lane, N> lanes) : lanes(lanes) {}
  template <int OtherBytes>
  __attribute__((always_inline)) Mask(Mask<OtherBytes, N> other)  // NOLINT: widths mix freely.
      : lanes(internal::resize<Lane>(other.lanes)) {}

  Vec<Lane, N> lanes;
};

// Stands for a mask when every lane is known to be active.
struct All {};

namespace internal {

template <int A, int B, int N>
using NarrowerMask = Mask<(A < B ? A : B), N>;

template <int N>
constexpr uint64_t kEveryLane = ~uint64_t{0} >> (64 - N);

OVL_BINARY_BY_REGISTER(and_lanes, x & y)
OVL_BINARY_BY_REGISTER(or_lanes, x | y)
OVL_BINARY_BY_REGISTER(xor_lanes, x ^ y)
OVL_UNARY_BY_REGISTER(invert_lanes, ~x)

template <class T, int N>
OVL_INLINE Vec<T, N> select(Vec<Signed<sizeof(T)>, N> condition, Vec<T, N> a, Vec<T, N> b) {
  if constexpr (Vec<T, N>::kSplit) {
    return {select(condition.low, a.low, b.low), select(condition.high, a.high, b.high)};
  } else {
#ifdef OVL_SSE4
    // Blend instructions read the sign, so this comparison costs nothing.
    return {condition.raw < 0 ? a.raw : b.raw};
#else
    using Bits = decltype(condition.raw);
    return {RegisterOf<T, N>((condition.raw & Bits(a.raw)) | (~condition.raw & Bits(b.raw)))};
#endif
  }
}

template <class T, int N>
OVL_INLINE uint64_t sign_bits(Vec<T, N> v) {
  if constexpr (Vec<T, N>::kSplit) {
    return sign_bits(v.low) | sign_bits(v.high) << N / 2;
  } else {
    return reg::sign_bits(v.raw) & kEveryLane<N>;
  }
}

// Bit k is set where lane k is active.
template <int Bytes, int N>
OVL_INLINE uint64_t active_bits(Mask<Bytes, N> active) {
  return sign_bits(active.lanes);
}

}  // namespace internal

#define OVL_COMPARISON(name, op)                                                              \
  template <class T, int N>                                                                   \
  OVL_INLINE Mask<sizeof(T), N> name(Vec<T, N> a, Vec<T, N> b) {                              \
    using Lanes = Vec<internal::Signed<sizeof(T)>, N>;                                        \
    if constexpr (Lanes::kSplit) {                                                            \
      return Mask<sizeof(T), N>(Lanes{name(a.low, b.low).lanes, name(a.high, b.high).lanes}); \
    } else {                                                                                  \
      return Mask<sizeof(T), N>(Lanes{typename Lanes::Register(a.raw op b.raw)});             \
    }                                                                                         \
  }
OVL_COMPARISON(equal, ==)
OVL_COMPARISON(not_equal, !=)
OVL_COMPARISON(less, <)
OVL_COMPARISON(less_equal, <=)
#undef OVL_COMPARISON

#define OVL_LOGICAL(name, on_lanes)                                             \
  template <int A, int B, int N>                                                \
  OVL_INLINE internal::NarrowerMask<A, B, N> name(Mask<A, N> a, Mask<B, N> b) { \
    using Result = internal::NarrowerMask<A, B, N>;                             \
    return Result(internal::on_lanes(Result(a).lanes, Result(b).lanes));        \
  }
OVL_LOGICAL(bitwise_and, and_lanes)
OVL_LOGICAL(bitwise_or, or_lanes)
OVL_LOGICAL(bitwise_xor, xor_lanes)
OVL_LOGICAL(operator&, and_lanes)
OVL_LOGICAL(operator|, or_lanes)
OVL_LOGICAL(operator^, xor_lanes)
OVL_LOGICAL(not_equal, xor_lanes)
#undef OVL_LOGICAL

template <int Bytes, int N>
OVL_INLINE Mask<Bytes, N> operator!(Mask<Bytes, N> mask) {
  return Mask<Bytes, N>(internal::invert_lanes(mask.lanes));
}

template <int Bytes, int N>
OVL_INLINE Mask<Bytes, N> invert(Mask<Bytes, N> mask) {
  return !mask;
}

template <int A, int B, int N>
OVL_INLINE internal::NarrowerMask<A, B, N> equal(Mask<A, N> a, Mask<B, N> b) {
  return !(a ^ b);
}

template <int Bytes, int N>
OVL_INLINE Mask<Bytes, N> operator&(All, Mask<Bytes, N> mask) {
  return mask;
}

template <int Bytes, int N>
OVL_INLINE Mask<Bytes, N> operator&(Mask<Bytes, N> mask, All) {
  return mask;
}

OVL_INLINE All operator&(All, All) { return {}; }

template <int Bytes, class T, int N>
OVL_INLINE Vec<T, N> where(Mask<Bytes, N> condition, Vec<T, N> a, Vec<T, N> b) {
  return internal::select(Mask<sizeof(T), N>(condition).lanes, a, b);
}

template <class T, int N>
OVL_INLINE Vec<T, N> where(bool condition, Vec<T, N> a, Vec<T, N> b) {
  if constexpr (Vec<T, N>::kSplit) {
    return {where(condition, a.low, b.low), where(condition, a.high, b.high)};
  } else {
    return {condition ? a.raw : b.raw};
  }
}

template <class T, int N>
OVL_INLINE Vec<T, N> where(All, Vec<T, N> a, Vec<T, N>) {
  return a;
}

// where(active, v, 0) for integers, without a blend.
template <int Bytes, class T, int N>
OVL_INLINE Vec<T, N> or_zero(Mask<Bytes, N> active, Vec<T, N> v) {
  return internal::and_lanes(internal::resize<T>(Mask<sizeof(T), N>(active).lanes), v);
}

template <class T, int N>
OVL_INLINE Vec<T, N> or_zero(All, Vec<T, N> v) {
  return v;
}

// The condition is a Mask, a bool or All.
template <class Condition, int A, int B, int N>
OVL_INLINE internal::NarrowerMask<A, B, N> where(Condition condition, Mask<A, N> a, Mask<B, N> b) {
  using Result = internal::NarrowerMask<A, B, N>;
  if constexpr (internal::kSame<Condition, bool> || internal::kSame<Condition, All>) {
    return Result(where(condition, Result(a).lanes, Result(b).lanes));
  } else {
    const Result chosen = condition;  // compilers see through bit operations, and not blends
    return (a & chosen) | (b & !chosen);
  }
}

// The lanes are the widest that fit one register, so that mixing with it seldom narrows a mask.
template <int N>
OVL_INLINE auto splat(bool x) {
  using Result = Mask<(kVectorBytes >= 8 * N ? 8 : kVectorBytes >= N ? kVectorBytes / N : 1), N>;
  return Result(splat<N>(typename Result::Lane(-int{x})));
}

// Lanes 0 to count - 1, for count from 0 to the number of lanes.
template <class MaskType>
OVL_INLINE MaskType first_lanes(int64_t count) {
  using Lane = typename MaskType::Lane;
  constexpr int kLanes = MaskType::kLanes;
  return less(internal::lane_numbers<Lane, kLanes>(), splat<kLanes>(Lane(count)));
}

template <int Bytes, int N>
OVL_INLINE bool any(Mask<Bytes, N> active) {
  if constexpr (decltype(active.lanes)::kSplit) {
    return any(Mask<Bytes, N / 2>(internal::or_lanes(active.lanes.low, active.lanes.high)));
  } else {
    return internal::active_bits(active) != 0;
  }
}

template <int Bytes, int N>
OVL_INLINE bool all(Mask<Bytes, N> active) {
  if constexpr (decltype(active.lanes)::kSplit) {
    return all(Mask<Bytes, N / 2>(internal::and_lanes(active.lanes.low, active.lanes.high)));
  } else {
    return internal::active_bits(active) == internal::kEveryLane<N>;
  }
}

OVL_INLINE bool any(All) { return true; }
OVL_INLINE bool all(All) { return true; }

// With no lane active, these two still give a valid lane number.
template <int Bytes, int N>
OVL_INLINE int first_active(Mask<Bytes, N> mask) {
  return __builtin_ctzll(internal::active_bits(mask) | uint64_t{1} << (N - 1));
}

template <int Bytes, int N>
OVL_INLINE int last_active(Mask<Bytes, N> mask) {
  return 63 - __builtin_clzll(internal::active_bits(mask) | 1);
}

template <int Bytes, int N>
OVL_INLINE bool lane(Mask<Bytes, N> mask, int index) {
  return internal::active_bits(mask) >> index & 1;
}

template <int Bytes, int N>
OVL_INLINE Mask<Bytes, N> shift_in(Mask<Bytes, N> mask, bool first) {
  return Mask<Bytes, N>(shift_in(mask.lanes, -int{first}));
}

}  // namespace ovl

#endif  // OVL_SIMD_MASK_H_
