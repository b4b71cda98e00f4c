#include "thread_pool.h"

#include <chrono>

namespace edgespec {
namespace {

// Long enough to bridge the drafting between two steps, short enough to cost no power when idle.
constexpr auto kWakefulness = std::chrono::milliseconds(1);

// After this, a waiting thread offers its core, in case the one it waits for has none.
constexpr int kSpinsBeforeYield = 512;

void relax(int spins) {
  if (spins >= kSpinsBeforeYield) {
    std::this_thread::yield();
    return;
  }
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` is a no-op on most Arm cores
#endif
}

}  // namespace

ThreadPool::ThreadPool(int threads) : threads_(threads), cursors_(threads) {
  try {
    for (int index = 1; index < threads; ++index) {
      helpers_.emplace_back([this, index] { serve(index); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

void ThreadPool::run(const std::function<void(Worker&)>& job) {
  for (Cursor& cursor : cursors_) cursor.taken[0].store(0, std::memory_order_relaxed);
  announce(&job);
  work(0);
}

void ThreadPool::serve(int index) {
  for (unsigned served = 0;; ++served) {
    const auto announced = [&] { return jobs_started_.load(std::memory_order_acquire) != served; };
    const auto bedtime = std::chrono::steady_clock::now() + kWakefulness;
    for (int spins = 0; !announced() && std::chrono::steady_clock::now() < bedtime; ++spins) {
      relax(spins);
    }
    if (!announced()) {
      std::unique_lock<std::mutex> lock(mutex_);
      wake_.wait(lock, announced);
    }
    if (job_ == nullptr) return;
    work(index);
  }
}

void ThreadPool::work(int index) {
  Worker worker(*this, index);
  (*job_)(worker);
  barrier();
}

void ThreadPool::barrier() {
  if (threads_ == 1) return;
  const unsigned passed = barriers_passed_.load(std::memory_order_relaxed);
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) == threads_ - 1) {
    arrived_.store(0, std::memory_order_relaxed);
    barriers_passed_.store(passed + 1, std::memory_order_release);
    return;
  }
  for (int spins = 0; barriers_passed_.load(std::memory_order_acquire) == passed;) {
    relax(spins);
    if (spins < kSpinsBeforeYield) ++spins;
  }
}

void ThreadPool::announce(const std::function<void(Worker&)>* job) {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    job_ = job;
    jobs_started_.fetch_add(1, std::memory_order_release);
  }
  wake_.notify_all();
}

void ThreadPool::stop() {
  announce(nullptr);
  for (std::thread& helper : helpers_) helper.join();
}

}  // namespace edgespec
