// Optional RMSNorm, a factor and an optional residual. A block takes a row, since the norm needs
// all of it.
#pragma once

#include "activations.cuh"

namespace edgespec {

constexpr int kNormThreads = 256;

struct NormArguments {
  StepView step;
  const float* input;
  const float* gain;  // null without a norm
  const float* residual;
  float* output;
  Consumer consumer;
  int width;
  float epsilon, scale;
};

// It uses a word of shared memory for each warp.
ES_DEVICE float inverse_rms_of_row(const float* x, int width, float epsilon) {
  const float own = sum_in_order(divide_up(width - thread_index(), kNormThreads), [&](int turn) {
    const float value = load<float>(x + turn * kNormThreads + thread_index());
    return value * value;
  });
  const float of_warp = warp_sum(own);
  if (lane_index() == 0) store(shared_memory() + 4 * warp_index(), of_warp);
  sync_block();  // every warp's sum is written
  const float squares = sum_in_order(
      kNormThreads / kWarp, [](int warp) { return load<float>(shared_memory() + 4 * warp); });
  return fast_inverse_root(fmaf(squares, fast_inverse(width), epsilon));
}

// Grid: (rows).
ES_KERNEL(kNormThreads, 1)
void norm_rows(const NormArguments a) {
  await_previous_kernel();
  const int row = block_index().x, first = row * a.width;
  if (row >= a.step.rows()) return;
  const float factor =
      a.gain ? a.scale * inverse_rms_of_row(a.input + first, a.width, a.epsilon) : a.scale;
  for (int column = thread_index(); column < a.width; column += kNormThreads) {
    float y = load<float>(a.input + first + column) * factor;
    if (a.gain) y *= load<float>(a.gain + column);
    if (a.residual) y += load<float>(a.residual + first + column);
    store(a.output + first + column, y);
  }

  if (!a.consumer.records.data) return;
  sync_block();  // the row is stored
  for (int column = 0; column < a.width; column += 8 * kNormThreads) {
    const int span = (column + 8 * thread_index()) / kSpan;
    convert_spans(a.consumer, a.output, a.width, span, row, row + 1);
  }
}

}  // namespace edgespec
