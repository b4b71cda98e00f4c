// Arithmetic and reductions that several kernels share. Every order of addition is fixed.
#pragma once

#include "hardware.cuh"

namespace edgespec {

constexpr float kLog2E = 1.44269504f;

template <class T>
ES_DEVICE T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
ES_DEVICE T larger(T a, T b) {
  return a > b ? a : b;
}

ES_DEVICE int clamp(int x, int lowest, int highest) { return smaller(larger(x, lowest), highest); }
ES_DEVICE int divide_up(int x, int by) { return (x + by - 1) / by; }

ES_DEVICE int lane_index() { return u32(thread_index()) % kWarp; }
ES_DEVICE int warp_index() { return u32(thread_index()) / kWarp; }

ES_DEVICE float minus_infinity() { return float_of(0xff800000); }
ES_DEVICE float not_a_number() { return float_of(0x7fffffff); }

ES_DEVICE float relative_weight(float logit, float best) {
  return fast_exp2((logit - best) * kLog2E);
}

ES_DEVICE float sigmoid(float x) { return fast_inverse(1 + fast_exp2(-kLog2E * x)); }

// SiLU(x) / x, or the same of GELU in its tanh form, since (1 + tanh y) / 2 = sigmoid(2 y).
ES_DEVICE float passed_share(float x, bool is_gelu) {
  return sigmoid(is_gelu ? x * fmaf(0.0713548163f * x, x, 1.59576912f) : x);
}

// As integers, magnitudes keep their order, and NaN and infinity are the largest.
ES_DEVICE u32 magnitude_of(float x) { return bits_of(x) & 0x7fffffff; }
ES_DEVICE bool is_finite(u32 magnitude) { return magnitude < 0x7f800000; }

// A power of two that brings `magnitude` into the highest safe octave of fp16, [2^14, 2^15).
struct HalfScale {
  ES_DEVICE HalfScale(u32 magnitude, bool may_enlarge)
      : exponent(larger(int(magnitude >> 23) - 14, may_enlarge ? 1 : 127)) {}

  ES_DEVICE float to_half() const { return float_of((254 - exponent) << 23); }
  ES_DEVICE float back() const { return float_of(exponent << 23); }

  int exponent;
};

// An unsigned integer in the order of the floats.
ES_DEVICE u32 to_ordered(float x) {
  const u32 bits = bits_of(x + 0.0f);  // -0 becomes 0
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

ES_DEVICE float from_ordered(u32 x) { return float_of(x >> 31 ? x & 0x7fffffff : ~x); }

// A score and its token in one integer. The larger is the better, and on a tie the lower id.
using Candidate = u64;
constexpr int kIdBits = 24;
constexpr u32 kIdMask = (1u << kIdBits) - 1;

ES_DEVICE Candidate candidate(float score, int id) {
  return u64(to_ordered(score)) << kIdBits | (kIdMask - id);
}
ES_DEVICE float score_of(Candidate c) { return from_ordered(u32(c >> kIdBits)); }
ES_DEVICE int id_of(Candidate c) { return kIdMask - (u32(c) & kIdMask); }

ES_DEVICE float warp_max(float x) { return from_ordered(warp_max(to_ordered(x))); }

ES_DEVICE u64 warp_max(u64 x) {
  const u32 high = warp_max(u32(x >> 32));
  return u64(high) << 32 | warp_max(u32(x >> 32) == high ? u32(x) : 0u);
}

// Over each run of `lanes` lanes.
ES_DEVICE float warp_sum(float x, int lanes = kWarp) {
  ES_UNROLL
  for (int step = 1; step < kWarp; step *= 2) {
    if (step < lanes) x += float_of(shuffle_xor(bits_of(x), step));
  }
  return x;
}

ES_DEVICE u64 warp_sum(u64 x) {
  constexpr u32 kLimb = (1 << 22) - 1;
  return warp_sum(u32(x) & kLimb) + (u64(warp_sum(u32(x >> 22) & kLimb)) << 22) +
         (u64(warp_sum(u32(x >> 44))) << 44);
}

// term(0) + term(1) + ..., with a batch of loads in flight, since each takes a round trip to L2.
template <class Term>
ES_DEVICE float sum_in_order(int count, Term term) {
  constexpr int kBatch = 8;
  float sum = 0;
  ES_NO_UNROLL
  for (int first = 0; first < count; first += kBatch) {
    float terms[kBatch];
    ES_UNROLL
    for (int k = 0; k < kBatch; ++k) terms[k] = first + k < count ? term(first + k) : 0;
    ES_UNROLL
    for (int k = 0; k < kBatch; ++k) sum += terms[k];
  }
  return sum;
}

// How many of `lanes` come before this one.
ES_DEVICE int rank_among(u32 lanes) { return count_ones(lanes & ((1u << lane_index()) - 1)); }

// Whether this block is the last of `blocks` to get here, and so may read what all of them wrote.
// It uses the first word of shared memory.
ES_DEVICE bool arrives_last(u32* counter, int blocks) {
  sync_block();  // all of this block's results are written
  if (blocks == 1) return true;
  if (thread_index() == 0) store(shared_memory(), count_arrival(counter, blocks - 1));
  sync_block();  // the flag is written
  return load<u32>(shared_memory()) == u32(blocks - 1);
}

// sums += A B, for 16 x 16 halves, or for 16 x 8 floats. A float is the sum of two tf32 numbers
// to 21 bits, so three products come close to float32.
template <bool kFloats>
ES_DEVICE void multiply_add(Floats4& sums, Words4 a, u32 b0, u32 b1) {
  if constexpr (kFloats) {
    const auto high = [](u32 x) { return x & 0xffffe000; };
    const auto low = [&](u32 x) { return high(bits_of(float_of(x) - float_of(high(x)))); };
    const Words4 a_high = {{high(a.at[0]), high(a.at[1]), high(a.at[2]), high(a.at[3])}};
    const Words4 a_low = {{low(a.at[0]), low(a.at[1]), low(a.at[2]), low(a.at[3])}};
    mma_tf32(sums, a_low, high(b0), high(b1));
    mma_tf32(sums, a_high, low(b0), low(b1));
    mma_tf32(sums, a_high, high(b0), high(b1));
  } else {
    mma_fp16(sums, a, b0, b1);
  }
}

}  // namespace edgespec
