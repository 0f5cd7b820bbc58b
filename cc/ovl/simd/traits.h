// The inlining macro, fixed-width integers and type traits, without the C++ standard library:
// NVRTC has none, and parsing it would take longer than compiling most kernels.

#ifndef OVL_SIMD_TRAITS_H_
#define OVL_SIMD_TRAITS_H_

#ifdef __CUDACC_RTC__
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long uint64_t;
#else
#include <stdint.h>
#endif

// Static, so that builds for several instruction sets can share one library.
#ifdef __CUDACC__
#define OVL_INLINE static __device__ __forceinline__
#else
#define OVL_INLINE static inline __attribute__((always_inline))
#endif

namespace ovl {

// Storage-only types; both compute as float.
struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

namespace internal {

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class T>
constexpr bool kIsClass = __is_class(T);
template <class T>
constexpr bool kIsBool = kSame<T, bool>;
template <class T>
constexpr bool kIsFloat = kSame<T, float> || kSame<T, double>;
template <class T>
constexpr bool kIsSigned = T(-1) < T(0);
template <class T>
constexpr int kBits = 8 * sizeof(T);

template <int Bytes>
struct Integers;
template <>
struct Integers<1> {
  using Signed = int8_t;
  using Unsigned = uint8_t;
};
template <>
struct Integers<2> {
  using Signed = int16_t;
  using Unsigned = uint16_t;
};
template <>
struct Integers<4> {
  using Signed = int32_t;
  using Unsigned = uint32_t;
};
template <>
struct Integers<8> {
  using Signed = int64_t;
  using Unsigned = uint64_t;
};
template <int Bytes>
using Signed = typename Integers<Bytes>::Signed;
template <int Bytes>
using Unsigned = typename Integers<Bytes>::Unsigned;

template <class T>
constexpr T kMaxInteger = T(~uint64_t{0} >> (64 - kBits<T> + kIsSigned<T>));
template <class T>
constexpr T kMinInteger = T(~kMaxInteger<T>);

template <bool Condition, class T>
struct EnableIf {};
template <class T>
struct EnableIf<true, T> {
  using Type = T;
};

// A return type that takes a scalar function out of overload resolution for vectors and masks.
template <class T, class Result = T>
using IfScalar = typename EnableIf<!kIsClass<T>, Result>::Type;

// For a storage type: what it computes as, and the number type that holds its bits in memory.
template <class S>
struct Storage {
  using Value = S;
  using Raw = S;
};
template <>
struct Storage<bool> {
  using Value = bool;
  using Raw = uint8_t;
};
template <>
struct Storage<Half> {
  using Value = float;
  using Raw = uint16_t;
};
template <>
struct Storage<BFloat16> {
  using Value = float;
  using Raw = uint16_t;
};
template <class S>
using ValueOf = typename Storage<S>::Value;
template <class S>
using RawOf = typename Storage<S>::Raw;

template <class To, class From>
OVL_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC__
  memcpy(&to, &from, sizeof(to));
#else
  __builtin_memcpy(&to, &from, sizeof(to));
#endif
  return to;
}

}  // namespace internal
}  // namespace ovl

#endif  // OVL_SIMD_TRAITS_H_
