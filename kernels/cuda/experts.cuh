// An expert's product with the rows that chose it, and no others.
//
//   route               lists each expert's rows (routing.cuh)
//   multiply_experts    the `up` matrices, into a result per pair
//   activate_experts    the activation times the gate, as records
//   multiply_experts    the `down` matrices likewise, and then
//   combine_experts     adds each row's results in the order of their experts
//
// With ReLU routing, narrow_experts.cuh takes the place of the last two. A pair's result does not
// depend on the other pairs, and adding the zeros of `--dense-experts` changes no bit. Grids fit
// the most pairs that can occur, and surplus blocks end at once.
#pragma once

#include "expert_lists.cuh"
#include "product.cuh"

namespace edgespec {

struct ExpertArguments {
  ProductArguments product;  // with the first expert's matrix
  ExpertLists lists;
  i64 stride;       // bytes from one expert's matrices to the next one's
  float* output;    // [pair][width]
  int reads_pairs;  // whether the records are those of pairs, and not of rows
};

template <class F, int kRows, int kWarpTiles>
ES_DEVICE void expert_block(const ExpertArguments& a, int stages) {
  using P = Product<F, kRows, kWarpTiles, true>;
  await_previous_kernel();
  if (block_index().x >= load<int>(&a.lists.counts->tiles)) return;
  const ExpertTile tile = load<ExpertTile>(a.lists.tiles + block_index().x);
  const int pair = tile.first_pair + smaller(P::copied_row(), tile.rows - 1);
  P product(a.product, stages, tile.rows, tile.expert * a.stride);
  if (!product.run(a.reads_pairs ? pair : load<int>(&a.lists.pairs[pair].row))) return;
  product.for_own_outputs(false, [&](Floats4& y, int k, int row, int column) {
    store(a.output + u64(tile.first_pair + row) * a.product.matrix.width + column, y.at[k]);
  });
}

// Grid: (tiles of pairs, runs of 8 tiles of weights, splits).
template <int kBits, int kGroup, int kRows, int kWarpTiles, int kStages>
ES_KERNEL(product_threads(kWarpTiles), 2)
void multiply_experts(const ExpertArguments a) {
  expert_block<Format<kBits, kGroup>, kRows, kWarpTiles>(a, kStages);
}

}  // namespace edgespec
