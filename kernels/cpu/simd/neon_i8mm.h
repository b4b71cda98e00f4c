// NEON with the int8 matrix extension: Jetson Thor.
#pragma once

#define ES_PAIRS_ROWS
#include "neon_common.h"

namespace edgespec {
namespace {

ES_INLINE IntReg eight_of_each(const int8_t* first, const int8_t* second) {
  return vreinterpretq_s32_s8(vcombine_s8(vld1_s8(first), vld1_s8(second)));
}

// Lane 2 * i + j grows by row i times output j.
ES_INLINE IntReg mmla(IntReg sums, IntReg rows, IntReg outputs) {
  return vmmlaq_s32(sums, vreinterpretq_s8_s32(rows), vreinterpretq_s8_s32(outputs));
}

ES_INLINE IntReg half_of_each(IntReg first, IntReg second, bool high) {
  const int64x2_t a = vreinterpretq_s64_s32(first), b = vreinterpretq_s64_s32(second);
  return vreinterpretq_s32_s64(high ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
}

}  // namespace
}  // namespace edgespec
