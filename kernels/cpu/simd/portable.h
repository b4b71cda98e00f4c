// Any little-endian CPU, through the compiler's 128-bit vectors.
#pragma once

#define ES_VECTOR_BYTES 16
#include "registers.h"

namespace edgespec {
namespace {

constexpr int kTileRows = 2;
constexpr int kTileQueries = 2, kTileSums = 2;
constexpr int kPrefetchDistance = 512;
constexpr bool kUnsignedDot = true;
constexpr bool kNarrowSums = true;

typedef int16_t ShortReg __attribute__((vector_size(ES_VECTOR_BYTES)));
typedef uint16_t UnsignedShortReg __attribute__((vector_size(ES_VECTOR_BYTES)));

// Without the instruction, an exact fused multiply-add costs a hundred cycles. Two roundings keep
// the guarantee too, but the last bits then differ from those of the other instruction sets.
ES_INLINE FloatReg fused(FloatReg a, FloatReg b, FloatReg c) {
#if defined(__FP_FAST_FMAF) || defined(__ARM_FEATURE_FMA)
  for (int i = 0; i < kRegLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
#else
  return a * b + c;
#endif
}

ES_INLINE FloatReg load_halves(const Half* source) {
  const IntReg bits = {source[0], source[1], source[2], source[3]};
  const IntReg moved = (bits & 0x7fff) << 13;
  const IntReg rebiased = moved + (112 << 23);
  // A subnormal is read as 2^-14 more than it is, so that no float subnormal is ever an operand.
  const IntReg subnormal = (IntReg)((FloatReg)(rebiased + (1 << 23)) - 0x1p-14f);
  const IntReg special = moved | 0x7f800000;
  const IntReg magnitude = moved < (1 << 23) ? subnormal : moved >= (31 << 23) ? special : rebiased;
  return (FloatReg)(magnitude | (IntReg)(((UnsignedReg)bits & 0x8000) << 16));
}

// Rounds to nearest, ties to even.
ES_INLINE void store_halves(Half* target, FloatReg x) {
  const UnsignedReg magnitude = (UnsignedReg)x & 0x7fffffff;
  const UnsignedReg normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Beside 0.5, a float's last place is 2^-24: that of a subnormal half.
  const UnsignedReg subnormal = (UnsignedReg)((FloatReg)magnitude + 0.5f) - (126u << 23);
  for (int i = 0; i < kRegLanes; ++i) {
    uint32_t bits = magnitude[i] < (113u << 23) ? subnormal[i] : normal[i];
    if (bits > 0x7c00) bits = magnitude[i] > 0x7f800000 ? 0x7e00 : 0x7c00;
    target[i] = static_cast<Half>(bits | (((UnsignedReg)x)[i] >> 16 & 0x8000));
  }
}

ES_INLINE void store_low_bytes(int8_t* target, IntReg x) {
  for (int i = 0; i < kRegLanes; ++i) target[i] = static_cast<int8_t>(x[i]);
}

// Sums of two neighbouring products. They fit 16 bits: see block_bound().
ES_INLINE IntReg dot_narrow(IntReg sums, IntReg weights, const Four& x) {
  const IntReg all = in_every_lane(x.word());
  const ShortReg even_x = (ShortReg)((UnsignedShortReg)all << 8) >> 8, odd_x = (ShortReg)all >> 8;
  const ShortReg even = (ShortReg)weights & 0xff, odd = (ShortReg)((UnsignedShortReg)weights >> 8);
  // Unsigned, because the integers of a row that is not finite obey no bound, and may wrap.
  return (IntReg)((UnsignedShortReg)sums + (UnsignedShortReg)(even * even_x) +
                  (UnsignedShortReg)(odd * odd_x));
}

ES_INLINE IntReg widen(IntReg sums) {
  return ((IntReg)((UnsignedReg)sums << 16) >> 16) + (sums >> 16);
}

ES_INLINE IntReg dot_bytes(IntReg sums, IntReg low, const Four& low_x, IntReg high,
                           const Four& high_x) {
  return sums + widen(dot_narrow(dot_narrow(IntReg{}, low, low_x), high, high_x));
}

}  // namespace
}  // namespace edgespec
