// Reads one row of a packed matrix, so that a tied table is in memory once.
#pragma once

#include "../simd/lanes.h"

namespace edgespec {
namespace {

ES_INLINE float half_in_lane(const uint8_t* halves, int lane) {
  float all[kLanes];
  store(all, load(reinterpret_cast<const Half*>(halves)));
  return all[lane];
}

void embed(const Matrix& table, int token, float* output) {
  constexpr int kQuarter = kBlock / kStripes;
  const int panel = token / kLanes, lane = token % kLanes;
  for (int start = 0; start < table.inputs; start += kQuarter) {
    const uint8_t* header = table.header(panel, start / table.group_size);
    const uint8_t* quarter =
        table.block(panel, start / kBlock) + start % kBlock / kQuarter * table.stripe_bytes();
    const float scale = table.bits <= 8 ? half_in_lane(header, lane) : 1;
    const float offset = table.bits == 4 ? half_in_lane(header + 32, lane) : 0;
    for (int k = 0; k < smaller(kQuarter, table.inputs - start); ++k) {
      float& value = output[start + k];
      if (table.bits == 4) {
        const int byte = kPairsRows ? lane / 4 * 16 + lane % 2 * 8 + k : lane * 4 + k % 4;
        value = scale * (quarter[byte] >> ((kPairsRows ? 2 * lane : k) & 4) & 15) + offset;
      } else if (table.bits == 8) {
        const uint8_t byte = quarter[kPairsRows ? lane * 8 + k : k / 4 * 64 + lane * 4 + k % 4];
        value = scale * (kUnsignedDot ? byte - 128 : static_cast<int8_t>(byte));
      } else if (table.bits == 16) {
        value = half_in_lane(quarter + k * 32, lane);
      } else {
        value = read<float>(quarter + k * 64 + lane * 4);
      }
    }
  }
}

}  // namespace
}  // namespace edgespec
