// AVX-512 without VNNI: Skylake.
#pragma once

#include "avx512_common.h"

namespace edgespec {
namespace {

ES_INLINE IntReg pair_products(IntReg weights, const Four& x) {
  return (IntReg)_mm512_maddubs_epi16((__m512i)weights, _mm512_set1_epi32(x.word()));
}

ES_INLINE IntReg widen(IntReg sums) {
  return (IntReg)_mm512_madd_epi16((__m512i)sums, _mm512_set1_epi16(1));
}

}  // namespace
}  // namespace edgespec

#include "narrow_dots.h"
