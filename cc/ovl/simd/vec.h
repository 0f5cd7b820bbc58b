// Vec, and the operations that move its lanes without computing on them.

#ifndef OVL_SIMD_VEC_H_
#define OVL_SIMD_VEC_H_

#include "ovl/simd/register.h"

namespace ovl {

// N lanes of T. Compilers split into scalars much of what is not a whole register, so a narrower
// Vec is padded to 16 bytes with lanes of arbitrary value, and a wider one is a pair of halves.
template <class T, int N, bool Split = (sizeof(T) * N > kVectorBytes)>
struct Vec {
  static_assert(N >= 2 && N <= 64 && (N & (N - 1)) == 0);
  static constexpr bool kSplit = false;
  using Register = reg::Register<T, (sizeof(T) * N < 16 ? 16 : sizeof(T) * N)>;
  Register raw;
};

template <class T, int N>
struct Vec<T, N, true> {
  static constexpr bool kSplit = true;
  Vec<T, N / 2> low, high;
};

// Define `name` on vectors by an expression of the registers x, or x and y, whose type is R.
#define OVL_UNARY_BY_REGISTER(name, expression) \
  template <class T, int N>                     \
  OVL_INLINE Vec<T, N> name(Vec<T, N> a) {      \
    if constexpr (Vec<T, N>::kSplit) {          \
      return {name(a.low), name(a.high)};       \
    } else {                                    \
      using R = typename Vec<T, N>::Register;   \
      const R x = a.raw;                        \
      return {expression};                      \
    }                                           \
  }
#define OVL_BINARY_BY_REGISTER(name, expression)         \
  template <class T, int N>                              \
  OVL_INLINE Vec<T, N> name(Vec<T, N> a, Vec<T, N> b) {  \
    if constexpr (Vec<T, N>::kSplit) {                   \
      return {name(a.low, b.low), name(a.high, b.high)}; \
    } else {                                             \
      using R = typename Vec<T, N>::Register;            \
      const R x = a.raw, y = b.raw;                      \
      return {expression};                               \
    }                                                    \
  }

template <int N, class T>
OVL_INLINE Vec<T, N> splat(T x) {
  if constexpr (Vec<T, N>::kSplit) {
    const Vec<T, N / 2> half = splat<N / 2>(x);
    return {half, half};
  } else {
    return {reg::broadcast<typename Vec<T, N>::Register>(x)};
  }
}

namespace internal {

template <class T, int N>
using RegisterOf = typename Vec<T, N>::Register;
template <class T, int N>
using LanesOf = reg::LanesOf<RegisterOf<T, N>>;

template <class R, int First, int... I>
OVL_INLINE R count_from(reg::Indices<I...>) {
  return R{(First + I)...};
}

template <class T, int N, int First = 0>
OVL_INLINE Vec<T, N> lane_numbers() {
  if constexpr (Vec<T, N>::kSplit) {
    return {lane_numbers<T, N / 2, First>(), lane_numbers<T, N / 2, First + N / 2>()};
  } else {
    return {count_from<RegisterOf<T, N>, First>(LanesOf<T, N>{})};
  }
}

template <class To, class From, int N>
OVL_INLINE Vec<To, N> reinterpret(Vec<From, N> v) {
  static_assert(sizeof(To) == sizeof(From));
  if constexpr (Vec<From, N>::kSplit) {
    return {reinterpret<To>(v.low), reinterpret<To>(v.high)};
  } else {
    return {RegisterOf<To, N>(v.raw)};
  }
}

template <class T, int N>
OVL_INLINE Vec<T, N / 2> low_half(Vec<T, N> v) {
  if constexpr (Vec<T, N>::kSplit) {
    return v.low;
  } else if constexpr (sizeof(v) > 16) {
    return {reg::half<0>(v.raw)};
  } else {
    return {v.raw};
  }
}

template <class T, int N>
OVL_INLINE Vec<T, N / 2> high_half(Vec<T, N> v) {
  if constexpr (Vec<T, N>::kSplit) {
    return v.high;
  } else if constexpr (sizeof(v) > 16) {
    return {reg::half<1>(v.raw)};
  } else {
    // Seen as one wide lane, the half moves by a shuffle that even SSE2 has.
    using Halves = reg::Register<Unsigned<sizeof(T) * N / 2>, 16>;
    return {RegisterOf<T, N>(reg::slice<1, 1>(Halves(v.raw), Halves{}, reg::LanesOf<Halves>{}))};
  }
}

template <class T, int N>
OVL_INLINE Vec<T, 2 * N> join(Vec<T, N> low, Vec<T, N> high) {
  if constexpr (Vec<T, 2 * N>::kSplit) {
    return {low, high};
  } else if constexpr (sizeof(T) * N >= 16) {
    return {reg::concatenate(low.raw, high.raw)};
  } else {
    using Halves = reg::Register<Unsigned<sizeof(T) * N>, 16>;
    return {RegisterOf<T, N>(
        reg::interleave_low(Halves(low.raw), Halves(high.raw), reg::LanesOf<Halves>{}))};
  }
}

template <class T, int N>
OVL_INLINE Vec<T, N> reverse(Vec<T, N> v) {
  if constexpr (Vec<T, N>::kSplit) {
    return {reverse(v.high), reverse(v.low)};
  } else {
    return {reg::slice<N - 1, -1>(v.raw, v.raw, LanesOf<T, N>{})};
  }
}

// Reads exactly N elements.
template <int N, class T>
OVL_INLINE Vec<T, N> read(const T* p) {
  constexpr int kBytes = sizeof(T) * N;
  if constexpr (Vec<T, N>::kSplit) {
    return {read<N / 2>(p), read<N / 2>(p + N / 2)};
  } else if constexpr (kBytes >= 16) {
    return {*reinterpret_cast<const typename reg::RegisterTypes<T, kBytes>::Unaligned*>(p)};
  } else {
    Unsigned<kBytes> bits;
    __builtin_memcpy(&bits, p, kBytes);
    return {RegisterOf<T, N>(reg::Register<Unsigned<kBytes == 8 ? 8 : 4>, 16>{bits})};
  }
}

// Writes exactly N elements.
template <class T, int N>
OVL_INLINE void write(T* p, Vec<T, N> v) {
  constexpr int kBytes = sizeof(T) * N;
  if constexpr (Vec<T, N>::kSplit) {
    write(p, v.low);
    write(p + N / 2, v.high);
  } else if constexpr (kBytes >= 16) {
    *reinterpret_cast<typename reg::RegisterTypes<T, kBytes>::Unaligned*>(p) = v.raw;
  } else {
    const Unsigned<kBytes> bits = reg::Register<Unsigned<kBytes>, 16>(v.raw)[0];
    __builtin_memcpy(p, &bits, kBytes);
  }
}

// For operations with no vector form: applies a scalar function to each lane.
template <class Function, class T, int N>
OVL_INLINE auto map_lanes(Function function, Vec<T, N> v) {
  T operands[N];
  decltype(function(T{})) results[N];
  write(operands, v);
  for (int k = 0; k < N; ++k) results[k] = function(operands[k]);
  return read<N>(results);
}

template <class Function, class T, int N>
OVL_INLINE Vec<T, N> map_lanes(Function function, Vec<T, N> a, Vec<T, N> b) {
  T left[N], right[N];
  write(left, a);
  write(right, b);
  for (int k = 0; k < N; ++k) left[k] = function(left[k], right[k]);
  return read<N>(left);
}

}  // namespace internal

template <class T, int N>
OVL_INLINE T lane(Vec<T, N> v, int index) {
  if constexpr (Vec<T, N>::kSplit) {
    T lanes[N];
    internal::write(lanes, v);
    return lanes[index];
  } else {
    return v.raw[index];
  }
}

// Moves every lane up by one, dropping the last, and puts `first` in lane 0.
template <class T, int N>
OVL_INLINE Vec<T, N> shift_in(Vec<T, N> v, internal::ValueOf<T> first) {
  if constexpr (Vec<T, N>::kSplit) {
    return {shift_in(v.low, first), shift_in(v.high, lane(v.low, N / 2 - 1))};
  } else {
    using R = typename Vec<T, N>::Register;
    return {reg::slice<reg::kLanes<R> - 1, 1>(splat<N>(first).raw, v.raw, reg::LanesOf<R>{})};
  }
}

}  // namespace ovl

#endif  // OVL_SIMD_VEC_H_
