#pragma once

#include <cstdint>
#include <cstring>

#include "../cpu/pages.h"
#include "edgespec.h"

namespace edgespec {

// What the target predicted after each context, as a running mean, in fixed memory.
class PredictionTable {
 public:
  struct alignas(64) Entry {
    uint32_t tag;
    uint16_t request;  // that last wrote it
    uint8_t count;     // 0 for a free entry
    int32_t ids[ES_TOP_K];
    uint16_t shares[ES_TOP_K];  // falling, in 65535ths
  };

  // The first few rows would touch every huge page, while a request waits.
  PredictionTable() : memory_(kBytes) {
    memory_.prefer_huge_pages();
    std::memset(memory_.as<void>(), 0, kBytes);
  }

  const Entry* find(uint64_t key) const;
  void prefetch(uint64_t key) const;
  void record(uint64_t key, uint16_t request, const int32_t* ids, const float* shares);

 private:
  static constexpr size_t kSets = 1 << 16, kWays = 4, kBytes = kSets * kWays * sizeof(Entry);

  Entry* set_of(uint64_t key) const { return memory_.as<Entry>() + key % kSets * kWays; }

  Pages memory_;
};

}  // namespace edgespec
