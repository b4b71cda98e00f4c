// Float32 rows to B operands. One chunk of one row becomes a record: its values times the norm's
// gain, scaled by a power of two and rounded to fp16; then that power, and the chunk's sum of
// squares. RMSNorm's division comes after the product, so a row needs no pass of its own.
//
// The 16 bytes after the values also shift each row to other banks of shared memory.
#pragma once

#include "step.cuh"
#include "weights.cuh"

namespace edgespec {

struct Activations {
  const float* rows;
  const float* gain;  // null without a norm
  int width;
};

template <int kBits, int kMostChunk = kWideChunk>
struct Record {
  using F = Format<kBits, kMostChunk>;
  static constexpr int kLanes = F::kChunk / 8;  // that make one record together
  static constexpr int kScale = F::kPairs * 64, kSquares = kScale + 4;
  static constexpr int kBytes = kScale + 16;
};

struct Eight {
  float at[8];
};

// Zeros past the end.
ES_DEVICE Eight load_eight(const float* row, int first, int width) {
  Eight x = {};
  if (width % 8 == 0) {
    if (first < width) {
      const Floats4 low = load<Floats4>(row + first), high = load<Floats4>(row + first + 4);
      x = {{low.at[0], low.at[1], low.at[2], low.at[3], high.at[0], high.at[1], high.at[2],
            high.at[3]}};
    }
  } else {
    ES_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (first + i < width) x.at[i] = load<float>(row + first + i);
    }
  }
  return x;
}

// A lane's eighth of the work, in two halves so that many loads can be in flight.
template <int kBits, int kMostChunk = kWideChunk>
struct RecordPart {
  using R = Record<kBits, kMostChunk>;

  ES_DEVICE void read(const Activations& source, int row, int chunk) {
    const int first = chunk * R::F::kChunk + lane_index() % R::kLanes * 8;
    x = load_eight(source.rows + row * source.width, first, source.width);
    if (source.gain) gain = load_eight(source.gain, first, source.width);
  }

  // The whole warp must call this. Lanes with nothing to write pass null.
  ES_DEVICE void write(bool has_norm, u8* record) {
    const int part = lane_index() % R::kLanes;
    float squares = 0, scale = 1;
    if (has_norm) {
      ES_UNROLL
      for (int i = 0; i < 8; ++i) {
        squares = fmaf(x.at[i], x.at[i], squares);
        x.at[i] *= gain.at[i];
      }
      squares = warp_sum<R::kLanes>(squares);
    }
    if constexpr (R::F::kFloats) {
      if (!record) return;
      store(record + part * 32, Floats4{{x.at[0], x.at[1], x.at[2], x.at[3]}});
      store(record + part * 32 + 16, Floats4{{x.at[4], x.at[5], x.at[6], x.at[7]}});
    } else {
      float largest = 0;
      ES_UNROLL
      for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(x.at[i]));
      u32 magnitude = bits_of(largest);
      ES_UNROLL
      for (int step = 1; step < R::kLanes; step *= 2) {
        magnitude = larger(magnitude, shuffle_xor(magnitude, step));
      }
      if (!record) return;
      const HalfScale power(magnitude, true);
      Words4 halves;
      ES_UNROLL
      for (int i = 0; i < 4; ++i) {
        halves.at[i] = to_halves(x.at[2 * i] * power.to_half(), x.at[2 * i + 1] * power.to_half());
      }
      store(record + part * 16, halves);
      scale = power.back();
    }
    if (part == 0) store(record + R::kScale, Floats2{{scale, squares}});
  }

  Eight x = {}, gain = {};
};

constexpr int kPrepareThreads = 128;

struct PrepareArguments {
  StepView step;
  Activations source;
  int chunks, block_rows;
  u8* records;  // [rows / block_rows][chunks][block_rows]
};

// With many rows, converting them once is cheaper than doing so in every block of `linear`.
// Grid: (runs of chunks, rows).
template <int kBits>
ES_KERNEL(kPrepareThreads, 1)
void prepare_rows(const PrepareArguments a) {
  using R = Record<kBits>;
  const int rows = a.step.rows(), row = block_index().y;
  const int chunk = (block_index().x * kPrepareThreads + thread_index()) / R::kLanes;
  await_previous_kernel();
  if (row >= rows) return;
  RecordPart<kBits> part;
  part.read(a.source, row, chunk);
  const int index = (row / a.block_rows * a.chunks + chunk) * a.block_rows + row % a.block_rows;
  part.write(a.source.gain, chunk < a.chunks ? a.records + u64(index) * R::kBytes : nullptr);
}

}  // namespace edgespec
