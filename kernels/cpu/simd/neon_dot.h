// NEON with the dot-product extension: Jetson Orin.
#pragma once

#include "neon_common.h"

namespace edgespec {
namespace {

constexpr bool kNarrowSums = false;

// sdot picks four bytes out of a register by itself, so one load serves four of these.
ES_INLINE IntReg dot_narrow(IntReg sums, IntReg weights, const Four& x) {
  const int8x16_t w = vreinterpretq_s8_s32(weights),
                  all = vld1q_s8(x.block.values + (x.first & 16));
  switch (x.first & 12) {
    case 0:
      return vdotq_laneq_s32(sums, w, all, 0);
    case 4:
      return vdotq_laneq_s32(sums, w, all, 1);
    case 8:
      return vdotq_laneq_s32(sums, w, all, 2);
    default:
      return vdotq_laneq_s32(sums, w, all, 3);
  }
}

ES_INLINE IntReg dot_bytes(IntReg sums, IntReg low, const Four& low_x, IntReg high,
                           const Four& high_x) {
  return dot_narrow(dot_narrow(sums, low, low_x), high, high_x);
}

ES_INLINE IntReg widen(IntReg sums) { return sums; }

}  // namespace
}  // namespace edgespec
