// A recurrent layer over whole sequences.
#ifndef OVL_RECURRENCE_FORWARD_H_
#define OVL_RECURRENCE_FORWARD_H_

#include "ovl/recurrence/problem.h"

namespace ovl::recurrence {
namespace {

template <class T>
struct ForwardOutputs {
  T* output;
  T* const* states;
  // Kept for the backward op; both are null if there will be none.
  T* gates;    // [zx and zh, or their sum; step; row; width]
  T* history;  // [state; the step that made it; row; units]
};

template <class T, class Graph, int MaxResults>
class Forward {
 public:
  Forward(const Problem<T>& problem, const Graph& graph, ForwardOutputs<T> outputs, int threads)
      : p_(problem), graph_(graph), out_(outputs), schedule_(problem, threads) {}

  bool run(Launch& launch) {
    const Scratch<char> memory(launch, lay_out(Arena()));
    if (memory.data() == nullptr) return false;
    lay_out(Arena(memory.data()));
    p_.find_first_steps(first_steps_);
    for (int k = 0; k < p_.states && out_.history; ++k) {  // the last step's go to `states`
      clear(out_.history + ((k + 1) * p_.steps - 1) * p_.batch * p_.units, p_.batch * p_.units);
    }
    if (p_.keep) multiply_elements(dropped_, state_before(0, 0), p_.keep, p_.batch * p_.units);
    const int64_t threads = schedule_.teams * schedule_.members;
    if (packs()) {
      launch.parallel_for(threads, [&](int64_t k) {
        kernel_.pack({p_.kernel, p_.width}, kernel_.panels().part(k, threads));
        recurrent_.pack({p_.recurrent_kernel, p_.width}, recurrent_.panels().part(k, threads));
      });
    }
    return run_teams(launch, schedule_.teams, schedule_.members, [&](Member& m) { work(m); });
  }

 private:
  // Nothing is kept between calls, so the weights can never be stale.
  bool packs() const { return p_.steps > 1 && p_.batch * p_.steps > kFewRows; }

  int64_t block_elements() const {
    return !packs() && p_.batch > kFewRows ? kBlockDepth * kBlockColumns : 0;
  }

  Size lay_out(Arena arena) {
    const Size batch = p_.batch, running = out_.gates == nullptr;
    const auto room = [&](int64_t depth) -> Packed<T> {
      return {arena.take<T>(packs() * Packed<T>::elements(depth, p_.width)), depth, p_.width};
    };
    kernel_ = room(p_.features);
    recurrent_ = room(p_.units);
    blocks_ = arena.take<T>(schedule_.teams * schedule_.members * block_elements());
    first_steps_ = arena.take<int64_t>(batch);
    dropped_ = arena.take<T>(batch * p_.units * (p_.keep != nullptr));
    zx_ = arena.take<T>(running * batch * p_.width * schedule_.chunk_steps);
    zh_ = arena.take<T>(running * batch * p_.width * !p_.is_summed);
    states_ = arena.take<T>(running * batch * p_.units * p_.states * 2);
    return arena.bytes;
  }

  T* zx(int64_t step, Range chunk) const {
    const int64_t stride = p_.batch * p_.width;
    return out_.gates ? out_.gates + step * stride : zx_ + (step - chunk.begin) * stride;
  }

  T* zh(int64_t step, Range chunk) const {
    if (p_.is_summed) return zx(step, chunk);
    return out_.gates ? zx(p_.steps + step, chunk) : zh_;
  }

  T* state_after(int state, int64_t step) const {
    const int64_t stride = p_.batch * p_.units;
    if (step == p_.steps - 1) return out_.states[state];
    if (out_.history) return out_.history + (state * p_.steps + step) * stride;
    return states_ + (state * 2 + step % 2) * stride;
  }

  const T* state_before(int state, int64_t step) const {
    return step == 0 ? p_.data(p_.initial[state]) : state_after(state, step - 1);
  }

