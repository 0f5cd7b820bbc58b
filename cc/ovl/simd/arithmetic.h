// The arithmetic and bit operations of scalar.h, on vectors.

#ifndef OVL_SIMD_ARITHMETIC_H_
#define OVL_SIMD_ARITHMETIC_H_

#include "ovl/scalar.h"
#include "ovl/simd/mask.h"
#include "ovl/simd/vec.h"

namespace ovl {
namespace reg {

template <class R>
OVL_INLINE R absolute(R x) {
  if constexpr (internal::kIsFloat<Element<R>>) {
    return clear_sign(x);
  } else if constexpr (internal::kIsSigned<Element<R>>) {
    return x < 0 ? R(-UnsignedLike<R>(x)) : x;
  } else {
    return x;
  }
}

template <class R>
OVL_INLINE R sign(R x) {
  const R one = broadcast<R>(1);
  const R unless_positive = x == 0 ? R{} : x;
  if constexpr (internal::kIsSigned<Element<R>>) {
    return x > 0 ? one : x < 0 ? -one : unless_positive;
  } else {
    return x == 0 ? R{} : one;
  }
}

// Compilers turn a division by a constant into multiplications and shifts. By anything else, only
// floats have a vector instruction; the quotient of two int32s as doubles truncates exactly.
template <class R>
OVL_INLINE R signed_quotient(R a, R b) {
  if constexpr (sizeof(Element<R>) == 4) {
    typedef double Doubles __attribute__((vector_size(2 * sizeof(R))));
    if (!__builtin_constant_p(b[0])) {
      return __builtin_convertvector(
          __builtin_convertvector(a, Doubles) / __builtin_convertvector(b, Doubles), R);
    }
  }
  return a / b;
}

// With a constant divisor the guards here fold away.
template <class R>
OVL_INLINE R divide(R a, R b) {
  if constexpr (internal::kIsFloat<Element<R>>) {
    return a / b;
  } else if constexpr (internal::kIsSigned<Element<R>>) {
    const R by_minus_one = R(b == -1);
    const R quotient = signed_quotient(a, ((b == 0) | (b == -1)) ? broadcast<R>(1) : b);
    return ((quotient ^ by_minus_one) - by_minus_one) & R(b != 0);
  } else {
    return a / (b == 0 ? broadcast<R>(1) : b) & R(b != 0);
  }
}

template <class R>
OVL_INLINE R integer_fmod(R a, R b) {
  return (a - divide(a, b) * b) & R(b != 0);
}

// All bits set where a truncated quotient that left this remainder is one above the floored one.
template <class R>
OVL_INLINE R was_rounded_up(R remainder, R divisor) {
  if constexpr (internal::kIsSigned<Element<R>>) {
    return R(divisor < 0 ? remainder > 0 : remainder < 0);
  } else {
    return R{};
  }
}

template <class R>
OVL_INLINE R integer_mod(R a, R b) {
  const R remainder = integer_fmod(a, b);
  return remainder + (was_rounded_up(remainder, b) & b);
}

template <class R>
OVL_INLINE R left_shift(R x, R count) {
  using U = UnsignedLike<R>;
  constexpr Element<U> kLast = internal::kBits<Element<R>> - 1;
  return R(U(x) << (U(count) & kLast)) & R(U(count) <= kLast);
}

template <class R>
OVL_INLINE R right_shift(R x, R count) {
  using U = UnsignedLike<R>;
  constexpr Element<U> kLast = internal::kBits<Element<R>> - 1;
  if constexpr (internal::kIsSigned<Element<R>>) {
    return x >> R(lesser(U(count), broadcast<U>(kLast)));
  } else {
    return x >> (count & kLast) & R(count <= kLast);
  }
}

}  // namespace reg

OVL_BINARY_BY_REGISTER(add, x + y)
OVL_BINARY_BY_REGISTER(subtract, x - y)
OVL_BINARY_BY_REGISTER(multiply, x * y)
OVL_BINARY_BY_REGISTER(divide, reg::divide(x, y))
OVL_UNARY_BY_REGISTER(negative, -x)
OVL_BINARY_BY_REGISTER(operator+, x + y)
OVL_BINARY_BY_REGISTER(operator-, x - y)
OVL_BINARY_BY_REGISTER(operator*, x * y)
OVL_BINARY_BY_REGISTER(operator/, reg::divide(x, y))
OVL_UNARY_BY_REGISTER(operator-, -x)

OVL_UNARY_BY_REGISTER(absolute, reg::absolute(x))
OVL_UNARY_BY_REGISTER(sign, reg::sign(x))
// In this order a constant second operand, as in relu, leaves a single instruction.
OVL_BINARY_BY_REGISTER(minimum, y != y ? y : R(reg::lesser(y, x)))
OVL_BINARY_BY_REGISTER(maximum, y != y ? y : R(reg::greater(y, x)))

OVL_BINARY_BY_REGISTER(bitwise_and, x & y)
OVL_BINARY_BY_REGISTER(bitwise_or, x | y)
OVL_BINARY_BY_REGISTER(bitwise_xor, x ^ y)
OVL_UNARY_BY_REGISTER(invert, ~x)
OVL_BINARY_BY_REGISTER(left_shift, reg::left_shift(x, y))
OVL_BINARY_BY_REGISTER(right_shift, reg::right_shift(x, y))

namespace internal {

OVL_BINARY_BY_REGISTER(integer_fmod, reg::integer_fmod(x, y))
OVL_BINARY_BY_REGISTER(integer_mod, reg::integer_mod(x, y))
OVL_BINARY_BY_REGISTER(integer_floor_divide,
                       reg::divide(x, y) + reg::was_rounded_up(reg::integer_fmod(x, y), y))

template <class T, int N>
OVL_INLINE Vec<T, N> integer_power(Vec<T, N> base, Vec<T, N> exponent) {
  const Vec<T, N> zero = splat<N>(T{0}), one = splat<N>(T{1});
  Vec<T, N> result = where(less(exponent, zero), zero, one);
  for (; any(less(zero, exponent)); exponent = ovl::right_shift(exponent, one)) {
    result = where(equal(ovl::bitwise_and(exponent, one), one), result * base, result);
    base = base * base;
  }
  return result;
}

}  // namespace internal

// An exact float remainder has no vector instruction.
#define OVL_DIVISION(name)                                                   \
  template <class T, int N>                                                  \
  OVL_INLINE Vec<T, N> name(Vec<T, N> a, Vec<T, N> b) {                      \
    if constexpr (internal::kIsFloat<T>) {                                   \
      return internal::map_lanes([](T x, T y) { return name(x, y); }, a, b); \
    } else {                                                                 \
      return internal::integer_##name(a, b);                                 \
    }                                                                        \
  }
OVL_DIVISION(fmod)
OVL_DIVISION(mod)
OVL_DIVISION(floor_divide)
#undef OVL_DIVISION

template <int N>
OVL_INLINE Vec<int64_t, N> ramp(int64_t base, int64_t stride) {
  return splat<N>(base) + internal::lane_numbers<int64_t, N>() * splat<N>(stride);
}

}  // namespace ovl

#endif  // OVL_SIMD_ARITHMETIC_H_
