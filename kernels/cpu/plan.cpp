#include "plan.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>

#include "fields.h"
#include "status.h"

namespace edgespec {
namespace {

void check_input(const Projection& op) {
  require(op.input.width == op.weight.inputs, "a matrix does not fit its input");
}

Operator read_embed(Fields& fields, Plan& plan) {
  Embed op;
  op.weight = fields.matrix();
  plan.embedded_ids = std::min<int64_t>(plan.embedded_ids, op.weight.outputs);
  op.output = fields.output(op.weight.inputs);
  return op;
}

void check_columns(int column, int width, const Plan& plan) {
  require(column >= 0 && width >= 1 && column <= plan.state_width - width,
          "a column lies outside the hidden states");
}

Operator read_input(Fields& fields, Plan& plan) {
  Input op;
  const int width = fields.integer();
  op.column = fields.integer();
  check_columns(op.column, width, plan);
  op.otherwise = fields.optional_value(width);
  op.output = fields.output(width);
  return op;
}

Operator read_norm(Fields& fields, Plan&) {
  Norm op;
  NormRules& rules = op.rules;
  op.input = fields.value();
  const int width = rules.width = fields.integer();
  rules.groups = fields.integer();
  require(width == op.input.width && rules.groups >= 1 && width % rules.groups == 0,
          "a norm does not fit its input");
  rules.gain = fields.optional_vector(width / rules.groups);
  rules.epsilon = fields.real();
  rules.scale = fields.real();
  rules.residual_scale = fields.real();
  op.residual = fields.optional_value(width);
  op.output = fields.output(width);
  return op;
}

Operator read_gate(Fields& fields, Plan&) {
  Gate op;
  op.input = fields.value();
  op.gate = fields.value();
  const int width = fields.integer();
  op.rules = {width, fields.integer() != 0, op.gate.width == 1};
  op.column = fields.integer();
  require(width >= 1 && op.column >= 0 && op.column <= op.input.width - width &&
              (op.gate.width == 1 || op.gate.width == width),
          "a gate does not fit its input");
  op.residual = fields.optional_value(width);
  op.output = fields.output(width);
  return op;
}

Operator read_tap(Fields& fields, Plan& plan) {
  Tap op;
  op.input = fields.value();
  op.column = fields.integer();
  op.scale = fields.real();
  op.every_row = fields.integer();
  check_columns(op.column, op.input.width, plan);
  return op;
}

Operator read_linear(Fields& fields, Plan&) {
  Linear op;
  op.input = fields.value();
  op.weight = fields.matrix_that_may_alternate();
  op.norm = fields.optional_vector(op.weight.inputs);
  op.epsilon = fields.real();
  op.bias = fields.optional_vector(op.weight.panels * kLanes);
  op.swiglu = fields.integer();
  op.gelu = fields.integer();
  check_input(op);
  require(op.swiglu == op.weight.alternates, "a matrix is not packed for its activation");
  const int width = op.weight.outputs / (op.swiglu ? 2 : 1);
  op.residual = fields.optional_value(width);
  op.output = fields.output(width);
  return op;
}

// The fields that both kinds of attention have in a row.
void read_heads(Fields& fields, Attention& op) {
  op.input = fields.value();
  op.heads = fields.integer();
  op.kv_heads = fields.integer();
  op.head_dim = fields.integer();
  op.window = fields.integer();
  op.scale = fields.real();
  op.epsilon = fields.real();
  op.frequencies = fields.vector(op.head_dim / 2);
  op.query_norm = fields.optional_vector(op.head_dim);
  require(op.window >= 0, "a window cannot be negative");
  require(op.head_dim >= 2 && op.head_dim <= kMaxHeadDim && op.head_dim % 2 == 0,
          "head_dim must be even and at most 512");
  require(op.kv_heads >= 1 && op.heads >= op.kv_heads && op.heads % op.kv_heads == 0,
          "the heads must divide evenly among the KV heads");
}

Operator read_tree_attention(Fields& fields, Plan& plan) {
  Attention op{};
  read_heads(fields, op);
  op.key_norm = fields.optional_vector(op.head_dim);
  op.bidirectional = fields.integer();
  op.value_norm = fields.integer();
  op.output_gate = fields.integer();
  op.mutual_images = fields.integer();
  op.shifts = fields.optional_value(op.head_dim / 2);
  op.cache = plan.kv_caches++;
  op.writes_cache = true;
  plan.is_bidirectional |= op.bidirectional;
  const int64_t input_heads = int64_t{op.heads} * (1 + op.output_gate) + int64_t{2} * op.kv_heads;
  require(input_heads * op.head_dim == op.input.width, "attention does not fit its input");
  op.output = fields.output(op.heads * op.head_dim);
  const KvCache cache{nullptr, 0, plan.cache_bits, op.kv_heads, op.head_dim};
  plan.cache_kv_block_bytes += op.kv_heads * cache.head_bytes();
  return op;
}

Operator read_shared_attention(Fields& fields, Plan& plan) {
  Attention op{};
  op.cache = fields.integer();
  read_heads(fields, op);
  op.past_only = fields.integer();
  require(op.cache >= 0 && (op.past_only ? op.window != 1 : op.cache < plan.kv_caches),
          "attention reads a cache that is not there");
  require(int64_t{op.heads} * op.head_dim == op.input.width, "attention does not fit its input");
  op.output = fields.output(op.input.width);
  return op;
}

void place_state(Recurrent& op, size_t state_floats, size_t record_floats, Plan& plan) {
  op = {plan.state_floats, plan.record_floats};
  plan.state_floats += state_floats;
  plan.record_floats += record_floats;
}

Operator read_tree_convolution(Fields& fields, Plan& plan) {
  TreeConvolution op;
  ConvolutionRules& rules = op.rules;
  op.input = fields.value();
  const int width = rules.width = fields.integer();
  rules.taps = fields.integer();
  rules.gated = fields.integer();
  require(rules.taps >= 2 && rules.taps <= kMaxTaps && width >= 1 &&
              int64_t{width} * (rules.gated ? 3 : 1) <= op.input.width,
          "a convolution does not fit its input");
  rules.weight = fields.vector(rules.taps * width);
  rules.bias = fields.optional_vector(width);
  op.output = fields.output(width);
  const size_t padded = round_up(width, kLanes);
  place_state(op, (rules.taps - 1) * padded, padded, plan);
  return op;
}

Operator read_tree_delta_net(Fields& fields, Plan& plan) {
  TreeDeltaNet op;
  DeltaRules& rules = op.rules;
  op.input = fields.value();
  op.gate = fields.value();
  op.rates = fields.value();
  rules.key_heads = fields.integer();
  const int64_t heads = rules.value_heads = fields.integer();
  rules.key_dim = fields.integer();
  rules.value_dim = fields.integer();
  for (const int dim : {rules.key_dim, rules.value_dim}) {
    require(dim >= kLanes && dim <= kMaxStateDim && dim % kLanes == 0,
            "a state's sizes must be multiples of 16, and at most 128");
  }
  const int64_t width = heads * rules.value_dim;
  require(rules.key_heads >= 1 && heads % rules.key_heads == 0 && op.rates.width == 2 * heads &&
              op.input.width == int64_t{2} * rules.key_heads * rules.key_dim + width &&
              op.gate.width >= width,
          "a DeltaNet does not fit its inputs");
  rules.decay = fields.vector(heads);
  rules.rate_bias = fields.vector(heads);
  rules.norm = fields.vector(rules.value_dim);
  rules.epsilon = fields.real();
  op.output = fields.output(width);
  place_state(op, width * rules.key_dim, heads * sizeof(DeltaUpdate) / sizeof(float), plan);
  return op;
}

Operator read_sparse_experts(Fields& fields, Plan& plan) {
  SparseExperts op;
  ExpertRules& rules = op.rules;
  op.input = fields.value();
  const int experts = rules.experts = fields.integer();
  op.weight = fields.matrix();
  op.up = fields.matrix(experts);
  op.down = fields.matrix(experts);
  rules.top_k = fields.integer();
  rules.normalise_gates = fields.integer();
  rules.gelu = fields.integer();
  rules.gate_scales = fields.optional_vector(experts);
  rules.activation_norm = fields.optional_vector(op.down.inputs);
  op.norm = fields.optional_vector(op.input.width);
  op.epsilon = rules.epsilon = fields.real();
  op.residual = fields.optional_value(op.input.width);
  rules.width = op.down.inputs;
  rules.is_gated = op.up.outputs == 2 * rules.width;
  check_input(op);
  require(experts <= ES_MAX_EXPERTS && rules.top_k >= 0 && rules.top_k <= experts &&
              (op.weight.outputs == experts || op.weight.outputs == experts + 1),
          "a router does not fit its experts");
  require(op.up.inputs == op.input.width && op.down.outputs == op.input.width &&
              (rules.is_gated || op.up.outputs == rules.width),
          "an expert does not fit its input");
  op.output = fields.output(op.input.width);
  plan.most_experts = std::max(plan.most_experts, experts);
  plan.most_projected = std::max(plan.most_projected, op.up.outputs);
  return op;
}

Operator read_head(Fields& fields, Plan& plan) {
  Head op;
  op.input = fields.value();
  op.weight = fields.matrix();
  op.norm = fields.vector(op.weight.inputs);
  op.epsilon = fields.real();
  op.soft_cap = fields.real();
  check_input(op);
  plan.vocab_size = op.weight.outputs;
  return op;
}

constexpr struct {
  const char* kind;
  Operator (*read)(Fields&, Plan&);
} kReaders[] = {
    {"Embed", read_embed},
    {"Input", read_input},
    {"Linear", read_linear},
    {"Norm", read_norm},
    {"Gate", read_gate},
    {"TreeAttention", read_tree_attention},
    {"SharedAttention", read_shared_attention},
    {"TreeConvolution", read_tree_convolution},
    {"TreeDeltaNet", read_tree_delta_net},
    {"SparseExperts", read_sparse_experts},
    {"Tap", read_tap},
    {"Head", read_head},
};

Operator read_operator(const EsOperator& record, Plan& plan, BufferWidths& widths) {
  const std::string kind(record.kind, strnlen(record.kind, sizeof record.kind));
  Fields fields(record, plan, widths);
  for (const auto& reader : kReaders) {
    if (kind == reader.kind) return reader.read(fields, plan);
  }
  throw std::invalid_argument("the library lacks the operator " + kind);
}

// Whether any of the records from `next` on reads what the buffer holds now.
bool is_read(int buffer, const EsOperator* next, const EsOperator* end) {
  for (; next != end; ++next) {
    for (const EsValue& value : next->values) {
      if (value.width && value.buffer == buffer) return true;
    }
    if (next->output.buffer == buffer) break;
  }
  return false;
}

}  // namespace

Plan::Plan(const EsOperator* records, int count, Bytes own, Bytes others, int kv_bits, int width)
    : weights(own), borrowed(others), cache_bits(kv_bits), state_width(width) {
  require(cache_bits == 16 || cache_bits == 32, "the KV cache has 16 or 32 bits");
  require(count >= 2, "a plan has two operators or more");
  BufferWidths widths{};
  for (int i = 0; i < count; ++i) {
    const size_t kept_before = cache_kv_block_bytes + state_floats;
    Operator& op = operators.emplace_back(read_operator(records[i], *this, widths));
    if (auto* attention = std::get_if<Attention>(&op)) {
      attention->is_read = is_read(attention->output.buffer, records + i + 1, records + count);
    }
    if (std::holds_alternative<Head>(op)) {
      require(i == count - 1, "nothing follows a Head");
      require(records[i].output.width == vocab_size, "the head does not fit the vocabulary");
    }
    const Tap* tap = std::get_if<Tap>(&op);
    const bool keeps = cache_kv_block_bytes + state_floats > kept_before;
    if (keeps || (tap && tap->every_row)) last_for_all_rows = i;
  }
}

}  // namespace edgespec
