// A row's scores under the step's rule: its logits after biases, penalties and the grammar's mask.
// The rules and the noise are those of kernels/cpu/sampler.cpp and edgespec/decoding/steering.py.
#pragma once

#include "shortlist.cuh"

namespace edgespec {

// A token's marks count its uses in the answer from this bit on. The bits below are not all zero
// if it is anywhere in the history.
constexpr u32 kUseMark = 256, kSeenMark = 1;

struct alignas(8) Adjustment {
  float bias;
  u32 marks;
};

struct alignas(8) TokenValue {
  int token;
  u32 value;
};

struct alignas(16) Summary {
  Candidate best;
  float total;   // of the weights, relative to the best's; only for top-p without top-k
  u32 luckiest;  // the largest noise, as bits; only without top-k and top-p
};

struct ChoiceArguments {
  StepView step;
  const float* logits;
  const TokenValue* lists;  // the rule's biases, and then its marks
  const u32* masks;         // [row - root][a bit per token]; null in a launch before their upload
  Adjustment* adjustments;  // of every token, at the root
  Summary* summaries;       // [row - root][span]
  u64 open_rows;            // from the root on, a bit for each row that the path may enter
  int vocab_size, most_entries;

  ES_DEVICE int spans() const { return divide_up(vocab_size, kSpan); }
};

// The SplitMix64 finaliser.
ES_DEVICE u64 mix_bits(u64 x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

ES_DEVICE u64 derive_key(u64 key, int index) {
  return mix_bits(key + 0x9e3779b97f4a7c15 * (u64(index) + 1));
}

// The step's rule, and the rows from its root on. In a prompt's chunk, that is only the last row.
struct Choice {
  ES_DEVICE explicit Choice(const ChoiceArguments& arguments)
      : a(arguments), rule(load<Rule>(&a.step.step->rule)) {
    const int rows = a.step.rows();
    const bool has_root = rule.root >= 0 && rule.root < rows &&
                          (a.step.most_rows <= kMaxTreeRows || rule.root == rows - 1);
    count = has_root && !rule.is_masked == !a.masks ? rows - rule.root : 0;
  }

  // Otherwise a row's first prediction is its choice.
  ES_DEVICE bool needs_logits() const {
    return !rule.is_greedy || rule.is_adjusted || rule.is_masked;
  }
  ES_DEVICE bool has_top_k() const { return rule.top_k > 0 && rule.top_k < a.vocab_size; }
  ES_DEVICE bool has_top_p() const { return rule.top_p < 1; }

  // Bit i is set if row root + i is row root + `index` or an ancestor of it.
  ES_DEVICE u64 path_to(int index) const {
    if (a.step.is_chain()) return ~u64(0) >> (63 - index);
    return a.step.ancestors(rule.root + index) >> rule.root;
  }

  ES_DEVICE int token_at(int index) const {
    return clamp(load<int>(&a.step.step->tokens[rule.root + index]), 0, a.vocab_size - 1);
  }

  ES_DEVICE u64 noise_key(int index) const {
    return derive_key(mix_bits(rule.seed), u32(rule.position) + count_ones(path_to(index)) - 1);
  }

  // `adjustments` are the span's own.
  ES_DEVICE LogitSpan scores(int index, int span, const Adjustment* adjustments) const {
    const u64 row_at = u64((rule.root + index) % kMaxTreeRows) * a.vocab_size;
    LogitSpan logits(a.logits + row_at + span * kSpan, span, a.vocab_size);
    ES_UNROLL
    for (int k = 0; k < logits.kEach; ++k) {
      float& x = logits.x[k];
      if (rule.is_adjusted) {
        const Adjustment own = load<Adjustment>(adjustments + lane_index() + k * kWarp);
        x += own.bias;
        if (own.marks >= kUseMark) {
          x -= rule.presence_penalty + rule.frequency_penalty * (own.marks / kUseMark);
        }
        if (own.marks % kUseMark)
          x = x > 0 ? x / rule.repetition_penalty : x * rule.repetition_penalty;
      }
      const int word = (index * a.spans() + span) * logits.kEach + k;
      if (a.masks && !(load<u32>(a.masks + word) >> lane_index() & 1)) x = minus_infinity();
    }
    return logits;
  }

  ES_DEVICE float weight(float score, float best) const {
    if (score == minus_infinity()) return 0;
    return fast_exp2((score - best) * rule.inverse_temperature * kLog2E);
  }

  const ChoiceArguments& a;
  const Rule rule;
  int count;  // of rows; 0 if this launch has nothing to choose
};

}  // namespace edgespec
