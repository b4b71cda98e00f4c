// The matrix product. A lane is an output, so one load of weights feeds one dot product per row and
// no sum ever crosses lanes. Every row sums its blocks in the same order, whatever its tile.
#pragma once

#include "activations.h"
#include "prefetch.h"

namespace edgespec {
namespace {

#define ES_EACH_ROW(r) ES_UNROLL for (int r = 0; r < Rows; ++r)

ES_INLINE IntReg splat_word(const void* source) { return read<int32_t>(source) + IntReg{}; }

ES_INLINE Lanes to_floats(const IntReg (&sums)[kParts]) {
  Lanes x;
  ES_EACH_PART(p) x.part[p] = __builtin_convertvector(sums[p], FloatReg);
  return x;
}

// A format adds the product of one block of 32 inputs to each row's total.
struct Int8Format {
  using Block = QuantisedBlock;
  static constexpr int kBlockBytes = kBlock * kLanes;

  template <int Rows>
  static ES_INLINE void add_block(const Half* header, const uint8_t* weights, const Block* x,
                                  Lanes* totals) {
    IntReg sums[Rows][kParts];
    ES_EACH_ROW(r) ES_EACH_PART(p) sums[r][p] = kUnsignedDot ? splat_word(&x[r].bias) : IntReg{};
    ES_UNROLL for (int k = 0; k < kBlock; k += 4) {
      IntReg w[kParts];
      ES_EACH_PART(p) {
        w[p] = read<IntReg>(weights + k * kLanes + p * ES_VECTOR_BYTES);
        if (!kUnsignedDot) w[p] ^= static_cast<int32_t>(0x80808080);
      }
      ES_EACH_ROW(r) {
        const IntReg four = splat_word(x[r].values + k);
        ES_EACH_PART(p) sums[r][p] = dot_bytes(sums[r][p], w[p], four);
      }
    }
    const Lanes scales = load(header);
    ES_EACH_ROW(r) totals[r] = fma(to_floats(sums[r]), scales * splat(x[r].scale), totals[r]);
  }
};

struct Int4Format {
  using Block = QuantisedBlock;
  static constexpr int kBlockBytes = kBlock * kLanes / 2;

  template <int Rows>
  static ES_INLINE void add_block(const Half* header, const uint8_t* weights, const Block* x,
                                  Lanes* totals) {
    IntReg sums[Rows][kParts] = {};
    ES_UNROLL for (int k = 0; k < kBlock; k += 4) {
      IntReg w[kParts];
      ES_EACH_PART(p) {
        const auto pairs = read<UnsignedReg>(weights + k / 8 * 64 + p * ES_VECTOR_BYTES);
        w[p] = (IntReg)(pairs >> k % 8 & 0x0f0f0f0f);
      }
      ES_EACH_ROW(r) {
        const IntReg four = splat_word(x[r].values + k);
        ES_EACH_PART(p) sums[r][p] = dot_nibbles(sums[r][p], w[p], four);
      }
    }
    const Lanes scales = load(header), offsets = load(header + kLanes);
    ES_EACH_ROW(r) {
      ES_EACH_PART(p) sums[r][p] = widen_nibble_sums(sums[r][p]);
      totals[r] = fma(to_floats(sums[r]), scales * splat(x[r].scale),
                      fma(offsets, splat(x[r].total), totals[r]));
    }
  }
};

template <class Weight>
struct FloatFormat {
  using Block = FloatBlock;
  static constexpr int kBlockBytes = kBlock * kLanes * sizeof(Weight);

  template <int Rows>
  static ES_INLINE void add_block(const Half*, const uint8_t* weights, const Block* x,
                                  Lanes* totals) {
    Lanes sums[Rows];
    ES_EACH_ROW(r) sums[r] = splat(0);
    _Pragma("GCC unroll 4") for (int k = 0; k < kBlock; ++k) {
      const Lanes w = load(reinterpret_cast<const Weight*>(weights) + k * kLanes);
      ES_EACH_ROW(r) sums[r] = fma(w, splat(x[r].values[k]), sums[r]);
    }
    ES_EACH_ROW(r) totals[r] = totals[r] + sums[r];
  }
};

// One panel times one tile of `rows` <= Rows rows.
template <class Format, int Rows = kTileRows>
__attribute__((noinline)) void multiply_tile(const Matrix& matrix, const uint8_t* weights,
                                             const typename Format::Block* x, int rows,
                                             Prefetcher& shared_prefetcher, Lanes* results) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      return multiply_tile<Format, Rows - 1>(matrix, weights, x, rows, shared_prefetcher, results);
    }
  }
  const int header_bytes = matrix.header_bytes(), blocks_per_group = matrix.group_size / kBlock;
  Prefetcher prefetcher = shared_prefetcher;
  Lanes totals[Rows];
  ES_EACH_ROW(r) totals[r] = splat(0);
  for (int group = matrix.groups(); group > 0; --group) {
    const Half* header = reinterpret_cast<const Half*>(weights);
    weights += header_bytes;
    for (int block = 0; block < blocks_per_group; ++block) {
      prefetcher.step();
      Format::template add_block<Rows>(header, weights, x, totals);
      weights += Format::kBlockBytes;
      x += kTileRows;
    }
  }
  ES_EACH_ROW(r) results[r] = totals[r];
  shared_prefetcher = prefetcher;
}

template <class Format>
void multiply_panel(const LinearJob& job, int output_panel) {
  const int panels = job.swiglu ? 2 : 1, tiles = count_of(job.rows, kTileRows);
  const size_t panel_bytes = job.weight.panel_bytes(), task_bytes = panels * panel_bytes;
  const uint8_t* weights = job.weight.data + output_panel * task_bytes;
  // Only the first tile reads new memory. With several, each fetches its share of the next task, so
  // that the bus stays busy while they compute.
  Prefetcher prefetcher(weights + kPrefetchDistance + (tiles > 1 ? task_bytes : 0), task_bytes,
                        tiles * panels * job.weight.blocks());

  for (int first = 0; first < job.rows; first += kTileRows) {
    const int rows = smaller(kTileRows, job.rows - first);
    Lanes results[2][kTileRows];
    for (int panel = 0; panel < panels; ++panel) {
      multiply_tile<Format>(job.weight, weights + panel * panel_bytes,
                            tile_of<typename Format::Block>(job, first), rows, prefetcher,
                            results[panel]);
      if (!job.bias) continue;
      const Lanes bias = load(job.bias + (output_panel * panels + panel) * kLanes);
      for (int r = 0; r < rows; ++r) results[panel][r] = results[panel][r] + bias;
    }
    for (int r = 0; r < rows; ++r) {
      const size_t row = first + r, column = output_panel * kLanes;
      Lanes y = results[0][r];
      if (job.swiglu) y = y / (splat(1) + exp(splat(0) - y)) * results[1][r];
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
