// Token ids to rows of a table. The table is packed as a matrix, so that the head can share it.
#pragma once

#include "step.cuh"
#include "weights.cuh"

namespace edgespec {

constexpr int kEmbedThreads = 256;

struct EmbedArguments {
  StepView step;
  Matrix table;
  float* output;
};

// Grid: (runs of columns, rows).
template <int kBits>
ES_KERNEL(kEmbedThreads, 1)
void embed(const EmbedArguments a) {
  await_previous_kernel();
  const int row = block_index().y, column = block_index().x * kEmbedThreads + thread_index();
  if (row >= a.step.rows() || column >= a.table.inputs) return;
  const int token = clamp(load<int>(&a.step.step->tokens[row]), 0, a.table.width - 1);
  store(a.output + row * a.table.inputs + column, weight_at<kBits>(a.table, token, column));
}

}  // namespace edgespec
