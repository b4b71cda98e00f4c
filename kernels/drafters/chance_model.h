#pragma once

#include <array>
#include <vector>

#include "edgespec.h"
#include "features.h"
#include "text_index.h"

namespace edgespec {

// A table of predictions is keyed by `count` tokens of the context, without the `skipped` newest.
// The last one knows what followed the tokens that could have stood in the newest one's place.
struct TableKey {
  int count, skipped;
};
constexpr TableKey kTableKeys[] = {{1, 0}, {2, 0}, {3, 0}, {4, 0}, {6, 0}, {2, 1}};
constexpr int kTables = std::size(kTableKeys);
// The prior has all of them but one: its text is too short to repeat six tokens often.
constexpr int kPriorTables[] = {0, 1, 2, 3, 5};
constexpr int kPriors = std::size(kPriorTables);

// All that speaks for one token as the next.
struct Candidate {
  int32_t token;
  float shares[kTables] = {}, prior_shares[kPriors] = {};
  int match_length = 0, votes = 0;
  TextIndex::Source source = TextIndex::kOwnAnswer;
  bool is_best_match = false, is_in_request = false;
  int rank_in_last_row = ES_TOP_K;
  float frequency = 0;
  float noise = 0;  // what sampling will add to its logit

  float chance = 0;
};

struct Evidence {
  int counts[kTables];  // 0 where a table does not know the context
  bool is_from_this_request[kTables];
  int longest_match, matches;
  bool has_prior;
  int prior_counts[kPriors];
  float prior_best_shares[kPriors];
  std::vector<Candidate> candidates;
};

// A softmax over the candidates and "none of them". A score is a sum of weights, each chosen by
// the buckets of a few pieces of evidence. It learns from every row that the target computes.
class ChanceModel {
 public:
  static constexpr int kWeights = ES_CHANCE_WEIGHTS / 2;

  explicit ChanceModel(const float* start) : weights(start) {}

  // Fills in the candidates' chances.
  void estimate(Evidence& evidence);
  // Must follow `estimate` on the same evidence.
  void learn(const Evidence& evidence, int32_t winner, float importance);

  OnlineWeights<kWeights> weights;

 private:
  static constexpr int kLiveTerms = kTables + 6, kTerms = kLiveTerms + kPriors + 3;
  using Terms = std::array<int, kTerms>;

  std::vector<Terms> terms_;
  int term_count_ = 0, none_term_ = 0, noise_term_ = 0;
  float chance_of_none_ = 0;
};

}  // namespace edgespec
