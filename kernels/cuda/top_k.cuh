// Each row's 8 best logits with their softmax probabilities: all that a usual step copies back.
//
// Up to 32 blocks share a row. Threads, warps and blocks each reduce to a sorted list of 8.
#pragma once

#include "step.cuh"

namespace edgespec {

constexpr int kTopK = 8;
constexpr int kTopKThreads = 256;

// The probabilities are NaN if any logit of the row is not finite.
struct Prediction {
  int ids[kTopK];
  float probabilities[kTopK];
};

struct alignas(16) Shortlist {
  Candidate best[kTopK];
  float total;  // of exp(logit - the best one)
};

struct TopKArguments {
  StepView step;
  const float* logits;  // its row 0 is `first_row`
  Prediction* predictions;
  Shortlist* shortlists;  // [row][block]
  u32* counters;          // one per row, zero between launches
  int vocab_size, first_row;
};

ES_DEVICE float relative_weight(float logit, float best) {
  return fast_exp2((logit - best) * kLog2E);
}

// Leaves the best of all lanes' lists in every lane.
ES_DEVICE Shortlist merge_in_warp(Shortlist own) {
  const bool is_empty = own.best[0] == 0;
  const float own_best = score_of(own.best[0]);
  Shortlist merged;
  ES_UNROLL
  for (int rank = 0; rank < kTopK; ++rank) {
    merged.best[rank] = warp_max(own.best[0]);
    if (merged.best[rank] != own.best[0]) continue;
    ES_UNROLL
    for (int i = 0; i < kTopK; ++i) own.best[i] = i + 1 < kTopK ? own.best[i + 1] : 0;
  }
  merged.total =
      warp_sum(is_empty ? 0 : own.total * relative_weight(own_best, score_of(merged.best[0])));
  return merged;
}

ES_DEVICE Shortlist scan_logits(const float* logits, int first, int stride, int vocab_size) {
  constexpr int kInFlight = 8;
  Shortlist own = {};
  float best = minus_infinity();
  ES_NO_UNROLL
  for (int base = first; base < vocab_size; base += kInFlight * stride) {
    float x[kInFlight], top = best;
    ES_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const int id = base + k * stride;
      x[k] = id < vocab_size ? load<float>(logits + id) : minus_infinity();
      top = fmaxf(top, x[k]);
    }
    own.total *= relative_weight(best, top);
    best = top;
    ES_UNROLL
    for (int k = 0; k < kInFlight; ++k) {
      const int id = base + k * stride;
      if (id >= vocab_size) break;
      own.total += is_finite(magnitude_of(x[k])) ? relative_weight(x[k], best) : not_a_number();
      Candidate next = candidate(x[k], id);
      if (next < own.best[kTopK - 1]) continue;
      ES_UNROLL
      for (int rank = 0; rank < kTopK; ++rank) {
        const Candidate here = own.best[rank];
        own.best[rank] = larger(here, next);
        next = smaller(here, next);
      }
    }
  }
  return own;
}

// Grid: (blocks that share a row, rows).
ES_KERNEL(kTopKThreads, 2)
void top_k(const TopKArguments a) {
  const int blocks = grid_size().x, index = block_index().y, row = a.first_row + index;
  const bool is_asked = row < a.step.rows() && row >= a.step.first_logit_row();
  await_previous_kernel();
  if (!is_asked) return;

  Shortlist* const of_warps = reinterpret_cast<Shortlist*>(shared_memory() + 16);
  Shortlist* const of_blocks = a.shortlists + index * blocks;
  const int lane = lane_index();
  Shortlist list = merge_in_warp(scan_logits(a.logits + u64(index) * a.vocab_size,
                                             block_index().x * kTopKThreads + thread_index(),
                                             blocks * kTopKThreads, a.vocab_size));
  if (lane == 0) store(of_warps + warp_index(), list);
  sync_block();  // every warp's list is written
  if (warp_index() == 0) {
    list =
        merge_in_warp(lane < kTopKThreads / kWarp ? load<Shortlist>(of_warps + lane) : Shortlist{});
    if (lane == 0) store(of_blocks + block_index().x, list);
  }
  const bool is_last =
      arrives_last(a.counters + index, blocks, reinterpret_cast<u32*>(shared_memory()));
  if (!is_last || warp_index() > 0) return;

  list = merge_in_warp(lane < blocks ? load<Shortlist>(of_blocks + lane) : Shortlist{});
  const float inverse = fast_inverse(list.total);
  ES_UNROLL
  for (int rank = 0; rank < kTopK; ++rank) {
    if (lane != rank) continue;
    const float weight = relative_weight(score_of(list.best[rank]), score_of(list.best[0]));
    store(&a.predictions[row].ids[rank], smaller(id_of(list.best[rank]), a.vocab_size - 1));
    store(&a.predictions[row].probabilities[rank], weight * inverse);
  }
}

}  // namespace edgespec
