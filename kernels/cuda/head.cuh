// The head's product. A block's outputs are one span of the vocabulary, and it leaves that span's
// peak for each row. A prompt's rows store their 8 best tokens there, and no logits.
#pragma once

#include "product.cuh"
#include "shortlist.cuh"
#include "table.cuh"

namespace edgespec {

struct HeadArguments {
  StepView step;
  ProductArguments product;
  float* logits;
  Peak* peaks;            // [row - first_row][span]
  Shortlist* shortlists;  // likewise
  int first_row;
  float soft_cap;  // 0 for none

  // What is not finite stays so, and is reported.
  ES_DEVICE float capped(float logit) const {
    if (!soft_cap || !is_finite(magnitude_of(logit))) return logit;
    return soft_cap * tanhf(logit * fast_inverse(soft_cap));
  }

  ES_DEVICE int vocab_size() const { return product.matrix.width; }
  ES_DEVICE int spans() const { return divide_up(vocab_size(), kSpan); }
  ES_DEVICE float* logits_of(int row) const {
    return logits + u64(row % kMaxTreeRows) * vocab_size();
  }
  ES_DEVICE bool is_coarse() const {
    return step.most_rows <= kMaxTreeRows && load<int>(&step.step->is_coarse);
  }
};

template <class F, int kRows, int kWarpTiles>
ES_DEVICE void head_block(const HeadArguments& a, int stages) {
  const int first_row = a.first_row + block_index().x * kRows, span = block_index().y;
  const int rows = smaller(a.step.rows() - first_row, kRows);
  if (rows <= 0 || first_row + rows <= a.step.first_logit_row()) return await_previous_kernel();
  Product<F, kRows, kWarpTiles> product(a.product, stages, rows);
  if (!product.run(first_row)) return;

  constexpr int kStride = kSpan + 4;  // padded against bank conflicts
  float* const by_row = reinterpret_cast<float*>(shared_memory() + kRingAt);
  product.for_own_outputs(false, [&](Floats4& y, int k, int row, int column) {
    store(by_row + row * kStride + column % kSpan, y.at[k]);
  });
  sync_block();  // each row's logits lie together
  ES_NO_UNROLL
  for (int own = warp_index(); own < rows; own += product.kThreads / kWarp) {
    LogitSpan logits(by_row + own * kStride, span, a.vocab_size());
    if (a.soft_cap) {
      ES_UNROLL
      for (int k = 0; k < logits.kEach; ++k) logits.x[k] = a.capped(logits.x[k]);
    }
    const int row = first_row + own, index = (row - a.first_row) * a.spans() + span;
    const Peak peak = logits.peak();
    if (lane_index() == 0) store(a.peaks + index, peak);
    if (a.step.keeps_logits(row)) {
      ES_UNROLL
      for (int k = 0; k < logits.kEach; ++k) {
        if (logits.has(k)) store(a.logits_of(row) + logits.id(k), logits.x[k]);
      }
    } else {
      const Shortlist list = logits.shortlist();
      if (lane_index() == 0) store(a.shortlists + index, list);
    }
  }
}

// Grid: as for `linear`.
template <int kBits, int kGroup, int kRows, int kWarpTiles, int kStages>
ES_KERNEL(product_threads(kWarpTiles), 2)
void head(const HeadArguments a) {
  using T = Table<kBits, kGroup>;
  if constexpr (T::kHasPlanes) {
    // Its stages are smaller, so the same memory holds more of them.
    constexpr int kCoarseStages = kStages * Product<Planes<false>, kRows, kWarpTiles>::kStageBytes /
                                  Product<Planes<true>, kRows, kWarpTiles>::kStageBytes;
    if (a.is_coarse()) {
      return head_block<Planes<true>, kRows, kWarpTiles>(a, smaller(kCoarseStages, 6));
    }
  }
  head_block<typename T::F, kRows, kWarpTiles>(a, kStages);
}

}  // namespace edgespec
