// From a router's logits to each row's gates, and to the lists of each expert's rows.
#pragma once

#include "expert_lists.cuh"

namespace edgespec {

constexpr int kMaxExperts = 512;
constexpr int kRouteWarps = kMaxExperts / kWarp;

struct RouteArguments {
  StepView step;
  ExpertLists lists;
  const float* logits;  // [row][logit_width]
  const float* gate_scales;
  float* gates;       // [row][experts]; zero where not chosen
  u32* counter;       // zero between launches
  u32* experts_read;  // a running total
  int logit_width, top_k, normalise_gates, is_dense;
  float epsilon;
};

// A warp's work on one row. Lane l has the experts l, l + 32, ...
struct RowRouter {
  template <class Visit>
  ES_DEVICE void for_own_experts(Visit visit) const {
    for (int expert = lane_index(); expert < a.lists.experts; expert += kWarp) {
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
      return a.top_k ? relative_weight(logit, best) : logit;
    };

    float total = 0;
    for_own_experts([&](int expert, float logit) {
      if (!is_chosen(expert, logit) && (!a.top_k || a.normalise_gates)) return;
      total += a.top_k ? raw_gate(logit) : logit * logit;
    });
    total = warp_sum(total);
    const float inverse_rms =
        fast_inverse_root(fmaf(total, fast_inverse(a.lists.experts), a.epsilon));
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

// The sum over the threads before this one.
ES_DEVICE u64 sum_before(u64 own, u64* of_warps) {
  u64 before = 0, total = own;
  ES_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    const u64 other = u64(shuffle_xor(total >> 32, step)) << 32 | shuffle_xor(u32(total), step);
    if (lane_index() & step) before += other;
    total += other;
  }
  if (lane_index() == 0) store(of_warps + warp_index(), total);
  sync_block();  // every warp's sum is written
  return before + warp_sum(lane_index() < warp_index() ? load<u64>(of_warps + lane_index()) : 0);
}

// A thread lists one expert.
ES_DEVICE void list_experts(const RouteArguments& a, int words) {
  const ExpertLists& lists = a.lists;
  const int expert = thread_index();
  const int own_words = expert < lists.experts ? words : 0;
  int rows = 0;
  for (int word = 0; word < own_words; ++word) rows += count_ones(lists.members_of(expert, word));
  const int tiles = divide_up(rows, lists.tile_rows);
  const u64 before =
      sum_before(u64(tiles) << 32 | rows, reinterpret_cast<u64*>(shared_memory() + 16));
  int pair = u32(before);
  const int first_tile = before >> 32;
  for (int i = 0, done = 0; i < tiles; ++i, done += lists.tile_rows) {
    store(lists.tiles + first_tile + i,
          ExpertTile{expert, pair + done, smaller(rows - done, lists.tile_rows)});
  }
  for (int word = 0; word < own_words; ++word) {
    store(lists.first_pairs + word * lists.experts + expert, pair);
    for (u32 left = lists.members_of(expert, word); left; left &= left - 1) {
      store(lists.pairs + pair++, Pair{expert, lists.first_row + word * kWarp + lowest_one(left)});
    }
  }
  if (expert == kMaxExperts - 1) store(lists.counts, ExpertCounts{pair, first_tile + tiles});
  const int active = count_ones(lanes_where(rows > 0));
  if (lane_index() == 0 && active) atomic_add(a.experts_read, active);
}

// Grid: runs of 32 rows of a batch.
ES_KERNEL(kMaxExperts, 1)
void route(const RouteArguments a) {
  const ExpertLists& lists = a.lists;
  const int first_row = lists.first_row + block_index().x * kWarp;
  const int rows = clamp(a.step.rows() - first_row, 0, kWarp);
  await_previous_kernel();
  u32* const choices =
      reinterpret_cast<u32*>(shared_memory() + 16 + 8 * kRouteWarps);  // [row][lane]
  for (int own = warp_index(); own < rows; own += kRouteWarps) {
    const int row = first_row + own;
    const u32 chosen =
        RowRouter{a, a.logits + row * a.logit_width}.run(a.gates + row * lists.experts);
    store(choices + own * kWarp + lane_index(), a.is_dense ? ~0u : chosen);
  }
  sync_block();  // every row's choices are written
  if (thread_index() < lists.experts) {
    u32 members = 0;
    for (int own = 0; own < rows; ++own) {
      members |= (load<u32>(choices + own * kWarp + lane_index()) >> warp_index() & 1) << own;
    }
    store(lists.members + block_index().x * lists.experts + thread_index(), members);
  }
  const int blocks = grid_size().x;
  if (blocks == 1 || arrives_last(a.counter, blocks)) list_experts(a, blocks);
}

}  // namespace edgespec
