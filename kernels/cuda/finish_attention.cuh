// Folds what `attend` left, divides by the weights' sum, and applies any gates.
#pragma once

#include "activations.cuh"
#include "softmax.cuh"

namespace edgespec {

constexpr int kFinishThreads = 128;

struct FinishArguments {
  StepView step;
  Partials partials;
  const float* gates;  // the first row's, or null
  float* output;
  Consumer consumer;
  int capacity, head_dim, input_width;
  Sight sight;
};

// Two dimensions of a query's softmax.
struct PairOfSums {
  ES_DEVICE void fold(const PairOfSums& next) {
    const Fold mix(totals.at[0], next.totals.at[0]);
    totals.at[1] = mix(totals.at[1], next.totals.at[1]);
    sums = {{mix(sums.at[0], next.sums.at[0]), mix(sums.at[1], next.sums.at[1])}};
  }

  Floats2 totals = {{kNoScore, 0}}, sums = {};
};

// A thread takes two columns.
template <bool kOptions>
ES_DEVICE void finish_block(const FinishArguments& a) {
  const Placement placement(a.step, a.capacity, kOptions && a.sight.is_past_only);
  const Partials& partials = a.partials;
  const int row = block_index().y, width = partials.heads * a.head_dim;
  const int column = 2 * (block_index().x * kFinishThreads + thread_index());
  if (row >= placement.rows) return await_previous_kernel();
  const int turn_kv_blocks = partials.turn_kv_blocks(placement);
  const auto part_of = [&](int position) {
    return partials.blocks == 1 ? 0 : position / kKvBlock / turn_kv_blocks;
  };
  const int last = placement.position(kOptions ? a.sight.last_row(placement, row) : row);
  const bool sees_nothing = kOptions && last < 0;
  const int parts = sees_nothing ? 0 : part_of(last) + 1;
  const int skipped = kOptions ? part_of(a.sight.first_seen(placement, row)) : 0;
  await_previous_kernel();

  if (column < width) {
    const int head = column / a.head_dim, dim = column % a.head_dim;
    const int pass = dim / partials.pass_dims, at = dim % partials.pass_dims;
    // Loads are issued a batch at a time, since each takes a round trip to L2.
    constexpr int kBatch = 2 * kSegmentKvBlocks;
    const Floats2 gates =
        a.gates ? load<Floats2>(a.gates + row * a.input_width + column) : Floats2{};
    PairOfSums whole, segment;
    ES_NO_UNROLL
    for (int first = skipped / kBatch * kBatch; first < parts; first += kBatch) {
      PairOfSums batch[kBatch];
      ES_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        const float* record = partials.at(a.step, first + k, row, head, pass);
        if (first + k < parts && (!kOptions || first + k >= skipped)) {
          batch[k] = {load<Floats2>(record + partials.pass_dims), load<Floats2>(record + at)};
        }
      }
      ES_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if (first + k >= parts) break;
        segment.fold(batch[k]);
        if (turn_kv_blocks > 1 || (k + 1) % kSegmentKvBlocks == 0 || first + k + 1 == parts) {
          whole.fold(segment);
          segment = {};
        }
      }
    }
    const float inverse = sees_nothing ? 0 : fast_inverse(whole.totals.at[1]);
    ES_UNROLL
    for (int k = 0; k < 2; ++k) {
      whole.sums.at[k] *= inverse;
      if (a.gates) whole.sums.at[k] *= sigmoid(gates.at[k]);
    }
    store(a.output + row * width + column, whole.sums);
  }
  hand_over_columns<2 * kFinishThreads>(a.consumer, a.output, width, row);
}

// Grid of both: (runs of 256 columns, rows).
ES_KERNEL(kFinishThreads, 1)
void finish_attention(const FinishArguments a) { finish_block<false>(a); }

ES_KERNEL(kFinishThreads, 1)
void finish_attention_with_options(const FinishArguments a) { finish_block<true>(a); }

}  // namespace edgespec
