// A head's guesses for one step, and where further ones would add most.
#pragma once

#include <algorithm>
#include <vector>

#include "merge_model.h"
#include "noise.h"

namespace edgespec {

constexpr float kMeanOfGumbel = 0.5772f;

class Merger {
 public:
  static constexpr int kNoGuesses = -2, kAboveRoot = -1;

  // A row of the last draft that has no guesses, although its parent has.
  struct Opening {
    int parent;
    int32_t token;
    float gain;
  };

  explicit Merger(const float* weights)
      : models{MergeModel(weights), MergeModel(weights + MergeModel::kWeights)} {}

  void clear() {
    guesses_.clear();
    openings.clear();
  }

  int child(int parent, int32_t token) const {
    for (size_t i = 0; parent != kNoGuesses && i < guesses_.size(); ++i) {
      if (guesses_[i].parent == parent && guesses_[i].token == token) return i;
    }
    return kNoGuesses;
  }

  const Guesses& operator[](int index) const { return guesses_[index]; }
  int depth_below(int parent) const { return parent < 0 ? 0 : guesses_[parent].depth + 1; }
  int room() const { return ES_MAX_TREE_ROWS - guesses_.size(); }

  // `position` is that of the token after the root.
  void add(int parent, int32_t token, const int32_t* ids, const float* probabilities,
           bool is_sampled, uint64_t seed, int position) {
    require(room() > 0 && parent < int(guesses_.size()) &&
                (parent >= 0 || (parent == kAboveRoot && guesses_.empty())),
            "guesses form a tree of at most 64 rows");
    Guesses added{
        parent, token, depth_below(parent), parent < 0 || guesses_[parent].ids[0] == token, {},
        {},     {}};
    const Noise noise(seed, position + added.depth);
    for (int i = 0; i < ES_TOP_K; ++i) {
      added.ids[i] = ids[i];
      added.probabilities[i] = probabilities[i] >= 0 ? std::min(probabilities[i], 1.0f) : 0;
      if (is_sampled) added.noises[i] = noise.gumbel(ids[i]) - kMeanOfGumbel;
    }
    guesses_.push_back(added);
  }

  MergeModel models[2];  // for greedy and for sampled decoding
  std::vector<Opening> openings;

 private:
  std::vector<Guesses> guesses_;
};

}  // namespace edgespec
