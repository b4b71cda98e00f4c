// Reads memory and computes nothing: the speed limit of a step.
#pragma once

#include "common.cuh"

namespace edgespec {

constexpr int kReadThreads = 512;
constexpr int kReadsPerThread = 4;

struct ReadArguments {
  const Words4* data;
  u64 count;
  u32* sink;
};

// Grid: runs of kReadThreads x kReadsPerThread words.
ES_KERNEL(kReadThreads, 2)
void read_memory(const ReadArguments a) {
  const u64 first = u64(block_index().x) * kReadThreads * kReadsPerThread + thread_index();
  u32 mixed = 0;
  ES_UNROLL
  for (int k = 0; k < kReadsPerThread; ++k) {
    const Words4 x = load<Words4>(a.data + smaller(first + k * kReadThreads, a.count - 1));
    mixed ^= x.at[0] ^ x.at[1] ^ x.at[2] ^ x.at[3];
  }
  // Almost never true, but the compiler cannot know that, and so keeps the loads.
  if (mixed == 0x9e3779b9) store(a.sink, mixed);
}

}  // namespace edgespec