  void work(Member& member) const {
    Cell cell(graph_, member.launch);
    const Range rows = Range{0, p_.batch}.part(member.team, schedule_.teams);
    for (int64_t number = 0; number < schedule_.chunks; ++number) {
      const Range chunk = Range{0, p_.steps}.part(number, schedule_.chunks);
      for (int64_t step = chunk.begin; step < chunk.end; ++step) {
        member.together([&](int share) {
          T* const block = blocks_ + (member.team * member.size + share) * block_elements();
          multiply_weights(rows, step, chunk, recurrent_.panels().part(share, member.size), block);
          return true;
        });
        const auto advance_share = [&](int share) {
          return advance(cell, rows.part(share, member.size), step, chunk);
        };
        if (!member.together(advance_share)) return;
      }
    }
  }

  void multiply_weights(Range rows, int64_t step, Range chunk, Range panels, T* block) const {
    const auto product = [&](Matrix<const T> left, Range own, const T* weights, Packed<T> packed,
                             Matrix<T> result, Addend<T> addend) {
      if (packs()) return multiply<T>(left, own, packed, panels, result, addend);
      multiply_unpacked<T>(left, own, {weights, p_.width}, packed.depth, packed.columns_of(panels),
                           result, addend, block);
    };
    if (step == chunk.begin) {
      T* const first = zx(step, chunk) + rows.begin * p_.width;
      product(p_.by_time(p_.x, rows, step), {0, rows.size() * chunk.size()}, p_.kernel, kernel_,
              {first, p_.width, rows.size(), p_.batch * p_.width}, {false, p_.bias(0)});
    }
    product({p_.keep ? dropped_ : state_before(0, step), p_.units}, rows, p_.recurrent_kernel,
            recurrent_, {zh(step, chunk), p_.width}, {p_.is_summed, p_.bias(1)});
  }

  template <class AnyCell>
  bool advance(AnyCell& cell, Range rows, int64_t step, Range chunk) const {
    if (rows.size() == 0) return true;
    const int64_t units = p_.units, first = rows.begin * units;
    Destination results[MaxResults];
    cell.pass(zx(step, chunk) + rows.begin * p_.width, rows.size(), p_.width);
    cell.pass(zh(step, chunk) + rows.begin * p_.width, rows.size(), p_.width);
    for (int k = 0; k < p_.states; ++k) {
      cell.pass(state_before(k, step) + first, rows.size(), units);
      results[k] = {state_after(k, step) + first, rows.size() * units * int64_t{sizeof(T)}};
    }
    p_.pass_the_rest(cell, rows, step);
    for (int k = 0; k < p_.literals; ++k) cell.pass(p_.literal[k]);
    if (!cell.run(results)) return false;

    const T* const h = state_after(0, step);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      for (int k = 0; k < p_.states && p_.is_masked(row, step); ++k) {
        copy(state_after(k, step) + row * units, state_before(k, step) + row * units, units);
      }
      const int64_t offset = p_.output_offset(row, step);
      if (offset >= 0 && p_.outputs_state(row, step, first_steps_)) {
        copy(out_.output + offset, h + row * units, units);
      } else if (offset >= 0) {
        clear(out_.output + offset, units);
      }
    }
    if (p_.keep) multiply_elements(dropped_ + first, h + first, p_.keep + first, rows.size() * units);
    return true;
  }

  const Problem<T>& p_;
  const Graph& graph_;
  const ForwardOutputs<T> out_;
  const Schedule schedule_;
  Packed<T> kernel_, recurrent_;
  int64_t* first_steps_;
  T *blocks_, *dropped_, *zx_, *zh_, *states_;
};

template <class T, int Tensors, int MaxRank>
bool forward(Launch& launch, const Layout& layout, const CellGraph<Tensors, MaxRank>& graph,
             const OvlTensor* inputs, ForwardOutputs<T> outputs) {
  const Problem<T> p(layout, inputs);
  if (!p.wants_extra) outputs.gates = outputs.history = nullptr;
  if (p.batch > 0 && p.steps > 0) {
    using Op = Forward<T, CellGraph<Tensors, MaxRank>, Tensors>;
    return Op(p, graph, outputs, launch.host.threads).run(launch);
  }
  if (!p.returns_sequences) clear(outputs.output, p.batch * p.units);
  for (int k = 0; k < p.states; ++k) copy(outputs.states[k], p.data(p.initial[k]), p.batch * p.units);
  return true;
}

}  // namespace
}  // namespace ovl::recurrence

#endif  // OVL_RECURRENCE_FORWARD_H_
