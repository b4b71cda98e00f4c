#pragma once

#include <vector>

#include "context.h"

namespace edgespec {

// The most recent text of all requests, in a ring, with chains that find earlier occurrences.
class TextIndex {
 public:
  enum Source { kOwnAnswer, kOwnPrompt, kEarlierAnswer, kEarlierPrompt, kSources };

  // An occurrence of the context's last `length` tokens, and the token that followed it.
  struct Match {
    int32_t token;
    int length;
    Source source;
  };

  TextIndex();

  void begin_request();
  void append(int32_t token, bool is_answer);

  // Longer matches before shorter classes of them, and within a class the most recent first.
  void find(const Context& context, std::vector<Match>& matches) const;

  const Context& end() const { return end_; }

 private:
  static constexpr int64_t kCapacity = 1 << 17, kHeads = 1 << 16;
  static constexpr int kChains = 3;

  struct Place {
    int32_t token;
    bool is_answer;
    uint32_t back[kChains];  // the distance to the last place whose context hashed alike, or 0
  };

  int32_t token_at(int64_t position) const { return ring_[position % kCapacity].token; }

  std::vector<Place> ring_;
  std::vector<int64_t> heads_;  // [chain][hash]
  // Starts past a whole ring, so that a head of 0 is too old to follow.
  int64_t size_ = kCapacity, request_start_ = kCapacity;
  Context end_;
};

}  // namespace edgespec
