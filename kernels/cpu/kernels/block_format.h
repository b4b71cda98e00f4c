// How a block of weights meets a tile of rows: what all formats share, and the float formats.
#pragma once

#include "../simd/lanes.h"

namespace edgespec {
namespace {

#define ES_EACH_ROW(r) ES_UNROLL for (int r = 0; r < Rows; ++r)

// The low or the high nibble of each byte. Arm can shift bytes, which saves the mask.
ES_INLINE IntReg nibbles_of(UnsignedReg pairs, bool high) {
  typedef uint8_t Bytes __attribute__((vector_size(ES_VECTOR_BYTES)));
  return high ? (IntReg)((Bytes)pairs >> 4) : (IntReg)(pairs & 0x0f0f0f0f);
}

ES_INLINE Lanes to_floats(const IntReg (&sums)[kParts]) {
  Lanes x;
  ES_EACH_PART(p) x.part[p] = __builtin_convertvector(sums[p], FloatReg);
  return x;
}

// Where a block's weights are.
struct BlockWeights {
  const uint8_t* header;
  const uint8_t* first_quarter;
  size_t stripe_bytes;

  ES_INLINE const uint8_t* quarter(int index) const { return first_quarter + index * stripe_bytes; }
  ES_INLINE Lanes header_row(int index) const {
    return load(reinterpret_cast<const Half*>(header) + index * kLanes);
  }
};

template <int Rows>
struct TileSums {
  Lanes totals[Rows];
  IntReg group[round_up(Rows, kPairsRows ? 2 : 1)]
              [kParts];  // only int4 sums integers across blocks
};

// A format adds the product of one block of 32 inputs to each row's sums.
struct BlockFormat {
  template <int Rows, class Block>
  static ES_INLINE void end_group(const BlockWeights&, const Block*, TileSums<Rows>&) {}
};

struct Int8Sizes : BlockFormat {
  using Block = QuantisedBlock;
  static constexpr int kHeaderBytes = 32, kQuarterBytes = 128;
};

struct Int4Sizes {
  using Block = QuantisedBlock;
  static constexpr int kHeaderBytes = 64, kQuarterBytes = 64;
};

template <class Weight>
struct FloatFormat : BlockFormat {
  using Block = FloatBlock;
  static constexpr int kHeaderBytes = 0, kQuarterBytes = 128 * sizeof(Weight);

  template <int Rows>
  static ES_INLINE void add_block(const BlockWeights& weights, const Block* x,
                                  TileSums<Rows>& tile) {
    Lanes sums[Rows];
    ES_EACH_ROW(r) sums[r] = splat(0);
    _Pragma("GCC unroll 1") for (int stripe = 0; stripe < kStripes; ++stripe) {
      ES_UNROLL for (int k = 0; k < 8; ++k) {
        const Lanes w = load(reinterpret_cast<const Weight*>(weights.quarter(stripe)) + k * kLanes);
        ES_EACH_ROW(r) sums[r] = fma(w, splat(x[r].values[stripe * 8 + k]), sums[r]);
      }
    }
    ES_EACH_ROW(r) tile.totals[r] = tile.totals[r] + sums[r];
  }
};

}  // namespace
}  // namespace edgespec
