// Adaptive RACER. RACER's two signals, the target's earlier predictions and matches in earlier
// text, propose candidates; a learned model gives each its chance of being the next token; and the
// tree grows by the likeliest path first.
#include <algorithm>
#include <optional>
#include <queue>
#include <tuple>
#include <vector>

#include "chance_model.h"
#include "draft_tree.h"
#include "merger.h"
#include "prediction_table.h"
#include "prior_table.h"
#include "status.h"
#include "text_index.h"

namespace edgespec {
namespace {

// A draft matters only where its path is accepted, and other rows resemble those only partly.
constexpr float kRejectedImportance = 0.3f, kPromptImportance = 0.1f;
// The share of a stored prediction that goes to its best token alone.
constexpr float kBonusOfBest = 0.3f;
constexpr float kLeastShare = 0.004f, kLeastPriorShare = 0.01f;
constexpr int kFrequentTokens = 8;
constexpr float kMostCounted = 1 << 16;

struct Prediction {
  const int32_t* ids;
  const float* probabilities;

  Prediction of_row(int row) const {
    return {ids + row * ES_TOP_K, probabilities + row * ES_TOP_K};
  }
  bool is_finite() const {
    return std::all_of(probabilities, probabilities + ES_TOP_K,
                       [](float p) { return p >= 0 && p <= 2; });
  }
};

// Where a row stands: the context that it ends, and the position of the token after it.
struct Place {
  Context context;
  int position;
  bool is_root;

  Place after(int32_t token) const { return {context.after(token), position + 1, false}; }
};

class Adaptive {
 public:
  Adaptive(int vocab_size, const float* weights, PriorTable prior)
      : models_{ChanceModel(weights), ChanceModel(weights + ChanceModel::kWeights)},
        prior_(prior),
        tokens_(vocab_size) {}

  void copy_weights(float* weights) const {
    for (const ChanceModel& model : models_) {
      weights = std::copy(model.weights.values.begin(), model.weights.values.end(), weights);
    }
  }

  void merge_with_head(const float* weights) { merger_.emplace(weights); }

  void copy_merging_weights(float* weights) {
    for (const MergeModel& model : merger().models) {
      weights = std::copy(model.weights.values.begin(), model.weights.values.end(), weights);
    }
  }

  int frontier(int levels, int32_t* parents, int32_t* tokens, float* gains) {
    auto& openings = merger().openings;
    std::stable_sort(openings.begin(), openings.end(),
                     [](auto a, auto b) { return a.gain > b.gain; });
    int count = 0;
    for (const Merger::Opening& opening : openings) {
      if (count == std::min<int>(ES_TOP_K, merger_->room())) break;
      if (merger_->depth_below(opening.parent) >= levels) continue;
      parents[count] = opening.parent, tokens[count] = opening.token, gains[count] = opening.gain;
      ++count;
    }
    return count;
  }

  void add_guesses(const int32_t* parents, const int32_t* tokens, int count, Prediction guesses) {
    require(count >= 0 && count <= ES_MAX_TREE_ROWS, "a tree has 1 to 64 rows");
    check_ids(guesses.ids, count * ES_TOP_K);
    for (int row = 0; row < count; ++row) {
      const Prediction own = guesses.of_row(row);
      merger().add(parents[row], tokens[row], own.ids, own.probabilities, temperature_ > 0, seed_,
                   history_.size() + image_rows_);
    }
  }

  void begin(const int32_t* history, int count, double temperature, uint64_t seed, int image_rows) {
    require(count > 0 && temperature >= 0,
            "a history needs a token, and a temperature of 0 or more");
    require(image_rows >= 0 && image_rows <= INT32_MAX / 2, "a context has no such image rows");
    check_ids(history, count);
    temperature_ = temperature;
    seed_ = seed;
    image_rows_ = image_rows;
    last_row_.clear();
    observed_.clear();
    if (merger_) merger_->clear();
    // A chat's next turn goes on with the text that is indexed already.
    const bool continues = !history_.empty() && history_.size() < size_t(count) &&
                           std::equal(history_.begin(), history_.end(), history);
    if (!continues) {
      text_.begin_request();
      indexed_ = 0;
      ++request_;
    }
    history_.assign(history, history + count);
  }

