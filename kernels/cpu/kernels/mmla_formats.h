// Integer weights, through Arm's smmla: two rows times two outputs, over eight inputs. The integers
// and the order of the floats are those of dot_formats.h, so the results are too.
#pragma once

#include "block_format.h"

namespace edgespec {
namespace {

#define ES_EACH_PAIR(r) ES_UNROLL for (int r = 0; r < Rows; r += 2)

// sums[r][p] and sums[r + 1][p] hold the first and the last two outputs of a part, for both rows.
// An odd row is paired with itself.
template <int Rows, class Weights>
ES_INLINE void add_pairs(Weights weights_at, const QuantisedBlock* x, IntReg (*sums)[kParts]) {
  ES_UNROLL for (int k = 0; k < kBlock; k += 8) {
    IntReg pairs[Rows];
    ES_EACH_PAIR(r) pairs[r] = eight_of_each(x[r].values + k, x[r + (r + 1 < Rows)].values + k);
    ES_EACH_PART(p) ES_UNROLL for (int half = 0; half < 2; ++half) {
      const IntReg w = weights_at(k / 8, p, half);
      ES_EACH_PAIR(r) sums[r + half][p] = mmla(sums[r + half][p], pairs[r], w);
    }
  }
}

ES_INLINE Lanes row_of(const IntReg (*sums)[kParts], int r) {
  IntReg own[kParts];
  ES_EACH_PART(p) own[p] = half_of_each(sums[r & ~1][p], sums[r | 1][p], r % 2);
  return to_floats(own);
}

struct Int8Format : Int8Sizes {
  template <int Rows>
  static ES_INLINE void add_block(const BlockWeights& weights, const Block* x,
                                  TileSums<Rows>& tile) {
    IntReg sums[round_up(Rows, 2)][kParts] = {};
    const auto weights_at = [&](int quarter, int p, int half) __attribute__((always_inline)) {
      return read<IntReg>(weights.quarter(quarter) + (2 * p + half) * ES_VECTOR_BYTES);
    };
    add_pairs<Rows>(weights_at, x, sums);
    const Lanes scales = weights.header_row(0);
    ES_EACH_ROW(r)
    tile.totals[r] = fma(row_of(sums, r), scales * splat(x[r].scale), tile.totals[r]);
  }
};

struct Int4Format : Int4Sizes {
  template <int Rows>
  static ES_INLINE void add_block(const BlockWeights& weights, const Block* x,
                                  TileSums<Rows>& tile) {
    const auto weights_at = [&](int quarter, int p, int half) __attribute__((always_inline)) {
      return nibbles_of(read<UnsignedReg>(weights.quarter(quarter) + p * ES_VECTOR_BYTES), half);
    };
    add_pairs<Rows>(weights_at, x, tile.group);
  }

  template <int Rows>
  static ES_INLINE void end_group(const BlockWeights& weights, const Block* x,
                                  TileSums<Rows>& tile) {
    const Lanes scales = weights.header_row(0), offsets = weights.header_row(1);
    ES_EACH_ROW(r) {
      tile.totals[r] = fma(row_of(tile.group, r), scales * splat(x[r].scale),
                           fma(offsets, splat(x[r].total), tile.totals[r]));
    }
    ES_EACH_PAIR(r) ES_EACH_PART(p) tile.group[r][p] = tile.group[r + 1][p] = IntReg{};
  }
};

}  // namespace
}  // namespace edgespec
