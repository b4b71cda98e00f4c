#pragma once

#include "../simd/lanes.h"

namespace edgespec {
namespace {

constexpr int kCacheLine = 64;

// A prefetch cannot fault, so it may pass the end of the data.
template <int Bytes>
ES_INLINE void prefetch(const void* data, size_t ahead) {
  ES_UNROLL for (int offset = 0; offset < Bytes; offset += kCacheLine) {
    __builtin_prefetch(
        reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(data) + ahead + offset));
  }
}

// Reads memory as fast as this core can, to measure the bandwidth.
int32_t stream(const uint8_t* data, size_t bytes, int streams) {
  const size_t length = bytes / streams / kCacheLine * kCacheLine;
  const size_t ahead = kStripes * kPrefetchDistance / streams;
  IntReg folded{};
  for (size_t offset = 0; offset < length; offset += kCacheLine) {
    for (int i = 0; i < streams; ++i) {
      const uint8_t* line = data + i * length + offset;
      prefetch<kCacheLine>(line, ahead);
      ES_EACH_PART(p) folded ^= read<IntReg>(line + p * ES_VECTOR_BYTES);
    }
  }
  int32_t result = 0;
  for (int i = 0; i < kRegLanes; ++i) result ^= folded[i];
  return result;
}

}  // namespace
}  // namespace edgespec
