// The AVX-512 intrinsics that the kernels use, from SIMDe, for CPUs that lack them. qemu has none.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>

#define __m512i simde__m512i
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps

// SIMDe lacks these conversions. Those of halves are each two of F16C's.
#define _mm512_maskz_cvtepi32_epi8(all, x) (__m128i) __builtin_convertvector((__v16si)x, __v16qi)
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_cvtph_ps(all, halves) stand_in::widen(halves)
#define _mm512_maskz_cvtps_ph(all, floats, rounding) stand_in::narrow<rounding>(floats)

namespace stand_in {

union Floats {
  simde__m512 whole;
  __m256 half[2];
};

inline simde__m512 widen(__m256i halves) {
  Floats floats;
  floats.half[0] = _mm256_cvtph_ps(_mm256_castsi256_si128(halves));
  floats.half[1] = _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1));
  return floats.whole;
}

template <int Rounding>
__m256i narrow(simde__m512 whole) {
  const Floats floats{whole};
  return _mm256_set_m128i(_mm256_cvtps_ph(floats.half[1], Rounding),
                          _mm256_cvtps_ph(floats.half[0], Rounding));
}

}  // namespace stand_in
