// Each row's 8 best logits with their softmax probabilities: all that a usual step copies back.
//
// They lie in the 8 spans with the highest peaks. After a coarse pass of the head, each token that
// could still be the best is computed again in full, and gets the very bits of a full pass. How
// many those are depends on the row alone. The tail stays coarse, so this serves greedy choices
// and the drafter, but no sampling.
#pragma once

#include "head.cuh"

namespace edgespec {

constexpr int kPredictWarps = 8;
// A token is computed again unless it lies this many standard deviations below the best.
constexpr float kCoarseMargin = 4.5f;

// What the low nibbles add to a logit has a variance of about
// of_tokens[token] x the sum over groups of of_groups[group] x |the group's activations|^2.
struct CoarseVariances {
  const float* of_groups;
  const float* of_tokens;
  const float* of_spans;  // the largest of each span's tokens
};

struct PredictArguments {
  HeadArguments head;
  CoarseVariances variances;  // null without planes
  Prediction* predictions;
};

struct Predictor {
  // Shared memory: two lists and sums per warp, which take turns, and a queue of tokens per warp.
  static constexpr int kSumsAt = 2 * kPredictWarps * sizeof(Shortlist);
  static constexpr int kQueuesAt = kSumsAt + 2 * kPredictWarps * 4;
  static constexpr int kQueueLength = kTileOutputs + kSpan;
  static constexpr int kThreads = kPredictWarps * kWarp;

  ES_DEVICE Predictor(const PredictArguments& arguments, int own_row)
      : a(arguments),
        head(a.head),
        row(own_row),
        first_span((row - head.first_row) * head.spans()) {}

  ES_DEVICE void run() {
    Shortlist list = {};
    for_own_peaks([&](Peak peak) { list.insert(peak.best); });
    list = merge_in_block(merge_in_warp(list));
    reference = score_of(list.best[0]);
    float total = 0;
    for_own_peaks([&](Peak peak) { total += peak.total * weight(score_of(peak.best)); });
    list = merge_in_block(shortlist_of(entry(list, warp_index())));
    if (a.variances.of_tokens && head.is_coarse()) list = rescore(list, total);

    const float inverse = fast_inverse(sum_in_block(total));
    if (thread_index() >= kTopK) return;
    const Candidate own = entry(list, thread_index());
    store(&a.predictions[row].ids[thread_index()], smaller(id_of(own), head.vocab_size() - 1));
    store(&a.predictions[row].probabilities[thread_index()], weight(score_of(own)) * inverse);
  }

  ES_DEVICE float weight(float logit) const { return relative_weight(logit, reference); }
  ES_DEVICE Peak peak_of(int span) const { return load<Peak>(head.peaks + first_span + span); }
  ES_DEVICE LogitSpan logits_of(int span) const {
    return {head.logits_of(row) + span * kSpan, span, head.vocab_size()};
  }

  template <class Visit>
  ES_DEVICE void for_own_peaks(Visit visit) const {
    for (int span = thread_index(); span < head.spans(); span += kThreads) visit(peak_of(span));
  }

  // An index into registers must be a constant.
  ES_DEVICE static Candidate entry(const Shortlist& list, int rank) {
    Candidate found = 0;
    ES_UNROLL
    for (int i = 0; i < kTopK; ++i) found |= i == rank ? list.best[i] : 0;
    return found;
  }

  ES_DEVICE Shortlist shortlist_of(Candidate peak) const {
    if (peak == 0) return {};
    const int span = id_of(peak) / kSpan;
    if (head.step.keeps_logits(row)) return logits_of(span).shortlist();
    return load<Shortlist>(head.shortlists + first_span + span);
  }

  ES_DEVICE Shortlist merge_in_block(const Shortlist& of_warp) {
    Shortlist* const lists =
        reinterpret_cast<Shortlist*>(shared_memory()) + merges++ % 2 * kPredictWarps;
    if (lane_index() == 0) store(lists + warp_index(), of_warp);
    sync_block();  // every warp's list is written
    return merge_in_warp(lane_index() < kPredictWarps ? load<Shortlist>(lists + lane_index())
                                                      : Shortlist{});
  }

  ES_DEVICE float sum_in_block(float own) {
    float* const parts =
        reinterpret_cast<float*>(shared_memory() + kSumsAt) + sums++ % 2 * kPredictWarps;
    own = warp_sum(own);
    if (lane_index() == 0) store(parts + warp_index(), own);
    sync_block();  // every warp's sum is written
    return warp_sum(load<float>(parts + lane_index() % kPredictWarps), kPredictWarps);
  }

  // The part of a coarse logit's variance that depends on the row.
  ES_DEVICE float variance_of_row() {
    const Records& source = head.product.source;
    float sum = 0;
    for (int group = thread_index(); group < 4 * head.product.matrix.chunks; group += kThreads) {
      const u8* record = source.at(group / 4, row);
      float squares = 0;
      ES_UNROLL
      for (int piece = 0; piece < 4; ++piece) {
        const auto halves = load<Pack<u16, 8>>(record + group % 4 * 64 + piece * 16);
        ES_UNROLL
        for (int i = 0; i < 8; ++i)
          squares = fmaf(from_half(halves.at[i]), from_half(halves.at[i]), squares);
      }
      const float scale = load<float>(record + 2 * kWideChunk) * inverse_rms;
      sum += squares * scale * scale * load<float>(a.variances.of_groups + group);
    }
    return sum_in_block(sum);
  }

