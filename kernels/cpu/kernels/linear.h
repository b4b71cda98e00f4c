// The matrix product. A lane is an output, so one load of weights feeds one dot product per row and
// no sum ever crosses lanes. Every row sums its blocks in the same order, whatever its tile.
#pragma once

#include "activations.h"
#include "prefetch.h"

#ifdef ES_PAIRS_ROWS
#include "mmla_formats.h"
#else
#include "dot_formats.h"
#endif

namespace edgespec {
namespace {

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
      if (job.swiglu) y = (job.gelu ? gelu(y) : silu(y)) * results[1][r];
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
