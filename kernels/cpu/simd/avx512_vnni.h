// AVX-512 with VNNI.
#pragma once

#include "avx512_common.h"

namespace edgespec {
namespace {

constexpr bool kUnsignedDot = true;
constexpr bool kNarrowSums = false;

ES_INLINE IntReg dot_narrow(IntReg sums, IntReg weights, const Four& x) {
#ifdef ES_AVX512_STAND_IN
  return (IntReg)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights,
                                     (__m512i)in_every_lane(x.word()));
#else
  // The same. GCC would spend an instruction of its own on each broadcast.
  asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sums) : "v"(weights), "m"(x.word()));
  return sums;
#endif
}

ES_INLINE IntReg dot_bytes(IntReg sums, IntReg low, const Four& low_x, IntReg high,
                           const Four& high_x) {
  return dot_narrow(dot_narrow(sums, low, low_x), high, high_x);
}

ES_INLINE IntReg widen(IntReg sums) { return sums; }

}  // namespace
}  // namespace edgespec
