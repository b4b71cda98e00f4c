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

// For int8 weights, the scale also keeps the sum of each two neighbours within 128. Two products
// with unsigned bytes then fit 16 bits, so AVX2 needs three instructions per load and not four.
// All instruction sets follow the rule, so that they agree bit for bit.
ES_INLINE void quantise_block(const Lanes& low, const Lanes& high, int bits, QuantisedBlock& out) {
  Lanes bounds = max(abs(low), abs(high));
  if (bits == 8) {
    bounds = max(bounds, max(abs(low + swap_neighbours(low)), abs(high + swap_neighbours(high))));
  }
  const float bound = max_of(bounds);
  const Lanes inverse = splat(bound > 1e-30f ? 127 / bound : 0);
  const Lanes shifted[] = {fma(low, inverse, splat(kRounder)), fma(high, inverse, splat(kRounder))};
  ES_UNROLL for (int half = 0; half < 2; ++half) {
    ES_EACH_PART(p) {
      write(out.values + half * kLanes + p * kRegLanes,
            __builtin_convertvector((IntReg)shifted[half].part[p], NarrowedReg));
    }
  }
  const float sum = sum_of((shifted[0] - splat(kRounder)) + (shifted[1] - splat(kRounder)));
  // Integers cannot hold NaN, so the scale carries it on.
  out.scale = bound * (1.f / 127) + sum * 0;
  if (bits == 8) {
    out.bias = kUnsignedDot && sum == sum ? -128 * static_cast<int32_t>(sum) : 0;
  } else {
    out.total = sum_of(low + high);
  }
}

void prepare_row(const LinearJob& job, int row) {
  const int inputs = job.weight.inputs, bits = job.weight.bits, blocks = job.weight.blocks();
  const float* x = job.input + static_cast<size_t>(row) * job.input_stride;
  const float* norm = job.norm;
  const Lanes factor = splat(norm ? inverse_rms(x, inputs, job.epsilon) : 1);
  const auto normalised = [&](int i) __attribute__((always_inline)) {
    if (i >= inputs) return splat(0);
    const Lanes value = load_first(x + i, inputs - i);
    return norm ? value * factor * load_first(norm + i, inputs - i) : value;
  };
  QuantisedBlock* quantised = tile_of<QuantisedBlock>(job, row) + row % kTileRows;
  FloatBlock* floats = tile_of<FloatBlock>(job, row) + row % kTileRows;
  for (int block = 0; block < blocks; ++block) {
    const Lanes low = normalised(block * kBlock), high = normalised(block * kBlock + kLanes);
    if (bits <= 8) {
      quantise_block(low, high, bits, quantised[block * kTileRows]);
    } else {
      store(floats[block * kTileRows].values, low);
      store(floats[block * kTileRows].values + kLanes, high);
    }
  }
}

}  // namespace
}  // namespace edgespec
