// Branch-free exp, sigmoid and tanh on one register of floats or doubles.
// docs/reference/math.md derives the formulas and says how the polynomials were fitted.

#ifndef OVL_SIMD_EXPONENTIAL_H_
#define OVL_SIMD_EXPONENTIAL_H_

#include "ovl/simd/register.h"

namespace ovl::reg {

template <class T>
struct ExpConstants;

template <>
struct ExpConstants<float> {
  static constexpr int kFractionBits = 23;
  static constexpr int kBias = 127;
  // The high part of ln 2 is short enough that its product with any exponent is exact. The low
  // part is positive, so that subtracting zero times it keeps the sign of -0.0.
  static constexpr float kLn2High = 0x1.62ep-1f;
  static constexpr float kLn2Low = 3.1946184945309415e-05f;
  // Beyond these limits the results round to zero, infinity, one, and plus or minus one.
  static constexpr float kUnderflow = -104;
  static constexpr float kOverflow = 89;
  static constexpr float kSigmoidSaturation = 20;
  static constexpr float kTanhSaturation = 10;
};

template <>
struct ExpConstants<double> {
  static constexpr int kFractionBits = 52;
  static constexpr int kBias = 1023;
  static constexpr double kLn2High = 0x1.62e42fep-1;
  static constexpr double kLn2Low = 1.8206359985041462e-09;
  static constexpr double kUnderflow = -746;
  static constexpr double kOverflow = 710;
  static constexpr double kSigmoidSaturation = 40;
  static constexpr double kTanhSaturation = 20;
};

constexpr double kLn2 = 0.6931471805599453;

// The coefficients start at the lowest power.
template <class R, class... Higher>
OVL_INLINE R polynomial(R x, Element<R> constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return broadcast<R>(constant);
  } else {
    return multiply_add(polynomial(x, higher...), x, broadcast<R>(constant));
  }
}

// scale * exp(r) for |r| <= ln(2) / 2, where scale is a constant power of two.
template <class R>
OVL_INLINE R scaled_exp(R r, Element<R> scale) {
  const Element<R> s = scale;
  if constexpr (sizeof(s) == 4) {
    return polynomial(r, s, s * 0.9999997f, s * 0.49999148f, s * 0.16667637f, s * 0.041898023f,
                      s * 0.008290298f);
  } else {
    return polynomial(r, s, s, s * 0.5000000000000011, s * 0.16666666666666413,
                      s * 0.04166666666653005, s * 0.008333333333494607, s * 0.0013888888943662605,
                      s * 0.00019841269506344015, s * 2.480149306156489e-05,
                      s * 2.7557586511198653e-06, s * 2.763026285336004e-07,
                      s * 2.5000041392173464e-08);
  }
}

// NaN passes through, and from there through every formula below.
template <class R>
OVL_INLINE R clamp(R x, Element<R> lowest, Element<R> highest) {
  return lesser(broadcast<R>(highest), greater(broadcast<R>(lowest), x));
}

// Adding this to a small float rounds it to an integer n, and leaves n + Offset in the low bits.
template <class T, int Offset>
constexpr T kRounder = T(3 * (int64_t{1} << (ExpConstants<T>::kFractionBits - 1)) + Offset);

// The power of two whose biased exponent is in the low bits of each lane.
template <class R>
OVL_INLINE R power_of_two(UnsignedLike<R> biased_exponent) {
  return R(biased_exponent << ExpConstants<Element<R>>::kFractionBits);
}

// x + n * factor * ln(2), where factor is plus or minus a power of two.
template <class R>
OVL_INLINE R add_ln2_multiple(R x, R n, Element<R> factor) {
  using C = ExpConstants<Element<R>>;
  const R high = multiply_add(n, broadcast<R>(factor * C::kLn2High), x);
  return multiply_add(n, broadcast<R>(factor * C::kLn2Low), high);
}

