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
  const int lane = token % kLanes;
  const uint8_t* group = table.data + token / kLanes * table.panel_bytes();
  for (int start = 0; start < table.inputs; start += table.group_size) {
    const uint8_t* body = group + table.header_bytes();
    const float scale = table.bits <= 8 ? half_in_lane(group, lane) : 1;
    const float offset = table.bits == 4 ? half_in_lane(group + 32, lane) : 0;
    for (int k = 0; k < smaller(table.group_size, table.inputs - start); ++k) {
      float& value = output[start + k];
      if (table.bits == 4) {
        value = scale * (body[k / 8 * 64 + lane * 4 + k % 4] >> (k & 4) & 15) + offset;
      } else if (table.bits == 8) {
        value = scale * (body[k / 4 * 64 + lane * 4 + k % 4] - 128);
      } else if (table.bits == 16) {
        value = half_in_lane(body + k * 32, lane);
      } else {
        value = read<float>(body + k * 64 + lane * 4);
      }
    }
    group += table.group_bytes();
  }
}

}  // namespace
}  // namespace edgespec