  void extend(const int32_t* tokens, int count) {
    check_ids(tokens, count);
    index_until(history_.size());
    last_row_.clear();
    int row = observed_.empty() ? -1 : 0;
    for (int i = 0; i < count; ++i) {
      if (i + 1 < count) row = child_of(row, tokens[i]);
      history_.push_back(tokens[i]);
      index_next(true);
    }
    if (row >= 0) last_row_.assign(observed_[row].ids.begin(), observed_[row].ids.end());
    observed_.clear();
    if (merger_) merger_->clear();
  }

  void observe_prompt(int start, int rows, Prediction predictions) {
    require(start >= 0 && rows >= 0 && size_t(start) + rows <= history_.size(),
            "the rows are not in the history");
    check_ids(predictions.ids, rows * ES_TOP_K);
    Place place{{}, start, false};
    for (int i = std::max(0, start - Context::kLength); i < start; ++i) {
      place.context = place.context.after(history_[i]);
    }
    for (int row = 0; row < rows; ++row) {
      place = place.after(history_[start + row]);
      // No further, or a row would find its own future.
      index_until(place.position);
      if (indexed_ == size_t(place.position))
        learn(place, predictions.of_row(row), kPromptImportance);
      remember(place.context, predictions.of_row(row));
    }
  }

  void observe(const int32_t* tokens, const int32_t* parents, int rows, Prediction predictions) {
    require(rows >= 1 && rows <= ES_MAX_TREE_ROWS, "a tree has 1 to 64 rows");
    check_ids(tokens, rows);
    check_ids(predictions.ids, rows * ES_TOP_K);
    for (int row = 1; row < rows; ++row) {
      require(parents[row] >= 0 && parents[row] < row, "parents come before their children");
    }
    Place places[ES_MAX_TREE_ROWS] = {root()};
    int32_t accepted_child[ES_MAX_TREE_ROWS];
    int guessed[ES_MAX_TREE_ROWS];
    observed_.resize(rows);
    for (int row = 0; row < rows; ++row) {
      if (row > 0) places[row] = places[parents[row]].after(tokens[row]);
      const bool is_accepted = row == 0 || accepted_child[parents[row]] == tokens[row];
      const Prediction own = predictions.of_row(row);
      guessed[row] = guesses_of(row ? guessed[parents[row]] : Merger::kAboveRoot, tokens[row]);
      const int32_t winner =
          learn(places[row], own, is_accepted ? 1 : kRejectedImportance, guessed[row]);
      accepted_child[row] = is_accepted ? winner : Context::kNothing;
      if (is_accepted) count(winner);
      observed_[row] = {tokens[row], parents[row], {}};
      std::copy_n(own.ids, ES_TOP_K, observed_[row].ids.begin());
    }
    // Only now, since a draft cannot know its own rows' predictions. The likeliest go in last.
    for (int row = rows; row-- > 0;) remember(places[row].context, predictions.of_row(row));
  }

  DraftTree draft(int budget, float* chances) {
    require(budget >= 1 && budget <= ES_MAX_TREE_ROWS, "a tree has 1 to 64 rows");
    Place places[ES_MAX_TREE_ROWS] = {root()};
    DraftTree tree(history_.back(), budget);
    chances[0] = 1;
    std::priority_queue<std::tuple<float, int, int32_t>> offers;
    int guessed[ES_MAX_TREE_ROWS], above = Merger::kAboveRoot;
    if (merger_) merger_->openings.clear();
    for (int row = 0, own = history_.back(); !tree.full();) {
      estimate(places[row]);
      const auto offer = [&](const auto& candidates) {
        for (const auto& c : candidates) offers.emplace(chances[row] * c.chance, row, c.token);
      };
      if ((guessed[row] = guesses_of(above, own)) >= 0) {
        offer(merge_model().estimate(evidence_, (*merger_)[guessed[row]]));
      } else {
        offer(evidence_.candidates);
        if (merger_ && above != Merger::kNoGuesses) note_opening(above, own, chances[row]);
      }
      if (offers.empty()) break;
      const auto [chance, parent, token] = offers.top();
      offers.pop();
      row = tree.child(parent, token);
      chances[row] = chance;
      places[row] = places[parent].after(token);
      above = guessed[parent], own = token;
    }
    return tree;
  }

