// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define ES_VECTOR_BYTES 32
#include "registers.h"

namespace edgespec {
namespace {

// 16 registers: two per row, beside the weights, one activation and the constants.
constexpr int kTileRows = 4;
constexpr int kTileQueries = 6, kTileSums = 6;
constexpr bool kUnsignedDot = true;
constexpr bool kNarrowSums = true;
// Bytes ahead in each stripe. On Zen 3, 768 costs one row 7% more.
constexpr int kPrefetchDistance = 256;

ES_INLINE FloatReg fused(FloatReg a, FloatReg b, FloatReg c) { return _mm256_fmadd_ps(a, b, c); }

ES_INLINE FloatReg load_halves(const Half* source) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
}

ES_INLINE void store_halves(Half* target, FloatReg x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                   _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

ES_INLINE void store_low_bytes(int8_t* target, IntReg x) {
  const __m256i fours = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0c080400));
  _mm_storel_epi64(
      reinterpret_cast<__m128i*>(target),
      _mm_unpacklo_epi32(_mm256_castsi256_si128(fours), _mm256_extracti128_si256(fours, 1)));
}

// Stops the compiler from regrouping a chain of sums, which would spill registers.
ES_INLINE IntReg pinned(__m256i x) {
  asm("" : "+x"(x));
  return (IntReg)x;
}

ES_INLINE IntReg widen(IntReg sums) {
  return (IntReg)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

// A block's 16 products per lane stay below 16 * 15 * 127 < 2^15, so they are summed in 16 bits.
ES_INLINE IntReg dot_narrow(IntReg sums, IntReg weights, const Four& x) {
  return pinned(_mm256_add_epi16(
      (__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, _mm256_set1_epi32(x.word()))));
}

// Four products with bytes fit 16 bits too: see block_bound().
ES_INLINE IntReg dot_bytes(IntReg sums, IntReg low, const Four& low_x, IntReg high,
                           const Four& high_x) {
  const IntReg fours = dot_narrow(
      (IntReg)_mm256_maddubs_epi16((__m256i)low, _mm256_set1_epi32(low_x.word())), high, high_x);
  return pinned((__m256i)(sums + widen(fours)));
}

}  // namespace
}  // namespace edgespec
