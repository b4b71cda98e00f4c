#pragma once

#include <vector>

#include "operators.h"

namespace edgespec {

// An odd number of cache lines, so that the rows of a column fall into different cache sets.
constexpr int stride_for(int floats) { return round_up(floats, 2 * kLanes) + kLanes; }

struct Bytes {
  const uint8_t* data;
  int64_t size;
};

// A list of operators that has been checked against the weights, with the sizes that follow.
// Nothing in a plan that constructs can make a kernel leave its memory.
struct Plan {
  Plan(const EsOperator* records, int count, Bytes weights, Bytes borrowed, int cache_bits,
       int state_width);

  std::vector<Operator> operators;
  Bytes weights, borrowed;
  int cache_bits, state_width;

  int buffers = 0;
  int row_stride = 0;  // floats in a row of any buffer
  int vocab_size = 0;  // of its logits
  int64_t embedded_ids = INT64_MAX;
  // The last operator that must see every row. Those after it serve only the logits.
  size_t last_for_all_rows = 0;
  bool is_bidirectional = false;  // any of its attention
  int most_experts = 0;
  int most_projected = 0;  // the outputs of an expert's `up`
  size_t activation_row_bytes = 0;
  int kv_caches = 0;
  size_t cache_kv_block_bytes = 0;             // all layers' keys and values for one KV block
  size_t state_floats = 0, record_floats = 0;  // of all recurrent operators; the latter per row
};

}  // namespace edgespec
