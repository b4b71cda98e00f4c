// The pass over the vocabulary that sampling needs, for all rows at once and on all SMs. It sums up
// each span's scores, so that `accept` can skip most spans.
#pragma once

#include "choice.cuh"

namespace edgespec {

constexpr int kSurveyThreads = 256;
constexpr int kSurveySpans = 16;

// The history's adjustments for this block's tokens, and those of the path below the root.
ES_DEVICE void gather_adjustments(const Choice& choice, int index, int first, Adjustment* own) {
  constexpr u32 kTokens = kSurveySpans * kSpan;
  const ChoiceArguments& a = choice.a;
  for (u32 i = thread_index(); i < kTokens; i += kSurveyThreads) store(own + i, Adjustment{});
  sync_block();  // they are zero
  const int biases = clamp(choice.rule.biases, 0, a.most_entries);
  const int entries = biases + clamp(choice.rule.marks, 0, a.most_entries - biases);
  for (int i = thread_index(); i < entries; i += kSurveyThreads) {
    const TokenValue entry = load<TokenValue>(a.lists + i);
    if (u32(entry.token - first) >= kTokens) continue;
    // A token has one bias at most, so adding its bits to zero stores it.
    u32* const words = reinterpret_cast<u32*>(own + (entry.token - first));
    atomic_add(words + (i >= biases), entry.value);
  }
  const int other = thread_index();
  if (other > 0 && other <= index && choice.path_to(index) >> other & 1) {
    const u32 token = choice.token_at(other) - first;
    if (token < kTokens) atomic_add(&own[token].marks, kUseMark + kSeenMark);
  }
  sync_block();  // they are whole
}

// Grid: (runs of 16 spans, rows from the root on).
ES_KERNEL(kSurveyThreads, 2)
void survey(const ChoiceArguments a) {
  const Choice choice(a);
  const int index = block_index().y, first_span = block_index().x * kSurveySpans;
  await_previous_kernel();
  if (index >= choice.count || !(a.open_rows >> index & 1) || !choice.needs_logits()) return;
  Adjustment* const adjustments = reinterpret_cast<Adjustment*>(shared_memory());
  if (choice.rule.is_adjusted) gather_adjustments(choice, index, first_span * kSpan, adjustments);

  const bool is_unbounded = !choice.rule.is_greedy && !choice.has_top_k();
  const u64 key = choice.noise_key(index);
  const int end = smaller(first_span + kSurveySpans, a.spans());
  for (int span = first_span + warp_index(); span < end; span += kSurveyThreads / kWarp) {
    const Adjustment* own = adjustments + (span - first_span) * kSpan;
    const LogitSpan scores = choice.scores(index, span, own);
    Summary summary = {scores.best(), 0, 0};
    ES_UNROLL
    for (int k = 0; k < scores.kEach; ++k) {
      if (index == 0 && choice.rule.is_adjusted) {
        store(a.adjustments + scores.id(k), load<Adjustment>(own + scores.id(k) % kSpan));
      }
      if (is_unbounded && choice.has_top_p()) {
        summary.total += choice.weight(scores.x[k], score_of(summary.best));
      } else if (is_unbounded) {
        summary.luckiest = larger(summary.luckiest, u32(derive_key(key, scores.id(k)) >> 32));
      }
    }
    if (is_unbounded) summary = {summary.best, warp_sum(summary.total), warp_max(summary.luckiest)};
    if (lane_index() == 0) store(a.summaries + index * a.spans() + span, summary);
  }
}

}  // namespace edgespec
