#include "chance_model.h"

namespace edgespec {

void ChanceModel::estimate(Evidence& e) {
  int longest = 0;
  for (int table = 0; table < kTables; ++table) {
    if (e.counts[table] && !kTableKeys[table].skipped) longest = table + 1;
  }
  int longest_prior = 0;
  for (int prior = 0; e.has_prior && prior < kPriors; ++prior) {
    if (e.prior_counts[prior] && !kTableKeys[kPriorTables[prior]].skipped)
      longest_prior = prior + 1;
  }
  term_count_ = e.has_prior ? kTerms : kLiveTerms;
  const Bucket order{longest, kTables}, best_length = length_bucket(e.longest_match);
  Numbering shared(kWeights);
  none_term_ = shared({order, best_length, bucket(e.counts[0], {2, 5})});
  noise_term_ = shared({order});

  terms_.resize(e.candidates.size());
  float top = weights[none_term_];
  for (size_t i = 0; i < e.candidates.size(); ++i) {
    Candidate& c = e.candidates[i];
    Numbering number = shared;
    int* term = terms_[i].data();
    for (int table = 0; table < kTables; ++table) {
      *term++ = number({bucket(e.counts[table], {1, 2, 4}), flag(e.is_from_this_request[table]),
                        share_bucket(c.shares[table])});
    }
    const Bucket length = length_bucket(c.match_length);
    const float best_share = longest ? c.shares[longest - 1] : 0;
    const float vote_share = c.votes / static_cast<float>(std::max(e.matches, 1));
    *term++ = number({order, share_bucket(best_share), bucket(e.longest_match, {2, 4, 10})});
    *term++ = number({length, {c.source, TextIndex::kSources}, flag(c.is_best_match)});
    *term++ = number({length, bucket(vote_share, {0.15f, 0.4f, 0.9f}), bucket(c.votes, {2, 4})});
    *term++ = number({length, flag(c.is_best_match), share_bucket(best_share)});
    *term++ = number({bucket(longest, {1, 2}), flag(c.is_in_request),
                      bucket(c.frequency, {1e-4f, 5e-4f, 0.002f, 0.008f, 0.025f})});
    *term++ =
        number({bucket(longest, {1, 2}), bucket(c.rank_in_last_row, {1, 2, 4, int{ES_TOP_K}})});
    if (e.has_prior) {
      for (int prior = 0; prior < kPriors; ++prior) {
        *term++ = number(
            {bucket(e.prior_counts[prior], {1, 2, 4, 16}), share_bucket(c.prior_shares[prior])});
      }
      const int last = std::max(longest_prior - 1, 0);
      const Bucket prior_order{longest_prior, kPriors}, live_order = bucket(longest, {1, 2, 3});
      const Bucket prior_share = share_bucket(c.prior_shares[last]);
      *term++ = number({prior_order, prior_share, live_order});
      *term++ = number({prior_share, bucket(best_share, {1e-4f, 0.1f, 0.5f}),
                        bucket(c.match_length, {1, 2, 4})});
      // The same for all candidates, so it weighs them against "none of them".
      *term++ =
          number({prior_order, live_order, bucket(e.prior_best_shares[last], {0.25f, 0.5f, 0.8f})});
    }

    c.chance = weights[noise_term_] * c.noise;
    for (int t = 0; t < term_count_; ++t) c.chance += weights[terms_[i][t]];
    top = std::max(top, c.chance);
  }
  float total = chance_of_none_ = std::exp(weights[none_term_] - top);
  for (Candidate& c : e.candidates) total += c.chance = std::exp(c.chance - top);
  for (Candidate& c : e.candidates) c.chance /= total;
  chance_of_none_ /= total;
}

void ChanceModel::learn(const Evidence& e, int32_t winner, float importance) {
  // Candidates share weights, and their gradients largely cancel: so those are summed first.
  std::array<float, kWeights> gradients{};
  gradients[none_term_] = chance_of_none_ - 1;
  for (size_t i = 0; i < e.candidates.size(); ++i) {
    const Candidate& c = e.candidates[i];
    const float error = c.chance - (c.token == winner);
    gradients[none_term_] += c.token == winner;
    gradients[noise_term_] += error * c.noise;
    for (int t = 0; t < term_count_; ++t) gradients[terms_[i][t]] += error;
  }
  weights.descend(gradients, importance);
}

}  // namespace edgespec
