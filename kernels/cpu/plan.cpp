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
  op.input = fields.value();
  require(fields.integer() == op.input.width, "a norm does not fit its input");
  op.gain = fields.optional_vector(op.input.width);
  op.epsilon = fields.real();
  op.scale = fields.real();
  op.residual = fields.optional_value(op.input.width);
  op.output = fields.output(op.input.width);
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
  check_input(op);
  require(op.swiglu == op.weight.alternates, "a matrix is not packed for its activation");
  const int width = op.weight.outputs / (op.swiglu ? 2 : 1);
  op.residual = fields.optional_value(width);
  op.output = fields.output(width);
  return op;
}

Operator read_tree_attention(Fields& fields, Plan& plan) {
  TreeAttention op;
  op.input = fields.value();
  op.heads = fields.integer();
  op.kv_heads = fields.integer();
  op.head_dim = fields.integer();
  op.scale = fields.real();
  op.frequencies = fields.vector(op.head_dim / 2);
  op.query_norm = fields.optional_vector(op.head_dim);
  op.key_norm = fields.optional_vector(op.head_dim);
  op.epsilon = fields.real();
  op.window = fields.integer();
  op.bidirectional = fields.integer();
  plan.is_bidirectional |= op.bidirectional;
  require(op.window >= 0, "a window cannot be negative");
  require(op.head_dim >= 2 && op.head_dim <= kMaxHeadDim && op.head_dim % 2 == 0,
          "head_dim must be even and at most 256");
  require(op.kv_heads >= 1 && op.heads >= op.kv_heads && op.heads % op.kv_heads == 0,
          "the heads must divide evenly among the KV heads");
  require((op.heads + int64_t{2} * op.kv_heads) * op.head_dim == op.input.width,
          "attention does not fit its input");
  op.output = fields.output(op.heads * op.head_dim);
  const KvCache cache{nullptr, 0, plan.cache_bits, op.kv_heads, op.head_dim};
  plan.cache_kv_block_bytes += op.kv_heads * cache.head_bytes();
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
    {"TreeAttention", read_tree_attention},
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
    Operator& op = operators.emplace_back(read_operator(records[i], *this, widths));
    if (auto* attention = std::get_if<TreeAttention>(&op)) {
      attention->is_read = is_read(attention->output.buffer, records + i + 1, records + count);
    }
    if (std::holds_alternative<Head>(op)) {
      require(i == count - 1, "nothing follows a Head");
      require(records[i].output.width == vocab_size, "the head does not fit the vocabulary");
    }
    const Tap* tap = std::get_if<Tap>(&op);
    if (std::holds_alternative<TreeAttention>(op) || (tap && tap->every_row)) last_for_all_rows = i;
  }
}

}  // namespace edgespec
