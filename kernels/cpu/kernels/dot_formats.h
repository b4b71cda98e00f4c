// Integer weights, through dot products of four inputs per lane.
#pragma once

#include "block_format.h"

namespace edgespec {
namespace {

struct Int8Format : Int8Sizes {
  template <int Rows>
  static ES_INLINE void add_block(const BlockWeights& weights, const Block* x,
                                  TileSums<Rows>& tile) {
    IntReg sums[Rows][kParts];
    ES_EACH_ROW(r) ES_EACH_PART(p) sums[r][p] = in_every_lane(kUnsignedDot ? x[r].bias : 0);
    const auto weights_at = [&](int k, int p) __attribute__((always_inline)) {
      return read<IntReg>(weights.quarter(k / 8) + k % 8 * kLanes + p * ES_VECTOR_BYTES);
    };
    ES_UNROLL for (int k = 0; k < kLanes; k += 4) {
      IntReg low[kParts], high[kParts];
      ES_EACH_PART(p) low[p] = weights_at(k, p), high[p] = weights_at(k + kLanes, p);
      ES_EACH_ROW(r) {
        const Four low_x{x[r], k}, high_x{x[r], k + kLanes};
        ES_EACH_PART(p) sums[r][p] = dot_bytes(sums[r][p], low[p], low_x, high[p], high_x);
      }
    }
    const Lanes scales = weights.header_row(0);
    ES_EACH_ROW(r) {
      tile.totals[r] = fma(to_floats(sums[r]), scales * splat(x[r].scale), tile.totals[r]);
    }
  }
};

struct Int4Format : Int4Sizes {
  template <int Rows>
  static ES_INLINE void add_block(const BlockWeights& weights, const Block* x,
                                  TileSums<Rows>& tile) {
    IntReg sums[Rows][kParts];
    ES_EACH_ROW(r) ES_EACH_PART(p) sums[r][p] = kNarrowSums ? IntReg{} : tile.group[r][p];
    ES_UNROLL for (int k = 0; k < kBlock; k += 4) {
      IntReg w[kParts];
      ES_EACH_PART(p) {
        const auto pairs = read<UnsignedReg>(weights.quarter(k / 8) + p * ES_VECTOR_BYTES);
        w[p] = nibbles_of(pairs, k % 8);
      }
      ES_EACH_ROW(r) {
        const Four four{x[r], k};
        ES_EACH_PART(p) sums[r][p] = dot_narrow(sums[r][p], w[p], four);
      }
    }
    ES_EACH_ROW(r) ES_EACH_PART(p) {
      tile.group[r][p] = kNarrowSums ? tile.group[r][p] + widen(sums[r][p]) : sums[r][p];
    }
  }

  template <int Rows>
  static ES_INLINE void end_group(const BlockWeights& weights, const Block* x,
                                  TileSums<Rows>& tile) {
    const Lanes scales = weights.header_row(0), offsets = weights.header_row(1);
    ES_EACH_ROW(r) {
      tile.totals[r] = fma(to_floats(tile.group[r]), scales * splat(x[r].scale),
                           fma(offsets, splat(x[r].total), tile.totals[r]));
      ES_EACH_PART(p) tile.group[r][p] = IntReg{};
    }
  }
};

}  // namespace
}  // namespace edgespec
