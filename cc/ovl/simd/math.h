// The float functions of scalar.h, on vectors. docs/reference/math.md states their accuracy.

#ifndef OVL_SIMD_MATH_H_
#define OVL_SIMD_MATH_H_

#include "ovl/scalar.h"
#include "ovl/simd/arithmetic.h"
#include "ovl/simd/exponential.h"
#include "ovl/simd/mask.h"

#if defined(OVL_SSE2) && defined(__GLIBC__) && !defined(OVL_NO_LIBMVEC)
#define OVL_LIBMVEC_VERSION (100 * __GLIBC__ + __GLIBC_MINOR__)
#else
#define OVL_LIBMVEC_VERSION 0
#endif

namespace ovl {
namespace reg {

// Each function is a template that calls libm on every lane, and overloads bound to libmvec's
// symbols. Those are named by the x86-64 vector ABI: instruction set, lanes, a v per operand.

#define OVL_PER_LANE_v(name)                                    \
  template <class R>                                            \
  OVL_INLINE R name(R x) {                                      \
    for (int k = 0; k < kLanes<R>; ++k) x[k] = ovl::name(x[k]); \
    return x;                                                   \
  }
#define OVL_PER_LANE_vv(name)                                         \
  template <class R>                                                  \
  OVL_INLINE R name(R x, R y) {                                       \
    for (int k = 0; k < kLanes<R>; ++k) x[k] = ovl::name(x[k], y[k]); \
    return x;                                                         \
  }
#define OVL_OPERANDS_v(R) R
#define OVL_OPERANDS_vv(R) R, R
#define OVL_SYMBOL(R, variant, operands, name, c_name)                        \
  __attribute__((const)) R name(OVL_OPERANDS_##operands(R)) noexcept __asm__( \
      "_ZGV" #variant #operands "_" #c_name);

#define OVL_SYMBOLS_16(operands, name, c_name)       \
  OVL_SYMBOL(__m128, bN4, operands, name, c_name##f) \
  OVL_SYMBOL(__m128d, bN2, operands, name, c_name)
#define OVL_SYMBOLS_32(operands, name, c_name)       \
  OVL_SYMBOLS_16(operands, name, c_name)             \
  OVL_SYMBOL(__m256, dN8, operands, name, c_name##f) \
  OVL_SYMBOL(__m256d, dN4, operands, name, c_name)
#define OVL_SYMBOLS_64(operands, name, c_name)        \
  OVL_SYMBOLS_32(operands, name, c_name)              \
  OVL_SYMBOL(__m512, eN16, operands, name, c_name##f) \
  OVL_SYMBOL(__m512d, eN8, operands, name, c_name)
#if defined(OVL_AVX512)
#define OVL_SYMBOLS OVL_SYMBOLS_64
#elif defined(OVL_AVX2)
#define OVL_SYMBOLS OVL_SYMBOLS_32
#else
#define OVL_SYMBOLS OVL_SYMBOLS_16
#endif

// X(operands, name, C name), by the glibc version that added the function to libmvec.
#define OVL_SINCE_GLIBC_2_22(X) \
  X(v, log, log)                \
  X(v, sin, sin)                \
  X(v, cos, cos)                \
  X(vv, power, pow)
#define OVL_SINCE_GLIBC_2_35(X) \
  X(v, expm1, expm1)            \
  X(v, log1p, log1p)            \
  X(v, log10, log10)            \
  X(v, tan, tan)                \
  X(v, sinh, sinh)              \
  X(v, cosh, cosh)              \
  X(v, arcsin, asin)            \
  X(v, arccos, acos)            \
  X(v, arctan, atan)            \
  X(v, erf, erf)                \
  X(vv, arctan2, atan2)

#define OVL_PER_LANE(operands, name, c_name) OVL_PER_LANE_##operands(name)
OVL_SINCE_GLIBC_2_22(OVL_PER_LANE)
OVL_SINCE_GLIBC_2_35(OVL_PER_LANE)
#if OVL_LIBMVEC_VERSION >= 222
OVL_SINCE_GLIBC_2_22(OVL_SYMBOLS)
#endif
#if OVL_LIBMVEC_VERSION >= 235
OVL_SINCE_GLIBC_2_35(OVL_SYMBOLS)
#endif

#undef OVL_PER_LANE
#undef OVL_SINCE_GLIBC_2_35
#undef OVL_SINCE_GLIBC_2_22
#undef OVL_SYMBOLS
#undef OVL_SYMBOLS_64
#undef OVL_SYMBOLS_32
#undef OVL_SYMBOLS_16
#undef OVL_SYMBOL
#undef OVL_OPERANDS_vv
#undef OVL_OPERANDS_v
#undef OVL_PER_LANE_vv
#undef OVL_PER_LANE_v

}  // namespace reg

OVL_UNARY_BY_REGISTER(floor, reg::floor(x))
OVL_UNARY_BY_REGISTER(ceil, reg::ceil(x))
OVL_UNARY_BY_REGISTER(round, reg::round(x))
OVL_UNARY_BY_REGISTER(sqrt, reg::sqrt(x))
OVL_UNARY_BY_REGISTER(rsqrt, 1 / reg::sqrt(x))
OVL_UNARY_BY_REGISTER(exp, reg::exp(x))
OVL_UNARY_BY_REGISTER(sigmoid, reg::sigmoid(x))
OVL_UNARY_BY_REGISTER(tanh, reg::tanh(x))
OVL_UNARY_BY_REGISTER(expm1, reg::expm1(x))
OVL_UNARY_BY_REGISTER(log, reg::log(x))
OVL_UNARY_BY_REGISTER(log1p, reg::log1p(x))
OVL_UNARY_BY_REGISTER(log10, reg::log10(x))
OVL_UNARY_BY_REGISTER(sin, reg::sin(x))
OVL_UNARY_BY_REGISTER(cos, reg::cos(x))
OVL_UNARY_BY_REGISTER(tan, reg::tan(x))
OVL_UNARY_BY_REGISTER(sinh, reg::sinh(x))
OVL_UNARY_BY_REGISTER(cosh, reg::cosh(x))
OVL_UNARY_BY_REGISTER(arcsin, reg::arcsin(x))
OVL_UNARY_BY_REGISTER(arccos, reg::arccos(x))
OVL_UNARY_BY_REGISTER(arctan, reg::arctan(x))
OVL_UNARY_BY_REGISTER(erf, reg::erf(x))
OVL_BINARY_BY_REGISTER(arctan2, reg::arctan2(x, y))

namespace internal {
OVL_BINARY_BY_REGISTER(float_power, reg::power(x, y))
}  // namespace internal

template <class T, int N>
OVL_INLINE Vec<T, N> power(Vec<T, N> base, Vec<T, N> exponent) {
  if constexpr (internal::kIsFloat<T>) {
    return internal::float_power(base, exponent);
  } else {
    return internal::integer_power(base, exponent);
  }
}

template <class T, int N>
OVL_INLINE Mask<sizeof(T), N> isnan(Vec<T, N> v) {
  return not_equal(v, v);
}

template <class T, int N>
OVL_INLINE Mask<sizeof(T), N> isinf(Vec<T, N> v) {
  return equal(absolute(v), splat<N>(infinity<T>()));
}

template <class T, int N>
OVL_INLINE Mask<sizeof(T), N> isfinite(Vec<T, N> v) {
  return less(absolute(v), splat<N>(infinity<T>()));
}

}  // namespace ovl

#endif  // OVL_SIMD_MATH_H_
