// The matrix product. A lane is an output, so one load of weights feeds one dot product per row and
// no sum ever crosses lanes. Every row sums its blocks in the same order, whatever its tile.
#pragma once

#include "activations.h"
#include "prefetch.h"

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
  IntReg group[Rows][kParts];  // only int4 sums integers across blocks
};

// A format adds the product of one block of 32 inputs to each row's sums.
struct BlockFormat {
  template <int Rows, class Block>
  static ES_INLINE void end_group(const BlockWeights&, const Block*, TileSums<Rows>&) {}
};

struct Int8Format : BlockFormat {
  using Block = QuantisedBlock;
  static constexpr int kHeaderBytes = 32, kQuarterBytes = 128;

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

struct Int4Format {
  using Block = QuantisedBlock;
  static constexpr int kHeaderBytes = 64, kQuarterBytes = 64;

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

// Only a task's first tile reads new memory. With several tiles, the next task is prefetched at an
// even pace through all of them, so that the bus stays busy while they compute.
template <class Format>
class Prefetcher {
 public:
  ES_INLINE Prefetcher(const Matrix& matrix, int panel, int tiles)
      : block_(matrix.block(panel, 0)),
        header_(matrix.header(panel, 0)),
        header_step_(Format::kHeaderBytes * kBlock / matrix.group_size),
        tiles_(tiles) {}

  // Once per block of arithmetic.
  ES_INLINE void step(size_t stripe_bytes) {
    if (--countdown_ > 0) return;
    countdown_ = tiles_;
    ES_UNROLL for (int stripe = 0; stripe < kStripes; ++stripe) {
      prefetch<Format::kQuarterBytes>(block_, stripe * stripe_bytes + kPrefetchDistance);
    }
    prefetch<Format::kHeaderBytes>(header_, kPrefetchDistance / 2);
    block_ += Format::kQuarterBytes;
    header_ += header_step_;
  }

 private:
  const uint8_t *block_, *header_;
  int header_step_, tiles_, countdown_ = 1;
};

// One panel times one tile of `rows` <= Rows rows.
template <class Format, int Rows = kTileRows>
__attribute__((noinline)) void multiply_tile(const Matrix& matrix, int panel,
                                             const typename Format::Block* x, int rows,
                                             Prefetcher<Format>& task_prefetcher, Lanes* results) {
  if constexpr (Rows > 1) {
    if (rows < Rows)
      return multiply_tile<Format, Rows - 1>(matrix, panel, x, rows, task_prefetcher, results);
  }
  const int blocks = matrix.blocks(), last_in_group = matrix.group_size / kBlock - 1;
  BlockWeights weights{matrix.header(panel, 0), matrix.block(panel, 0), matrix.stripe_bytes()};
  Prefetcher<Format> prefetcher = task_prefetcher;  // a copy stays in registers
  TileSums<Rows> tile{};
  for (int block = 0; block < blocks; ++block, x += kTileRows) {
    prefetcher.step(weights.stripe_bytes);
    Format::template add_block<Rows>(weights, x, tile);
    weights.first_quarter += Format::kQuarterBytes;
    if ((block & last_in_group) == last_in_group) {
      Format::template end_group<Rows>(weights, x, tile);
      weights.header += Format::kHeaderBytes;
    }
  }
  ES_EACH_ROW(r) results[r] = tile.totals[r];
  task_prefetcher = prefetcher;
}

template <class Format>
void multiply_panel(const LinearJob& job, int output_panel) {
  const int panels = job.swiglu ? 2 : 1, tiles = count_of(job.rows, kTileRows);
  Prefetcher<Format> prefetcher(job.weight, (output_panel + (tiles > 1)) * panels, tiles);
  for (int first = 0; first < job.rows; first += kTileRows) {
    const int rows = smaller(kTileRows, job.rows - first);
    const size_t column = output_panel * kLanes;
    // Another core probably has these lines, and they can travel while the tile is computed.
    for (size_t row = first; row < static_cast<size_t>(first + rows); ++row) {
      __builtin_prefetch(job.output + row * job.output_stride + column, 1);
      if (job.residual) __builtin_prefetch(job.residual + row * job.residual_stride + column);
    }
    Lanes results[2][kTileRows];
    for (int panel = 0; panel < panels; ++panel) {
      multiply_tile<Format>(job.weight, output_panel * panels + panel,
                            tile_of<typename Format::Block>(job, first), rows, prefetcher,
                            results[panel]);
      if (!job.bias) continue;
      const Lanes bias = load(job.bias + (output_panel * panels + panel) * kLanes);
      for (int r = 0; r < rows; ++r) results[panel][r] = results[panel][r] + bias;
    }
    for (int r = 0; r < rows; ++r) {
      const size_t row = first + r;
      Lanes y = results[0][r];
      if (job.swiglu) y = silu(y) * results[1][r];
      if (job.residual) y = y + load(job.residual + row * job.residual_stride + column);
      store(job.output + row * job.output_stride + column, y);
    }
  }
}

void multiply(const LinearJob& job, int output_panel) {
  switch (job.weight.bits) {
    case 4:
      return multiply_panel<Int4Format>(job, output_panel);
    case 8:
      return multiply_panel<Int8Format>(job, output_panel);
    case 16:
      return multiply_panel<FloatFormat<Half>>(job, output_panel);
    default:
      return multiply_panel<FloatFormat<float>>(job, output_panel);
  }
}

}  // namespace
}  // namespace edgespec
