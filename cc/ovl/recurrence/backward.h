// The gradient of a recurrent layer over whole sequences.
//
// It goes back a chunk of steps at a time, and turns the chunk's dzx and dzh into the gradients of
// the input and the weights while they are still in cache. So they are never kept for all steps.
#ifndef OVL_RECURRENCE_BACKWARD_H_
#define OVL_RECURRENCE_BACKWARD_H_

#include "ovl/recurrence/problem.h"

namespace ovl::recurrence {
namespace {

template <class T>
struct Gradients {
  T *kernel, *recurrent_kernel, *bias;
  T* const* states;
  T* const* parameters;
  const int64_t* parameter_sizes;
  T* x;  // null if it is not wanted
};

template <class T, class Graph, int MaxResults>
class Backward {
 public:
  // After the forward op's inputs come its `gates` and `history`, and its results' gradients.
  Backward(const Problem<T>& problem, const Graph& graph, Gradients<T> gradients, int threads)
      : p_(problem),
        graph_(graph),
        out_(gradients),
        schedule_(problem, threads),
        gates_(p_.data(p_.further[0])),
        history_(p_.data(p_.further[1])),
        d_output_(p_.data(p_.further[2])) {
    for (int k = 0; k < p_.parameters; ++k) parameter_elements_ += out_.parameter_sizes[k];
  }

  bool run(Launch& launch) {
    const Scratch<char> memory(launch, lay_out(Arena()));
    if (memory.data() == nullptr) return false;
    lay_out(Arena(memory.data()));
    p_.find_first_steps(first_steps_);
    for (int k = 0; k < p_.states; ++k) {
      copy(d_state(k, p_.steps), p_.data(p_.further[3 + k]), p_.batch * p_.units);
    }
    const int64_t threads = schedule_.teams * schedule_.members;
    launch.parallel_for(threads, [&](int64_t k) {
      if (out_.x) kernel_.pack_transposed(p_.kernel, kernel_.panels().part(k, threads));
      recurrent_.pack_transposed(p_.recurrent_kernel, recurrent_.panels().part(k, threads));
      clear(parameter_sums(k), parameter_elements_);
    });
    if (!run_teams(launch, schedule_.teams, schedule_.members, [&](Member& m) { work(m); })) {
      return false;
    }
    launch.parallel_for(schedule_.teams > 1 ? threads : 1, [&](int64_t k) { merge(k, threads); });
    return true;
  }

 private:
  // One team's memory. The first team sums straight into the op's outputs.
  struct Workspace {
    T *d_kernel, *d_recurrent, *d_bias;
    T *dzx, *dzh, *packed_dzx, *packed_dzh;  // [step of the chunk; row; width]
    T *x_transposed, *h_transposed;
    double *kernel_totals, *recurrent_totals, *bias_totals;  // if the sums are long
  };

  // Long float32 sums would drift, so every so many rows they move to float64 totals.
  static constexpr int64_t kShortRows = 8192, kRowsPerMove = 2048, kStepsPerMove = 256;
  bool has_long_sums() const {
    return sizeof(T) < sizeof(double) && schedule_.team_rows * p_.steps > kShortRows;
  }

  Size lay_out(Arena arena) {
    const Size state = Size(p_.batch) * p_.units;
    const int64_t depth = schedule_.chunk_steps * schedule_.team_rows, width = p_.width;
    const int64_t features = out_.x ? p_.features : 0;
    kernel_ = {arena.take<T>(Packed<T>::elements(width, features)), width, features};
    recurrent_ = {arena.take<T>(Packed<T>::elements(width, p_.units)), width, p_.units};
    first_steps_ = arena.take<int64_t>(p_.batch);
    d_states_ = arena.take<T>(state * p_.states * 2);
    held_ = arena.take<T>(state * p_.states * (p_.mask != nullptr));
    d_dropped_ = arena.take<T>(state * (p_.keep != nullptr));
    parameters_ = arena.take<T>(parameter_pitch() * schedule_.teams * schedule_.members);
    const Size wide = has_long_sums() ? 1 : 0;
    parameter_totals_ =
        arena.take<double>(wide * parameter_elements_ * schedule_.teams * schedule_.members);
    for (int team = 0; team < schedule_.teams; ++team) {
      Workspace& w = workspaces_[team];
      w.d_kernel = team ? arena.take<T>(p_.features * width) : out_.kernel;
      w.d_recurrent = team ? arena.take<T>(p_.units * width) : out_.recurrent_kernel;
      w.d_bias = team ? arena.take<T>(p_.biases * width) : out_.bias;
      w.dzx = arena.take<T>(Size(depth) * width);
      w.dzh = p_.is_summed ? w.dzx : arena.take<T>(Size(depth) * width);
      w.packed_dzx = arena.take<T>(Packed<T>::elements(depth, width));
      w.packed_dzh = p_.is_summed ? w.packed_dzx : arena.take<T>(Packed<T>::elements(depth, width));
      w.x_transposed = arena.take<T>(Size(depth) * p_.features);
      w.h_transposed = arena.take<T>(Size(depth) * p_.units);
      w.kernel_totals = arena.take<double>(wide * p_.features * width);
      w.recurrent_totals = arena.take<double>(wide * p_.units * width);
      w.bias_totals = arena.take<double>(wide * p_.biases * width);
    }
    return arena.bytes;
  }

