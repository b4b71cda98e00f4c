#include "thread_pool.h"

#include <pthread.h>

#include <ctime>

namespace edgespec {
namespace {

using namespace std::chrono_literals;

// Long enough to bridge the drafting between two steps, short enough to cost no power when idle.
constexpr auto kWakefulness = 1ms;
// A task that takes longer has probably lost its core. The caller's core then falls idle, and the
// scheduler can move the task there.
constexpr auto kPatience = 100us;
// A helper offers its core this often between phases, so that it is seldom taken during a task.
constexpr auto kTurn = 500us;

bool has_task(uint64_t range) { return static_cast<uint32_t>(range) < range >> 32; }

double seconds_of(pthread_t thread) {
  clockid_t clock;
  timespec time{};
  if (pthread_getcpuclockid(thread, &clock) == 0) clock_gettime(clock, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads) {
  use_threads(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

double ThreadPool::cpu_seconds() {
  double total = seconds_of(pthread_self());
  for (std::thread& helper : helpers_) total += seconds_of(helper.native_handle());
  return total;
}

void ThreadPool::run(int tasks, const void* task, Call call) {
  const uint64_t threads = in_use_.get();
  if (tasks <= 1 || threads == 1) {
    for (int index = 0; index < tasks; ++index) call(task, index, 0);
    return;
  }
  task_ = task;
  call_ = call;
  unfinished_.set(tasks);
  const auto start_of = [&](uint64_t share) { return (tasks * share + threads - 1) / threads; };
  for (uint64_t share = 0; share < threads; ++share) {
    shares_[share].range.store(start_of(share + 1) << 32 | start_of(share),
                               std::memory_order_release);
  }
  phase_.set(phase_.get() + 1);
  work(0);
  unfinished_.await([](uint32_t count) { return count == 0; }, kPatience);
}

void ThreadPool::work(int thread) {
  int done = 0;
  for (int i = 0; i < threads(); ++i) {
    std::atomic<uint64_t>& range = shares_[(thread + i) % threads()].range;
    while (has_task(range.load(std::memory_order_relaxed))) {
      const uint64_t claim = range.fetch_add(1, std::memory_order_acquire);
      if (!has_task(claim)) break;
      call_(task_, static_cast<int>(claim), thread);
      ++done;
    }
  }
  if (done) unfinished_.count_down(done);
}

void ThreadPool::serve(int thread) {
  auto turn_ends = Futex::Clock::now();
  for (;;) {
    const uint32_t seen = phase_.get();
    in_use_.await([&](int count) { return count > thread || count == 0; }, {});
    if (in_use_.get() == 0) return;
    work(thread);
    if (Futex::Clock::now() > turn_ends) {
      std::this_thread::yield();
      turn_ends = Futex::Clock::now() + kTurn;
    }
    phase_.await([&](uint32_t phase) { return phase != seen; }, kWakefulness);
  }
}

void ThreadPool::stop() {
  use_threads(0);
  phase_.set(phase_.get() + 1);
  for (std::thread& helper : helpers_) helper.join();
}

}  // namespace edgespec