 private:
  struct TokenFacts {
    float wins = 0;
    uint16_t request = 0;  // that last held it
    int16_t candidate = -1;
  };
  struct ObservedRow {
    int32_t token, parent;
    std::array<int32_t, ES_TOP_K> ids;
  };

  void check_ids(const int32_t* ids, int count) const {
    for (int i = 0; i < count; ++i) {
      require(ids[i] >= 0 && size_t(ids[i]) < tokens_.size(),
              "a token id is outside the vocabulary");
    }
  }

  void index_next(bool is_answer) {
    const int32_t token = history_[indexed_++];
    text_.append(token, is_answer);
    tokens_[token].request = request_;
  }

  void index_until(size_t length) {
    while (indexed_ < length) index_next(false);
  }

  Place root() {
    require(!history_.empty(), "a draft needs a history");
    index_until(history_.size());
    return {text_.end(), static_cast<int>(history_.size()), true};
  }

  int child_of(int parent, int32_t token) const {
    for (size_t row = 1; parent >= 0 && row < observed_.size(); ++row) {
      if (observed_[row].parent == parent && observed_[row].token == token) return row;
    }
    return -1;
  }

  ChanceModel& model() { return models_[temperature_ > 0]; }
  MergeModel& merge_model() { return merger_->models[temperature_ > 0]; }

  Merger& merger() {
    require(merger_.has_value(), "the drafter has no head");
    return *merger_;
  }

  int guesses_of(int parent, int32_t token) const {
    return merger_ ? merger_->child(parent, token) : Merger::kNoGuesses;
  }

  // For the row that was estimated last.
  void note_opening(int parent, int32_t token, float chance) {
    float best = 0;
    for (const Candidate& c : evidence_.candidates) best = std::max(best, c.chance);
    const float gain = merge_model().gain(merger_->depth_below(parent), best);
    merger_->openings.push_back({parent, token, chance * gain});
  }

  Candidate& candidate(int32_t token) {
    TokenFacts& facts = tokens_[token];
    if (facts.candidate < 0) {
      facts.candidate = static_cast<int16_t>(evidence_.candidates.size());
      Candidate& added = evidence_.candidates.emplace_back(Candidate{token});
      added.is_in_request = facts.request == request_;
      added.frequency = facts.wins / (all_wins_ + 100);
    }
    return evidence_.candidates[facts.candidate];
  }

  void estimate(const Place& place) {
    evidence_.candidates.clear();
    uint64_t keys[kTables];
    for (int table = 0; table < kTables; ++table) {
      predictions_.prefetch(keys[table] = key_of(place.context, table));
    }
    evidence_.has_prior = bool{prior_};
    for (int i = 0; prior_ && i < kPriors; ++i) prior_.prefetch(keys[kPriorTables[i]]);
    add_matches(place.context);
    for (int i = 0; prior_ && i < kPriors; ++i) add_prior(i, keys[kPriorTables[i]]);
    for (int table = 0; table < kTables; ++table) add_predictions(table, keys[table]);
    for (size_t rank = 0; place.is_root && rank < last_row_.size(); ++rank) {
      candidate(last_row_[rank]).rank_in_last_row = rank;
    }
    for (const int32_t token : frequent_) candidate(token);
    const Noise noise(seed_, place.position + image_rows_);
    for (Candidate& c : evidence_.candidates) {
      tokens_[c.token].candidate = -1;
      if (temperature_ > 0) c.noise = noise.gumbel(c.token) - kMeanOfGumbel;
    }
    model().estimate(evidence_);
  }

  static uint64_t key_of(const Context& context, int table) {
    return context.hash(kTableKeys[table].count, kTableKeys[table].skipped);
  }