  // How far a logit lay below the best before the soft cap, at least. The floor of the slope keeps
  // in reach those that the cap rounds to the same number.
  ES_DEVICE float uncapped_gap(float logit) const {
    if (!head.soft_cap) return reference - logit;
    const float level = fmaxf(logit, 0) * fast_inverse(head.soft_cap);
    return (reference - logit) * fast_inverse(fmaxf(fmaf(-level, level, 1), 1e-3f));
  }

  // Returns the best in full, and corrects this thread's share of the total for them.
  ES_DEVICE Shortlist rescore(const Shortlist& coarse, float& total) {
    const auto squares = [&](int chunk) {
      return load<float>(head.product.source.at(chunk, row) + 2 * kWideChunk + 4);
    };
    inverse_rms = head.product.inverse_rms(sum_in_order(head.product.matrix.chunks, squares));
    const float reach = kCoarseMargin * kCoarseMargin * variance_of_row();
    const float of_best = load<float>(a.variances.of_tokens + id_of(coarse.best[0]));
    const auto may_matter = [&](Candidate c, const float* variance) {
      const float gap = uncapped_gap(score_of(c));
      return c &&
             (c >= coarse.best[kTopK - 1] || gap * gap < reach * (load<float>(variance) + of_best));
    };

    int* const queue =
        reinterpret_cast<int*>(shared_memory() + kQueuesAt) + warp_index() * kQueueLength;
    Shortlist exact = {};
    int queued = 0;
    const auto drain_to = [&](int most) {
      sync_warp();  // the queue is written
      ES_NO_UNROLL
      for (; queued > most; queued -= smaller(queued, kTileOutputs)) {
        const int count = smaller(queued, kTileOutputs);
        rescore_tile(queue + queued - count, count, exact, total);
      }
      sync_warp();  // and read
    };
    // Likely tokens have low ids, so neighbouring spans go to different warps.
    ES_NO_UNROLL
    for (int base = warp_index(); base < head.spans(); base += kThreads) {
      const int own = base + lane_index() * kPredictWarps;
      u32 wanted = lanes_where(own < head.spans() &&
                               may_matter(peak_of(own).best, a.variances.of_spans + own));
      ES_NO_UNROLL
      for (; wanted; wanted &= wanted - 1) {
        const LogitSpan logits = logits_of(base + lowest_one(wanted) * kPredictWarps);
        ES_UNROLL
        for (int k = 0; k < logits.kEach; ++k) {
          const bool matters = may_matter(logits.at(k), a.variances.of_tokens + logits.id(k));
          const u32 lanes = lanes_where(matters);
          if (matters) store(queue + queued + rank_among(lanes), logits.id(k));
          queued += count_ones(lanes);
        }
        drain_to(kTileOutputs - 1);
      }
    }
    drain_to(0);
    return merge_in_block(merge_in_warp(exact));
  }

  // Up to 16 tokens as one tile, with the arithmetic of Product. Every column is this row.
  ES_DEVICE void rescore_tile(const int* tokens, int count, Shortlist& exact, float& total) const {
    constexpr int kInFlight = 4;
    const Matrix& table = head.product.matrix;
    const int g = lane_index() / 4, t = lane_index() % 4;
    const int own[2] = {load<int>(tokens + smaller(g, count - 1)),
                        load<int>(tokens + smaller(g + 8, count - 1))};
    float sum[2] = {};
    ES_NO_UNROLL
    for (int first = 0; first < table.chunks; first += kInFlight) {
      Planes<false> parts[2 * kInFlight];
      ES_UNROLL
      for (int k = 0; k < 4 * kInFlight; ++k) {
        const bool exists = first + k / 4 < table.chunks && g + k % 2 * 8 < count;
        if (exists) parts[k / 2].gather(table, own[k % 2], first * kWideChunk + k / 2 * 64, k % 2);
      }
      ES_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        if (first + k >= table.chunks) break;
        const u8* record = head.product.source.at(first + k, row);
        Floats4 of_chunk = {};
        ES_UNROLL
        for (int pair = 0; pair < 4; ++pair) {
          Words4 operands[2];
          parts[2 * k + pair / 2].expand(pair % 2, operands);
          const u8* x = record + 64 * pair + 4 * t;
          mma_fp16(of_chunk, operands[0], load<u32>(x), load<u32>(x + 16));
          mma_fp16(of_chunk, operands[1], load<u32>(x + 32), load<u32>(x + 48));
        }
        const float scale = load<float>(record + 2 * kWideChunk);
        sum[0] = fmaf(of_chunk.at[0], scale, sum[0]);
        sum[1] = fmaf(of_chunk.at[2], scale, sum[1]);
      }
    }
    if (t >= 2 || g + 8 * t >= count) return;
    const int token = t ? own[1] : own[0];
    const float logit = head.capped((t ? sum[1] : sum[0]) *
                                    Planes<false>::factor(table.factors, token) * inverse_rms);
    exact.insert(candidate(logit, token));
    total += weight(logit) - weight(load<float>(head.logits_of(row) + token));
  }

  const PredictArguments& a;
  const HeadArguments& head;
  const int row, first_span;
  float reference = 0;  // the logit whose weight is 1
  float inverse_rms = 1;
  u32 merges = 0, sums = 0;
};

// Grid: rows.
ES_KERNEL(kPredictWarps* kWarp, 1)
void predict(const PredictArguments a) {
  const int row = a.head.first_row + block_index().x;
  const bool is_asked = row < a.head.step.rows() && row >= a.head.step.first_logit_row();
  await_previous_kernel();
  if (is_asked) Predictor(a, row).run();
}

}  // namespace edgespec
