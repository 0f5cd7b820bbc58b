// cast on vectors and masks, and the conversions to and from the 16-bit float formats.

#ifndef OVL_SIMD_CAST_H_
#define OVL_SIMD_CAST_H_

#include "ovl/scalar.h"
#include "ovl/simd/arithmetic.h"
#include "ovl/simd/mask.h"
#include "ovl/simd/resize.h"

namespace ovl {
namespace internal {

// Tries the instructions that convert between doubles and four-byte lanes.
#define OVL_CONVERT_IN(Doubles, prefix)                                          \
  if constexpr (8 * N == sizeof(Doubles)) {                                      \
    if constexpr (kSame<From, float>) return {prefix##_cvtps_pd(v.raw)};         \
    if constexpr (kSame<To, float>) return {prefix##_cvtpd_ps(v.raw)};           \
    if constexpr (kSame<From, int32_t>) {                                        \
      return {prefix##_cvtepi32_pd(reg::Register<long long, sizeof(v)>(v.raw))}; \
    }                                                                            \
    if constexpr (kSame<To, int32_t>) {                                          \
      return {RegisterOf<To, N>(prefix##_cvttpd_epi32(v.raw))};                  \
    }                                                                            \
  }

// C's conversion, between types of one size or between double and float or int32_t. A float must
// be in range for an integer result.
template <class To, class From, int N>
OVL_INLINE Vec<To, N> convert(Vec<From, N> v) {
  if constexpr (Vec<To, N>::kSplit || Vec<From, N>::kSplit) {
    return join(convert<To>(low_half(v)), convert<To>(high_half(v)));
  } else if constexpr (sizeof(To) == sizeof(From)) {
    return {__builtin_convertvector(v.raw, RegisterOf<To, N>)};
  } else {
#ifdef OVL_SSE2
    OVL_CONVERT_IN(__m128d, _mm)
#endif
#ifdef OVL_AVX2
    OVL_CONVERT_IN(__m256d, _mm256)
#endif
#ifdef OVL_AVX512
    OVL_CONVERT_IN(__m512d, _mm512)
#endif
    return map_lanes([](From x) { return To(x); }, v);
  }
}

#undef OVL_CONVERT_IN

template <class From, int N>
OVL_INLINE Vec<double, N> double_from_64_bits(Vec<From, N> v) {
  if constexpr (Vec<From, N>::kSplit) {
    return {double_from_64_bits(v.low), double_from_64_bits(v.high)};
  } else {
#if defined(OVL_SSE2) && !defined(OVL_AVX512)
    // Each 32-bit half becomes the significand of a double. Only the last addition rounds.
    using Doubles = RegisterOf<double, N>;
    const auto bits = RegisterOf<uint64_t, N>(v.raw);
    constexpr uint64_t kSignBias = kIsSigned<From> ? 0x80000000 : 0;
    const auto low = Doubles((bits & 0xffffffff) | bit_cast<uint64_t>(0x1p52));
    const auto high = Doubles(bits >> 32 ^ (bit_cast<uint64_t>(0x1p84) | kSignBias));
    return {high - (0x1p84 + kSignBias * 0x1p32 + 0x1p52) + low};
#else
    return convert<double>(v);
#endif
  }
}

template <class To, class From, int N>
OVL_INLINE Vec<To, N> float_from_integer(Vec<From, N> v) {
  if constexpr (sizeof(From) < 4) {
    return convert<To>(widen<int32_t>(v));
  } else if constexpr (kSame<From, int32_t> || (sizeof(From) == 4 && sizeof(To) == 4)) {
    return convert<To>(v);
  } else if constexpr (sizeof(From) == 4) {
    return double_from_64_bits(widen<uint64_t>(v));
  } else if constexpr (sizeof(To) == 8) {
    return double_from_64_bits(v);
  } else {
    // Going through double would round twice. Most 64-bit values are indices, which are small.
    constexpr From kBias = kIsSigned<From> ? 0x80000000 : 0;
    const auto excess = bitwise_and(v + splat<N>(kBias), splat<N>(From(~(kBias + 0x7fffffff))));
    if (__builtin_expect(all(equal(excess, splat<N>(From{0}))), true)) {
      return convert<To>(narrow<int32_t>(v));
    }
    return map_lanes([](From x) { return To(x); }, v);
  }
}

OVL_BINARY_BY_REGISTER(lesser, reg::lesser(x, y))
OVL_BINARY_BY_REGISTER(greater, reg::greater(x, y))

template <class To, class From, int N>
OVL_INLINE Vec<To, N> integer_from_float(Vec<From, N> v) {
  const Vec<From, N> lowest = splat<N>(From(kMinInteger<To>));
  const Vec<From, N> highest = splat<N>(From(kMaxInteger<To>));
  const Vec<From, N> zero = splat<N>(From{0});
  const Vec<From, N> floored = greater(where(equal(v, v), v, zero), lowest);
  if constexpr (sizeof(To) < 4 || (kSame<To, int32_t> && sizeof(From) == 8)) {
    return resize<To>(convert<int32_t>(lesser(floored, highest)));
  } else if constexpr (kSame<To, int32_t>) {
    // `highest` has rounded up to the first float out of range.
    const auto too_high = less_equal(highest, v);
    return where(too_high, splat<N>(kMaxInteger<To>), convert<To>(where(too_high, zero, floored)));
  } else {
    if (__builtin_expect(all(less(absolute(floored), splat<N>(From(0x1p31)))), true)) {
      return resize<To>(convert<int32_t>(floored));
    }
    return map_lanes([](From x) { return ovl::cast<To>(x); }, v);
  }
}

template <int N>
OVL_INLINE Vec<float, N> float_from_half(Vec<uint16_t, N> bits) {
  if constexpr (Vec<float, N>::kSplit) {
    return {float_from_half(low_half(bits)), float_from_half(high_half(bits))};
  } else {
#ifdef OVL_AVX2
    if constexpr (N <= 4) return {_mm_cvtph_ps(__m128i(bits.raw))};
    if constexpr (N == 8) return {_mm256_cvtph_ps(__m128i(bits.raw))};
#endif
#ifdef OVL_AVX512
    if constexpr (N == 16) return {_mm512_cvtph_ps(__m256i(bits.raw))};
#endif
    return {float_from_half_bits<RegisterOf<float, N>>(widen<uint32_t>(bits).raw)};
  }
}

template <int N>
OVL_INLINE Vec<uint16_t, N> half_from_float(Vec<float, N> v) {
  if constexpr (Vec<float, N>::kSplit) {
    return join(half_from_float(v.low), half_from_float(v.high));
  } else {
    using Halves [[maybe_unused]] = RegisterOf<uint16_t, N>;
#ifdef OVL_AVX2
    if constexpr (N <= 4) return {Halves(_mm_cvtps_ph(v.raw, _MM_FROUND_TO_NEAREST_INT))};
    if constexpr (N == 8) return {Halves(_mm256_cvtps_ph(v.raw, _MM_FROUND_TO_NEAREST_INT))};
#endif
#ifdef OVL_AVX512
    if constexpr (N == 16) return {Halves(_mm512_cvtps_ph(v.raw, _MM_FROUND_TO_NEAREST_INT))};
#endif
    return narrow<uint16_t>(Vec<uint32_t, N>{half_bits_from_float<RegisterOf<uint32_t, N>>(v.raw)});
  }
}

// These two keep a bfloat16 in the low half of each float-sized lane.
OVL_UNARY_BY_REGISTER(pack_bfloat16, R(bfloat16_bits_from_float<reg::UnsignedLike<R>>(x)))
OVL_UNARY_BY_REGISTER(unpack_bfloat16, R(reg::UnsignedLike<R>(x) << 16))

template <int N>
OVL_INLINE Vec<float, N> float_from_bfloat16(Vec<uint16_t, N> bits) {
  return reinterpret<float>(unpack_bfloat16(widen<uint32_t>(bits)));
}

template <int N>
OVL_INLINE Vec<uint16_t, N> bfloat16_from_float(Vec<float, N> v) {
  return narrow<uint16_t>(reinterpret<uint32_t>(pack_bfloat16(v)));
}

}  // namespace internal

template <class To, class From, int N>
OVL_INLINE auto cast(Vec<From, N> v) {
  if constexpr (internal::kSame<To, From>) {
    return v;
  } else if constexpr (internal::kIsBool<To>) {
    return not_equal(v, splat<N>(From{0}));
  } else if constexpr (internal::kIsFloat<To> && internal::kIsFloat<From>) {
    return internal::convert<To>(v);
  } else if constexpr (internal::kIsFloat<To>) {
    return internal::float_from_integer<To>(v);
  } else if constexpr (internal::kIsFloat<From>) {
    return internal::integer_from_float<To>(v);
  } else {
    return internal::resize<To>(v);
  }
}

template <class To, int Bytes, int N>
OVL_INLINE auto cast(Mask<Bytes, N> mask) {
  if constexpr (internal::kIsBool<To>) {
    return mask;
  } else {
    const auto one = splat<N>(internal::bit_cast<internal::Signed<sizeof(To)>>(To{1}));
    return internal::reinterpret<To>(bitwise_and(Mask<sizeof(To), N>(mask).lanes, one));
  }
}

template <int N>
OVL_INLINE Vec<float, N> round_to_float16(Vec<float, N> v) {
  return internal::float_from_half(internal::half_from_float(v));
}

template <int N>
OVL_INLINE Vec<float, N> round_to_bfloat16(Vec<float, N> v) {
  return internal::unpack_bfloat16(internal::pack_bfloat16(v));
}

}  // namespace ovl

#endif  // OVL_SIMD_CAST_H_
