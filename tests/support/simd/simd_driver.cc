// Templates that apply the headers' functions to arrays. The tests append a CASE line for each
// instantiation that they want, and compare what it writes with NumPy.

#include "ovl/simd.h"

using namespace ovl;

#define CASE(name, ...) \
  extern "C" void name([[maybe_unused]] int64_t count, void** arrays) { __VA_ARGS__; }
#define FUNCTION(...) [](auto... x) { return __VA_ARGS__(x...); }

template <int N, class Result, class... Operands, class Function, int... I>
static void elementwise_by_index(int64_t count, void** arrays, Function f, reg::Indices<I...>) {
  for (int64_t k = 0; k < count; ++k) {
    store(static_cast<Result*>(arrays[0]) + k,
          f(load(static_cast<Operands*>(arrays[2 + I]) + k)...));
  }
  for (int64_t k = 0; k < count; k += N) {
    store(static_cast<Result*>(arrays[1]) + k,
          f(load<N>(static_cast<Operands*>(arrays[2 + I]) + k, All{})...), All{});
  }
}

// Arrays: the scalar results, the vector results, then the operands.
template <int N, class Result, class... Operands, class Function>
static void elementwise(int64_t count, void** arrays, Function f) {
  using Indices = typename reg::CountUp<sizeof...(Operands)>::Type;
  elementwise_by_index<N, Result, Operands...>(count, arrays, f, Indices{});
}

template <class T>
static T like(T, int value) {
  return T(value);
}

template <class T, int N>
static Vec<T, N> like(Vec<T, N>, int value) {
  return splat<N>(T(value));
}

// Expressions for `elementwise`.

template <class V>
static V identity(V a) {
  return a;
}

template <class V>
static V infix(V a, V b) {
  return -a * b + a - b;
}

template <class V>
static V divide_by_constants(V a) {
  return divide(a, like(a, 7)) + floor_divide(a, like(a, 8)) + mod(a, like(a, -3));
}

template <class A, class B, class V>
static V mix_masks(A a, B b, V v) {
  const auto p = less(a, like(a, 1));
  const auto q = less(b, like(b, 1));
  return where(where(less(v, like(v, 1)), p ^ q, (p & q) | (!p)), v, like(v, 5));
}

// Memory. Arrays: the memory, the lanes' values, their offsets, then whether each is active.

enum class Access { kContiguous, kStrided, kReversed, kIndexed };

template <int N, Access kAccess, class S, class Active>
static auto load_by(const S* memory, const int64_t* offsets, Active active) {
  if constexpr (kAccess == Access::kContiguous) return load<N>(memory + offsets[0], active);
  if constexpr (kAccess == Access::kReversed) {
    return load_strided<N>(memory + offsets[0], -1, active);
  }
  if constexpr (kAccess == Access::kStrided) {
    return load_strided<N>(memory + offsets[0], offsets[1] - offsets[0], active);
  }
  if constexpr (kAccess == Access::kIndexed) return gather(memory, load<N>(offsets, All{}), active);
}

template <int N, Access kAccess, class S, class Value, class Active>
static void store_by(S* memory, const int64_t* offsets, Value value, Active active) {
  if constexpr (kAccess == Access::kContiguous) store(memory + offsets[0], value, active);
  if constexpr (kAccess == Access::kReversed) store_strided(memory + offsets[0], -1, value, active);
  if constexpr (kAccess == Access::kStrided) {
    store_strided(memory + offsets[0], offsets[1] - offsets[0], value, active);
  }
  if constexpr (kAccess == Access::kIndexed) {
    scatter(memory, load<N>(offsets, All{}), value, active);
  }
}

template <int N, Access kAccess, class S, class Value, class Active>
static void add_by(S* memory, const int64_t* offsets, Value value, Active active) {
  if constexpr (kAccess == Access::kContiguous) {
    add_to(memory + offsets[0], value, active);
  } else {
    scatter_add(memory, load<N>(offsets, All{}), value, active);
  }
}

