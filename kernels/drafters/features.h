// What the drafters' log-linear models are made of.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <initializer_list>

#include "status.h"

namespace edgespec {

// A value among `size`.
struct Bucket {
  int value, size;
};

template <class T, size_t kCount>
Bucket bucket(T x, const T (&thresholds)[kCount]) {
  int value = 0;
  for (const T threshold : thresholds) value += x >= threshold;
  return {value, kCount + 1};
}

inline Bucket flag(bool x) { return {x, 2}; }
inline Bucket share_bucket(float x) {
  return bucket(x, {1e-4f, 0.02f, 0.05f, 0.1f, 0.2f, 0.35f, 0.55f, 0.75f, 0.9f});
}
inline Bucket length_bucket(int x) { return bucket(x, {1, 2, 3, 4, 6, 10, 18}); }

// Gives each combination of buckets a weight of its own. Calls must come in a fixed order. Bundles
// store weights by these numbers, so a new term goes last.
class Numbering {
 public:
  explicit Numbering(int weights, int first = 0) : weights_(weights), used_(first) {}

  int operator()(std::initializer_list<Bucket> buckets) {
    int index = 0, combinations = 1;
    for (const Bucket b : buckets) {
      index = index * b.size + b.value;
      combinations *= b.size;
    }
    used_ += combinations;
    require(used_ <= weights_, "the features need more weights");
    return used_ - combinations + index;
  }

 private:
  int weights_, used_;
};

// Weights that go on learning, each at a rate that falls with its recent gradients.
template <int kCount>
class OnlineWeights {
 public:
  using Array = std::array<float, kCount>;

  explicit OnlineWeights(const float* start) {
    std::copy_n(start, kCount, values.begin());
    squared_gradients_.fill(kStartingSquares);
  }

  float operator[](int index) const { return values[index]; }

  void descend(const Array& gradients, float importance) {
    for (int index = 0; index < kCount; ++index) {
      if (gradients[index] == 0) continue;
      const float gradient = gradients[index] * importance;
      float& squares = squared_gradients_[index];
      squares = std::max(squares * kKeptSquares, kStartingSquares) + gradient * gradient;
      values[index] -= kLearningRate * gradient / std::sqrt(squares);
    }
  }

  Array values;

 private:
  static constexpr float kLearningRate = 0.08f;
  // How much evidence the starting weights count for, and how soon old evidence fades.
  static constexpr float kStartingSquares = 1.0f, kKeptSquares = 0.9995f;

  Array squared_gradients_;
};

}  // namespace edgespec
