// Loads and stores of vectors. `active` is a Mask or All; an inactive lane never touches memory
// and loads as zero. Pointers need only their element's alignment; strides count elements.

#ifndef OVL_SIMD_MEMORY_H_
#define OVL_SIMD_MEMORY_H_

#include "ovl/scalar.h"
#include "ovl/simd/arithmetic.h"
#include "ovl/simd/cast.h"
#include "ovl/simd/mask.h"

namespace ovl {
namespace internal {

template <class S, int N>
OVL_INLINE auto decode(Vec<RawOf<S>, N> raw) {
  if constexpr (kIsBool<S>) {
    return cast<bool>(raw);
  } else if constexpr (kSame<S, Half>) {
    return float_from_half(raw);
  } else if constexpr (kSame<S, BFloat16>) {
    return float_from_bfloat16(raw);
  } else {
    return raw;
  }
}

template <class S, class T, int N>
OVL_INLINE Vec<RawOf<S>, N> encode(Vec<T, N> value) {
  static_assert(kSame<T, ValueOf<S>>, "a stored value must have its destination's type");
  if constexpr (kSame<S, Half>) {
    return half_from_float(value);
  } else if constexpr (kSame<S, BFloat16>) {
    return bfloat16_from_float(value);
  } else {
    return value;
  }
}

template <class S, int Bytes, int N>
OVL_INLINE Vec<uint8_t, N> encode(Mask<Bytes, N> value) {
  static_assert(kIsBool<S>, "a stored value must have its destination's type");
  return cast<uint8_t>(value);
}

template <class S>
OVL_INLINE const RawOf<S>* as_raw(const S* p) {
  return reinterpret_cast<const RawOf<S>*>(p);
}

template <class S>
OVL_INLINE RawOf<S>* as_raw(S* p) {
  return reinterpret_cast<RawOf<S>*>(p);
}

template <int Bytes, int N>
OVL_INLINE Mask<Bytes, N> reverse(Mask<Bytes, N> active) {
  return Mask<Bytes, N>(reverse(active.lanes));
}

OVL_INLINE All reverse(All) { return {}; }

OVL_INLINE bool is_known_to_be(int64_t value, int64_t constant) {
  return __builtin_constant_p(value) && value == constant;
}

// Calls visit(k) for each active lane in order.
template <int N, class Active, class Visit>
OVL_INLINE void for_each_active(Active active, Visit visit) {
  if constexpr (kSame<Active, All>) {
#pragma GCC unroll 16
    for (int k = 0; k < N; ++k) visit(k);
  } else {
    for (uint64_t bits = active_bits(active); bits != 0; bits &= bits - 1) {
      visit(__builtin_ctzll(bits));
    }
  }
}

// Contiguous access under a mask, by the target's instructions where it has them.

#if defined(OVL_AVX512)
template <class T, int N>
constexpr bool kHasMaskedAccess = true;

// Shorter vectors use the 64-byte instructions too, since the header for the others is slow to
// parse.
template <class T, int N>
OVL_INLINE Vec<T, N> masked_read(const T* p, Vec<Signed<sizeof(T)>, N> active) {
  const uint64_t bits = sign_bits(active);
  __m512i whole;
  if constexpr (sizeof(T) == 1) whole = _mm512_maskz_loadu_epi8(bits, p);
  if constexpr (sizeof(T) == 2) whole = _mm512_maskz_loadu_epi16(bits, p);
  if constexpr (sizeof(T) == 4) whole = _mm512_maskz_loadu_epi32(bits, p);
  if constexpr (sizeof(T) == 8) whole = _mm512_maskz_loadu_epi64(bits, p);
  using R = RegisterOf<T, N>;
  if constexpr (sizeof(R) == 16) return {R(_mm512_castsi512_si128(whole))};
  if constexpr (sizeof(R) == 32) return {R(_mm512_castsi512_si256(whole))};
  if constexpr (sizeof(R) == 64) return {R(whole)};
}

template <class T, int N>
OVL_INLINE void masked_write(T* p, Vec<T, N> v, Vec<Signed<sizeof(T)>, N> active) {
  const uint64_t bits = sign_bits(active);
  __m512i whole;
  if constexpr (sizeof(v) == 16) whole = _mm512_castsi128_si512(__m128i(v.raw));
  if constexpr (sizeof(v) == 32) whole = _mm512_castsi256_si512(__m256i(v.raw));
  if constexpr (sizeof(v) == 64) whole = __m512i(v.raw);
  if constexpr (sizeof(T) == 1) _mm512_mask_storeu_epi8(p, bits, whole);
  if constexpr (sizeof(T) == 2) _mm512_mask_storeu_epi16(p, bits, whole);
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_epi32(p, bits, whole);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_epi64(p, bits, whole);
}
#elif defined(OVL_AVX2)
template <class T, int N>
constexpr bool kHasMaskedAccess = sizeof(T) >= 4 && sizeof(T) * N >= 16 && kVectorBytes <= 32;

// An eight-byte lane is two four-byte lanes with the same mask.
template <class T, int N>
OVL_INLINE Vec<T, N> masked_read(const T* p, Vec<Signed<sizeof(T)>, N> active) {
  const float* words = reinterpret_cast<const float*>(p);
  if constexpr (sizeof(active) == 16) {
    return {RegisterOf<T, N>(_mm_maskload_ps(words, __m128i(active.raw)))};
  } else {
    return {RegisterOf<T, N>(_mm256_maskload_ps(words, __m256i(active.raw)))};
  }
}

template <class T, int N>
OVL_INLINE void masked_write(T* p, Vec<T, N> v, Vec<Signed<sizeof(T)>, N> active) {
  float* words = reinterpret_cast<float*>(p);
  if constexpr (sizeof(active) == 16) {
    _mm_maskstore_ps(words, __m128i(active.raw), __m128(v.raw));
  } else {
    _mm256_maskstore_ps(words, __m256i(active.raw), __m256(v.raw));
  }
}
#else
template <class T, int N>
constexpr bool kHasMaskedAccess = false;
#endif

template <int N, class T>
OVL_INLINE Vec<T, N> read(const T* p, All) {
  return read<N>(p);
}

template <int N, class T, int Bytes>
OVL_INLINE Vec<T, N> read(const T* p, Mask<Bytes, N> active) {
  if constexpr (!kHasMaskedAccess<T, N>) {
    if (all(active)) return read<N>(p);
    T lanes[N] = {};
    for_each_active<N>(active, [&](int k) { lanes[k] = p[k]; });
    return read<N>(lanes);
  } else if constexpr (Vec<T, N>::kSplit) {
    using HalfMask = Mask<sizeof(T), N / 2>;
    const auto lanes = Mask<sizeof(T), N>(active).lanes;
    return {read<N / 2>(p, HalfMask(lanes.low)), read<N / 2>(p + N / 2, HalfMask(lanes.high))};
  } else {
    return masked_read(p, Mask<sizeof(T), N>(active).lanes);
  }
}

template <class T, int N>
OVL_INLINE void write(T* p, Vec<T, N> v, All) {
  write(p, v);
}

template <class T, int N, int Bytes>
OVL_INLINE void write(T* p, Vec<T, N> v, Mask<Bytes, N> active) {
  if constexpr (kHasMaskedAccess<T, N> && Vec<T, N>::kSplit) {
    using HalfMask = Mask<sizeof(T), N / 2>;
    const auto lanes = Mask<sizeof(T), N>(active).lanes;
    write(p, v.low, HalfMask(lanes.low));
    write(p + N / 2, v.high, HalfMask(lanes.high));
  } else if (all(active)) {
    write(p, v);  // Masked stores are very slow on AMD processors.
  } else if constexpr (kHasMaskedAccess<T, N>) {
    masked_write(p, v, Mask<sizeof(T), N>(active).lanes);
  } else {
    T lanes[N];
    write(lanes, v);
    for_each_active<N>(active, [&](int k) { p[k] = lanes[k]; });
  }
}

// Scattered access. One load per lane is as fast as the gather instructions on many processors,
// and several times faster where microcode has slowed those down.

template <class R, int First, class Element, int... I>
OVL_INLINE R assemble_register(Element element, reg::Indices<I...>) {
  return R{element(First + I)...};
}

// Lane k is element(k), built in registers: a vector load of fresh scalar stores would stall.
template <class T, int N, int First = 0, class Element>
OVL_INLINE Vec<T, N> assemble(Element element) {
  if constexpr (Vec<T, N>::kSplit) {
    return {assemble<T, N / 2, First>(element), assemble<T, N / 2, First + N / 2>(element)};
  } else {
    return {assemble_register<RegisterOf<T, N>, First>(element, typename reg::CountUp<N>::Type{})};
  }
}

// Lanes come back sooner through memory than by the shuffles that a compiler would choose.
template <class T, int N>
OVL_INLINE void spill(T (&lanes)[N], Vec<T, N> v) {
  write(lanes, v);
  asm("" : "+m"(lanes));
}

// Calls visit(k, offset) for each active lane in order. Among stores to unknown places, spilled
// lanes are slow to come back, so whole vectors are taken apart in registers, 64 bits at a time.
template <int First = 0, class Offset, int N, class Active, class Visit>
OVL_INLINE void for_each_offset(Vec<Offset, N> offsets, Active active, Visit visit) {
  if constexpr (!kSame<Active, All> || sizeof(Offset) < 4) {
    Offset at[N];
    spill(at, offsets);
    for_each_active<N>(active, [&](int k) { visit(k, at[k]); });
  } else if constexpr (Vec<Offset, N>::kSplit) {
    for_each_offset<First>(offsets.low, active, visit);
    for_each_offset<First + N / 2>(offsets.high, active, visit);
  } else {
    constexpr int kInWord = 8 / sizeof(Offset);
    const auto words = reg::Register<int64_t, sizeof(offsets.raw)>(offsets.raw);
#pragma GCC unroll 8
    for (int k = 0; k < N; k += kInWord) {
      int64_t word = words[k / kInWord];
      asm("" : "+r"(word));
      visit(First + k, Offset(word));
      if constexpr (kInWord == 2) visit(First + k + 1, Offset(word >> 32));
    }
  }
}

template <class T, class Offset, int N, class Active>
OVL_INLINE Vec<T, N> read_at(const T* p, Vec<Offset, N> offsets, Active active) {
  if constexpr (kSame<Active, All>) {
    Offset at[N];
    spill(at, offsets);
    return assemble<T, N>([&](int k) { return p[at[k]]; });
  } else {
    int64_t at[N];
    // Inactive lanes read a zero of ours, which avoids a branch per lane.
    static constexpr T kZero = 0;
    constexpr int64_t kShift = __builtin_ctz(sizeof(T));
    const auto bytes = ovl::left_shift(cast<int64_t>(offsets), splat<N>(kShift));
    spill(at, where(active, splat<N>(int64_t(p)) + bytes, splat<N>(int64_t(&kZero))));
    return assemble<T, N>([&](int k) { return *reinterpret_cast<const T*>(at[k]); });
  }
}

template <class T, int N, class Active>
OVL_INLINE void write_strided(T* p, int64_t stride, Vec<T, N> v, Active active) {
  if (is_known_to_be(stride, 1)) return write(p, v, active);
  if (is_known_to_be(stride, -1)) return write(p - (N - 1), reverse(v), reverse(active));
  T lanes[N];
  write(lanes, v);
  for_each_active<N>(active, [&](int k) { p[k * stride] = lanes[k]; });
}

template <int N, class T, class Active>
OVL_INLINE Vec<T, N> read_strided(const T* p, int64_t stride, Active active) {
  if (is_known_to_be(stride, 1)) return read<N>(p, active);
  if (is_known_to_be(stride, -1)) return reverse(read<N>(p - (N - 1), reverse(active)));
  if constexpr (kSame<Active, All>) {
    if (is_known_to_be(stride, 2)) {  // the second half starts early, so as to end at the last lane
      const Vec<T, N> low = read<N>(p), high = read<N>(p + N - 1);
      return assemble<T, N>([&](int k) __attribute__((always_inline)) {
        return k < N / 2 ? lane(low, 2 * k) : lane(high, 2 * k - (N - 1));
      });
    }
    return assemble<T, N>([=](int k) { return p[k * stride]; });
  } else {
    return read_at(p, ramp<N>(0, stride), active);
  }
}

}  // namespace internal

template <int N, class S, class Active>
OVL_INLINE auto load(const S* p, Active active) {
  return internal::decode<S>(internal::read<N>(internal::as_raw(p), active));
}

template <int N, class S, class Active>
OVL_INLINE auto load_strided(const S* p, int64_t stride, Active active) {
  return internal::decode<S>(internal::read_strided<N>(internal::as_raw(p), stride, active));
}

template <class S, class Offset, int N, class Active>
OVL_INLINE auto gather(const S* p, Vec<Offset, N> offsets, Active active) {
  return internal::decode<S>(internal::read_at(internal::as_raw(p), offsets, active));
}

template <class S, class Value, class Active>
OVL_INLINE void store(S* p, Value value, Active active) {
  internal::write(internal::as_raw(p), internal::encode<S>(value), active);
}

template <class S, class Value, class Active>
OVL_INLINE void store_strided(S* p, int64_t stride, Value value, Active active) {
  internal::write_strided(internal::as_raw(p), stride, internal::encode<S>(value), active);
}

// Lane k of the n-th value goes to p[k * (the number of values) + n].
template <class S, class Active, class... Values>
OVL_INLINE void store_interleaved(S* p, Active active, Values... values) {
  constexpr int kCount = sizeof...(values);
  const auto store_all = [&](auto first, auto... others) __attribute__((always_inline)) {
    constexpr int N = sizeof(first) / sizeof(S);
    const decltype(first) parts[] = {first, others...};
#pragma GCC unroll 4
    for (int n = 0; n < kCount; ++n) {
      if constexpr (internal::kSame<Active, All>) {
        const auto element = [&](int k) __attribute__((always_inline)) {
          return lane(parts[(n * N + k) % kCount], (n * N + k) / kCount);
        };
        internal::write(internal::as_raw(p) + n * N,
                        internal::assemble<internal::RawOf<S>, N>(element));
      } else {
        internal::write_strided(internal::as_raw(p) + n, kCount, parts[n], active);
      }
    }
  };
  store_all(internal::encode<S>(values)...);
}

// Where offsets repeat, the last active lane wins.
template <class S, class Offset, int N, class Value, class Active>
OVL_INLINE void scatter(S* p, Vec<Offset, N> offsets, Value value, Active active) {
  internal::RawOf<S> lanes[N];
  internal::write(lanes, internal::encode<S>(value));
  internal::for_each_offset(offsets, active,
                            [&](int k, Offset at) { internal::as_raw(p)[at] = lanes[k]; });
}

// Neither accumulation is atomic.
template <class T, int N, class Active>
OVL_INLINE void add_to(T* p, Vec<T, N> value, Active active) {
  internal::write(p, internal::read<N>(p, active) + value, active);
}

template <class T, class Offset, int N, class Active>
OVL_INLINE void scatter_add(T* p, Vec<Offset, N> offsets, Vec<T, N> value, Active active) {
  T lanes[N];
  internal::write(lanes, value);
  internal::for_each_offset(offsets, active,
                            [&](int k, Offset at) { p[at] = add(p[at], lanes[k]); });
}

}  // namespace ovl

#endif  // OVL_SIMD_MEMORY_H_