enum class Action { kLoad, kStore, kAdd };

template <int N, class S, Action kAction, Access kAccess>
static void touch_memory(int64_t use_mask, void** arrays) {
  S* memory = static_cast<S*>(arrays[0]);
  S* values = static_cast<S*>(arrays[1]);
  const int64_t* offsets = static_cast<int64_t*>(arrays[2]);
  const auto run = [&](auto active) {
    if constexpr (kAction == Action::kLoad) {
      store(values, load_by<N, kAccess>(memory, offsets, active), All{});
    } else if constexpr (kAction == Action::kStore) {
      store_by<N, kAccess>(memory, offsets, load<N>(values, All{}), active);
    } else {
      add_by<N, kAccess>(memory, offsets, load<N>(values, All{}), active);
    }
  };
  use_mask ? run(load<N>(static_cast<bool*>(arrays[3]), All{})) : run(All{});
}

// Arrays: the lanes, then rows for their scan, their shift, their reduction and the lanes again.
template <int N, class T, class Op>
static void across_lanes(void** arrays, Op op) {
  const auto v = load<N>(static_cast<T*>(arrays[0]), All{});
  T* rows = static_cast<T*>(arrays[1]);
  store(rows, scan(v, op), All{});
  store(rows + N, shift_in(v, T(1)), All{});
  store(rows + 2 * N, splat<N>(reduce(v, op)), All{});
  for (int k = 0; k < N; ++k) rows[3 * N + k] = lane(v, k);
}

// Arrays: a mask, the answers about it, then rows for first_lanes, the ramp and a uniform choice.
template <int N, class T>
static void query_mask(int64_t count, void** arrays) {
  using MaskType = Mask<sizeof(T), N>;
  MaskType mask;
  mask = All{} & load<N>(static_cast<bool*>(arrays[0]), All{});
  int64_t* answers = static_cast<int64_t*>(arrays[1]);
  answers[0] = any(mask) && any(All{});
  answers[1] = all(mask) && all(All{});
  answers[2] = first_active(mask);
  answers[3] = last_active(mask);
  int64_t* rows = static_cast<int64_t*>(arrays[2]);
  const auto leading = cast<int64_t>(first_lanes<MaskType>(count));
  const auto steps = ramp<N>(count, -3 * count);
  store(rows, where(All{}, leading, steps), All{});
  store(rows + N, steps, All{});
  store(rows + 2 * N, where(count % 2 == 1, leading, steps), All{});
}

// Accuracy.

// Arrays: the results, then the operands. NumPy has no erf.
template <class T>
static void reference_erf(int64_t count, void** arrays) {
  for (int64_t k = 0; k < count; ++k) {
    static_cast<T*>(arrays[0])[k] = __builtin_erfl(static_cast<T*>(arrays[1])[k]);
  }
}

// Writes the largest error in ULP of f on floats, taking f on doubles as exact. It tries every
// stride-th float of each sign whose magnitude is below 128.
template <class Function>
static void sweep_floats(int64_t stride, void** arrays, Function f) {
  constexpr int N = 4;
  auto worst = splat<N>(0.0);
  for (int64_t bits = 0; bits < 0x43000000; bits += N * stride) {
    const auto magnitude = internal::reinterpret<float>(cast<int32_t>(ramp<N>(bits, stride)));
    for (int sign = -1; sign <= 1; sign += 2) {
      const auto x = magnitude * splat<N>(float(sign));
      const auto exact = f(cast<double>(x));
      const auto binade = internal::reinterpret<double>(
          bitwise_and(internal::reinterpret<int64_t>(exact), splat<N>(int64_t{0x7ff} << 52)));
      const auto ulp = maximum(binade, splat<N>(0x1p-126)) * splat<N>(0x1p-23);
      const auto error = absolute(cast<double>(f(x)) - exact) / ulp;
      worst = where(isfinite(cast<float>(exact)), maximum(worst, error), worst);
    }
  }
  *static_cast<double*>(arrays[0]) = reduce(worst, FUNCTION(maximum));
}
