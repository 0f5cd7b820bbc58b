// The language's operations on scalars, for the CPU and for CUDA. Each is defined for every input.
// simd.h gives the same functions on vectors; docs/reference/math.md states their accuracy.

#ifndef OVL_SCALAR_H_
#define OVL_SCALAR_H_

#include "ovl/simd/traits.h"

#ifdef __CUDACC__
#define OVL_LIBM(name) ::name
#else
#include "ovl/simd/exponential.h"
#define OVL_LIBM(name) __builtin_##name
#endif

namespace ovl {

// The C library's functions. Nothing after this section calls it.

#define OVL_FROM_LIBM(name, c_name)                                 \
  OVL_INLINE float name(float x) { return OVL_LIBM(c_name##f)(x); } \
  OVL_INLINE double name(double x) { return OVL_LIBM(c_name)(x); }
#define OVL_BINARY_FROM_LIBM(name, c_name)                                      \
  OVL_INLINE float name(float a, float b) { return OVL_LIBM(c_name##f)(a, b); } \
  OVL_INLINE double name(double a, double b) { return OVL_LIBM(c_name)(a, b); }

OVL_FROM_LIBM(absolute, fabs)
OVL_FROM_LIBM(floor, floor)
OVL_FROM_LIBM(ceil, ceil)
OVL_FROM_LIBM(round, rint)
OVL_FROM_LIBM(sqrt, sqrt)
OVL_FROM_LIBM(expm1, expm1)
OVL_FROM_LIBM(log, log)
OVL_FROM_LIBM(log1p, log1p)
OVL_FROM_LIBM(log10, log10)
OVL_FROM_LIBM(sin, sin)
OVL_FROM_LIBM(cos, cos)
OVL_FROM_LIBM(tan, tan)
OVL_FROM_LIBM(sinh, sinh)
OVL_FROM_LIBM(cosh, cosh)
OVL_FROM_LIBM(arcsin, asin)
OVL_FROM_LIBM(arccos, acos)
OVL_FROM_LIBM(arctan, atan)
OVL_FROM_LIBM(erf, erf)
OVL_BINARY_FROM_LIBM(arctan2, atan2)
OVL_BINARY_FROM_LIBM(power, pow)
OVL_BINARY_FROM_LIBM(fmod, fmod)
namespace internal {
OVL_BINARY_FROM_LIBM(copy_sign, copysign)
}  // namespace internal

#ifdef __CUDACC__
OVL_FROM_LIBM(exp, exp)
OVL_FROM_LIBM(tanh, tanh)

template <class T>
OVL_INLINE T sigmoid(T x) {
  const T decay = exp(-absolute(x));
  return (x < 0 ? decay : T(1)) / (1 + decay);
}
#else
// One lane of the vector code, so that a result does not depend on whether a loop is vectorised.
#define OVL_FROM_REGISTER(name)                   \
  template <class T>                              \
  OVL_INLINE internal::IfScalar<T> name(T x) {    \
    return reg::name(reg::Register<T, 16>{x})[0]; \
  }
OVL_FROM_REGISTER(exp)
OVL_FROM_REGISTER(tanh)
OVL_FROM_REGISTER(sigmoid)
#undef OVL_FROM_REGISTER
#endif

#undef OVL_BINARY_FROM_LIBM
#undef OVL_FROM_LIBM
#undef OVL_LIBM

// Constants, comparisons and selection.

template <class T>
OVL_INLINE T infinity() {
  return T(internal::bit_cast<float>(0x7f800000u));
}

template <class T>
OVL_INLINE T nan() {
  return T(internal::bit_cast<float>(0x7fc00000u));
}

template <class T>
OVL_INLINE internal::IfScalar<T, bool> equal(T a, T b) {
  return a == b;
}

template <class T>
OVL_INLINE internal::IfScalar<T, bool> not_equal(T a, T b) {
  return a != b;
}

template <class T>
OVL_INLINE internal::IfScalar<T, bool> less(T a, T b) {
  return a < b;
}

template <class T>
OVL_INLINE internal::IfScalar<T, bool> less_equal(T a, T b) {
  return a <= b;
}

template <class T>
OVL_INLINE internal::IfScalar<T, bool> isnan(T x) {
  return x != x;
}

template <class T>
OVL_INLINE internal::IfScalar<T, bool> isinf(T x) {
  return absolute(x) == infinity<T>();
}

template <class T>
OVL_INLINE internal::IfScalar<T, bool> isfinite(T x) {
  return absolute(x) < infinity<T>();
}

template <class T>
OVL_INLINE internal::IfScalar<T> where(bool condition, T a, T b) {
  return condition ? a : b;
}

// Arithmetic.

namespace internal {

// Integers become unsigned and at least as wide as int, where overflow is defined.
template <class T>
OVL_INLINE auto wrapping(T x) {
  if constexpr (kIsFloat<T>) {
    return x;
  } else {
    return Unsigned<sizeof(T) == 8 ? 8 : 4>(x);
  }
}

template <class T>
OVL_INLINE bool is_negative(T x) {
  if constexpr (kIsSigned<T>) {
    return x < 0;
  } else {
    return false;
  }
}

// Whether a truncated quotient that left this remainder is one above the floored quotient.
template <class T>
OVL_INLINE bool was_rounded_up(T remainder, T divisor) {
  return remainder != 0 && is_negative(remainder) != is_negative(divisor);
}

}  // namespace internal

template <class T>
OVL_INLINE internal::IfScalar<T> add(T a, T b) {
  return T(internal::wrapping(a) + internal::wrapping(b));
}

template <class T>
OVL_INLINE internal::IfScalar<T> subtract(T a, T b) {
  return T(internal::wrapping(a) - internal::wrapping(b));
}

template <class T>
OVL_INLINE internal::IfScalar<T> multiply(T a, T b) {
  return T(internal::wrapping(a) * internal::wrapping(b));
}

template <class T>
OVL_INLINE internal::IfScalar<T> negative(T x) {
  return T(-internal::wrapping(x));
}

template <class T>
OVL_INLINE internal::IfScalar<T> absolute(T x) {
  return internal::is_negative(x) ? negative(x) : x;
}

template <class T>
OVL_INLINE internal::IfScalar<T> sign(T x) {
  return isnan(x) ? x : T(int(x > 0) - int(internal::is_negative(x)));
}

template <class T>
OVL_INLINE internal::IfScalar<T> minimum(T a, T b) {
  const T lesser = b < a ? b : a;
  return isnan(b) ? b : lesser;
}

template <class T>
OVL_INLINE internal::IfScalar<T> maximum(T a, T b) {
  const T greater = b > a ? b : a;
  return isnan(b) ? b : greater;
}

template <class T>
OVL_INLINE internal::IfScalar<T> rsqrt(T x) {
  return 1 / sqrt(x);
}

template <class T>
OVL_INLINE internal::IfScalar<T> divide(T a, T b) {
  if constexpr (!internal::kIsFloat<T>) {
    if (b == 0) return 0;
    if (internal::kIsSigned<T> && b == T(-1)) return negative(a);
  }
  return T(a / b);
}

template <class T>
OVL_INLINE internal::IfScalar<T> fmod(T a, T b) {
  return b == 0 || (internal::kIsSigned<T> && b == T(-1)) ? T(0) : T(a % b);
}

template <class T>
OVL_INLINE internal::IfScalar<T> mod(T a, T b) {
  const T remainder = fmod(a, b);
  if constexpr (internal::kIsFloat<T>) {
    if (remainder == 0) return internal::copy_sign(T(0), b);
  }
  return internal::was_rounded_up(remainder, b) ? add(remainder, b) : remainder;
}

template <class T>
OVL_INLINE internal::IfScalar<T> floor_divide(T a, T b) {
  const T remainder = fmod(a, b);
  const T excess = internal::was_rounded_up(remainder, b);
  if constexpr (internal::kIsFloat<T>) {
    if (b == 0) return a / b;
    // floor(a / b) would disagree with mod when the division rounds up to an integer.
    const T quotient = (a - remainder) / b - excess;
    if (quotient == 0) return internal::copy_sign(T(0), a / b);
    const T whole = floor(quotient);
    return quotient - whole > T(0.5) ? whole + 1 : whole;
  } else {
    return subtract(divide(a, b), excess);
  }
}

template <class T>
OVL_INLINE internal::IfScalar<T> power(T base, T exponent) {
  if (internal::is_negative(exponent)) return 0;
  T result = 1;
  for (; exponent != 0; exponent = T(exponent >> 1)) {
    if (exponent & 1) result = multiply(result, base);
    base = multiply(base, base);
  }
  return result;
}

// Bits.

template <class T>
OVL_INLINE internal::IfScalar<T> bitwise_and(T a, T b) {
  return T(a & b);
}

template <class T>
OVL_INLINE internal::IfScalar<T> bitwise_or(T a, T b) {
  return T(a | b);
}

template <class T>
OVL_INLINE internal::IfScalar<T> bitwise_xor(T a, T b) {
  return T(a ^ b);
}

OVL_INLINE bool invert(bool x) { return !x; }

template <class T>
OVL_INLINE internal::IfScalar<T> invert(T x) {
  return T(~x);
}

template <class T>
OVL_INLINE internal::IfScalar<T> left_shift(T x, T count) {
  return uint64_t(count) < internal::kBits<T> ? T(internal::wrapping(x) << count) : T(0);
}

template <class T>
OVL_INLINE internal::IfScalar<T> right_shift(T x, T count) {
  return uint64_t(count) < internal::kBits<T> ? T(x >> count) : T(-int(internal::is_negative(x)));
}

// Conversions.

template <class To, class From>
OVL_INLINE internal::IfScalar<From, To> cast(From x) {
  if constexpr (internal::kIsFloat<From> && !internal::kIsFloat<To> && !internal::kIsBool<To>) {
    // The upper limit may round up to a power of two, which is the first value out of range.
    if (x >= From(internal::kMaxInteger<To>)) return internal::kMaxInteger<To>;
    if (x <= From(internal::kMinInteger<To>)) return internal::kMinInteger<To>;
    if (isnan(x)) return 0;
  }
  return To(x);
}

namespace internal {

// In these conversions F and U are float and uint32_t, or registers of them. None computes with a
// subnormal float that matters, so they stay right when the processor flushes those to zero.

template <class F, class U>
OVL_INLINE F float_from_half_bits(U half) {
  const U shifted = (half & 0x7fffu) << 13;
  const U normal = shifted + (112u << 23);
  const U subnormal = bit_cast<U>(bit_cast<F>(shifted + (113u << 23)) - 0x1p-14f);
  const U finite = shifted < (1u << 23) ? subnormal : normal;
  const U magnitude = shifted < (31u << 23) ? finite : shifted | 0x7f800000u;
  return bit_cast<F>(magnitude | (half & 0x8000u) << 16);
}

template <class U, class F>
OVL_INLINE U half_bits_from_float(F x) {
  const U magnitude = bit_cast<U>(x) & 0x7fffffffu;
  // Floats just above 0.5 are spaced as the subnormal halves are, so the addition rounds.
  const U subnormal = bit_cast<U>(bit_cast<F>(magnitude) + 0.5f) - (126u << 23);
  const U normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const U finite = magnitude < (113u << 23) ? subnormal : normal;
  const U not_finite = magnitude > 0x7f800000u ? U{} + 0x7e00u : U{} + 0x7c00u;
  return (magnitude < (143u << 23) ? finite : not_finite) | (bit_cast<U>(x) >> 16 & 0x8000u);
}

template <class U, class F>
OVL_INLINE U bfloat16_bits_from_float(F x) {
  const U bits = bit_cast<U>(x);
  return (x != x ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

}  // namespace internal

// Memory.

template <class S>
OVL_INLINE S load(const S* p) {
  return *p;
}

OVL_INLINE bool load(const bool* p) { return *reinterpret_cast<const unsigned char*>(p) != 0; }

OVL_INLINE float load(const Half* p) {
#if defined(__CUDA_ARCH__)
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(p->bits));
  return value;
#elif defined(OVL_AVX2)
  return _cvtsh_ss(p->bits);
#else
  return internal::float_from_half_bits<float>(uint32_t{p->bits});
#endif
}

OVL_INLINE float load(const BFloat16* p) {
  return internal::bit_cast<float>(uint32_t{p->bits} << 16);
}

template <class S>
OVL_INLINE void store(S* p, internal::ValueOf<S> value) {
  *p = value;
}

OVL_INLINE void store(Half* p, float value) {
#if defined(__CUDA_ARCH__)
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(p->bits) : "f"(value));
#elif defined(OVL_AVX2)
  p->bits = uint16_t(_mm_cvtps_ph(_mm_set_ss(value), _MM_FROUND_TO_NEAREST_INT)[0]);
#else
  p->bits = uint16_t(internal::half_bits_from_float<uint32_t>(value));
#endif
}

OVL_INLINE void store(BFloat16* p, float value) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(p->bits) : "f"(value));
#else
  p->bits = uint16_t(internal::bfloat16_bits_from_float<uint32_t>(value));
#endif
}

OVL_INLINE float round_to_float16(float x) {
  Half narrow;
  store(&narrow, x);
  return load(&narrow);
}

OVL_INLINE float round_to_bfloat16(float x) {
  BFloat16 narrow;
  store(&narrow, x);
  return load(&narrow);
}

}  // namespace ovl

#endif  // OVL_SCALAR_H_
