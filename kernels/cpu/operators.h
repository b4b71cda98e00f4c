// The operators of edgespec/bundle/ops by the names of their fields. plan.cpp reads and checks
// them.
#pragma once

#include <variant>

#include "kernel_table.h"

namespace edgespec {

struct Weight : Matrix {
  int outputs;      // with SwiGLU, gate and up together
  int64_t stride;   // bytes to the next matrix of its stack
  bool alternates;  // between panels of the gate and of up
};

// An optional RMSNorm and a matrix, with which several operators start.
struct Projection {
  EsValue input;
  Weight weight;
  const float* norm;
  float epsilon;
};

struct Embed {
  EsValue output;
  Weight weight;
};

struct Input {
  EsValue output, otherwise;
  int column;
};

struct Norm {
  EsValue input, output, residual;
  NormRules rules;
};

struct Gate {
  EsValue input, gate, output, residual;
  int column;
  GateRules rules;
};

struct Tap {
  EsValue input;
  int column;
  float scale;
  bool every_row;
};

struct Linear : Projection {
  EsValue output, residual;
  const float* bias;
  bool swiglu, gelu;
};

// TreeAttention, and SharedAttention.
struct Attention {
  EsValue input, output, shifts{ES_ABSENT, 0};
  int heads, kv_heads, head_dim;
  float scale, epsilon;
  const float *frequencies, *query_norm, *key_norm;
  int window;
  bool bidirectional, value_norm, output_gate, past_only, mutual_images;
  int cache;  // its index
  bool writes_cache;
  bool is_read = true;  // or else it only fills its cache
};

// Where its part of the model's recurrent state starts, and of a row's records; in floats.
struct Recurrent {
  size_t state_offset, record_offset;
};

struct TreeConvolution : Recurrent {
  EsValue input, output;
  ConvolutionRules rules;
};

struct TreeDeltaNet : Recurrent {
  EsValue input, gate, rates, output;
  DeltaRules rules;
};

// Its `weight` is the router.
struct SparseExperts : Projection {
  EsValue output, residual;
  Weight up, down;
  ExpertRules rules;
};

struct Head : Projection {
  float soft_cap;
};

using Operator = std::variant<Embed, Input, Linear, Norm, Gate, Attention, TreeConvolution,
                              TreeDeltaNet, SparseExperts, Tap, Head>;

}  // namespace edgespec
