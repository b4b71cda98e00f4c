#include "plan.h"

#include <algorithm>

#include "status.h"

namespace edgespec {
namespace {

constexpr int kMaxBuffers = 64;
constexpr int kMaxWidth = 1 << 24;

Matrix shape_of(const EsMatrix& weight, bool swiglu) {
  const int halves = swiglu ? 2 : 1;
  return {nullptr, weight.bits, weight.group_size, weight.inputs,
          count_of(weight.outputs / halves, kLanes) * halves};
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

Matrix Plan::matrix(const EsMatrix& record, bool swiglu) const {
  Matrix matrix = shape_of(record, swiglu);
  matrix.data = weights + record.offset;
  return matrix;
}

int Plan::output_width(const EsOperator& op) {
  if (op.kind == ES_EMBED || op.kind == ES_SPARSE_EXPERTS) return op.weight.inputs;
  if (op.kind == ES_TREE_ATTENTION) return op.heads * op.head_dim;
  return op.swiglu ? op.weight.outputs / 2 : op.weight.outputs;
}

void Plan::add(const EsOperator& op, std::vector<int>& widths) {
  const auto width = [&](int buffer) -> int& {
    require(buffer >= 0 && buffer < kMaxBuffers, "an operator names a buffer that does not exist");
    return widths[buffer];
  };
  require(op.kind >= ES_EMBED && op.kind <= ES_SPARSE_EXPERTS, "an operator is of an unknown kind");
  require(op.kind == ES_LINEAR ||
              (!op.swiglu && op.bias < 0 && (op.residual < 0 || op.kind == ES_SPARSE_EXPERTS)),
          "only Linear has an epilogue");
  if (op.kind == ES_TREE_ATTENTION) {
    add_attention(op, width(op.input));
  } else {
    const Matrix shape = add_matrix(op.weight, op.swiglu);
    check_optional_floats(op.norm, shape.inputs);
    check_optional_floats(op.bias, shape.panels * kLanes);
    if (op.kind == ES_SPARSE_EXPERTS) add_experts(op);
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
  row_stride = std::max(row_stride, stride_for(output_width(op)));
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

void Plan::add_experts(const EsOperator& op) {
  const EsExperts& e = op.experts;
  require(e.count >= 1 && e.count <= ES_MAX_EXPERTS && e.top_k >= 0 && e.top_k <= e.count &&
              (op.weight.outputs == e.count || op.weight.outputs == e.count + 1),
          "a router does not fit its experts");
  require(e.stride >= 0 && e.stride <= weight_bytes, "an expert lies outside the weights");
  for (EsMatrix matrix : {e.up, e.down}) {
    add_matrix(matrix);
    matrix.offset += (e.count - 1) * e.stride;
    add_matrix(matrix);
  }
  require(e.stride % 4 == 0 && e.up.inputs == op.weight.inputs && e.down.outputs == e.up.inputs &&
              (e.up.outputs == e.down.inputs || e.up.outputs == 2 * e.down.inputs),
          "an expert does not fit its input");
  check_optional_floats(e.gate_scales, e.count);
  check_optional_floats(e.activation_norm, e.down.inputs);
  most_experts = std::max(most_experts, e.count);
  most_projected = std::max(most_projected, e.up.outputs);
}

Matrix Plan::add_matrix(const EsMatrix& weight, bool swiglu) {
  const int group = weight.group_size;
  require(weight.bits == 4 || weight.bits == 8
              ? group == 32 || group == 64 || group == 128
              : (weight.bits == 16 || weight.bits == 32) && group == kBlock,
          "a matrix has an unknown format");
  require(weight.inputs >= 1 && weight.inputs <= kMaxWidth && weight.outputs >= 1 + swiglu &&
              weight.outputs <= kMaxWidth,
          "a matrix has an impossible shape");
  const Matrix shape = shape_of(weight, swiglu);
  check_span(weight.offset, static_cast<int64_t>(shape.bytes()));
  const size_t block_bytes = weight.bits <= 8 ? sizeof(QuantisedBlock) : sizeof(FloatBlock);
  activation_row_bytes = std::max(activation_row_bytes, shape.blocks() * block_bytes);
  return shape;
}

void Plan::check_span(int64_t offset, int64_t bytes) const {
  require(offset >= 0 && offset % 4 == 0 && bytes <= weight_bytes && offset <= weight_bytes - bytes,
          "a tensor lies outside the weights");
}

void Plan::check_optional_floats(int64_t offset, int count) const {
  if (offset >= 0) check_span(offset, int64_t{4} * count);
}

}  // namespace edgespec
