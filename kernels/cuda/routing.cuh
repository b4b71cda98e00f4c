// From a router's logits to each row's gates, and the list of experts that any row chose.
//
// Rows are routed in batches of up to 64. The union of a batch is numbered in ascending order, and
// an expert's number there is its slot.
#pragma once

#include "step.cuh"

namespace edgespec {

constexpr int kMaxExperts = 512;
constexpr int kRouteWarps = 16;

struct Union {
  int slots_before[kMaxExperts + 1];  // of each expert; after the last, the size of the union
  int experts[kMaxExperts + 3];       // by slot, with room to read ahead
};

struct RouteArguments {
  StepView step;
  const float* logits;  // [row][logit_width]
  const float* gate_scales;
  float* gates;       // [row][experts]; zero where not chosen
  Union* unions;      // one per batch
  u32* experts_read;  // a running total
  int experts, logit_width, top_k, normalise_gates, is_dense;
  float epsilon;
};

// A warp's work on one row. Lane l has the experts l, l + 32, ...
struct RowRouter {
  template <class Visit>
  ES_DEVICE void for_own_experts(Visit visit) const {
    for (int expert = lane_index(); expert < a.experts; expert += kWarp) {
      visit(expert, load<float>(logits + expert));
    }
  }

  // Returns a bit for each of this lane's experts that is chosen.
  ES_DEVICE u32 run(float* gates) const {
    Candidate last = ~Candidate(0);
    float best = 0;
    for (int rank = 0; rank < a.top_k; ++rank) {
      Candidate next = 0;
      for_own_experts([&](int expert, float logit) {
        const Candidate own = candidate(logit, expert);
        if (own < last) next = larger(next, own);
      });
      last = warp_max(next);
      if (rank == 0) best = score_of(last);
    }
    const auto is_chosen = [&](int expert, float logit) {
      return a.top_k ? candidate(logit, expert) >= last : logit > 0;
    };
    const auto raw_gate = [&](float logit) {
      return a.top_k ? fast_exp2((logit - best) * kLog2E) : logit;
    };

    float total = 0;
    for_own_experts([&](int expert, float logit) {
      if (!is_chosen(expert, logit) && (!a.top_k || a.normalise_gates)) return;
      total += a.top_k ? raw_gate(logit) : logit * logit;
    });
    total = warp_sum(total);
    const float inverse_rms = fast_inverse_root(fmaf(total, fast_inverse(a.experts), a.epsilon));
    const float factor = a.top_k ? fast_inverse(total) : a.normalise_gates ? inverse_rms : 1;

    u32 chosen = 0;
    for_own_experts([&](int expert, float logit) {
      const float scale = a.gate_scales ? load<float>(a.gate_scales + expert) : 1;
      store(gates + expert, is_chosen(expert, logit) ? raw_gate(logit) * factor * scale : 0.0f);
      chosen |= u32(is_chosen(expert, logit)) << expert / kWarp;
    });
    return chosen;
  }

  const RouteArguments& a;
  const float* logits;
};

ES_DEVICE void list_union(const RouteArguments& a, u32 wanted, Union* list) {
  int slots = 0;
  for (int first = 0; first <= a.experts; first += kWarp) {
    const int expert = first + lane_index();
    const bool is_wanted = expert < a.experts && (wanted >> first / kWarp & 1);
    u32 lanes = u32(is_wanted) << lane_index();
    ES_UNROLL
    for (int step = 1; step < kWarp; step *= 2) lanes |= shuffle_xor(lanes, step);
    const int slot = slots + count_ones(lanes & ((1u << lane_index()) - 1));
    if (expert <= a.experts) store(&list->slots_before[expert], slot);
    if (is_wanted) store(&list->experts[slot], expert);
    slots += count_ones(lanes);
  }
  if (lane_index() == 0) atomic_add(a.experts_read, slots);
}

// Grid: batches.
ES_KERNEL(kRouteWarps* kWarp, 1)
void route(const RouteArguments a) {
  const int first_row = block_index().x * kMaxTreeRows;
  const int end = smaller(a.step.rows(), first_row + kMaxTreeRows);
  await_previous_kernel();
  u32 wanted = a.is_dense && first_row < end ? ~0u : 0;
  for (int row = first_row + warp_index(); row < end; row += kRouteWarps) {
    wanted |= RowRouter{a, a.logits + row * a.logit_width}.run(a.gates + row * a.experts);
  }
  store(shared_memory() + 4 * thread_index(), wanted);
  sync_block();  // every warp's choices are written
  if (warp_index() > 0) return;
  for (int warp = 1; warp < kRouteWarps; ++warp) {
    wanted |= load<u32>(shared_memory() + 4 * (warp * kWarp + lane_index()));
  }
  list_union(a, wanted, a.unions + block_index().x);
}

}  // namespace edgespec
