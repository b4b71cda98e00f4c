#pragma once

#include <algorithm>
#include <array>

#include "noise.h"

namespace edgespec {

// The last tokens of a row's path, the newest first.
struct Context {
  static constexpr int kLength = 24;
  static constexpr int32_t kNothing = -1;

  Context() { tokens.fill(kNothing); }

  Context after(int32_t token) const {
    Context next;
    next.tokens[0] = token;
    std::copy_n(tokens.begin(), kLength - 1, next.tokens.begin() + 1);
    return next;
  }

  // Of `count` tokens, leaving out the `skipped` newest.
  uint64_t hash(int count, int skipped = 0) const {
    uint64_t key = count * kLength + skipped;
    for (int i = skipped; i < skipped + count; ++i) key = derive(mix(key), tokens[i]);
    return key;
  }

  std::array<int32_t, kLength> tokens;
};

}  // namespace edgespec