  void add_predictions(int table, uint64_t key) {
    const PredictionTable::Entry* entry = predictions_.find(key);
    evidence_.counts[table] = entry ? entry->count : 0;
    evidence_.is_from_this_request[table] = entry && entry->request == request_;
    for (int i = 0; entry && i < ES_TOP_K; ++i) {
      const float share = entry->shares[i] * (1.0f / UINT16_MAX);
      if (share >= kLeastShare) candidate(entry->ids[i]).shares[table] = share;
    }
  }

  void add_prior(int prior, uint64_t key) {
    const PriorTable::Entry* entry = prior_.find(key);
    evidence_.prior_counts[prior] = entry ? entry->count() : 0;
    evidence_.prior_best_shares[prior] = entry ? entry->share(0) : 0;
    for (size_t i = 0; entry && i < std::size(entry->guesses); ++i) {
      if (entry->share(i) >= kLeastPriorShare && size_t(entry->id(i)) < tokens_.size()) {
        candidate(entry->id(i)).prior_shares[prior] = entry->share(i);
      }
    }
  }

  void add_matches(const Context& context) {
    text_.find(context, matches_);
    const auto best = std::max_element(matches_.begin(), matches_.end(),
                                       [](auto a, auto b) { return a.length < b.length; });
    evidence_.longest_match = matches_.empty() ? 0 : best->length;
    evidence_.matches = 0;
    for (const TextIndex::Match& match : matches_) {
      Candidate& c = candidate(match.token);
      if (match.length > c.match_length) {
        c.match_length = match.length;
        c.source = match.source;
      }
      // Only matches that rival the longest have a vote.
      const bool votes = 2 * match.length > evidence_.longest_match;
      c.votes += votes;
      evidence_.matches += votes;
    }
    if (!matches_.empty()) candidate(best->token).is_best_match = true;
  }

  // The token that the target would choose, as far as its best few show. Otherwise kNothing.
  int32_t winner_of(Prediction prediction, int position) const {
    if (temperature_ == 0) return prediction.ids[0];
    const Noise noise(seed_, position + image_rows_);
    double rest = 1, best = -INFINITY;
    int32_t winner = Context::kNothing;
    for (int i = 0; i < ES_TOP_K; ++i) {
      rest -= prediction.probabilities[i];
      const double score = std::log(prediction.probabilities[i]) / temperature_;
      if (const double noisy = score + noise.gumbel(prediction.ids[i]); noisy > best) {
        best = noisy;
        winner = prediction.ids[i];
      }
    }
    // All other tokens as one, as if each had a quarter of the last one's probability.
    const double each = prediction.probabilities[ES_TOP_K - 1] / 4;
    const double others = std::log(rest / each) + std::log(each) / temperature_;
    return others + noise.gumbel(Context::kNothing) > best ? Context::kNothing : winner;
  }

  int32_t learn(const Place& place, Prediction prediction, float importance,
                int guessed = Merger::kNoGuesses) {
    if (!prediction.is_finite()) return Context::kNothing;
    const int32_t winner = winner_of(prediction, place.position);
    estimate(place);
    if (guessed >= 0) {
      merge_model().estimate(evidence_, (*merger_)[guessed]);
      merge_model().learn(winner, importance);
    }
    model().learn(evidence_, winner, importance);
    return winner;
  }

  void remember(const Context& context, Prediction prediction) {
    if (!prediction.is_finite()) return;
    float shares[ES_TOP_K];
    for (int i = 0; i < ES_TOP_K; ++i) {
      shares[i] = (1 - kBonusOfBest) * prediction.probabilities[i] + (i == 0 ? kBonusOfBest : 0);
    }
    for (int table = 0; table < kTables; ++table) {
      predictions_.record(key_of(context, table), request_, prediction.ids, shares);
    }
  }

  void count(int32_t winner) {
    if (winner == Context::kNothing) return;
    if (++all_wins_ > kMostCounted) {
      all_wins_ /= 2;
      for (TokenFacts& facts : tokens_) facts.wins /= 2;
    }
    ++tokens_[winner].wins;
    if (std::count(frequent_.begin(), frequent_.end(), winner)) return;
    frequent_.push_back(winner);
    std::stable_sort(frequent_.begin(), frequent_.end(),
                     [&](int32_t a, int32_t b) { return tokens_[a].wins > tokens_[b].wins; });
    if (frequent_.size() > kFrequentTokens) frequent_.pop_back();
  }

