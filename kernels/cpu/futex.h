#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <thread>

namespace edgespec {

// A number that threads wait for, first spinning and then asleep. It has no lock, whose holder
// could lose its core. Its lowest bit says that someone sleeps.
class Futex {
 public:
  using Clock = std::chrono::steady_clock;

  uint32_t get() const { return word_.load(std::memory_order_acquire) >> 1; }

  void set(uint32_t value) {
    if (word_.exchange(value << 1, std::memory_order_acq_rel) & 1) wake();
  }

  // Wakes the sleepers only at zero.
  void count_down(uint32_t amount) {
    if (word_.fetch_sub(amount << 1, std::memory_order_acq_rel) == (amount << 1 | 1)) wake();
  }

  template <class Condition>
  void await(Condition holds, Clock::duration spinning) {
    for (int spins = 0; spins < kSpinsBeforeYield; ++spins, relax()) {
      if (holds(get())) return;
    }
    // The thread that is awaited may be queued for this very core.
    for (const auto bedtime = Clock::now() + spinning; Clock::now() < bedtime;) {
      if (holds(get())) return;
      std::this_thread::yield();
    }
    for (uint32_t word; !holds((word = word_.load(std::memory_order_acquire)) >> 1);) {
      if (word_.compare_exchange_strong(word, word | 1)) {
        syscall(SYS_futex, &word_, FUTEX_WAIT_PRIVATE, word | 1, nullptr, nullptr, 0);
      }
    }
  }

 private:
  static constexpr int kSpinsBeforeYield = 512;

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` is a no-op on most Arm cores
#endif
  }

  void wake() { syscall(SYS_futex, &word_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0); }

  std::atomic<uint32_t> word_{0};
};

}  // namespace edgespec
