#pragma once

#include <algorithm>
#include <array>

#include "edgespec.h"

namespace edgespec {

// A tree under construction. Parents precede children, and a path proposed twice costs one row.
class DraftTree {
 public:
  static constexpr int kNoRoom = -1;

  DraftTree(int32_t root, int budget) : budget_(budget) {
    tokens_[0] = root;
    parents_[0] = -1;
  }

  // The row that holds `token` under `parent`, added if need be.
  int child(int parent, int32_t token) {
    for (int row = parent + 1; row < rows_; ++row) {
      if (parents_[row] == parent && tokens_[row] == token) return row;
    }
    if (full()) return kNoRoom;
    tokens_[rows_] = token;
    parents_[rows_] = parent;
    return rows_++;
  }

  // Returns the number of rows.
  int write(int32_t* tokens, int32_t* parents) const {
    std::copy_n(tokens_.begin(), rows_, tokens);
    std::copy_n(parents_.begin(), rows_, parents);
    return rows_;
  }

  bool full() const { return rows_ == budget_; }
  int budget() const { return budget_; }
  int32_t token(int row) const { return tokens_[row]; }

 private:
  std::array<int32_t, ES_MAX_TREE_ROWS> tokens_{}, parents_{};
  int rows_ = 1;
  int budget_;
};

}  // namespace edgespec
