// The first phase of Linear: RMSNorm, and int8 activations for integer weights.
#pragma once

#include "../simd/lanes.h"

namespace edgespec {
namespace {

static_assert(kTileRowsMultiple % kTileRows == 0);

template <class Block>
ES_INLINE Block* tile_of(const LinearJob& job, int row) {
  const size_t first_row = row - row % kTileRows;
  return static_cast<Block*>(job.activations) + first_row * job.weight.blocks();
}

// Writes inputs start ... start + count - 1 of a row, normalised, with zeros past its end.
ES_INLINE void normalise(const LinearJob& job, const float* x, float factor, int start, int count,
                         float* output) {
  const float* norm = job.norm;
  const int present = larger(0, smaller(count, job.weight.inputs - start));
  for (int i = 0; i < present; ++i) {
    output[i] = norm ? x[start + i] * factor * norm[start + i] : x[start + i];
  }
  for (int i = present; i < count; ++i) output[i] = 0;
}

// The magnitude that becomes 127.
//
// With int8 weights, the inputs 2i, 2i + 1, 2i + 16 and 2i + 17 are bounded together: their
// positive integers add up to 128 at most, even if all round up, and so do their negative ones.
// Four products with unsigned bytes then fit 16 bits, and AVX2 needs five instructions per two
// loads, not eight. All instruction sets follow the rule, so that they agree bit for bit.
ES_INLINE float block_bound(const float* x, int bits) {
  const Lanes low = load(x), high = load(x + kLanes);
  if (bits != 8) return max_of(max(abs(low), abs(high)));
  const Lanes sum = low + high, size = abs(low) + abs(high);
  const Lanes twice_larger_side = (size + swap_neighbours(size)) + abs(sum + swap_neighbours(sum));
  return max_of(twice_larger_side) * (0.5f * 127 / 126);
}

// Returns the sum of the integers.
ES_INLINE float round_block(const float* x, float inverse, QuantisedBlock& block) {
  const Lanes low = fma(load(x), splat(inverse), splat(kRounder));
  const Lanes high = fma(load(x + kLanes), splat(inverse), splat(kRounder));
  ES_EACH_PART(p) {
    store_low_bytes(block.values + p * kRegLanes, (IntReg)low.part[p]);
    store_low_bytes(block.values + kLanes + p * kRegLanes, (IntReg)high.part[p]);
  }
  return sum_of((low - splat(kRounder)) + (high - splat(kRounder)));
}

ES_INLINE void set_scale(float bound, float sum, int bits, QuantisedBlock& block) {
  // Integers cannot hold NaN, so the scale carries it on.
  const bool is_number = sum == sum;
  block.scale = is_number ? bound * (1.f / 127) : sum;
  if (bits == 8) {
    block.bias = kUnsignedDot && is_number ? -128 * static_cast<int32_t>(sum) : 0;
  } else {
    // Of the rounded values, so that the offset cancels their error where it cancels the nibbles.
    block.total = sum * block.scale;
  }
}

void prepare_row(const LinearJob& job, int row) {
  const int bits = job.weight.bits, blocks = job.weight.blocks();
  const float* x = job.input + static_cast<size_t>(row) * job.input_stride;
  const float factor = job.norm ? inverse_rms(x, job.weight.inputs, job.epsilon) : 1;
  if (bits > 8) {
    FloatBlock* floats = tile_of<FloatBlock>(job, row) + row % kTileRows;
    for (int block = 0; block < blocks; ++block) {
      normalise(job, x, factor, block * kBlock, kBlock, floats[block * kTileRows].values);
    }
    return;
  }
  // Beside int4 weights, a whole group can share a scale at no visible loss.
  const int sharing = bits == 4 ? job.weight.group_size / kBlock : 1;
  // In passes over 16 blocks, because one block alone is a long chain of dependent instructions.
  QuantisedBlock* quantised = tile_of<QuantisedBlock>(job, row) + row % kTileRows;
  for (int first = 0; first < blocks; first += kLanes, quantised += kLanes * kTileRows) {
    const int count = smaller(kLanes, blocks - first);
    alignas(64) float values[kLanes * kBlock], bounds[kLanes] = {}, inverses[kLanes];
    normalise(job, x, factor, first * kBlock, count * kBlock, values);
    for (int i = 0; i < count; ++i) {
      const float own = block_bound(values + i * kBlock, bits);
      float& shared = bounds[i & -sharing];
      shared = shared > own ? shared : own;
    }
    store(inverses, splat(127) / max(splat(1e-30f), load(bounds)));
    for (int start = 0; start < count; start += sharing) {
      float sum = 0;
      for (int i = start; i < start + sharing; ++i) {
        sum += round_block(values + i * kBlock, inverses[start], quantised[i * kTileRows]);
      }
      set_scale(bounds[start], sum, bits, quantised[(start + sharing - 1) * kTileRows]);
    }
  }
}

}  // namespace
}  // namespace edgespec
