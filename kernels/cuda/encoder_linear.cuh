// An encoder's matrix multiplication. It has hundreds of rows, so arithmetic bounds it, and the
// weights are stored as the tensor cores take them: fp16, or float32.
//
// A block computes 128 rows of 128 outputs, and each of its warps 64 rows of 32. A stage of shared
// memory holds 64 bytes of each row and then of each output's weights. Those lie 80 bytes apart, so
// that the eight rows of an ldmatrix fall into different banks.
#pragma once

#include "common.cuh"

namespace edgespec {

constexpr int kDenseThreads = 256, kDenseTile = 128, kDenseStages = 3;
constexpr int kDenseChunkBytes = 64, kDensePitch = kDenseChunkBytes + 16;
constexpr int kDenseStageBytes = 2 * kDenseTile * kDensePitch;

struct DenseArguments {
  const u8 *operands, *weights;  // [rows] and [outputs] of `chunks` chunks
  const float* factors;          // by row
  const float* bias;             // may be null
  float* output;
  int rows, outputs, chunks;
};

// Past the last row or output, the last is read again.
ES_DEVICE void fetch_dense_chunk(const DenseArguments& a, int chunk) {
  ES_UNROLL
  for (int turn = 0; turn < 4; ++turn) {
    const int line = turn * kDenseThreads / 4 + thread_index() / 4, byte = thread_index() % 4 * 16;
    const int index = turn < 2 ? smaller(block_index().y * kDenseTile + line, a.rows - 1)
                               : smaller((block_index().x - 1) * kDenseTile + line, a.outputs - 1);
    const u8* from = (turn < 2 ? a.operands : a.weights) + byte;
    u8* stage = shared_memory() + chunk % kDenseStages * kDenseStageBytes;
    copy_async(stage + line * kDensePitch + byte,
               from + (u64(index) * a.chunks + chunk) * kDenseChunkBytes, chunk < a.chunks);
  }
  commit_copies();
}

// Grid: (tiles of outputs, tiles of rows).
template <int kBits>
ES_KERNEL(kDenseThreads, kBits == 16 ? 2 : 1)
void encoder_linear(const DenseArguments a) {
  const int lane = lane_index(), own_rows = warp_index() / 4 * 64,
            own_outputs = warp_index() % 4 * 32;
  const int first_row = block_index().y * kDenseTile + own_rows;
  const int first_output = block_index().x * kDenseTile + own_outputs;
  const int rows_at = (own_rows + lane % 16) * kDensePitch + lane / 16 * 16;
  const int weights_at =
      (kDenseTile + own_outputs + lane % 8 + lane / 16 * 8) * kDensePitch + lane / 8 % 2 * 16;
  Floats4 sums[4][4] = {};

  for (int chunk = 0; chunk < kDenseStages - 1; ++chunk) fetch_dense_chunk(a, chunk);
  ES_NO_UNROLL
  for (int chunk = 0; chunk < a.chunks; ++chunk) {
    await_copies(kDenseStages - 2);
    sync_block();  // this chunk is there, and every warp has left the one before
    fetch_dense_chunk(a, chunk + kDenseStages - 1);
    if (first_row >= a.rows || first_output >= a.outputs) continue;
    ES_UNROLL
    for (int byte = 0; byte < kDenseChunkBytes; byte += 32) {
      const u8* stage = shared_memory() + chunk % kDenseStages * kDenseStageBytes + byte;
      const Words4 weights[2] = {load_matrices(stage + weights_at),
                                 load_matrices(stage + weights_at + 16 * kDensePitch)};
      ES_UNROLL
      for (int m = 0; m < 4; ++m) {
        const Words4 rows = load_matrices(stage + rows_at + m * 16 * kDensePitch);
        ES_UNROLL
        for (int n = 0; n < 4; ++n) {
          const Words4& pair = weights[n / 2];
          multiply_add<kBits == 32>(sums[m][n], rows, pair.at[n % 2 * 2], pair.at[n % 2 * 2 + 1]);
        }
      }
    }
  }

  ES_UNROLL
  for (int eighth = 0; eighth < 8; ++eighth) {
    const int row = first_row + 8 * eighth + lane / 4;
    if (row >= a.rows) continue;
    const float factor = load<float>(a.factors + row);
    ES_UNROLL
    for (int k = 0; k < 8; ++k) {
      const int output = first_output + k / 2 * 8 + lane % 4 * 2 + k % 2;
      if (output >= a.outputs) continue;
      const float sum = sums[eighth / 2][k / 2].at[eighth % 2 * 2 + k % 2];
      const float bias = a.bias ? load<float>(a.bias + output) : 0;
      store(a.output + row * a.outputs + output, fmaf(sum, factor, bias));
    }
  }
}

}  // namespace edgespec
