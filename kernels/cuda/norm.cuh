// Optional RMSNorm, a factor and an optional residual. A block takes a row, since the norm needs
// all of it. Where a row has several groups, a warp takes one at a time.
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
  int width, groups;
  float epsilon, scale, residual_scale;
};

// Of the columns first, first + stride, ... of the group that starts at `at` in the values.
ES_DEVICE void scale_group(const NormArguments& a, int at, float factor, int first, int stride) {
  for (int column = first; column < a.width / a.groups; column += stride) {
    float y = load<float>(a.input + at + column) * factor;
    if (a.gain) y *= load<float>(a.gain + column);
    if (a.residual) y += load<float>(a.residual + at + column) * a.residual_scale;
    store(a.output + at + column, y);
  }
}

// Over the warp, of the values first, first + stride, ... of each lane.
ES_DEVICE float sum_of_squares(const float* x, int width, int first, int stride) {
  return warp_sum(sum_in_order(divide_up(width - first, stride), [&](int turn) {
    const float value = load<float>(x + turn * stride + first);
    return value * value;
  }));
}

ES_DEVICE float inverse_rms(float squares, int width, float epsilon) {
  return fast_inverse_root(fmaf(squares, fast_inverse(width), epsilon));
}

// It uses a word of shared memory for each warp.
ES_DEVICE float inverse_rms_of_row(const float* x, int width, float epsilon) {
  const float of_warp = sum_of_squares(x, width, thread_index(), kNormThreads);
  if (lane_index() == 0) store(shared_memory() + 4 * warp_index(), of_warp);
  sync_block();  // every warp's sum is written
  const float squares = sum_in_order(
      kNormThreads / kWarp, [](int warp) { return load<float>(shared_memory() + 4 * warp); });
  return inverse_rms(squares, width, epsilon);
}

// Grid: (rows).
ES_KERNEL(kNormThreads, 1)
void norm_rows(const NormArguments a) {
  await_previous_kernel();
  const int row = block_index().x, first = row * a.width;
  if (row >= a.step.rows()) return;
  if (a.groups == 1) {
    const float factor =
        a.gain ? a.scale * inverse_rms_of_row(a.input + first, a.width, a.epsilon) : a.scale;
    scale_group(a, first, factor, thread_index(), kNormThreads);
  } else {
    const int width = a.width / a.groups;
    for (int group = warp_index(); group < a.groups; group += kNormThreads / kWarp) {
      const int at = first + group * width;
      const float squares = sum_of_squares(a.input + at, width, lane_index(), kWarp);
      const float factor = a.gain ? a.scale * inverse_rms(squares, width, a.epsilon) : a.scale;
      scale_group(a, at, factor, lane_index(), kWarp);
    }
  }

  if (!a.consumer.records.data) return;
  sync_block();  // the row is stored
  for (int column = 0; column < a.width; column += 8 * kNormThreads) {
    const int span = (column + 8 * thread_index()) / kSpan;
    convert_spans(a.consumer, a.output, a.width, span, row, row + 1);
  }
}

}  // namespace edgespec
