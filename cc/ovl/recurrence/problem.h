// What the forward and backward ops of a recurrence share: their inputs, and the division of work.
//
// Steps are counted in the order in which they run, which `is_reversed` makes the opposite of time.
#ifndef OVL_RECURRENCE_PROBLEM_H_
#define OVL_RECURRENCE_PROBLEM_H_

#include "ovl/recurrence/cell.h"
#include "ovl/gemm/product.h"
#include "ovl/recurrence/team.h"

namespace ovl::recurrence {
namespace {

// What is fixed when the op is built.
struct Layout {
  int64_t units, width;  // of a state, and of zx and zh
  int states, parameters, noises, literals;
  bool is_summed;  // the cell only uses zx + zh, and is given that as zx
};

// The inputs are in the order of ovl_tf.ir.recurrence.Signature.
template <class T>
struct Problem : Layout {
  Problem(const Layout& layout, const OvlTensor* inputs)
      : Layout(layout),
        batch(inputs[0].shape[0]),
        steps(inputs[0].shape[1]),
        features(inputs[0].shape[2]),
        biases(inputs[3].shape[0]),
        x(data(inputs[0])),
        kernel(data(inputs[1])),
        recurrent_kernel(data(inputs[2])),
        bias_rows(data(inputs[3])),
        mask(inputs[4].shape[1] ? static_cast<const uint8_t*>(inputs[4].data) : nullptr),
        keep(inputs[5].shape[0] ? data(inputs[5]) : nullptr),
        is_reversed(static_cast<const uint8_t*>(inputs[6].data)[0]),
        zeroes_masked(static_cast<const uint8_t*>(inputs[6].data)[1]),
        returns_sequences(inputs[7].shape[0]),
        wants_extra(inputs[7].shape[1]),
        initial(inputs + 8),
        parameter(initial + states),
        noise(parameter + parameters),
        literal(noise + noises),
        further(literal + literals) {}

  static const T* data(const OvlTensor& tensor) { return static_cast<const T*>(tensor.data); }

  const T* bias(int k) const { return k < biases ? bias_rows + k * width : nullptr; }
  int64_t time(int64_t step) const { return is_reversed ? steps - 1 - step : step; }
  bool is_masked(int64_t row, int64_t step) const {
    return mask != nullptr && !mask[row * steps + time(step)];
  }

  // Rows of x, or of its gradient, from `step` on.
  template <class U>
  Matrix<U> by_time(U* sequence, Range rows, int64_t step) const {
    U* const first = sequence + (rows.begin * steps + time(step)) * features;
    return {first, steps * features, rows.size(), is_reversed ? -features : features};
  }

  // Where this step's output is in the op's, or -1 if it is not returned.
  int64_t output_offset(int64_t row, int64_t step) const {
    if (returns_sequences) return (row * steps + step) * units;
    return step == steps - 1 ? row * units : -1;
  }

  // As in Keras, a masked step repeats the previous output, which is zero before the first.
  bool outputs_state(int64_t row, int64_t step, const int64_t* first_steps) const {
    return !is_masked(row, step) || (!zeroes_masked && first_steps[row] < step);
  }
  void find_first_steps(int64_t* first_steps) const {
    for (int64_t row = 0; row < batch; ++row) {
      int64_t& step = first_steps[row] = 0;
      while (step < steps && is_masked(row, step)) ++step;
    }
  }

  // The cell's arguments after its states.
  template <class AnyCell>
  void pass_the_rest(AnyCell& cell, Range rows, int64_t step) const {
    for (int k = 0; k < parameters; ++k) cell.pass(parameter[k]);
    for (int k = 0; k < noises; ++k) {
      const int64_t offset = noise[k].shape[0] ? (step * batch + rows.begin) * units : 0;
      cell.pass(data(noise[k]) + offset, rows.size(), units);
    }
  }

  const int64_t batch, steps, features, biases;
  const T *const x, *const kernel, *const recurrent_kernel, *const bias_rows;
  const uint8_t* const mask;
  const T* const keep;  // the recurrent dropout's factors, [batch, units]
  const bool is_reversed, zeroes_masked, returns_sequences;
  const bool wants_extra;  // of the forward op, its tapes; of the backward op, the gradient of x
  const OvlTensor *const initial, *const parameter, *const noise, *const literal, *const further;
};

// Each team takes some rows of the batch through every step. Teams of one never wait, and are best
// while the weights fit a core's cache, or each has rows enough to pay for streaming them. A larger
// team divides the weights' columns instead.
struct Schedule {
  template <class T>
  Schedule(const Problem<T>& p, int host_threads) {
    constexpr double kMinThreadWork = 2e6, kMinShareWork = 1.2e5;  // in multiply-adds
    constexpr int64_t kCachedBytes = 1 << 20, kChunkRows = 192;
    const auto clamp = [](double value, int64_t most) {
      return value < 1 ? 1 : value < most ? int64_t(value) : most;
    };
    const double weights = double(p.units) * p.width;
    const double work = (weights + (p.features + 100.0) * p.width) * p.batch * p.steps;
    const int64_t threads = clamp(work / kMinThreadWork, minimum(host_threads, kMaxThreads));
    const bool are_streamed = weights * sizeof(T) > kCachedBytes || p.steps == 1;
    teams = clamp(p.batch / (are_streamed ? 48 : 4), threads);
    // With very few rows, a step takes as long as reading the weights.
    members = clamp(weights * (p.batch / teams + 3) / kMinShareWork, threads / teams);
    if (members == 1) teams = minimum(threads, p.batch);
    team_rows = divide_up(p.batch, teams);
    chunks = divide_up(p.steps, clamp(double(kChunkRows) / team_rows, p.steps));
    chunk_steps = divide_up(p.steps, chunks);
  }

  int64_t teams, members, team_rows;
  // Products that do not depend on the previous step are done for several steps at once.
  int64_t chunks, chunk_steps;
};

// Hands out aligned pieces of one allocation: lay it out once to measure it, and again to use it.
class Arena {
 public:
  explicit Arena(char* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(Size count) {
    char* const piece = memory_ == nullptr ? nullptr : memory_ + bytes.value();
    bytes = bytes + size::floor_divide(count * int64_t{sizeof(T)} + 63, 64) * 64;
    return reinterpret_cast<T*>(piece);
  }

  Size bytes = 0;

 private:
  char* const memory_;
};

template <class T>
void copy(T* target, const T* source, int64_t count) {
  if (count > 0) __builtin_memcpy(target, source, count * sizeof(T));
}

template <class T>
void clear(T* target, int64_t count) {
  if (count > 0) __builtin_memset(target, 0, count * sizeof(T));
}

// target[k] = function(a[k], b[k]), in vectors.
template <class T, class Function>
void combine(T* target, const T* a, const T* b, int64_t count, Function function) {
  constexpr int N = kLanesOf<T>;
  int64_t k = 0;
  for (; k + N <= count; k += N) {
    store(target + k, function(load<N>(a + k, All{}), load<N>(b + k, All{})), All{});
  }
  for (; k < count; ++k) target[k] = function(a[k], b[k]);
}

template <class T>
void add_into(T* target, const T* terms, int64_t count) {
  combine(target, target, terms, count, [](auto a, auto b) { return a + b; });
}

template <class T>
void multiply_elements(T* target, const T* a, const T* b, int64_t count) {
  combine(target, a, b, count, [](auto a, auto b) { return a * b; });
}

}  // namespace
}  // namespace ovl::recurrence

#endif  // OVL_RECURRENCE_PROBLEM_H_
