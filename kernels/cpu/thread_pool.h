#pragma once

#include <thread>
#include <type_traits>
#include <vector>

#include "futex.h"

namespace edgespec {

// Helps one calling thread through a step's hundreds of phases, of microseconds each. A phase ends
// when its tasks are done, whoever did them, so a helper that has no core is not waited for.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool() { stop(); }

  // With the caller, which is thread 0.
  int threads() const { return static_cast<int>(shares_.size()); }
  // The others sleep.
  void use_threads(uint32_t count) {
    if (count != in_use_.get()) in_use_.set(count);
  }

  // Not the process's, whose other threads may be the very ones that take the cores.
  double cpu_seconds();

  // One phase: task(0) ... task(tasks - 1), or task(index, thread). A task must not throw.
  template <class Task>
  void parallel(int tasks, const Task& task) {
    run(tasks, &task, [](const void* erased, int index, [[maybe_unused]] int thread) {
      const Task& own = *static_cast<const Task*>(erased);
      if constexpr (std::is_invocable_v<Task, int, int>) {
        own(index, thread);
      } else {
        own(index);
      }
    });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  // A thread takes a contiguous share, which keeps its reads sequential, then helps the others.
  // The end is in the upper half and the next task in the lower. So a claim is sound even if the
  // phase has changed since the thread last looked.
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};
  };

  void run(int tasks, const void* task, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  Futex in_use_;  // 0 ends the helpers
  alignas(128) Futex phase_;
  // A helper may read these only while it holds a task.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  alignas(128) Futex unfinished_;
};

}  // namespace edgespec
