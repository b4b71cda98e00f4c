// Records of a value that its producer did not hand over.
#pragma once

#include "activations.cuh"

namespace edgespec {

constexpr int kPrepareThreads = 128;

struct PrepareArguments {
  StepView step;
  Consumer consumer;
  const float* values;
  int width;
};

// Grid: (runs of 8 spans, rows).
ES_KERNEL(kPrepareThreads, 1)
void prepare_rows(const PrepareArguments a) {
  const int rows = a.step.rows(), row = block_index().y;
  const int span = 8 * (block_index().x * kPrepareThreads + thread_index()) / kSpan;
  await_previous_kernel();
  if (row < rows) convert_spans(a.consumer, a.values, a.width, span, row, row + 1);
}

}  // namespace edgespec