  // Each share has its sums so far, followed by room for one step's terms.
  int64_t parameter_pitch() const { return 2 * parameter_elements_ + 64; }
  T* parameter_sums(int64_t share) const { return parameters_ + share * parameter_pitch(); }

  const T* state_before(int state, int64_t step) const {
    if (step == 0) return p_.data(p_.initial[state]);
    return history_ + (state * p_.steps + step - 1) * p_.batch * p_.units;
  }

  // The gradient of the state before this step.
  T* d_state(int state, int64_t step) const {
    if (step == 0) return out_.states[state];
    return d_states_ + (state * 2 + step % 2) * p_.batch * p_.units;
  }

  void work(Member& member) const {
    Cell cell(graph_, member.launch);
    const Workspace& w = workspaces_[member.team];
    const Range rows = Range{0, p_.batch}.part(member.team, schedule_.teams);
    const int shares = member.size;
    for (int64_t number = schedule_.chunks - 1; number >= 0; --number) {
      const Range chunk = Range{0, p_.steps}.part(number, schedule_.chunks);
      for (int64_t step = chunk.end - 1; step >= chunk.begin; --step) {
        const int64_t start = (step - chunk.begin) * rows.size();  // its first row in the chunk
        const auto retreat_share = [&](int share) {
          const Range own = rows.part(share, shares);
          const int64_t offset = (start + own.begin - rows.begin) * p_.width;
          T* const sums = parameter_sums(member.team * shares + share);
          return retreat(cell, own, step, w.dzx + offset, w.dzh + offset, sums);
        };
        if (!member.together(retreat_share)) return;
        member.together([&](int share) {
          pass_back(w.dzh + start * p_.width, rows, step, recurrent_.panels().part(share, shares));
          if (step == chunk.begin) transpose_inputs(w, rows, chunk, share, shares);
          return true;
        });
      }
      member.together([&](int share) {
        finish_chunk(w, rows, chunk, share, shares);
        if (has_long_sums()) move_sums(member.team, number, share, shares);
        return true;
      });
    }
  }

  template <class AnyCell>
  bool retreat(AnyCell& cell, Range rows, int64_t step, T* dzx, T* dzh, T* sums) const {
    if (rows.size() == 0) return true;
    const int64_t units = p_.units, width = p_.width, first = rows.begin * units;
    const auto held = [&](int k, int64_t row) { return held_ + (k * p_.batch + row) * units; };
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const int64_t offset = p_.output_offset(row, step);
      if (offset >= 0 && p_.outputs_state(row, step, first_steps_)) {
        add_into(d_state(0, step + 1) + row * units, d_output_ + offset, units);
      }
      // A masked row's gradient goes around the cell.
      for (int k = 0; k < p_.states && p_.is_masked(row, step); ++k) {
        copy(held(k, row), d_state(k, step + 1) + row * units, units);
        clear(d_state(k, step + 1) + row * units, units);
      }
    }

