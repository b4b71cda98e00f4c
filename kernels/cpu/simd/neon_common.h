// All of NEON but the integer products.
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

}  // namespace
}  // namespace edgespec
