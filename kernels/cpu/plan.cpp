#include "plan.h"

#include <algorithm>

#include "status.h"

namespace edgespec {
namespace {

constexpr int kMaxBuffers = 64;
constexpr int kMaxWidth = 1 << 24;

Matrix shape_of(const EsOperator& op) {
  const int halves = op.swiglu ? 2 : 1;
  return {nullptr, op.weight.bits, op.weight.group_size, op.weight.inputs,
          count_of(op.weight.outputs / halves, kLanes) * halves};
}

}  // namespace

Plan::Plan(const EsOperator* list, int count, const void* data, int64_t bytes, int kv_bits)
    : weights(static_cast<const uint8_t*>(data)), weight_bytes(bytes), cache_bits(kv_bits) {
  require(cache_bits == 16 || cache_bits == 32, "the KV cache has 16 or 32 bits");
  require(count >= 2 && list[0].kind == ES_EMBED && list[count - 1].kind == ES_HEAD,
          "a plan starts with Embed and ends with Head");
  operators.assign(list, list + count);
  vocab_size = operators.back().weight.outputs;
  std::vector<int> widths(kMaxBuffers, 0);
  for (const EsOperator& op : operators) add(op, widths);
}

Matrix Plan::matrix(const EsOperator& op) const {
  Matrix matrix = shape_of(op);
  matrix.data = weights + op.weight.offset;
  return matrix;
}

int Plan::output_width(const EsOperator& op) {
  if (op.kind == ES_EMBED) return op.weight.inputs;
  if (op.kind == ES_TREE_ATTENTION) return op.heads * op.head_dim;
  return op.swiglu ? op.weight.outputs / 2 : op.weight.outputs;
}

void Plan::add(const EsOperator& op, std::vector<int>& widths) {
  const auto width = [&](int buffer) -> int& {
    require(buffer >= 0 && buffer < kMaxBuffers, "an operator names a buffer that does not exist");
    return widths[buffer];
  };
  require(op.kind >= ES_EMBED && op.kind <= ES_HEAD, "an operator is of an unknown kind");
  require(op.kind == ES_LINEAR || (!op.swiglu && op.residual < 0), "only Linear has an epilogue");
  if (op.kind == ES_TREE_ATTENTION) {
    add_attention(op, width(op.input));
  } else {
    add_matrix(op);
    require(
        op.kind == ES_EMBED ? op.weight.outputs == vocab_size : op.weight.inputs == width(op.input),
        "a matrix does not fit its input");
  }
  if (op.kind == ES_HEAD) {
    require(&op == &operators.back(), "Head must come last");
    return;
  }
  require(op.residual < 0 || width(op.residual) == output_width(op),
          "a residual does not fit its output");
  width(op.output) = output_width(op);
  buffers = std::max(buffers, op.output + 1);
  // An odd number of cache lines, so that the rows of a column fall into different cache sets.
  row_stride = std::max(row_stride, round_up(output_width(op), 2 * kLanes) + kLanes);
}

void Plan::add_attention(const EsOperator& op, int input_width) {
  require(op.head_dim >= 2 && op.head_dim <= kMaxHeadDim && op.head_dim % 2 == 0,
          "head_dim must be even and at most 256");
  require(op.kv_heads >= 1 && op.heads >= op.kv_heads && op.heads % op.kv_heads == 0,
          "the heads must divide evenly among the KV heads");
  require((op.heads + int64_t{2} * op.kv_heads) * op.head_dim == input_width,
          "attention does not fit its input");
  check_span(op.frequencies, op.head_dim / 2 * 4);
  check_optional_floats(op.query_norm, op.head_dim);
  check_optional_floats(op.key_norm, op.head_dim);
  const KvCache cache{nullptr, 0, cache_bits, op.kv_heads, op.head_dim};
  cache_split_bytes += op.kv_heads * cache.head_bytes();
}

void Plan::add_matrix(const EsOperator& op) {
  const EsMatrix& weight = op.weight;
  const int group = weight.group_size;
  require(weight.bits == 4 || weight.bits == 8
              ? group == 32 || group == 64 || group == 128
              : (weight.bits == 16 || weight.bits == 32) && group == kBlock,
          "a matrix has an unknown format");
  require(weight.inputs >= 1 && weight.inputs <= kMaxWidth && output_width(op) >= 1 &&
              weight.outputs <= kMaxWidth,
          "a matrix has an impossible shape");
  const Matrix shape = shape_of(op);
  check_span(weight.offset, static_cast<int64_t>(shape.bytes()));
  check_optional_floats(op.norm, weight.inputs);
  check_optional_floats(op.bias, shape.panels * kLanes);
  const size_t block_bytes = weight.bits <= 8 ? sizeof(QuantisedBlock) : sizeof(FloatBlock);
  activation_row_bytes = std::max(activation_row_bytes, shape.blocks() * block_bytes);
}

void Plan::check_span(int64_t offset, int64_t bytes) const {
  require(offset >= 0 && offset % 4 == 0 && bytes <= weight_bytes && offset <= weight_bytes - bytes,
          "a tensor lies outside the weights");
}

void Plan::check_optional_floats(int64_t offset, int count) const {
  if (offset >= 0) check_span(offset, int64_t{4} * count);
}

}  // namespace edgespec
