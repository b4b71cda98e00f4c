// Token ids to rows of a table. The table is packed as a matrix, so that the head can share it.
#pragma once

#include "activations.cuh"
#include "table.cuh"

namespace edgespec {

constexpr int kEmbedThreads = 256;

struct EmbedArguments {
  StepView step;
  Matrix table;
  float* output;
  Consumer consumer;
};

// Grid: (runs of columns, rows).
template <int kBits, int kGroup>
ES_KERNEL(kEmbedThreads, 1)
void embed(const EmbedArguments a) {
  await_previous_kernel();
  const int row = block_index().y, column = block_index().x * kEmbedThreads + thread_index();
  if (row >= a.step.rows()) return;
  const int token = clamp(load<int>(&a.step.step->tokens[row]), 0, a.table.width - 1);
  if (column < a.table.inputs) {
    store(a.output + row * a.table.inputs + column,
          Table<kBits, kGroup>::F::weight_at(a.table, token, column));
  }
  hand_over_columns<kEmbedThreads>(a.consumer, a.output, a.table.inputs, row);
}

}  // namespace edgespec
