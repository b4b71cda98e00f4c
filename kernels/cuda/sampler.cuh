// Seeded sampling from one row of logits, with the rules and the noise of kernels/cpu/sampler.cpp.
//
// Top-k and top-p each come down to a lowest candidate, which is found bit by bit, without
// sorting. Weights are added as integers, so the order of the threads cannot change a token.
#pragma once

#include "common.cuh"

namespace edgespec {

constexpr int kSamplerThreads = 1024;
// The noise lies in [-3.2, 22.9], so a score this far below the best can never win.
constexpr float kOutOfReach = -26.1f;

struct SamplerArguments {
  const float* logits;
  const int* penalised;   // distinct ids
  float* scores;          // room for a copy of the logits
  Candidate* candidates;  // room for the whole vocabulary
  int* token;
  u64 seed;
  int position, vocab_size, penalised_count;
  int top_k;  // 0 keeps all
  float inverse_temperature;
  int is_greedy;
  float top_p, log_min_p, repetition_penalty;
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

// The winners' u is close to 1, where a float holds 1 - u better than u.
ES_DEVICE float gumbel_noise(u64 key, int id) {
  const u32 bits = derive_key(key, id) >> 32;
  const bool is_high = bits >> 31;
  const float nearer_zero = (float(is_high ? ~bits : bits) + 0.5f) * 0x1p-32f;
  return -logf(is_high ? -log1pf(-nearer_zero) : -logf(nearer_zero));
}

struct Sampler {
  ES_DEVICE explicit Sampler(const SamplerArguments& arguments) : a(arguments), logits(a.logits) {}

  ES_DEVICE int choose() {
    if (a.penalised_count > 0) apply_penalty();
    Candidate own_best = 0;
    for_each_token([&](Candidate c) { own_best = larger(own_best, c); });
    const Candidate best = block_max(own_best);
    if (a.is_greedy) return id_of(best);
    best_logit = score_of(best);

    const Candidate lowest = lowest_allowed(own_best);
    const float floor = fmaxf(kOutOfReach, a.log_min_p);
    const u64 key = derive_key(mix_bits(a.seed), a.position);
    Candidate winner = 0;
    for_each_token([&](Candidate c) {
      if (c < lowest || score(c) < floor) return;
      winner = larger(winner, candidate(score(c) + gumbel_noise(key, id_of(c)), id_of(c)));
    });
    return id_of(block_max(winner));
  }

  ES_DEVICE void apply_penalty() {
    for_each_token([&](Candidate c) { store(a.scores + id_of(c), score_of(c)); });
    sync_block();  // the copy is whole
    for (int i = thread_index(); i < a.penalised_count; i += kSamplerThreads) {
      const int id = clamp(load<int>(a.penalised + i), 0, a.vocab_size - 1);
      const float x = load<float>(a.logits + id);
      store(a.scores + id, x > 0 ? x / a.repetition_penalty : x * a.repetition_penalty);
    }
    sync_block();  // the penalties are applied
    logits = a.scores;
  }

  ES_DEVICE Candidate lowest_allowed(Candidate own_best) {
    const bool has_top_k = a.top_k > 0 && a.top_k < a.vocab_size, has_top_p = a.top_p < 1;
    if (!has_top_k && !has_top_p) return 0;

    // First a cheap bound, which leaves a short list.
    Candidate lowest = 0;
    float floor = kOutOfReach;
    u64 total = 0;
    if (!has_top_k) {
      for_each_token([&](Candidate c) { total += weight(c); });
      total = block_sum(total);
      // Those below this weigh less than 1 - top_p all together.
      floor = fminf(0, logf((1 - a.top_p) * (total * 0x1p-40f) / a.vocab_size)) - 0.01f;
    } else if (a.top_k <= kSamplerThreads) {
      lowest = threshold(a.top_k, [&](Candidate bound) { return u64(own_best >= bound); });
    }
    const int count = list_candidates(lowest, floor);

    const auto from = [&](Candidate bound, bool weighted) {
      u64 sum = 0;
      for (int i = thread_index(); i < count; i += kSamplerThreads) {
        const Candidate c = load<Candidate>(a.candidates + i);
        if (c >= bound) sum += weighted ? weight(c) : 1;
      }
      return sum;
    };
    if (has_top_k) {
      lowest = larger(lowest, threshold(a.top_k, [&](Candidate b) { return from(b, false); }));
      if (!has_top_p) return lowest;
      total = block_sum(from(lowest, true));
    }
    const u64 needed = clamp_weight(u64(double(total) * a.top_p), total);
    return larger(lowest, threshold(needed, [&](Candidate b) { return from(b, true); }));
  }

  ES_DEVICE static u64 clamp_weight(u64 x, u64 total) { return smaller(larger(x, u64(1)), total); }

  ES_DEVICE int list_candidates(Candidate lowest, float floor) {
    u32* const count = reinterpret_cast<u32*>(shared_memory() + 2 * kWarp * sizeof(u64));
    if (thread_index() == 0) store(count, 0u);
    sync_block();  // the count is zero
    for_each_token([&](Candidate c) {
      if (c >= lowest && score(c) >= floor) store(a.candidates + atomic_add(count, 1), c);
    });
    sync_block();  // the list is whole
    return load<u32>(count);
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
    return (score_of(c) - best_logit) * a.inverse_temperature;
  }
  ES_DEVICE u64 weight(Candidate c) const { return u64(fast_exp2(score(c) * kLog2E) * 0x1p40f); }

  template <class Visit>
  ES_DEVICE void for_each_token(Visit visit) const {
    constexpr int kInFlight = 4;
    ES_NO_UNROLL
    for (int base = thread_index(); base < a.vocab_size; base += kInFlight * kSamplerThreads) {
      float x[kInFlight];
      ES_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        x[k] = load<float>(logits + smaller(base + k * kSamplerThreads, a.vocab_size - 1));
      }
      ES_UNROLL
      for (int k = 0; k < kInFlight; ++k) {
        const int id = base + k * kSamplerThreads;
        if (id < a.vocab_size) visit(candidate(x[k], id));
      }
    }
  }

  // Gives each lane one warp's value. Two buffers take turns, so one barrier is enough.
  ES_DEVICE u64 exchange(u64 of_warp) {
    u64* const buffer = reinterpret_cast<u64*>(shared_memory()) + (exchanges++ % 2) * kWarp;
    if (lane_index() == 0) store(buffer + warp_index(), of_warp);
    sync_block();  // every warp's value is written
    return load<u64>(buffer + lane_index());
  }
  ES_DEVICE u64 block_sum(u64 x) { return warp_sum(exchange(warp_sum(x))); }
  ES_DEVICE u64 block_max(u64 x) { return warp_max(exchange(warp_max(x))); }

  const SamplerArguments& a;
  const float* logits;
  float best_logit = 0;
  u32 exchanges = 0;
};

// One block.
ES_KERNEL(kSamplerThreads, 1)
void sample(const SamplerArguments a) {
  const int token = Sampler(a).choose();
  if (thread_index() == 0) store(a.token, smaller(token, a.vocab_size - 1));
}

}  // namespace edgespec
