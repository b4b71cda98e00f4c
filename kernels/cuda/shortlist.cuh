// The 8 best tokens of a span of logits, of a warp and of a block.
#pragma once

#include "activations.cuh"

namespace edgespec {

constexpr int kTopK = 8;

// The probabilities are NaN if any logit of the row is not finite.
struct Prediction {
  int ids[kTopK];
  float probabilities[kTopK];
};

// Sorted, and filled up with zeros.
struct alignas(16) Shortlist {
  ES_DEVICE void insert(Candidate next) {
    ES_UNROLL
    for (int rank = 0; rank < kTopK; ++rank) {
      const Candidate here = best[rank];
      best[rank] = larger(here, next);
      next = smaller(here, next);
    }
  }

  Candidate best[kTopK];
};

// Leaves the best of all lanes' lists in every lane.
ES_DEVICE Shortlist merge_in_warp(Shortlist own) {
  Shortlist merged;
  ES_UNROLL
  for (int rank = 0; rank < kTopK; ++rank) {
    merged.best[rank] = warp_max(own.best[0]);
    if (merged.best[rank] != own.best[0]) continue;
    ES_UNROLL
    for (int i = 0; i < kTopK; ++i) own.best[i] = i + 1 < kTopK ? own.best[i + 1] : 0;
  }
  return merged;
}

// Of a span of one row.
struct alignas(16) Peak {
  Candidate best;
  float total;  // of exp(logit - the best one); NaN if any logit is not finite
};

// A warp's view of a span of logits. Lane l has the tokens l, l + 32, ...
struct LogitSpan {
  static constexpr int kEach = kSpan / kWarp;

  // `logits` are the span's own. Past the vocabulary, they are minus infinity.
  ES_DEVICE LogitSpan(const float* logits, int span, int vocab_size)
      : first(span * kSpan + lane_index()), end(vocab_size) {
    ES_UNROLL
    for (int k = 0; k < kEach; ++k) {
      x[k] = has(k) ? load<float>(logits + lane_index() + k * kWarp) : minus_infinity();
    }
  }

  ES_DEVICE int id(int k) const { return first + k * kWarp; }
  ES_DEVICE bool has(int k) const { return id(k) < end; }
  ES_DEVICE Candidate at(int k) const { return has(k) ? candidate(x[k], id(k)) : 0; }

  ES_DEVICE Candidate best() const {
    Candidate own = 0;
    ES_UNROLL
    for (int k = 0; k < kEach; ++k) own = larger(own, at(k));
    return warp_max(own);
  }

  ES_DEVICE Peak peak() const {
    Peak result = {best(), 0};
    ES_UNROLL
    for (int k = 0; k < kEach; ++k) {
      const float weight = relative_weight(x[k], score_of(result.best));
      if (has(k)) result.total += is_finite(magnitude_of(x[k])) ? weight : not_a_number();
    }
    result.total = warp_sum(result.total);
    return result;
  }

  ES_DEVICE Shortlist shortlist() const {
    Shortlist own = {};
    ES_UNROLL
    for (int k = 0; k < kEach; ++k) own.insert(at(k));
    return merge_in_warp(own);
  }

  int first, end;
  float x[kEach];
};

}  // namespace edgespec
