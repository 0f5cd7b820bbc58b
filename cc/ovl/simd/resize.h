// Conversions between integer vectors, which also change the lane width of masks.

#ifndef OVL_SIMD_RESIZE_H_
#define OVL_SIMD_RESIZE_H_

#include "ovl/simd/vec.h"

namespace ovl::internal {

// Widens into one register by interleaving lanes with their extension, a doubling at a time.
template <class To, class From, int N>
OVL_INLINE Vec<To, N> widen_by_shuffles(Vec<From, N> v) {
  if constexpr (sizeof(Vec<To, N>) > 16) {
    return join(widen_by_shuffles<To>(low_half(v)), widen_by_shuffles<To>(high_half(v)));
  } else if constexpr (sizeof(To) == 2 * sizeof(From)) {
    RegisterOf<From, N> extension{};
    if constexpr (kIsSigned<From>) extension = RegisterOf<From, N>(v.raw < 0);
    return {RegisterOf<To, N>(reg::interleave_low(v.raw, extension, LanesOf<From, N>{}))};
  } else {
    // The first step leaves an unsigned value positive, so the rest can extend by sign.
    return widen_by_shuffles<To>(widen_by_shuffles<Signed<2 * sizeof(From)>>(v));
  }
}

#define OVL_EXTEND(prefix, from, to)                                                  \
  if constexpr (kBits<From> == from && kBits<To> == to) {                             \
    return {RegisterOf<To, N>(kIsSigned<From> ? prefix##_cvtepi##from##_epi##to(x)    \
                                              : prefix##_cvtepu##from##_epi##to(x))}; \
  }
#define OVL_EXTEND_IN(Result, prefix)                          \
  if constexpr (sizeof(Vec<To, N>) == sizeof(Result)) {        \
    const auto x = reg::Register<long long, sizeof(v)>(v.raw); \
    OVL_EXTEND(prefix, 8, 16)                                  \
    OVL_EXTEND(prefix, 8, 32)                                  \
    OVL_EXTEND(prefix, 8, 64)                                  \
    OVL_EXTEND(prefix, 16, 32)                                 \
    OVL_EXTEND(prefix, 16, 64)                                 \
    OVL_EXTEND(prefix, 32, 64)                                 \
  }

// Extends by sign if From is signed, else by zeros.
template <class To, class From, int N>
OVL_INLINE Vec<To, N> widen(Vec<From, N> v) {
  if constexpr (Vec<To, N>::kSplit) {
    return {widen<To>(low_half(v)), widen<To>(high_half(v))};
  } else {
#ifdef OVL_SSE4
    OVL_EXTEND_IN(__m128i, _mm)
#endif
#ifdef OVL_AVX2
    OVL_EXTEND_IN(__m256i, _mm256)
#endif
#ifdef OVL_AVX512
    OVL_EXTEND_IN(__m512i, _mm512)
#endif
    return widen_by_shuffles<To>(v);
  }
}

#undef OVL_EXTEND_IN
#undef OVL_EXTEND

// The even-numbered lanes of a followed by b.
template <class R>
OVL_INLINE R even_lanes(R a, R b) {
#ifdef OVL_AVX2
  if constexpr (sizeof(R) == 32 && sizeof(reg::Element<R>) == 4) {
    return R(_mm256_permute4x64_pd(__m256d(_mm256_shuffle_ps(__m256(a), __m256(b), 0x88)), 0xd8));
  }
#endif
  return reg::slice<0, 2>(a, b, reg::LanesOf<R>{});
}

// Keeps the low bits of each lane.
template <class To, class From, int N>
OVL_INLINE Vec<To, N> narrow(Vec<From, N> v) {
  if constexpr (2 * sizeof(To) < sizeof(From)) {
    return narrow<To>(narrow<Signed<sizeof(From) / 2>>(v));
  } else if constexpr (Vec<To, N>::kSplit) {
    return {narrow<To>(v.low), narrow<To>(v.high)};
  } else if constexpr (sizeof(v) > 16) {
    using R = RegisterOf<To, N>;
    return {even_lanes(R(low_half(v).raw), R(high_half(v).raw))};
  } else {
    using R = RegisterOf<To, N>;
    return {even_lanes(R(v.raw), R(v.raw))};
  }
}

template <class To, class From, int N>
OVL_INLINE Vec<To, N> resize(Vec<From, N> v) {
  if constexpr (kSame<To, From>) {
    return v;
  } else if constexpr (sizeof(To) == sizeof(From)) {
    return reinterpret<To>(v);
  } else if constexpr (sizeof(To) > sizeof(From)) {
    return widen<To>(v);
  } else {
    return narrow<To>(v);
  }
}

}  // namespace ovl::internal

#endif  // OVL_SIMD_RESIZE_H_
