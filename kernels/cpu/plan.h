#pragma once

#include <vector>

#include "kernel_table.h"

namespace edgespec {

// An odd number of cache lines, so that the rows of a column fall into different cache sets.
constexpr int stride_for(int floats) { return round_up(floats, 2 * kLanes) + kLanes; }

// A list of operators that has been checked against the weights, with the sizes that follow.
// Nothing in a plan that constructs can make a kernel leave its memory.
class Plan {
 public:
  Plan(const EsOperator* operators, int count, const void* weights, int64_t weight_bytes,
       int cache_bits);

  Matrix matrix(const EsMatrix& record, bool swiglu = false) const;
  const float* floats(int64_t offset) const {
    return offset < 0 ? nullptr : reinterpret_cast<const float*>(weights + offset);
  }
  static int output_width(const EsOperator& op);

  std::vector<EsOperator> operators;
  const uint8_t* weights;
  int64_t weight_bytes;
  int cache_bits;

  int buffers = 0;
  int row_stride = 0;  // floats in a row of any buffer
  int vocab_size = 0;
  int most_experts = 0;
  int most_projected = 0;  // the outputs of an expert's `up`
  size_t activation_row_bytes = 0;
  size_t cache_split_bytes = 0;  // all layers' keys and values for one split

 private:
  void add(const EsOperator& op, std::vector<int>& widths);
  void add_attention(const EsOperator& op, int input_width);
  void add_experts(const EsOperator& op);
  Matrix add_matrix(const EsMatrix& weight, bool swiglu = false);
  void check_span(int64_t offset, int64_t bytes) const;
  void check_optional_floats(int64_t offset, int count) const;
};

}  // namespace edgespec
