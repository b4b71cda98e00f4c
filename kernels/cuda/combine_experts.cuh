// Adds each row's results in the order of their experts, and then the residual.
#pragma once

#include "activations.cuh"
#include "expert_lists.cuh"

namespace edgespec {

constexpr int kCombineThreads = 256;

struct CombineArguments {
  StepView step;
  ExpertLists lists;
  const float* results;  // [pair][width]
  const float* residual;
  float* output;
  Consumer consumer;
  int width;
};

// Shared memory holds the row's number of pairs, and then their numbers.
// Grid: (runs of 256 columns, rows of a batch).
ES_KERNEL(kCombineThreads, 1)
void combine_experts(const CombineArguments a) {
  const ExpertLists& lists = a.lists;
  const int own = block_index().y, row = lists.first_row + own, rows = a.step.rows();
  const int column = block_index().x * kCombineThreads + thread_index();
  await_previous_kernel();
  if (row >= rows) return;
  int* const listed = reinterpret_cast<int*>(shared_memory());
  if (warp_index() == 0) {
    int count = 0;
    for (int first = 0; first < lists.experts; first += kWarp) {
      const int expert = smaller(first + lane_index(), lists.experts - 1);
      const u32 members = lists.members_of(expert, own / kWarp), bit = 1u << own % kWarp;
      const int pair = lists.first_pair_of(expert, own / kWarp) + count_ones(members & (bit - 1));
      const bool is_chosen = first + lane_index() < lists.experts && members & bit;
      const u32 lanes = lanes_where(is_chosen);
      if (is_chosen) store(listed + 1 + count + rank_among(lanes), pair);
      count += count_ones(lanes);
    }
    if (lane_index() == 0) store(listed, count);
  }
  sync_block();  // the list is whole
  if (column < a.width) {
    const auto result = [&](int i) {
      return load<float>(a.results + u64(load<int>(listed + 1 + i)) * a.width + column);
    };
    const float residual = a.residual ? load<float>(a.residual + row * a.width + column) : 0;
    store(a.output + row * a.width + column, sum_in_order(load<int>(listed), result) + residual);
  }
  hand_over_columns<kCombineThreads>(a.consumer, a.output, a.width, row);
}

}  // namespace edgespec
