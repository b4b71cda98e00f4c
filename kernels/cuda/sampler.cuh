// A step's last kernel: it chooses the root's next token, follows the child that holds it, and so
// on. Each token joins the penalised ones on the way.
//
// Top-k and top-p each come down to a lowest candidate, which is found bit by bit, without
// sorting. Weights are added as integers, so the order of the threads cannot change a token.
#pragma once

#include "choice.cuh"

namespace edgespec {

constexpr int kSamplerWarps = 8;
constexpr int kSamplerThreads = kSamplerWarps * kWarp;
// The noise lies in [-3.2, 22.9], so a score this far below the best can never win.
constexpr float kOutOfReach = -26.1f;

// The accepted rows from the root on, and the token that follows each.
struct Path {
  int length;
  int rows[kMaxTreeRows];
  int tokens[kMaxTreeRows];
};

struct AcceptArguments {
  ChoiceArguments choice;
  const Prediction* predictions;
  Candidate* candidates;  // room for the whole vocabulary
  Path* path;
};

// The winners' u is close to 1, where a float holds 1 - u better than u.
ES_DEVICE float gumbel_of(u32 bits) {
  const bool is_high = bits >> 31;
  const float nearer_zero = (float(is_high ? ~bits : bits) + 0.5f) * 0x1p-32f;
  return -logf(is_high ? -log1pf(-nearer_zero) : -logf(nearer_zero));
}

struct Sampler {
  ES_DEVICE Sampler(const AcceptArguments& arguments, const Choice& of_step)
      : a(arguments), choice(of_step), rule(choice.rule), spans(a.choice.spans()) {}

  ES_DEVICE int choose(int row_index) {
    index = row_index;
    Candidate own_best = 0;
    for_own_summaries([&](Summary s) { own_best = larger(own_best, s.best); });
    const Candidate best = block_max(own_best);
    if (rule.is_greedy) return id_of(best);
    best_logit = score_of(best);

    const float floor = fmaxf(kOutOfReach, rule.log_min_p);
    const u64 key = choice.noise_key(index);
    const auto with_noise = [&](Candidate c) {
      return score(c) + gumbel_of(derive_key(key, id_of(c)) >> 32);
    };
    Candidate winner = 0;
    const auto compete = [&](Candidate c) {
      if (score(c) >= floor) winner = larger(winner, candidate(with_noise(c), id_of(c)));
    };
    if (choice.has_top_k() || choice.has_top_p()) {
      const Candidate lowest = lowest_allowed(own_best);
      for_listed_from(lowest, compete);
    } else {
      // The slack is for the rounding of the logarithms.
      const float to_beat = with_noise(best) - 0.001f;
      const auto may_win = [&](Summary s) {
        return score(s.best) >= floor && score(s.best) + gumbel_of(s.luckiest) >= to_beat;
      };
      for_each_token(may_win, compete);
    }
    return id_of(block_max(winner));
  }

  ES_DEVICE Candidate lowest_allowed(Candidate own_best) {
    // First a cheap bound, which leaves a short list.
    Candidate lowest = 0;
    float floor = kOutOfReach;
    u64 total = 0;
    if (!choice.has_top_k()) {
      for_own_summaries([&](Summary s) { total += weight(s.best, s.total); });
      total = block_sum(total);
      // Those below this weigh less than 1 - top_p all together.
      floor = fminf(0, logf((1 - rule.top_p) * (total * 0x1p-40f) / a.choice.vocab_size)) - 0.01f;
    } else if (rule.top_k <= smaller(kSamplerThreads, spans)) {
      lowest = threshold(rule.top_k, [&](Candidate bound) { return u64(own_best >= bound); });
    }
    list_candidates(lowest, floor);

    const auto from = [&](Candidate bound, bool weighted) {
      u64 sum = 0;
      for_listed_from(bound, [&](Candidate c) { sum += weighted ? weight(c) : 1; });
      return sum;
    };
    if (choice.has_top_k()) {
      if (listed > rule.top_k)
        lowest = threshold(rule.top_k, [&](Candidate b) { return from(b, false); });
      if (!choice.has_top_p()) return lowest;
      total = block_sum(from(lowest, true));
    }
    const u64 needed = smaller(larger(u64(double(total) * rule.top_p), u64(1)), total);
    return larger(lowest, threshold(needed, [&](Candidate b) { return from(b, true); }));
  }

  ES_DEVICE void list_candidates(Candidate lowest, float floor) {
    u32* const count = reinterpret_cast<u32*>(shared_memory() + 2 * kSamplerWarps * sizeof(u64));
    if (thread_index() == 0) store(count, 0u);
    sync_block();  // the count is zero
    const auto qualifies = [&](Candidate c) { return c >= lowest && score(c) >= floor; };
    for_each_token([&](Summary s) { return qualifies(s.best); },
                   [&](Candidate c) {
                     if (qualifies(c)) store(a.candidates + atomic_add(count, 1), c);
                   });
    sync_block();  // the list is whole
    listed = load<u32>(count);
  }

