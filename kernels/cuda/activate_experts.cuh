// Between an expert's two products: the activation times the gate, as a record for each pair.
#pragma once

#include "activations.cuh"
#include "expert_lists.cuh"

namespace edgespec {

constexpr int kActivateWarps = 4;

struct ActivateArguments {
  ExpertLists lists;
  const float* projected;  // [pair][width], or twice that if gated
  const float* means;      // a column of the router's logits, or null
  const float* gates;
  const float* norm;
  const float* factors;  // of the first expert's narrow int4 `down`, or null
  i64 stride;
  Records records;  // each carries its row, in the place of the squares
  int width, logit_width, is_gated, is_gelu;
  float epsilon;
};

// A warp's work: 256 values of a pair, of which this lane takes 8 from `first` on.
ES_DEVICE void activate(const ActivateArguments& a, int index, int first) {
  const Pair pair = load<Pair>(a.lists.pairs + index);
  const float gate = load<float>(a.gates + pair.row * a.lists.experts + pair.expert);
  Eight result = {};
  if (gate != 0) {
    const float* z = a.projected + (u64(index) * a.width << a.is_gated);
    const float mean = a.means ? load<float>(a.means + pair.row * a.logit_width) : 0;
    const Eight values = load_eight(z, first, a.width);
    Eight gain = {}, ups = {};
    if (a.is_gated) ups = load_eight(z + a.width, first, a.width);
    float inverse_rms = 1;
    if (a.norm) {
      gain = load_eight(a.norm, first, a.width);
      float squares = 0;
      for (int i = lane_index(); i < a.width; i += kWarp) {
        const float centred = load<float>(z + i) - mean;
        squares = fmaf(centred, centred, squares);
      }
      inverse_rms = fast_inverse_root(fmaf(warp_sum(squares), fast_inverse(a.width), a.epsilon));
    }
    ES_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float x = (values.at[i] - mean) * (a.norm ? inverse_rms * gain.at[i] : 1);
      const float activated = x * passed_share(x, a.is_gelu) * (a.is_gated ? ups.at[i] : 1);
      if (first + i < a.width) result.at[i] = activated * gate;
    }
  }
  const float factor = a.factors ? load<float>(a.factors + pair.expert * a.stride / 4) : 1;
  write_eight(a.records, index, first, has_record(a.records, first, a.width), result, factor,
              pair.row);
}

// Grid: any number of blocks.
ES_KERNEL(kActivateWarps* kWarp, 1)
void activate_experts(const ActivateArguments a) {
  constexpr int kPiece = 8 * kWarp;
  await_previous_kernel();
  const int pieces = divide_up(a.width, kPiece), end = load<int>(&a.lists.counts->pairs) * pieces;
  ES_NO_UNROLL
  for (int i = block_index().x * kActivateWarps + warp_index(); i < end;
       i += grid_size().x * kActivateWarps) {
    activate(a, i / pieces, i % pieces * kPiece + 8 * lane_index());
  }
}

}  // namespace edgespec
