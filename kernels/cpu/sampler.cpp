// Seeded sampling by the Gumbel-max trick. The noise is a pure function of (seed, position, token),
// so a seed gives the same text whichever rows were verified together.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "status.h"

namespace edgespec {
namespace {

// The noise lies in [-3.2, 22.9], so a score this far below the best can never win.
constexpr double kOutOfReach = -26.1;

struct Candidate {
  double score;  // (logit - best logit) / temperature
  int32_t token;

  bool operator>(const Candidate& other) const {
    return score != other.score ? score > other.score : token < other.token;
  }
  bool operator<(const Candidate& other) const { return other > *this; }
};

// The SplitMix64 finaliser.
uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

uint64_t derive(uint64_t key, int32_t index) {
  return mix(key + 0x9e3779b97f4a7c15 * (static_cast<uint64_t>(index) + 1));
}

void keep_top_k(std::vector<Candidate>& candidates, size_t k) {
  if (k == 0 || k >= candidates.size()) return;
  std::partial_sort(candidates.begin(), candidates.begin() + k, candidates.end(), std::greater<>());
  candidates.resize(k);
}

void drop_below(std::vector<Candidate>& candidates, double score) {
  const auto below = [&](const Candidate& candidate) { return candidate.score < score; };
  candidates.erase(std::remove_if(candidates.begin(), candidates.end(), below), candidates.end());
}

// Keeps the fewest best candidates whose probability reaches `top_p`.
void keep_top_p(std::vector<Candidate>& candidates, double top_p) {
  if (top_p >= 1) return;
  double total = 0;
  for (const Candidate& candidate : candidates) {
    total += std::exp(static_cast<float>(candidate.score));
  }
  // Those below this weigh less than 1 - top_p all together, so they need no sorting.
  drop_below(candidates, std::min(0.0, std::log((1 - top_p) * total / candidates.size())));
  std::make_heap(candidates.begin(), candidates.end());
  auto rest = candidates.end();
  double kept = 0;
  do {
    kept += std::exp(static_cast<float>(candidates.front().score));
    std::pop_heap(candidates.begin(), rest--);
  } while (kept < top_p * total && rest != candidates.begin());
  candidates.erase(candidates.begin(), rest);
}

int32_t gumbel_argmax(const std::vector<Candidate>& candidates, uint64_t key) {
  Candidate best{-std::numeric_limits<double>::infinity(), 0};
  for (const Candidate& candidate : candidates) {
    const uint32_t bits = static_cast<uint32_t>(derive(key, candidate.token) >> 32);
    // -log(-log u) <= -log(1 - u), which the leading ones bound: most tokens need no logarithm.
    const int leading_ones = __builtin_clzll(static_cast<uint64_t>(~bits) << 32 | 1u << 31);
    if (candidate.score + (leading_ones + 1) * 0.6932 < best.score) continue;
    const double uniform = (bits + 0.5) / 4294967296.0;
    best = std::max(best, {candidate.score - std::log(-std::log(uniform)), candidate.token});
  }
  return best.token;
}

int32_t sample(const float* logits, int vocab_size, const EsSampling& sampling, int32_t position,
               const int32_t* penalised, int penalised_count) {
  thread_local std::vector<double> scores;
  thread_local std::vector<Candidate> candidates;

  scores.assign(logits, logits + vocab_size);
  for (int i = 0; i < penalised_count; ++i) {
    require(penalised[i] >= 0 && penalised[i] < vocab_size, "a penalised id is out of range");
    double& score = scores[penalised[i]];
    score = score > 0 ? score / sampling.repetition_penalty : score * sampling.repetition_penalty;
  }
  const auto best = std::max_element(scores.begin(), scores.end());
  require(std::isfinite(*best), "the best logit is not finite");
  if (sampling.temperature == 0) return static_cast<int32_t>(best - scores.begin());

  const double top = *best;
  const double floor = top + kOutOfReach * sampling.temperature;
  candidates.clear();
  for (int32_t token = 0; token < vocab_size; ++token) {
    if (scores[token] >= floor) {
      candidates.push_back({(scores[token] - top) / sampling.temperature, token});
    }
  }
  keep_top_k(candidates, sampling.top_k);
  keep_top_p(candidates, sampling.top_p);
  if (sampling.min_p > 0) drop_below(candidates, std::log(sampling.min_p));
  return gumbel_argmax(candidates, derive(mix(sampling.seed), position));
}

}  // namespace
}  // namespace edgespec

int es_sample(const float* logits, int32_t vocab_size, const EsSampling* sampling, int32_t position,
              const int32_t* penalised, int32_t penalised_count, int32_t* token) {
  return edgespec::guarded([&] {
    edgespec::require(vocab_size > 0 && sampling->temperature >= 0 && sampling->top_k >= 0 &&
                          sampling->top_p > 0 && sampling->min_p <= 1 &&
                          sampling->repetition_penalty > 0,
                      "a sampling option is out of range");
    *token = edgespec::sample(logits, vocab_size, *sampling, position, penalised, penalised_count);
  });
}
