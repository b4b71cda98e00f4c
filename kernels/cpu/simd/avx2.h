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

ES_INLINE IntReg pair_products(IntReg weights, const Four& x) {
  return (IntReg)_mm256_maddubs_epi16((__m256i)weights, _mm256_set1_epi32(x.word()));
}

ES_INLINE IntReg widen(IntReg sums) {
  return (IntReg)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
}

}  // namespace
}  // namespace edgespec

#include "narrow_dots.h"
