#include "merge_model.h"

namespace edgespec {
namespace {

constexpr float kLeastChance = 0.002f;
// The weights of logarithms and of the noise come first, and then those of buckets.
enum {
  kOfAlone = 0,
  kOfHead = 3,
  kOfNoneAlone = 6,
  kOfNoneHead,
  kOfNoise,
  kBuckets = kOfNoise + 2
};
// About the chance at which a child of the root, or of a deeper row, pays for its own row.
constexpr float kWorthARow[] = {0.1f, 0.2f};
// A new head is tried until some dozens of rows speak against it.
constexpr float kHopedGain = 0.3f, kWeightOfHope = 10, kWeightOfAll = 20;
constexpr float kRowsRemembered = 400;

// Scaled, so that a step of learning moves a score about as far as one of a bucket's weight.
float logarithm(float chance) { return std::log(std::max(chance, kLeastChance)) / 4; }

}  // namespace

void MergeModel::gather(const Evidence& evidence, const Guesses& guesses) {
  entries_.clear();
  for (int rank = 0; rank < ES_TOP_K; ++rank) {
    entries_.push_back(
        {guesses.ids[rank], 0, guesses.probabilities[rank], guesses.noises[rank], rank, 0});
  }
  best_alone_ = 0;
  const float unlisted = guesses.probabilities.back() / 4;
  for (const Candidate& c : evidence.candidates) {
    best_alone_ = std::max(best_alone_, c.chance);
    const int rank =
        std::find(guesses.ids.begin(), guesses.ids.end(), c.token) - guesses.ids.begin();
    if (rank < ES_TOP_K) {
      entries_[rank].alone = c.chance;
      entries_[rank].match_length = c.match_length;
    } else if (c.chance >= kLeastChance) {
      entries_.push_back({c.token, c.chance, unlisted, c.noise, rank, c.match_length});
    }
  }
}

const std::vector<MergeModel::Entry>& MergeModel::estimate(const Evidence& evidence,
                                                           const Guesses& guesses) {
  gather(evidence, guesses);
  depth_ = std::min(guesses.depth, kDepths - 1);
  const Bucket depth{depth_, kDepths}, best = share_bucket(guesses.probabilities[0]);
  Numbering shared(kWeights, kBuckets);
  float none_alone = 1, none_head = 1;
  for (const Entry& e : entries_) none_alone -= e.alone, none_head -= e.probability;
  const Terms none{{{kOfNoneAlone, logarithm(none_alone)},
                    {kOfNoneHead, logarithm(none_head)},
                    {shared({best, depth}), 1},
                    {shared({share_bucket(none_alone)}), 1}}};
  terms_.clear();
  for (const Entry& e : entries_) {
    Numbering number = shared;
    const Bucket probability = share_bucket(e.probability), alone = share_bucket(e.alone);
    const Bucket rank = bucket(e.rank, {1, 2, 4, int{ES_TOP_K}});
    terms_.push_back(
        {{{kOfAlone + depth_, logarithm(e.alone)},
          {kOfHead + depth_, logarithm(e.probability)},
          {kOfNoise + (e.alone < kLeastChance), e.noise},
          {number({probability, alone}), 1},
          {number({probability, length_bucket(e.match_length)}), 1},
          {number({rank, depth, flag(guesses.follows_best), bucket(e.alone, {0.02f, 0.2f, 0.6f})}),
           1}}});
  }
  terms_.push_back(none);

  chances_.assign(terms_.size(), 0);
  for (size_t i = 0; i < terms_.size(); ++i) {
    for (const Term term : terms_[i]) chances_[i] += weights[term.index] * term.factor;
  }
  const float top = *std::max_element(chances_.begin(), chances_.end());
  float total = 0;
  for (float& chance : chances_) total += chance = std::exp(chance - top);
  for (float& chance : chances_) chance /= total;
  for (size_t i = 0; i < entries_.size(); ++i) entries_[i].chance = chances_[i];
  return entries_;
}

void MergeModel::learn(int32_t winner, float importance) {
  const auto has_won = [winner](const Entry& e) { return e.token == winner; };
  const size_t won = std::find_if(entries_.begin(), entries_.end(), has_won) - entries_.begin();
  OnlineWeights<kWeights>::Array gradients{};
  for (size_t i = 0; i < terms_.size(); ++i) {
    for (const Term term : terms_[i])
      gradients[term.index] += (chances_[i] - (i == won)) * term.factor;
  }
  weights.descend(gradients, importance);
  const float added = gain_of(winner);
  all_gains_.add(added, kRowsRemembered);
  gains_[kind_of(depth_, best_alone_)].add(added, kRowsRemembered);
}

// Each way of choosing children earns the winner, and pays for its rows.
float MergeModel::gain_of(int32_t winner) const {
  const float worth = kWorthARow[depth_ > 0];
  float added = 0;
  for (const Entry& e : entries_) {
    added += ((e.chance >= worth) - (e.alone >= worth)) * ((e.token == winner) - worth);
  }
  return added;
}

float MergeModel::gain(int depth, float best_alone) const {
  const float usual = all_gains_.towards(kHopedGain, kWeightOfHope);
  return gains_[kind_of(depth, best_alone)].towards(usual, kWeightOfAll);
}

int MergeModel::kind_of(int depth, float best_alone) {
  return std::min(depth, kDepths - 1) * kSureties + bucket(best_alone, {0.2f, 0.4f, 0.75f}).value;
}

void MergeModel::Mean::add(float x, float memory) {
  const float kept = 1 - 1 / memory;
  sum = sum * kept + x;
  count = count * kept + 1;
}

}  // namespace edgespec
