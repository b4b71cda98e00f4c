// A short causal convolution over each row and its nearest ancestors.
//
// A side holds what was convolved at the last taps - 1 positions, nearest first, and then at each
// row of a tree. A tap has the same value wherever it is found, and taps are added nearest first.
#pragma once

#include "activations.cuh"
#include "recurrent.cuh"

namespace edgespec {

constexpr int kConvolutionThreads = 256;
constexpr int kConvolutionRows = 8;  // of a block, which share the loads of the weights
constexpr int kMaxTaps = 8;

struct ConvolutionArguments {
  StepView step;
  Sides sides;
  const float* input;
  const float* weight;
  const float* bias;
  float* output;
  Consumer consumer;
  int width, input_width, taps, is_gated;
};

// A row of values, times a row of factors if there is one. Before the text it has neither.
struct alignas(16) TapRow {
  ES_DEVICE float at(int column) const {
    const float value = values ? load<float>(values + column) : 0;
    return value * (factors ? load<float>(factors + column) : 1);
  }

  const float* values;
  const float* factors;
};

// A `distance` of 0 is the last kept position.
ES_DEVICE TapRow kept_tap(const ConvolutionArguments& a, const Recurrence& state, int distance) {
  if (state.is_start) return {};
  const int row = distance < state.replayed
                      ? a.taps - 1 + state.replayed_row(state.replayed - 1 - distance)
                      : distance - state.replayed;
  return {state.kept + row * a.width, nullptr};
}

ES_DEVICE TapRow tap_of(const ConvolutionArguments& a, const Recurrence& state, int row,
                        int distance) {
  for (; distance > 0 && row >= 0; --distance) row = state.parent_of(row);
  if (row < 0) return kept_tap(a, state, distance);
  const float* const values = a.input + row * a.input_width;
  return {values, a.is_gated ? values + 2 * a.width : nullptr};
}

// Shared memory holds the taps of the block's rows. Grid: (runs of columns, runs of rows).
ES_KERNEL(kConvolutionThreads, 2)
void convolve(const ConvolutionArguments a) {
  const Recurrence state(a.step, a.sides);
  const int first_row = block_index().y * kConvolutionRows;
  const int rows = smaller(a.step.rows() - first_row, kConvolutionRows);
  if (rows <= 0) return await_previous_kernel();
  const int column = block_index().x * kConvolutionThreads + thread_index();
  TapRow* const taps = reinterpret_cast<TapRow*>(shared_memory());
  const int own = thread_index() / kMaxTaps, distance = thread_index() % kMaxTaps;
  if (own < rows && distance < a.taps) {
    store(taps + thread_index(), tap_of(a, state, first_row + own, distance));
  }
  float weights[kMaxTaps];
  ES_UNROLL
  for (int d = 0; d < kMaxTaps; ++d) {
    const bool exists = d < a.taps && column < a.width;
    weights[d] = exists ? load<float>(a.weight + (a.taps - 1 - d) * a.width + column) : 0;
  }
  const float bias = a.bias && column < a.width ? load<float>(a.bias + column) : 0;
  await_previous_kernel();
  sync_block();  // the taps are listed

  if (column < a.width) {
    const auto tap = [&](int r, int d) { return load<TapRow>(taps + r * kMaxTaps + d).at(column); };
    // All loads come before all stores, or each would wait for the one before.
    float inputs[kConvolutionRows] = {}, sums[kConvolutionRows] = {};
    ES_UNROLL
    for (int d = 0; d < kMaxTaps; ++d) {
      if (d >= a.taps) break;
      ES_UNROLL
      for (int r = 0; r < kConvolutionRows; ++r) {
        const float x = tap(smaller(r, rows - 1), d);
        if (d == 0) inputs[r] = x;
        sums[r] = fmaf(weights[d], x, sums[r]);
      }
    }
    ES_UNROLL
    for (int r = 0; r < kConvolutionRows; ++r) {
      const float* const row = a.input + (first_row + smaller(r, rows - 1)) * a.input_width;
      sums[r] += bias;
      sums[r] *= a.is_gated ? load<float>(row + a.width + column) : sigmoid(sums[r]);
    }
    ES_UNROLL
    for (int r = 0; r < kConvolutionRows; ++r) {
      if (r >= rows) break;
      const int at = (first_row + r) * a.width + column;
      store(a.output + at, sums[r]);
      if (!state.is_chunk()) store(state.next + (a.taps - 1) * a.width + at, inputs[r]);
    }
    // The state lies behind a chunk's last row, or before a tree's root.
    if (state.is_chunk() ? first_row + rows == a.step.rows() : first_row == 0) {
      for (int d = 0; d < a.taps - 1; ++d) {
        store(state.next + d * a.width + column,
              state.is_chunk() ? tap(rows - 1, d) : tap(0, d + 1));
      }
    }
  }

  if (!a.consumer.records.data) return;
  sync_block();  // the columns are stored
  const int span = (block_index().x * kConvolutionThreads + 8 * lane_index()) / kSpan;
  convert_spans(a.consumer, a.output, a.width, span, first_row + warp_index(), first_row + rows,
                kConvolutionRows);
}

// Leaves the text's state on the other side, for a snapshot. Grid: runs of columns.
ES_KERNEL(kConvolutionThreads, 1)
void replay_convolution(const ConvolutionArguments a) {
  const Recurrence state(a.step, a.sides);
  const int column = block_index().x * kConvolutionThreads + thread_index();
  for (int d = 0; d < a.taps - 1 && column < a.width; ++d) {
    store(state.next + d * a.width + column, kept_tap(a, state, d).at(column));
  }
}

}  // namespace edgespec
