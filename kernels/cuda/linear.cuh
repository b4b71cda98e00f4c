// Optional RMSNorm, a matrix product, then optional bias, SwiGLU or GeGLU, and residual.
#pragma once

#include "product.cuh"

namespace edgespec {

struct LinearArguments {
  StepView step;
  ProductArguments product;
  const float* bias;
  const float* residual;
  float* output;
  Consumer consumer;
  u32* span_counters;  // one per span of a run of rows, zero between launches
  int swiglu, is_gelu;
};

template <class F, int kRows, int kWarpTiles>
ES_DEVICE void linear_block(const LinearArguments& a, int stages) {
  const int first_row = block_index().x * kRows, width = a.product.matrix.width;
  const int rows = smaller(a.step.rows() - first_row, kRows);
  if (rows <= 0) return await_previous_kernel();
  Product<F, kRows, kWarpTiles> product(a.product, stages, rows);
  if (!product.run(first_row)) return;

  if (a.bias) {
    product.for_own_outputs(a.swiglu, [&](Floats4& y, int k, int, int column) {
      y.at[k] += load<float>(a.bias + column + (a.swiglu && k >= 2 ? width : 0));
    });
  }
  if (a.swiglu) {
    product.for_own_outputs(true, [&](Floats4& y, int k, int, int) {
      if (k < 2) y.at[k] *= passed_share(y.at[k], a.is_gelu) * y.at[k + 2];
    });
  }
  // All loads come before all stores, or each would wait for the one before.
  if (a.residual) {
    product.for_own_outputs(a.swiglu, [&](Floats4& y, int k, int row, int column) {
      y.at[k] += load<float>(a.residual + (first_row + row) * width + column);
    });
  }
  product.for_own_outputs(a.swiglu, [&](Floats4& y, int k, int row, int column) {
    if (k < 2 || !a.swiglu) store(a.output + (first_row + row) * width + column, y.at[k]);
  });

  if (!a.consumer.records.data) return;
  // With SwiGLU, two blocks make a span.
  const int span = block_index().y >> a.swiglu;
  const int blocks = smaller(1 << a.swiglu, grid_size().y - (span << a.swiglu));
  if (!arrives_last(a.span_counters + span * grid_size().x + block_index().x, blocks)) return;
  hand_over_rows(a.consumer, a.output, width, span, first_row, first_row + rows, product.kThreads);
}

// Grid: (runs of kRows rows, runs of 8 tiles, splits). Blocks that share weights run together.
template <int kBits, int kGroup, int kRows, int kWarpTiles, int kStages>
ES_KERNEL(product_threads(kWarpTiles), kBits == 4 && kRows == 8 ? 3 : 2)
void linear(const LinearArguments a) {
  linear_block<Format<kBits, kGroup>, kRows, kWarpTiles>(a, kStages);
}

}  // namespace edgespec
