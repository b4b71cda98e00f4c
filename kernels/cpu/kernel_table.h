// What the executor asks of an instruction set, and the memory layouts that both sides know.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "edgespec.h"
#include "recurrent_jobs.h"

#define ES_INLINE inline __attribute__((always_inline))

namespace edgespec {

using Half = uint16_t;

constexpr int kLanes = 16;     // outputs in a panel of weights; keys in a tile
constexpr int kBlock = 32;     // inputs that are multiplied at a time
constexpr int kKvBlock = 128;  // positions whose attention is summed in one run
constexpr int kMaxHeadDim = 512;
constexpr int kQueryBlock = 24;  // queries that share one pass over a KV block

ES_INLINE constexpr int count_of(int size, int unit) { return (size + unit - 1) / unit; }
ES_INLINE constexpr int round_up(int size, int unit) { return count_of(size, unit) * unit; }

// Weights are stored in panels of 16 outputs. A block is a panel's weights for 32 inputs:
//   int8    [8][16 outputs][4 inputs], each byte a weight, + 128 except for NEON
//   int4    [4][16 outputs][4 bytes], with inputs 0 to 3 in the low nibbles and 4 to 7 in the high
//   floats  [32][16 outputs]
// For smmla, eight inputs of an output are neighbours:
//   int8    [4][16 outputs][8 inputs]
//   int4    [4][4][2 outputs][8 inputs], with the next two outputs in the high nibbles
// Each quarter of a block lies in a stripe of its own, [panel][block][quarter], so that a thread
// reads four sequences at once: one does not keep its core's hardware prefetcher busy. After the
// stripes come the headers, [panel][group]: 16 fp16 scales, and for int4 16 fp16 offsets.
// With SwiGLU, the panels of gate and up alternate. edgespec/backends/cpu/packing.py writes this.
constexpr int kStripes = 4;

struct Matrix {
  const uint8_t* data;
  int bits, group_size, inputs, panels;

  // The group size is a power of two, and a division would show in every tile.
  ES_INLINE int groups() const { return (inputs + group_size - 1) >> __builtin_ctz(group_size); }
  ES_INLINE int blocks() const { return groups() * (group_size / kBlock); }
  ES_INLINE size_t header_bytes() const { return bits == 8 ? 32 : bits == 4 ? 64 : 0; }
  ES_INLINE size_t quarter_bytes() const { return kBlock * kLanes * bits / 8 / kStripes; }
  ES_INLINE size_t stripe_bytes() const { return quarter_bytes() * panels * blocks(); }
  ES_INLINE size_t bytes() const {
    return kStripes * stripe_bytes() + header_bytes() * panels * groups();
  }

  // In the first stripe.
  ES_INLINE const uint8_t* block(size_t panel, int index) const {
    return data + (panel * blocks() + index) * quarter_bytes();
  }
  ES_INLINE const uint8_t* header(size_t panel, int group) const {
    return data + kStripes * stripe_bytes() + (panel * groups() + group) * header_bytes();
  }
};

// Activations are stored as [tile of rows][block][row in tile], in one of these forms. For int4
// weights, a group's blocks share a scale and a total, which only its last block holds.
struct QuantisedBlock {
  int8_t values[kBlock];
  float scale;
  union {
    int32_t bias;  // for int8 weights: what cancels their + 128
    float total;   // for int4 weights: the sum of the group, to multiply its offset
  };
};
struct FloatBlock {
  float values[kBlock];
};

// Rows of activations fill whole tiles on every instruction set if their count divides by this.
constexpr int kTileRowsMultiple = 8;

struct LinearJob {
  Matrix weight;
  int rows;
  const float* input;
  int input_stride;
  const float* norm;  // optional
  float epsilon;
  void* activations;
  const float* bias;      // optional; in the order of the panels
  const float* residual;  // optional
  int residual_stride;
  bool swiglu, gelu;
  float* output;  // whole panels are written
  int output_stride;
};

// How a row's router logits become gates, and an expert's projection the input of its `down`.
struct ExpertRules {
  int experts, top_k;
  bool normalise_gates;
  const float* gate_scales;  // optional
  int width;                 // of an expert
  bool is_gated, gelu;
  const float* activation_norm;  // optional
  float epsilon;
};

struct NormRules {
  int width, groups;
  const float* gain;  // optional
  float epsilon, scale, residual_scale;
};

struct GateRules {
  int width;
  bool gelu, is_one_column;
};

// Where a row sits in the sequence. Its first `in_place` positions are in the cache slots of the
// same number. The others, up to `length`, are its ancestors and itself, in slots past + path[].
struct RowPlace {
  int length, in_place;
  uint8_t path[ES_MAX_TREE_ROWS];  // indexed by depth
};

// One layer's keys and values. One head's part of a KV block of 128 slots is contiguous:
//   keys    [8 tiles][head_dim][16 slots], so that a score never crosses lanes
//   values  [head_dim / 16][128 slots][16]
//   scales  [2][128] floats: the powers of two that keep keys and values within fp16
struct KvCache {
  uint8_t* data;
  size_t kv_block_stride;
  int bits, heads, head_dim;

