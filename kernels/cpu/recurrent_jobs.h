// What the kernels of TreeConvolution and TreeDeltaNet are given. recurrence.h tells how they fit.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "edgespec.h"

namespace edgespec {

constexpr int kMaxTaps = 8, kMaxStateDim = 128;
// A walk takes a new slot only for a child with at most half of its parent's rows.
constexpr int kStateSlots = 7;

// One pass of a walk over a state: it reads slot `from`, applies the update of the row `advancing`
// if there is one, leaves that in slot `to`, and computes `row` from it. Slot 0 is the kept state.
struct Visit {
  int row, advancing, from, to;
};

// What all recurrent operators of a step share.
struct RecurrentStep {
  int rows;  // 0 only brings the kept state up to date
  const int32_t* parents;
  const Visit* visits;  // one per row
  bool is_chain;        // it leaves its last state in `next`, and no records
  // The rows of the step before that were kept, which the state does not hold yet.
  const int32_t* kept;
  int kept_count;
};

struct RecurrentMemory {
  float *state, *next;
  float* records;  // a row's are `record_stride` floats from the last one's
  size_t record_stride;
};

struct ConvolutionRules {
  int width, taps;
  const float *weight, *bias;  // the bias is optional
  bool gated;
};

// The state is [taps - 1][width], oldest first. A row's record is what it convolved.
struct ConvolutionJob : ConvolutionRules, RecurrentStep, RecurrentMemory {
  const float* input;
  float* output;
  size_t stride;
};

struct DeltaRules {
  int key_heads, value_heads, key_dim, value_dim;
  const float *decay, *rate_bias, *norm;
  float epsilon;
};

// What takes a head's state S past a row: S = alpha S + key delta'.
struct alignas(64) DeltaUpdate {
  float key[kMaxStateDim], delta[kMaxStateDim], alpha;
};

// A thread's working memory.
struct DeltaScratch {
  struct Row {
    DeltaUpdate update;
    float beta, key_times_query;
    alignas(64) float query[kMaxStateDim];
  };
  alignas(64) float slots[kStateSlots][kMaxStateDim * 64];
  Row rows[ES_MAX_CHUNK_ROWS];
};

// The state is [value head][16 columns at a time][key_dim][16]. A row's record is a DeltaUpdate per
// value head.
struct DeltaJob : DeltaRules, RecurrentStep, RecurrentMemory {
  const float *input, *gate, *rates;
  float* output;
  size_t stride;
};

}  // namespace edgespec
