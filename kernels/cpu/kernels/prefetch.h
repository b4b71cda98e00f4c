#pragma once

#include "../simd/lanes.h"

namespace edgespec {
namespace {

constexpr int kCacheLine = 64;

// Bytes in flight: about the memory's latency times one core's bandwidth.
constexpr int kPrefetchDistance = 2048;

// Spreads the prefetches for `bytes` evenly over `steps` pieces of arithmetic. A prefetch cannot
// fault, so it may run past the end of the data.
class Prefetcher {
 public:
  ES_INLINE Prefetcher(const void* start, size_t bytes, size_t steps)
      : next_(reinterpret_cast<uintptr_t>(start)),
        goal_(next_),
        stride_((bytes + steps - 1) / steps) {}

  ES_INLINE void step() {
    for (goal_ += stride_; next_ < goal_; next_ += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_));
    }
  }

 private:
  uintptr_t next_, goal_, stride_;
};

// Reads memory as fast as this core can, to measure the bandwidth.
int32_t stream(const uint8_t* data, size_t bytes, int streams) {
  const size_t length = bytes / streams / kCacheLine * kCacheLine;
  IntReg folded{};
  for (size_t offset = 0; offset < length; offset += kCacheLine) {
    for (int i = 0; i < streams; ++i) {
      const uint8_t* line = data + i * length + offset;
      __builtin_prefetch(line + kPrefetchDistance);
      ES_EACH_PART(p) folded ^= read<IntReg>(line + p * ES_VECTOR_BYTES);
    }
  }
  int32_t result = 0;
  for (int i = 0; i < kRegLanes; ++i) result ^= folded[i];
  return result;
}

}  // namespace
}  // namespace edgespec