  ES_INLINE int padded_dim() const { return round_up(head_dim, kLanes); }
  ES_INLINE size_t key_bytes() const { return size_t{kKvBlock} * head_dim * bits / 8; }
  ES_INLINE size_t value_bytes() const { return size_t{kKvBlock} * padded_dim() * bits / 8; }
  ES_INLINE size_t head_bytes() const { return key_bytes() + value_bytes() + 2 * kKvBlock * 4; }
};

struct AttentionJob {
  KvCache cache;
  int heads, rows, past;
  int first_row;  // of the step. All that is kept per row starts there.
  const RowPlace* places;
  const float* input;  // per row: queries, then any keys, values and gates
  int input_stride;
  const float* query_norm;  // optional
  const float* key_norm;    // optional
  float epsilon, scale;
  const float* rotations;  // [rows][cos, sin][head_dim / 2]
  float* queries;          // [kv head][row][head in group][head_dim], rotated and scaled
  float* output;
  int output_stride;
  int window;  // 0 is no limit
  bool bidirectional, writes_cache, value_norm;
  const float* gates;  // optional; within the input

  ES_INLINE int group() const { return heads / cache.heads; }
  // A row sees the positions from this one to the end of `seen(row)`.
  ES_INLINE int first_seen(int row) const {
    return window && places[row].length > window ? places[row].length - window : 0;
  }
  ES_INLINE const RowPlace& seen(int row) const { return places[bidirectional ? rows - 1 : row]; }
};

// A query's softmax over some positions, not yet divided by its sum.
struct alignas(64) PartialAttention {
  float max, sum;
  alignas(64) float values[kMaxHeadDim];
};

// The queries first ... first + count - 1 of one KV head, numbered row * group + head in group.
struct QueryRange {
  int kv_head, first, count;
};

struct KernelTable {
  const char* name;

  void (*embed)(const Matrix& table, int token, float* output);

  // Normalises and quantises one row of the input.
  void (*prepare_row)(const LinearJob& job, int row);
  // 16 outputs of all rows, with their epilogue.
  void (*multiply)(const LinearJob& job, int output_panel);

  // Writes a gate and a flag for every expert.
  void (*route)(const ExpertRules& rules, const float* logits, float* gates, bool* chosen);
  // Copies some prepared rows, so that they fill tiles as the rows of another job.
  void (*gather_rows)(const LinearJob& job, const int* rows, int count, void* activations);
  // Starts to fetch the weights that `multiply` reads first.
  void (*prefetch_panel)(const Matrix& matrix, int panel);
  void (*activate)(const ExpertRules& rules, const float* projected, float mean, float gate,
                   float* output);
  // output = first + each term in order. `first` may be null, or be the output.
  void (*add_rows)(const float* first, const float* const* terms, int count, int start, int stop,
                   float* output);

  // The residual is optional.
  void (*norm_row)(const NormRules& rules, const float* x, const float* residual, float* y);
  void (*gate_row)(const GateRules& rules, const float* x, const float* gate, const float* residual,
                   float* y);

  void (*convolve)(const ConvolutionJob& job, int start, int stop);
  void (*delta_net)(const DeltaJob& job, int value_head, DeltaScratch& scratch);

  // Norm and RoPE for one row and KV head. Stores any key and value in slot past + row.
  void (*write_kv)(const AttentionJob& job, int kv_head, int row);
  void (*attend_kv_block)(const AttentionJob& job, QueryRange range, int kv_block,
                          PartialAttention* partials);
  // Folds a KV block's partials into those of the KV blocks before it.
  void (*merge_kv_block)(const AttentionJob& job, QueryRange range, int kv_block,
                         const PartialAttention* partials, PartialAttention* totals);
  void (*finish_attention)(const AttentionJob& job, QueryRange range,
                           const PartialAttention* totals);
  void (*move_kv)(const KvCache& cache, int kv_head, int from_slot, int to_slot);

  void (*cap_logits)(float* logits, int count, float cap);
  void (*top_k)(const float* logits, int count, int32_t* ids, float* probabilities);

  int32_t (*stream)(const uint8_t* data, size_t bytes, int streams);
};

// Null if this CPU cannot run it, or past the last.
const KernelTable* find_kernels(const char* name);
const KernelTable* supported_kernels(int index);

}  // namespace edgespec
