// The threads that run kernels outside TensorFlow.
#ifndef HOSTS_NUMPY_THREAD_POOL_H_
#define HOSTS_NUMPY_THREAD_POOL_H_

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>

#include "ovl/parallel_for.h"

namespace ovl::runner {

// The process's one pool. It is never destroyed, so exit neither waits for its threads nor pulls
// memory from under them.
class ThreadPool {
 public:
  // The first call must not race with a fork.
  static ThreadPool& Get() {
    static ThreadPool* pool = [] {
      // A forked child has none of the threads, and the lock may have been held.
      pthread_atfork(nullptr, nullptr, [] { pool = new ThreadPool; });
      return new ThreadPool;
    }();
    return *pool;
  }

  // Offers `work` to the pool, grown to `workers` threads. It is dropped if none can be started.
  void Offer(int workers, std::function<void()> work) {
    {
      std::lock_guard<std::mutex> lock(mutex_);
      while (workers_ < workers && StartWorker()) ++workers_;
      if (workers_ == 0) return;
      queue_.push_back(std::move(work));
      has_work_.store(true, std::memory_order_relaxed);
    }
    work_arrived_.notify_one();
  }

 private:
  bool StartWorker() {
    try {
      std::thread([this] {
        for (;;) Take()();
      }).detach();
      return true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  std::function<void()> Take() {
    const auto has_work = [this] { return has_work_.load(std::memory_order_relaxed); };
    SpinUntil(has_work);
    std::unique_lock<std::mutex> lock(mutex_);
    WaitUntil(work_arrived_, lock, has_work);
    std::function<void()> work = std::move(queue_.front());
    queue_.pop_front();
    has_work_.store(!queue_.empty(), std::memory_order_relaxed);
    return work;
  }

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::deque<std::function<void()>> queue_;
  std::atomic<bool> has_work_{false};  // mirrors `queue_` for threads that spin without the lock
  int workers_ = 0;
};

}  // namespace ovl::runner

#endif  // HOSTS_NUMPY_THREAD_POOL_H_
