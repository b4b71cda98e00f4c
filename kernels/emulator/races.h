// Finds accesses to shared memory that no barrier orders, whichever thread happened to run first.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace edgespec::emulator {

class RaceDetector {
 public:
  void begin_block(size_t shared_bytes) {
    if (words_.size() < shared_bytes / 4 + 1) words_.resize(shared_bytes / 4 + 1);
    block_barrier();
  }

  void block_barrier() { block_since_ = ++now_; }
  void warp_barrier(int warp) { warp_since_[warp] = ++now_; }

  // All three return false for a race.
  bool read(int thread, size_t offset, size_t size) {
    for (size_t i = offset / 4; i < (offset + size + 3) / 4; ++i) {
      Word& word = words_[i];
      if (!comes_before(word.write, thread) || !comes_before(word.atomic, thread)) return false;
      join(word.read, thread);
    }
    return true;
  }

  bool update_atomically(int thread, size_t offset) {
    Word& word = words_[offset / 4];
    join(word.atomic, thread);
    return comes_before(word.write, thread) && comes_before(word.read, thread);
  }

  bool write(int thread, size_t offset, size_t size) {
    for (size_t i = offset / 4; i < (offset + size + 3) / 4; ++i) {
      // Threads may write different bytes of one word.
      if (size >= 4 && !comes_before(words_[i].write, thread)) return false;
      if (!comes_before(words_[i].read, thread)) return false;
      if (!comes_before(words_[i].atomic, thread)) return false;
      words_[i].write = {now_, int16_t(thread / 32), int16_t(thread)};
    }
    return true;
  }

 private:
  static constexpr int16_t kSeveral = -1;

  struct Access {
    uint32_t time = 0;
    int16_t warp = 0, thread = 0;
  };
  struct Word {
    Access read, write, atomic;
  };

  bool comes_before(const Access& earlier, int thread) const {
    return earlier.time < block_since_ || earlier.thread == thread ||
           (earlier.warp == thread / 32 && earlier.time < warp_since_[earlier.warp]);
  }

  // Threads that nothing orders are remembered as "lanes of this warp" or as "several warps".
  void join(Access& others, int thread) const {
    if (comes_before(others, thread)) {
      others = {now_, int16_t(thread / 32), int16_t(thread)};
    } else {
      others = {now_, others.warp == thread / 32 ? others.warp : kSeveral, kSeveral};
    }
  }

  std::vector<Word> words_;
  uint32_t now_ = 0, block_since_ = 0, warp_since_[32] = {};
};

}  // namespace edgespec::emulator
