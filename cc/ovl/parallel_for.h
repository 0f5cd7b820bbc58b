// OvlHost::parallel_for on top of any thread pool.
#ifndef OVL_PARALLEL_FOR_H_
#define OVL_PARALLEL_FOR_H_

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>

namespace ovl {

using TaskBody = void (*)(void* closure, int64_t task);

// Polls `ready` for about as long as sleeping and being woken would take.
template <typename Predicate>
bool SpinUntil(Predicate ready) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(100);
  while (!ready()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::yield();
  }
  return true;
}

// condition_variable::wait needs a newer libstdc++ than some Python distributions load.
template <typename Predicate>
void WaitUntil(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
               Predicate ready) {
  while (!ready()) signal.wait_for(lock, std::chrono::hours(1));
}

// Tasks that threads claim in order. A thread that comes late finds none and touches no closure.
class TaskBatch {
 public:
  TaskBatch(int64_t tasks, TaskBody body, void* closure)
      : tasks_(tasks), body_(body), closure_(closure) {}

  void RunUnclaimed() {
    int64_t ran = 0;
    for (int64_t task; (task = next_.fetch_add(1, std::memory_order_relaxed)) < tasks_; ++ran) {
      body_(closure_, task);
    }
    if (ran > 0 && finished_.fetch_add(ran, std::memory_order_acq_rel) + ran == tasks_) {
      std::lock_guard<std::mutex> lock(mutex_);
      all_finished_.notify_one();
    }
  }

  void Wait() {
    const auto done = [this] { return finished_.load(std::memory_order_acquire) == tasks_; };
    if (SpinUntil(done)) return;
    std::unique_lock<std::mutex> lock(mutex_);
    WaitUntil(all_finished_, lock, done);
  }

 private:
  const int64_t tasks_;
  const TaskBody body_;
  void* const closure_;
  std::atomic<int64_t> next_{0};
  std::atomic<int64_t> finished_{0};
  std::mutex mutex_;
  std::condition_variable all_finished_;
};

// `schedule(work)` hands a callable to a pool thread. The caller works too and waits only for
// tasks that have begun, so a busy pool costs speed but cannot deadlock.
template <typename Schedule>
void ParallelFor(int threads, int64_t tasks, TaskBody body, void* closure, Schedule schedule) {
  const int64_t helpers = std::min<int64_t>(threads, tasks) - 1;
  if (helpers <= 0) {
    for (int64_t task = 0; task < tasks; ++task) body(closure, task);
    return;
  }
  const auto batch = std::make_shared<TaskBatch>(tasks, body, closure);
  for (int64_t helper = 0; helper < helpers; ++helper) {
    schedule([batch] { batch->RunUnclaimed(); });
  }
  batch->RunUnclaimed();
  batch->Wait();
}

}  // namespace ovl

#endif  // OVL_PARALLEL_FOR_H_
