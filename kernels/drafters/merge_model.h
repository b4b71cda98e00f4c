#pragma once

#include <vector>

#include "chance_model.h"

namespace edgespec {

// What a trained head expects after one row of a draft.
struct Guesses {
  int parent;  // among the step's other Guesses
  int32_t token;
  int depth;
  bool follows_best;  // whether `token` was the head's own first choice
  std::array<int32_t, ES_TOP_K> ids;
  std::array<float, ES_TOP_K> probabilities, noises;
};

// A second softmax, over the chance model's likelier candidates and the head's. It takes that
// model's chances as evidence, so it has few weights to learn for a new head, and the other goes on
// learning from every row as if there were no head.
class MergeModel {
 public:
  static constexpr int kWeights = ES_MERGE_WEIGHTS / 2;

  struct Entry {
    int32_t token;
    float alone;  // the chance model's chance
    float probability, noise;
    int rank, match_length;

    float chance = 0;
  };

  explicit MergeModel(const float* start) : weights(start) {}

  // `evidence` must have its chances.
  const std::vector<Entry>& estimate(const Evidence& evidence, const Guesses& guesses);
  // Must follow `estimate`. Also learns what the head's guesses were worth.
  void learn(int32_t winner, float importance);
  // The right children that guesses have added below such a row, where it was reached.
  float gain(int depth, float best_alone) const;

  OnlineWeights<kWeights> weights;

 private:
  struct Term {
    int index;
    float factor;
  };
  using Terms = std::array<Term, 6>;
  struct Mean {
    float sum = 0, count = 0;

    void add(float x, float memory);
    float towards(float usual, float weight) const {
      return (sum + weight * usual) / (count + weight);
    }
  };
  static constexpr int kDepths = 3, kSureties = 4;

  static int kind_of(int depth, float best_alone);
  void gather(const Evidence& evidence, const Guesses& guesses);
  float gain_of(int32_t winner) const;

  std::vector<Entry> entries_;
  std::vector<Terms> terms_;  // the last are those of "none of them"
  std::vector<float> chances_;
  int depth_ = 0;
  float best_alone_ = 0;
  Mean all_gains_, gains_[kDepths * kSureties];
};

}  // namespace edgespec