  ChanceModel models_[2];  // for greedy and for sampled decoding
  std::optional<Merger> merger_;
  const PriorTable prior_;
  PredictionTable predictions_;
  TextIndex text_;
  std::vector<TokenFacts> tokens_;
  std::vector<int32_t> frequent_;
  float all_wins_ = 0;

  uint16_t request_ = 0;
  double temperature_ = 0;
  uint64_t seed_ = 0;
  // The target counts them in the positions of its noise, and the history leaves them out.
  int image_rows_ = 0;
  std::vector<int32_t> history_;
  size_t indexed_ = 0;
  std::vector<ObservedRow> observed_;
  std::vector<int32_t> last_row_;  // the predictions among which the root was chosen

  Evidence evidence_;
  std::vector<TextIndex::Match> matches_;
};

}  // namespace
}  // namespace edgespec

using edgespec::guarded;

struct EsAdaptive {
  edgespec::Adaptive adaptive;
};

int es_adaptive_create(int32_t vocab_size, const float* weights, const void* prior,
                       int64_t prior_entries, EsAdaptive** drafter) {
  return guarded([&] {
    edgespec::require(vocab_size > 0, "the vocabulary is empty");
    *drafter = new EsAdaptive{{vocab_size, weights, {prior, prior_entries}}};
  });
}

void es_adaptive_destroy(EsAdaptive* drafter) { delete drafter; }

int es_adaptive_weights(const EsAdaptive* drafter, float* weights) {
  return guarded([&] { drafter->adaptive.copy_weights(weights); });
}

int es_adaptive_merge_with_head(EsAdaptive* drafter, const float* weights) {
  return guarded([&] { drafter->adaptive.merge_with_head(weights); });
}

int es_adaptive_merging_weights(EsAdaptive* drafter, float* weights) {
  return guarded([&] { drafter->adaptive.copy_merging_weights(weights); });
}

int es_adaptive_frontier(EsAdaptive* drafter, int32_t levels, int32_t* parents, int32_t* tokens,
                         float* gains, int32_t* count) {
  return guarded([&] { *count = drafter->adaptive.frontier(levels, parents, tokens, gains); });
}

int es_adaptive_add_guesses(EsAdaptive* drafter, const int32_t* parents, const int32_t* tokens,
                            int32_t count, const int32_t* ids, const float* probabilities) {
  return guarded(
      [&] { drafter->adaptive.add_guesses(parents, tokens, count, {ids, probabilities}); });
}

int es_noise(uint64_t seed, int32_t position, const int32_t* tokens, int32_t count, double* noise) {
  const edgespec::Noise source(seed, position);
  std::transform(tokens, tokens + count, noise,
                 [&](int32_t token) { return source.gumbel(token); });
  return ES_OK;
}

int es_adaptive_begin(EsAdaptive* drafter, const int32_t* history, int32_t count,
                      double temperature, uint64_t seed, int32_t image_rows) {
  return guarded([&] { drafter->adaptive.begin(history, count, temperature, seed, image_rows); });
}

int es_adaptive_extend(EsAdaptive* drafter, const int32_t* tokens, int32_t count) {
  return guarded([&] { drafter->adaptive.extend(tokens, count); });
}

int es_adaptive_observe_prompt(EsAdaptive* drafter, int32_t start, int32_t rows,
                               const int32_t* top_ids, const float* top_probabilities) {
  return guarded(
      [&] { drafter->adaptive.observe_prompt(start, rows, {top_ids, top_probabilities}); });
}

int es_adaptive_observe(EsAdaptive* drafter, const int32_t* tokens, const int32_t* parents,
                        int32_t rows, const int32_t* top_ids, const float* top_probabilities) {
  return guarded(
      [&] { drafter->adaptive.observe(tokens, parents, rows, {top_ids, top_probabilities}); });
}

int es_adaptive_draft(EsAdaptive* drafter, int32_t budget, int32_t* tokens, int32_t* parents,
                      float* chances, int32_t* rows) {
  return guarded([&] { *rows = drafter->adaptive.draft(budget, chances).write(tokens, parents); });
}
