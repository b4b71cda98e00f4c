// All of AVX-512 but the dot products.
#pragma once

#ifdef ES_AVX512_STAND_IN
#include ES_AVX512_STAND_IN
#else
#include <immintrin.h>
#endif

#define ES_VECTOR_BYTES 64
#include "registers.h"

namespace edgespec {
namespace {

// 32 registers: an integer and a float sum per row. Eight chains also hide a dot product's latency.
constexpr int kTileRows = 8;
constexpr int kTileQueries = 12, kTileSums = 24;
// On Zen 4, 512 costs one row 6 to 8% more, and 128 costs eight rows 4 to 7%.
constexpr int kPrefetchDistance = 384;

ES_INLINE FloatReg fused(FloatReg a, FloatReg b, FloatReg c) { return _mm512_fmadd_ps(a, b, c); }

// The masked forms, because GCC 12 warns about the undefined operand inside the plain ones.
ES_INLINE FloatReg load_halves(const Half* source) {
  return _mm512_maskz_cvtph_ps(0xffff,
                               _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)));
}

ES_INLINE void store_halves(Half* target, FloatReg x) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(target),
                      _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
}

ES_INLINE void store_low_bytes(int8_t* target, IntReg x) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(target),
                   _mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)x));
}

}  // namespace
}  // namespace edgespec
