#pragma once

#include "../simd/lanes.h"

namespace edgespec {
namespace {

// The best ES_TOP_K logits, lowest id first on ties, with their softmax probabilities. Those
// are NaN if any logit is not finite.
void top_k(const float* logits, int count, int32_t* ids, float* probabilities) {
  constexpr float kLowest = -__FLT_MAX__;
  constexpr int kStride = 4 * kLanes;
  float best[ES_TOP_K];
  for (int rank = 0; rank < ES_TOP_K; ++rank) {
    best[rank] = kLowest;
    ids[rank] = 0;
  }
  Lanes zero_if_finite = splat(0);
  for (int start = 0; start < count; start += kStride) {
    const int end = smaller(start + kStride, count);
    Lanes highest = splat(kLowest);
    for (int i = start; i < end; i += kLanes) {
      const Lanes x = load_first(logits + i, end - i, kLowest);
      zero_if_finite = zero_if_finite + x * splat(0);
      highest = max(highest, x);
    }
    if (!(max_of(highest) > best[ES_TOP_K - 1])) continue;
    for (int id = start; id < end; ++id) {
      int rank = ES_TOP_K - 1;
      if (!(logits[id] > best[rank])) continue;
      for (; rank > 0 && logits[id] > best[rank - 1]; --rank) {
        best[rank] = best[rank - 1];
        ids[rank] = ids[rank - 1];
      }
      best[rank] = logits[id];
      ids[rank] = id;
    }
  }
  const Lanes top = splat(best[0]);
  Lanes total = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    total = total + exp(load_first(logits + i, count - i, kLowest) - top);
  }
  store_first(probabilities, ES_TOP_K,
              exp(load_first(best, ES_TOP_K) - top) / splat(sum_of(total + zero_if_finite)));
}

}  // namespace
}  // namespace edgespec
