#pragma once

#include <algorithm>
#include <cstdint>

#include "status.h"

namespace edgespec {

// A view of the predictions that export put into the bundle. docs/bundle-format.md has the layout.
class PriorTable {
 public:
  struct Entry {
    uint32_t tag_and_count;
    uint32_t guesses[7];  // an id, and below it a share in 255ths; falling

    int count() const { return tag_and_count & 255; }
    int32_t id(int rank) const { return guesses[rank] >> 8; }
    float share(int rank) const { return (guesses[rank] & 255) * (1.0f / 255); }
  };

  PriorTable(const void* entries, int64_t count)
      : entries_(static_cast<const Entry*>(entries)), homes_(count - kMostProbes) {
    require(count == 0 || homes_ > 0, "the prior is too short");
  }

  explicit operator bool() const { return homes_ > 0; }

  void prefetch(uint64_t key) const { __builtin_prefetch(home_of(key)); }

  const Entry* find(uint64_t key) const {
    const Entry* home = home_of(key);
    for (const Entry* entry = home; entry < home + kMostProbes && entry->count(); ++entry) {
      if (entry->tag_and_count >> 8 == key >> 40) return entry;
    }
    return nullptr;
  }

 private:
  static constexpr int kMostProbes = 32;

  const Entry* home_of(uint64_t key) const {
    return entries_ + static_cast<uint32_t>(key) % homes_;
  }

  const Entry* entries_;
  int64_t homes_;
};

}  // namespace edgespec
