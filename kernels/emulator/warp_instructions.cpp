#include "warp_instructions.h"

#include <immintrin.h>

#include <algorithm>

#include "machine.h"

namespace edgespec::emulator {
namespace {

// Adds in the order of k, so that a term in another place rounds differently, as it may on a GPU.
template <int kDepth>
void accumulate(Operands* lanes, const float (&a)[16][kDepth], const float (&b)[kDepth][8]) {
  ++machine.mma;
  for (int row = 0; row < 16; ++row) {
    float sums[8];
    const auto sum = [&](int column) -> float& {
      return lanes[row % 8 * 4 + column / 2].sums.at[row / 8 * 2 + column % 2];
    };
    for (int column = 0; column < 8; ++column) sums[column] = sum(column);
    __m256 total = _mm256_loadu_ps(sums);
    for (int k = 0; k < kDepth; ++k) {
      total = _mm256_fmadd_ps(_mm256_set1_ps(a[row][k]), _mm256_loadu_ps(b[k]), total);
    }
    _mm256_storeu_ps(sums, total);
    for (int column = 0; column < 8; ++column) sum(column) = sums[column];
  }
}

float truncated_to_tf32(u32 bits) { return __builtin_bit_cast(float, bits & 0xffffe000); }

}  // namespace

void shuffle_xor_lanes(Operands* lanes) {
  for (int i = 0; i < kWarp; ++i) lanes[i].b[1] = lanes[(i ^ lanes[i].b[0]) % kWarp].a.at[0];
}

void max_over_lanes(Operands* lanes) {
  u32 most = 0;
  for (int i = 0; i < kWarp; ++i) most = std::max(most, lanes[i].a.at[0]);
  for (int i = 0; i < kWarp; ++i) lanes[i].b[1] = most;
}

void sum_over_lanes(Operands* lanes) {
  u32 sum = 0;
  for (int i = 0; i < kWarp; ++i) sum += lanes[i].a.at[0];
  for (int i = 0; i < kWarp; ++i) lanes[i].b[1] = sum;
}

void deal_columns(Operands* lanes) {
  Pack<u16, 8> rows[kWarp];
  for (int i = 0; i < kWarp; ++i) rows[i] = __builtin_bit_cast(Pack<u16, 8>, lanes[i].a);
  for (int i = 0; i < kWarp; ++i) {
    for (int r = 0; r < 4; ++r) {
      const auto* pair = rows + 8 * r + i % 4 * 2;
      lanes[i].a.at[r] = pair[0].at[i / 4] | u32(pair[1].at[i / 4]) << 16;
    }
  }
}

void deal_rows(Operands* lanes) {
  Words4 rows[kWarp];
  for (int i = 0; i < kWarp; ++i) rows[i] = lanes[i].a;
  for (int i = 0; i < kWarp; ++i) {
    for (int r = 0; r < 4; ++r) lanes[i].a.at[r] = rows[8 * r + i / 4].at[i % 4];
  }
}

void multiply_fp16(Operands* lanes) {
  float a[16][16], b[16][8];
  for (int i = 0; i < kWarp; ++i) {
    const int g = i / 4, t = i % 4;
    const __m256 of_a = _mm256_cvtph_ps(__builtin_bit_cast(__m128i, lanes[i].a));
    const __m128 of_b = _mm_cvtph_ps(_mm_setr_epi32(lanes[i].b[0], lanes[i].b[1], 0, 0));
#pragma GCC unroll 2
    for (int e = 0; e < 2; ++e) {
#pragma GCC unroll 4
      for (int r = 0; r < 4; ++r) a[g + 8 * (r % 2)][2 * t + e + 8 * (r / 2)] = of_a[2 * r + e];
      for (int r = 0; r < 2; ++r) b[2 * t + e + 8 * r][g] = of_b[2 * r + e];
    }
  }
  accumulate(lanes, a, b);
}

void multiply_tf32(Operands* lanes) {
  float a[16][8], b[8][8];
  for (int i = 0; i < kWarp; ++i) {
    const int g = i / 4, t = i % 4;
    for (int r = 0; r < 4; ++r)
      a[g + 8 * (r % 2)][t + 4 * (r / 2)] = truncated_to_tf32(lanes[i].a.at[r]);
    for (int r = 0; r < 2; ++r) b[t + 4 * r][g] = truncated_to_tf32(lanes[i].b[r]);
  }
  accumulate(lanes, a, b);
}

}  // namespace edgespec::emulator