// exp(n ln 2 + r) = 2^n exp(r). Scaling in two steps reaches the subnormals and infinity.
template <class R>
OVL_INLINE R exp(R x) {
  using T = Element<R>;
  using C = ExpConstants<T>;
  constexpr T kRound = kRounder<T, 2 * C::kBias>;
  x = clamp(x, C::kUnderflow, C::kOverflow);
  const R rounded = multiply_add(x, broadcast<R>(T(1 / kLn2)), broadcast<R>(kRound));
  const R r = add_ln2_multiple(x, rounded - kRound, -1);
#ifdef OVL_AVX512
  // One instruction gives the same bits.
  if constexpr (sizeof(R) == 64 && sizeof(T) == 4) {
    return _mm512_scalef_ps(scaled_exp(r, 1), rounded - kRound);
  } else if constexpr (sizeof(R) == 64) {
    return _mm512_scalef_pd(scaled_exp(r, 1), rounded - kRound);
  }
#endif
  const auto exponents = UnsignedLike<R>(rounded);
  const auto first = exponents >> 1;
  return scaled_exp(r, 1) * power_of_two<R>(first) * power_of_two<R>(exponents - first);
}

// sigmoid(n ln 2 - r) = 2^n / (2^n + exp(r)). Both terms carry a factor of 2^64, which keeps 2^n
// normal where the quotient is subnormal.
template <class R>
OVL_INLINE R sigmoid(R x) {
  using T = Element<R>;
  using C = ExpConstants<T>;
  constexpr T kRound = kRounder<T, C::kBias + 64>;
  x = clamp(x, C::kUnderflow, C::kSigmoidSaturation);
  const R rounded = multiply_add(x, broadcast<R>(T(1 / kLn2)), broadcast<R>(kRound));
  const R r = add_ln2_multiple(-x, rounded - kRound, 1);
  const R scale = power_of_two<R>(UnsignedLike<R>(rounded));
  return scale / (scale + scaled_exp(r, 0x1p64));
}

// tanh(n ln(2) / 2 + r) = u / (u + 4 d), with d = (r coth r - r) / 2, s = 2^(n + 1) and
// u = s r - (2 - s) d. That is expm1(2x) / (expm1(2x) + 2), so nothing cancels near zero.
template <class R>
OVL_INLINE R tanh_by_expm1(R x) {
  using T = Element<R>;
  using C = ExpConstants<T>;
  constexpr T kRound = kRounder<T, C::kBias + 1>;
  x = clamp(x, -C::kTanhSaturation, C::kTanhSaturation);
  const R rounded = multiply_add(x, broadcast<R>(T(2 / kLn2)), broadcast<R>(kRound));
  const R n = rounded - kRound;
  R r, series;
  if constexpr (sizeof(T) == 4) {
    // One part of ln 2 is enough: its error grows with n, but tanh flattens faster.
    r = multiply_add(n, broadcast<R>(T(-kLn2 / 2)), x);
    series = polynomial(r * r, 0.3333325f, -0.02213401f);
  } else {
    r = add_ln2_multiple(x, n, -0.5);
    series = polynomial(r * r, 0.33333333333333204, -0.02222222222161169, 0.002116402022790313,
                        -0.00021163394545750363, 2.1187220256467144e-05);
  }
  const R half = broadcast<R>(0.5);
  const R d = multiply_add(multiply_add(r * r, series, -r), half, half);
  const R s = power_of_two<R>(UnsignedLike<R>(rounded));
  // Written as s - 2, the factor would lose the sign of -0.0.
  const R u = multiply_add(-(2 - s), d, s * r);
  return u / multiply_add(d, broadcast<R>(4), u);
}

template <class R>
OVL_INLINE R tanh(R x) {
#ifdef OVL_FMA
  return tanh_by_expm1(x);
#else
  // Near -1 the denominator cancels one bit, too many when every product is rounded as well.
  return with_sign_of(tanh_by_expm1(clear_sign(x)), x);
#endif
}

}  // namespace ovl::reg

#endif  // OVL_SIMD_EXPONENTIAL_H_
