#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace edgespec {

// Runs one function on all threads at once. Inside it, threads meet at spinning barriers, because
// a step has hundreds of phases of microseconds each. Between steps they soon go to sleep.
class ThreadPool {
 public:
  // One thread's view of the running job. All threads must go through the same phases.
  class Worker {
   public:
    int threads() const { return pool_.threads(); }
    int index() const { return index_; }

    // One phase: runs task(0) ... task(tasks - 1) across the threads, then waits for all of them.
    // Each thread takes a contiguous share, which keeps its reads sequential, then helps the
    // others.
    template <class Task>
    void parallel(int tasks, Task&& task) {
      pool_.cursors_[index_].taken[phase_ ^ 1].store(0, std::memory_order_relaxed);
      for (int i = 0; i < threads(); ++i) {
        const int owner = (index_ + i) % threads();
        const int start = share_start(owner, tasks), size = share_start(owner + 1, tasks) - start;
        std::atomic<int>& taken = pool_.cursors_[owner].taken[phase_];
        while (size > 0 && taken.load(std::memory_order_relaxed) < size) {
          const int next = taken.fetch_add(1, std::memory_order_relaxed);
          if (next < size) task(start + next);
        }
      }
      phase_ ^= 1;
      pool_.barrier();
    }

   private:
    friend class ThreadPool;
    Worker(ThreadPool& pool, int index) : pool_(pool), index_(index) {}

    int share_start(int thread, int tasks) const {
      return static_cast<int>((static_cast<int64_t>(tasks) * thread + threads() - 1) / threads());
    }

    ThreadPool& pool_;
    int index_;
    int phase_ = 0;
  };

  explicit ThreadPool(int threads);
  ~ThreadPool() { stop(); }

  int threads() const { return threads_; }

  // The caller takes part as worker 0. `job` must not throw.
  void run(const std::function<void(Worker&)>& job);

 private:
  // Two cursors, so that a thread can reset the next phase's while others read this phase's.
  struct alignas(128) Cursor {
    std::atomic<int> taken[2]{};
  };

  void serve(int index);
  void work(int index);
  void barrier();
  void announce(const std::function<void(Worker&)>* job);
  void stop();

  int threads_;
  std::vector<Cursor> cursors_;
  std::vector<std::thread> helpers_;
  const std::function<void(Worker&)>* job_ = nullptr;
  std::mutex mutex_;
  std::condition_variable wake_;
  alignas(128) std::atomic<unsigned> jobs_started_{0};
  alignas(128) std::atomic<int> arrived_{0};
  std::atomic<unsigned> barriers_passed_{0};
};

}  // namespace edgespec
