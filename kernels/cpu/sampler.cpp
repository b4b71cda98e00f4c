// Seeded sampling by the Gumbel-max trick. The noise is a pure function of (seed, position, token),
// so a seed gives the same text whichever rows were verified together.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <vector>

#include "noise.h"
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

// Of a coin with bias h from one with bias p.
double divergence(double h, double p) {
  return h * std::log(h / p) + (h < 1 ? (1 - h) * std::log((1 - h) / (1 - p)) : 0);
}

// The closed form of Cactus (Hao and Mou, ICLR 2026), cut back where it would exceed `delta`.
double raise_probability(double p, double delta) {
  if (p <= 0 || p >= 1 || delta <= 0) return p;
  double low = p, high = std::min(1.0, p + std::sqrt(2 * delta * p * (1 - p)));
  if (divergence(high, p) <= delta) return high;
  for (int halving = 0; halving < 60; ++halving) {
    const double middle = (low + high) / 2;
    (divergence(middle, p) <= delta ? low : high) = middle;
  }
  return low;
}

void favour_drafts(std::vector<Candidate>& candidates, const EsCactus& cactus) {
  const auto is_drafted = [&](const Candidate& candidate) {
    return std::count(cactus.drafted, cactus.drafted + cactus.count, candidate.token) > 0;
  };
  double drafted = 0, others = 0;
  for (const Candidate& c : candidates) (is_drafted(c) ? drafted : others) += std::exp(c.score);
  const double p = drafted / (drafted + others), h = raise_probability(p, cactus.delta);
  if (h == p) return;
  const double raised = std::log(h / p), lowered = std::log((1 - h) / (1 - p));
  for (Candidate& c : candidates) c.score += is_drafted(c) ? raised : lowered;
}

int32_t gumbel_argmax(const std::vector<Candidate>& candidates, Noise noise) {
  Candidate best{-std::numeric_limits<double>::infinity(), 0};
  for (const Candidate& candidate : candidates) {
    const uint32_t bits = noise.bits(candidate.token);
    // -log(-log u) <= -log(1 - u), which the leading ones bound: most tokens need no logarithm.
    const int leading_ones = __builtin_clzll(static_cast<uint64_t>(~bits) << 32 | 1u << 31);
    if (candidate.score + (leading_ones + 1) * 0.6932 < best.score) continue;
    best = std::max(best, {candidate.score + Noise::gumbel_of(bits), candidate.token});
  }
  return best.token;
}

int32_t sample(const float* logits, int vocab_size, const EsSampling& sampling, int32_t position,
               const int32_t* penalised, int penalised_count, const EsCactus* cactus) {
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
  if (cactus && cactus->delta > 0) favour_drafts(candidates, *cactus);
  return gumbel_argmax(candidates, Noise(sampling.seed, position));
}

}  // namespace
}  // namespace edgespec

int es_sample(const float* logits, int32_t vocab_size, const EsSampling* sampling, int32_t position,
              const int32_t* penalised, int32_t penalised_count, const EsCactus* cactus,
              int32_t* token) {
  return edgespec::guarded([&] {
    edgespec::require(vocab_size > 0 && sampling->temperature >= 0 && sampling->top_k >= 0 &&
                          sampling->top_p > 0 && sampling->min_p <= 1 &&
                          sampling->repetition_penalty > 0,
                      "a sampling option is out of range");
    *token = edgespec::sample(logits, vocab_size, *sampling, position, penalised, penalised_count,
                              cactus);
  });
}