    const int64_t column_bytes = rows.size() * sizeof(T);
    const T* const zx = gates_ + (step * p_.batch + rows.begin) * width;
    Destination results[MaxResults] = {{dzx, column_bytes * width},
                                       {p_.is_summed ? nullptr : dzh, column_bytes * width}};
    cell.pass(zx, rows.size(), width);
    cell.pass(p_.is_summed ? zx : zx + p_.steps * p_.batch * width, rows.size(), width);
    for (int k = 0; k < p_.states; ++k) {
      cell.pass(state_before(k, step) + first, rows.size(), units);
      results[2 + k] = {d_state(k, step) + first, column_bytes * units};
    }
    p_.pass_the_rest(cell, rows, step);
    for (int k = 0; k < p_.states; ++k) cell.pass(d_state(k, step + 1) + first, rows.size(), units);
    for (int k = 0; k < p_.literals; ++k) cell.pass(p_.literal[k]);
    T* terms = sums + parameter_elements_;
    for (int k = 0; k < p_.parameters; terms += out_.parameter_sizes[k++]) {
      results[2 + p_.states + k] = {terms, out_.parameter_sizes[k] * int64_t{sizeof(T)}};
    }
    if (!cell.run(results)) return false;
    add_into(sums, sums + parameter_elements_, parameter_elements_);

    for (int64_t row = rows.begin; row < rows.end; ++row) {
      if (!p_.is_masked(row, step)) continue;
      for (int k = 0; k < p_.states; ++k) copy(d_state(k, step) + row * units, held(k, row), units);
      clear(dzx + (row - rows.begin) * width, width);
      clear(dzh + (row - rows.begin) * width, width);
    }
    return true;
  }

  // Adds what reaches h through zh.
  void pass_back(const T* dzh, Range rows, int64_t step, Range panels) const {
    const int64_t units = p_.units;
    T* const d_h = d_state(0, step);
    multiply<T>({dzh, p_.width}, {0, rows.size()}, recurrent_, panels,
                {(p_.keep ? d_dropped_ : d_h) + rows.begin * units, units}, {!p_.keep, nullptr});
    const Range columns = recurrent_.columns_of(panels);
    for (int64_t row = rows.begin; p_.keep && row < rows.end; ++row) {
      const int64_t at = row * units + columns.begin;
      multiply_elements(d_dropped_ + at, d_dropped_ + at, p_.keep + at, columns.size());
      add_into(d_h + at, d_dropped_ + at, columns.size());
    }
  }

  void transpose_inputs(const Workspace& w, Range rows, Range chunk, int share, int shares) const {
    const int64_t depth = chunk.size() * rows.size(), units = p_.units;
    const Matrix<const T> x = p_.by_time(p_.x, rows, chunk.begin);
    const Range own = Range{0, depth}.part(share, shares);
    transpose(w.x_transposed, depth, own, p_.features, [&](int64_t r) { return x.row(r); });
    transpose(w.h_transposed, depth, own, units, [&](int64_t r) {
      return state_before(0, chunk.begin + r / rows.size()) + (rows.begin + r % rows.size()) * units;
    });
    for (int64_t r = own.begin; p_.keep && r < own.end; ++r) {
      const T* const keep = p_.keep + (rows.begin + r % rows.size()) * units;
      for (int64_t j = 0; j < units; ++j) w.h_transposed[j * depth + r] *= keep[j];
    }
  }

  void finish_chunk(const Workspace& w, Range rows, Range chunk, int share, int shares) const {
    const int64_t depth = chunk.size() * rows.size(), width = p_.width;
    const Packed<T> dzx = {w.packed_dzx, depth, width}, dzh = {w.packed_dzh, depth, width};
    const Range panels = dzx.panels().part(share, shares), columns = dzx.columns_of(panels);
    const Addend<T> so_far = {chunk.end < p_.steps, nullptr};
    for (int k = 0; k < p_.biases && !so_far.is_result; ++k) {
      clear(w.d_bias + k * width + columns.begin, columns.size());
    }
    if (out_.x) {
      multiply<T>({w.dzx, width}, Range{0, depth}.part(share, shares), kernel_, kernel_.panels(),
                  p_.by_time(out_.x, rows, chunk.begin), {false, nullptr});
    }
    dzx.pack({w.dzx, width}, panels, p_.biases > 0 ? w.d_bias : nullptr);
    multiply<T>({w.x_transposed, depth}, {0, p_.features}, dzx, panels, {w.d_kernel, width}, so_far);
    if (!p_.is_summed) dzh.pack({w.dzh, width}, panels, p_.biases > 1 ? w.d_bias + width : nullptr);
    multiply<T>({w.h_transposed, depth}, {0, p_.units}, dzh, panels, {w.d_recurrent, width}, so_far);
  }