  // The highest bound from which the threads' shares together still reach `needed`.
  template <class Share>
  ES_DEVICE Candidate threshold(u64 needed, Share share_from) {
    Candidate bound = 0;
    ES_NO_UNROLL
    for (int bit = 31 + kIdBits; bit >= 0; --bit) {
      const u64 sum = block_sum(share_from(bound | u64(1) << bit));
      if (sum >= needed) bound |= u64(1) << bit;
      if (sum == needed) break;
    }
    return bound;
  }

  ES_DEVICE float score(Candidate c) const {
    return (score_of(c) - best_logit) * rule.inverse_temperature;
  }
  ES_DEVICE u64 weight(Candidate c, float times = 1) const {
    return u64(choice.weight(score_of(c), best_logit) * times * 0x1p40f);
  }

  ES_DEVICE Summary summary(int span) const {
    return load<Summary>(a.choice.summaries + index * spans + span);
  }

  template <class Visit>
  ES_DEVICE void for_own_summaries(Visit visit) const {
    for (int span = thread_index(); span < spans; span += kSamplerThreads) visit(summary(span));
  }

  template <class Visit>
  ES_DEVICE void for_listed_from(Candidate bound, Visit visit) const {
    for (int i = thread_index(); i < listed; i += kSamplerThreads) {
      const Candidate c = load<Candidate>(a.candidates + i);
      if (c >= bound) visit(c);
    }
  }

  // Of the wanted spans. Likely tokens have low ids, so neighbouring spans go to different warps.
  template <class Filter, class Visit>
  ES_DEVICE void for_each_token(Filter is_wanted, Visit visit) const {
    ES_NO_UNROLL
    for (int base = warp_index(); base < spans; base += kSamplerThreads) {
      const int own = base + lane_index() * kSamplerWarps;
      ES_NO_UNROLL
      for (u32 left = lanes_where(own < spans && is_wanted(summary(own))); left; left &= left - 1) {
        const int span = base + lowest_one(left) * kSamplerWarps;
        const LogitSpan scores = choice.scores(index, span, a.choice.adjustments + span * kSpan);
        ES_UNROLL
        for (int k = 0; k < scores.kEach; ++k) {
          if (scores.has(k)) visit(scores.at(k));
        }
      }
    }
  }

  // Gives the first lanes one warp's value each. Two buffers take turns, so one barrier is enough.
  ES_DEVICE u64 exchange(u64 of_warp) {
    u64* const buffer = reinterpret_cast<u64*>(shared_memory()) + exchanges++ % 2 * kSamplerWarps;
    if (lane_index() == 0) store(buffer + warp_index(), of_warp);
    sync_block();  // every warp's value is written
    return lane_index() < kSamplerWarps ? load<u64>(buffer + lane_index()) : 0;
  }
  ES_DEVICE u64 block_sum(u64 x) { return warp_sum(exchange(warp_sum(x))); }
  ES_DEVICE u64 block_max(u64 x) { return warp_max(exchange(warp_max(x))); }

  const AcceptArguments& a;
  const Choice& choice;
  const Rule& rule;
  const int spans;
  int index = 0, listed = 0;
  float best_logit = 0;
  u32 exchanges = 0;
};

// The first open child of row root + `index` that holds `token`, or 0.
ES_DEVICE int find_child(const Choice& choice, int index, int token) {
  u32 nearest = 0;
  for (int other = index + 1 + lane_index(); other < choice.count; other += kWarp) {
    const bool is_child = choice.path_to(other) == (choice.path_to(index) | u64(1) << other);
    if (is_child && choice.token_at(other) == token && choice.a.open_rows >> other & 1) {
      nearest = larger(nearest, u32(kMaxTreeRows - other));
    }
  }
  return (kMaxTreeRows - warp_max(nearest)) % kMaxTreeRows;
}

// One block.
ES_KERNEL(kSamplerThreads, 1)
void accept(const AcceptArguments a) {
  const Choice choice(a.choice);
  await_previous_kernel();
  Sampler sampler(a, choice);
  int length = 0;
  ES_NO_UNROLL
  for (int index = 0; index < choice.count;) {
    const int row = choice.rule.root + index;
    const int chosen =
        choice.needs_logits() ? sampler.choose(index) : load<int>(a.predictions[row].ids);
    const int token = clamp(chosen, 0, a.choice.vocab_size - 1);
    if (thread_index() == 0) {
      store(a.path->rows + length, row);
      store(a.path->tokens + length, token);
      // The next choice passes a barrier before it reads this.
      u32* const marks = &a.choice.adjustments[token].marks;
      if (choice.rule.is_adjusted) store(marks, load<u32>(marks) + kUseMark + kSeenMark);
    }
    ++length;
    index = find_child(choice, index, token);
    if (index == 0) break;
  }
  if (thread_index() == 0) store(&a.path->length, length);
}

}  // namespace edgespec
