#include "prediction_table.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace edgespec {
namespace {

constexpr float kLeastWeightOfNewest = 0.25f;

}  // namespace

const PredictionTable::Entry* PredictionTable::find(uint64_t key) const {
  const Entry* set = set_of(key);
  for (const Entry* entry = set; entry < set + kWays; ++entry) {
    if (entry->count && entry->tag == key >> 32) return entry;
  }
  return nullptr;
}

void PredictionTable::prefetch(uint64_t key) const {
  for (size_t way = 0; way < kWays; ++way) __builtin_prefetch(set_of(key) + way);
}

void PredictionTable::record(uint64_t key, uint16_t request, const int32_t* ids,
                             const float* shares) {
  Entry* entry = const_cast<Entry*>(find(key));
  if (!entry) {
    // Frequent contexts outlast rare ones, but not for ever.
    const auto worth = [&](const Entry& e) {
      return e.count / (4.0f + static_cast<uint16_t>(request - e.request));
    };
    entry = std::min_element(set_of(key), set_of(key) + kWays,
                             [&](const Entry& a, const Entry& b) { return worth(a) < worth(b); });
    *entry = {static_cast<uint32_t>(key >> 32), request, 0, {}, {}};
  }
  entry->request = request;
  entry->count += entry->count < UINT8_MAX;
  const float newest = std::max(1.0f / entry->count, kLeastWeightOfNewest);

  std::pair<float, int32_t> merged[2 * ES_TOP_K];
  for (int i = 0; i < ES_TOP_K; ++i) {
    merged[i] = {entry->shares[i] * (1 - newest), entry->ids[i]};
    merged[ES_TOP_K + i] = {shares[i] * newest * UINT16_MAX, ids[i]};
  }
  for (int i = 0; i < ES_TOP_K; ++i) {
    for (int j = ES_TOP_K; j < 2 * ES_TOP_K; ++j) {
      if (merged[j].second == merged[i].second)
        merged[j].first += std::exchange(merged[i].first, 0);
    }
  }
  std::sort(merged, merged + 2 * ES_TOP_K, std::greater<>());
  for (int i = 0; i < ES_TOP_K; ++i) {
    entry->shares[i] = static_cast<uint16_t>(std::min<float>(merged[i].first, UINT16_MAX));
    entry->ids[i] = merged[i].second;
  }
}

}  // namespace edgespec