  // For the columns that this share has just summed. After chunk 0, the totals move back.
  void move_sums(int team, int64_t chunk, int share, int shares) const {
    const int64_t steps = minimum(divide_up(kRowsPerMove, schedule_.team_rows), kStepsPerMove);
    const int64_t period = divide_up(steps, schedule_.chunk_steps);
    if (chunk % period != 0) return;
    const bool is_first = chunk + period >= schedule_.chunks;
    const auto move = [&](T* sums, double* totals, int64_t rows, Range columns) {
      for (int64_t start = 0; start < rows * p_.width; start += p_.width) {
        for (int64_t k = start + columns.begin; k < start + columns.end; ++k) {
          totals[k] = is_first ? sums[k] : totals[k] + sums[k];
          sums[k] = chunk == 0 ? T(totals[k]) : 0;
        }
      }
    };
    const Workspace& w = workspaces_[team];
    const Packed<T> panels = {nullptr, 0, p_.width};
    const Range columns = panels.columns_of(panels.panels().part(share, shares));
    move(w.d_kernel, w.kernel_totals, p_.features, columns);
    move(w.d_recurrent, w.recurrent_totals, p_.units, columns);
    move(w.d_bias, w.bias_totals, p_.biases, columns);
    const int64_t own = team * shares + share, count = parameter_elements_;
    move(parameter_sums(own), parameter_totals_ + own * count, 1, {0, count});
  }

  // Sums the teams' gradients in a fixed order, so that results repeat.
  void merge(int64_t part, int64_t parts) const {
    const auto add_part = [&](T* total, const T* terms, int64_t rows) {
      const Range own = Range{0, rows * p_.width}.part(part, parts);
      add_into(total + own.begin, terms + own.begin, own.size());
    };
    for (int team = 1; team < schedule_.teams; ++team) {
      add_part(out_.kernel, workspaces_[team].d_kernel, p_.features);
      add_part(out_.recurrent_kernel, workspaces_[team].d_recurrent, p_.units);
      add_part(out_.bias, workspaces_[team].d_bias, p_.biases);
    }
    if (part != 0) return;
    T* sums = parameter_sums(0);
    for (int64_t k = 1; k < parts; ++k) add_into(sums, parameter_sums(k), parameter_elements_);
    for (int k = 0; k < p_.parameters; sums += out_.parameter_sizes[k++]) {
      copy(out_.parameters[k], sums, out_.parameter_sizes[k]);
    }
  }

  const Problem<T>& p_;
  const Graph& graph_;
  const Gradients<T> out_;
  const Schedule schedule_;
  const T *const gates_, *const history_, *const d_output_;
  int64_t parameter_elements_ = 0;
  Packed<T> kernel_, recurrent_;  // both transposed
  int64_t* first_steps_;
  T *d_states_, *held_, *d_dropped_, *parameters_;
  double* parameter_totals_;
  Workspace workspaces_[kMaxThreads];
};

template <class T, int Tensors, int MaxRank>
bool backward(Launch& launch, const Layout& layout, const CellGraph<Tensors, MaxRank>& graph,
              const OvlTensor* inputs, Gradients<T> gradients) {
  const Problem<T> p(layout, inputs);
  if (!p.wants_extra) gradients.x = nullptr;
  if (p.batch > 0 && p.steps > 0) {
    using Op = Backward<T, CellGraph<Tensors, MaxRank>, Tensors>;
    return Op(p, graph, gradients, launch.host.threads).run(launch);
  }
  clear(gradients.kernel, p.features * p.width);
  clear(gradients.recurrent_kernel, p.units * p.width);
  clear(gradients.bias, p.biases * p.width);
  for (int k = 0; k < p.parameters; ++k) clear(gradients.parameters[k], gradients.parameter_sizes[k]);
  for (int k = 0; k < p.states; ++k) {
    copy(gradients.states[k], p.data(p.further[3 + k]), p.batch * p.units);
  }
  return true;
}

}  // namespace
}  // namespace ovl::recurrence

#endif  // OVL_RECURRENCE_BACKWARD_H_
