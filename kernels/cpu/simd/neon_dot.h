// NEON with the dot-product extension: Jetson Orin and Thor.
#pragma once

#include <arm_neon.h>

#define ES_VECTOR_BYTES 16
#include "registers.h"

namespace edgespec {
namespace {

// 32 registers, four per row.
constexpr int kTileRows = 4;
constexpr int kTileQueries = 4, kTileSums = 4;
constexpr int kPrefetchDistance = 512;
constexpr bool kUnsignedDot = false;  // Orin has sdot, but not usdot
constexpr bool kNarrowSums = false;

ES_INLINE FloatReg fused(FloatReg a, FloatReg b, FloatReg c) { return vfmaq_f32(c, a, b); }

ES_INLINE FloatReg load_halves(const Half* source) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(source)));
}

ES_INLINE void store_halves(Half* target, FloatReg x) {
  vst1_u16(target, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}

ES_INLINE void store_low_bytes(int8_t* target, IntReg x) {
  const int16x4_t shorts = vmovn_s32(x);
  const int32_t four =
      vget_lane_s32(vreinterpret_s32_s8(vmovn_s16(vcombine_s16(shorts, shorts))), 0);
  __builtin_memcpy(target, &four, sizeof four);
}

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
