// A block's share of a matrix product on the tensor cores, with RMSNorm's division.
//
// Weights are operand A, so rows pad to 8 and not to 16. A block computes 128 outputs of up to
// kRows rows over one split of the inputs. Its tiles and its rows' records stream through a ring in
// shared memory, a chunk to a stage.
//
// Every variant adds in the same order, which is what makes a row independent of the others:
// within a chunk on the tensor cores, then chunk by chunk, then split by split. The number of
// splits depends on the matrix and the device alone.
#pragma once

#include "activations.cuh"
#include "weights.cuh"

namespace edgespec {

constexpr int kBlockTiles = 8;
constexpr int kBlockOutputs = kBlockTiles * kTileOutputs;
// Shared memory: a flag, each row's sum of squares, the ring.
constexpr int kSquaresAt = 16, kRingAt = 384;

struct ProductArguments {
  Matrix matrix;
  Records source;
  float* partial_sums;
  u32* counters;  // one per block of a split, zero between launches
  int has_norm;
  float epsilon;
  int prefetched_chunks;

  ES_DEVICE float inverse_rms(float squares) const {
    return has_norm ? fast_inverse_root(fmaf(squares, fast_inverse(matrix.inputs), epsilon)) : 1;
  }
};

ES_DEVICE constexpr int product_threads(int warp_tiles) { return kBlockTiles / warp_tiles * kWarp; }

// Grid: (any, runs of 8 tiles, splits). With kGathers, the rows may lie anywhere.
template <class F, int kRows, int kWarpTiles, bool kGathers = false>
struct Product {
  static constexpr int kThreads = product_threads(kWarpTiles);
  static constexpr int kRowTiles = kRows / 8;
  static constexpr int kTileBytes = F::kRecordBytes + F::kLowBytes;
  static constexpr int kScaleAt = Records::value_bytes(F::kChunk), kRowBytes = kScaleAt + 16;
  static constexpr int kRowsAt = kBlockTiles * kTileBytes;
  static constexpr int kStageBytes = kRowsAt + kRows * kRowBytes;
  static constexpr int kPartialFloats = (kBlockOutputs + 1) * kRows;
  // Consecutive threads copy a run of bytes: all rows, or each its own row.
  static constexpr int kCopiers = kGathers ? kThreads / kRows : kThreads;

  // `ring_stages` is a constant of the kernel, and no template argument only so that the emulator
  // compiles this once. `bytes` is the distance in bytes from the matrix that the arguments name.
  ES_DEVICE Product(const ProductArguments& arguments, int ring_stages, int row_count,
                    i64 bytes = 0)
      : a(arguments), stages(ring_stages), rows(row_count), shift(bytes) {
    const Matrix& matrix = a.matrix;
    const int splits = grid_size().z, split = block_index().z;
    first_chunk = split * matrix.chunks / splits;
    chunks = (split + 1) * matrix.chunks / splits - first_chunk;
    first_tile = block_index().y * kBlockTiles + warp_index() * kWarpTiles;
    has_tiles = first_tile < matrix.tiles;
    ES_UNROLL
    for (int i = 0; i < kWarpTiles; ++i) {
      const u8* tile =
          matrix.data + shift + u64(tile_of(i)) * matrix.tile_bytes + 16 * lane_index();
      weights[i] = tile + first_chunk * F::kRecordBytes;
    }
    to_low = (matrix.chunks - first_chunk) * F::kRecordBytes + first_chunk * F::kLowBytes;
  }

  // Past the last tile, a warp repeats it and stores nothing.
  ES_DEVICE int tile_of(int i) const { return smaller(first_tile + i, a.matrix.tiles - 1); }

  // The row of the block whose records this thread copies, or the first of them.
  ES_DEVICE static int copied_row() { return thread_index() / kCopiers; }

  // `source_row` is where copied_row() lies among the records. Returns whether this block holds the
  // whole sums; the ring is then free.
  ES_DEVICE bool run(int source_row) {
    const int tile_at = kRingAt + warp_index() * kWarpTiles * kTileBytes;
    const int piece_at = thread_index() % kCopiers * 16;
    weights_to = held_in_register(tile_at + 16 * lane_index());
    values_at = held_in_register(tile_at + F::values_at());
    header_at = held_in_register(tile_at + F::header_at());
    rows_to = held_in_register(kRingAt + kRowsAt + copied_row() * kRowBytes + piece_at);
    copy_bytes = (!kGathers ? rows : copied_row() < rows) * kRowBytes - piece_at;
    records = a.source.at(first_chunk, source_row) + piece_at;

    ES_NO_UNROLL
    for (int chunk = 0; chunk < stages - 1; ++chunk)
      fetch_weights(chunk * kStageBytes, chunk < chunks);
    prefetch_weights();
    await_previous_kernel();
    ES_NO_UNROLL
    for (int chunk = 0; chunk < stages - 1; ++chunk)
      fetch_rows(chunk * kStageBytes, chunk < chunks);
    multiply();
    if (thread_index() < rows) store(row_squares() + thread_index(), squares);
    if (grid_size().z > 1 && !merge_splits()) return false;
    sync_block();  // the sums of squares are written
    normalise();
    return true;
  }

  ES_DEVICE static float* row_squares() {
    return reinterpret_cast<float*>(shared_memory() + kSquaresAt);
  }

  // Each call takes the next chunk.
  ES_DEVICE void fetch_weights(int stage, bool exists) {
    const bool is_wanted = exists && has_tiles;
    const bool has_header = F::kValueBytes + 16 * lane_index() < F::kRecordBytes;
    ES_UNROLL
    for (int i = 0; i < kWarpTiles; ++i) {
      u8* to = shared_memory() + stage + weights_to + i * kTileBytes;
      ES_UNROLL
      for (int at = 0; at < F::kRecordBytes; at += kLoadBytes) {
        copy_async(to + at, weights[i] + at, is_wanted && (at < F::kValueBytes || has_header));
      }
      ES_UNROLL
      for (int at = 0; at < F::kLowBytes; at += kLoadBytes) {
        copy_async(to + F::kRecordBytes + at, weights[i] + to_low + at, is_wanted);
      }
      weights[i] += F::kRecordBytes;
    }
    to_low += F::kLowBytes - F::kRecordBytes;
  }

  // Keeps the memory busy beyond the ring, for as long as the previous kernel takes to end.
  ES_DEVICE void prefetch_weights() {
    const int end = smaller(a.prefetched_chunks, chunks - (stages - 1)) * F::kRecordBytes;
    ES_NO_UNROLL
    for (int at = lane_index() * 128; has_tiles && at < end; at += kWarp * 128) {
      ES_UNROLL
      for (int i = 0; i < kWarpTiles; ++i) prefetch_to_l2(weights[i] - 16 * lane_index() + at);
    }
  }

  ES_DEVICE void fetch_rows(int stage, bool exists) {
    const int wanted = exists ? copy_bytes : 0;
    ES_UNROLL
    for (int at = 0; at < (kGathers ? 1 : kRows) * kRowBytes; at += kCopiers * 16) {
      copy_async(shared_memory() + stage + rows_to + at, records + at, at < wanted);
    }
    commit_copies();
    records += a.source.rows * kRowBytes;
  }

  ES_DEVICE void multiply() {
    const int rows_at = kRingAt + kRowsAt, last_stage = (stages - 1) * kStageBytes;
    operand_at = held_in_register(rows_at + lane_index() % 8 * kRowBytes + lane_index() / 8 * 16);
    scale_at = held_in_register(rows_at + row_of(0, 0) * kRowBytes + kScaleAt);
    const int squares_at =
        held_in_register(rows_at + thread_index() % kRows * kRowBytes + kScaleAt + 4);
    int stage = 0, free_stage = last_stage;
    ES_NO_UNROLL
    for (int left = chunks; left > 0; --left) {
      await_copies(stages - 2);
      sync_block();  // this stage has arrived for all, and all have left the previous one
      fetch_weights(free_stage, left >= stages);
      fetch_rows(free_stage, left >= stages);
      if (has_tiles || !kGathers) multiply_chunk(shared_memory() + stage);
      squares += load<float>(shared_memory() + stage + squares_at);
      free_stage = stage;
      stage = stage == last_stage ? 0 : stage + kStageBytes;
    }
  }

  // Padding rows compute on whatever the ring holds.
  ES_DEVICE void multiply_chunk(const u8* stage) {
    Floats4 of_chunk[kWarpTiles][kRowTiles] = {};
    F readers[kWarpTiles];
    ES_UNROLL
    for (int pair = 0; pair < F::kPairs; ++pair) {
      Words4 operands[kWarpTiles][2];
      ES_UNROLL
      for (int i = 0; i < kWarpTiles; ++i) {
        const u8* tile = stage + i * kTileBytes;
        readers[i].read(tile + values_at, tile + header_at, pair, operands[i]);
      }
      ES_UNROLL
      for (int j = 0; j < kRowTiles; ++j) {
        if (kGathers && j > 0 && 8 * j >= rows) break;
        const Words4 x = load_matrices(stage + operand_at + 8 * j * kRowBytes + 64 * pair);
        ES_UNROLL
        for (int k = 0; k < 2 * kWarpTiles; ++k) {
          const int i = k % kWarpTiles, second = k / kWarpTiles;
          multiply_add<F::kFloats>(of_chunk[i][j], operands[i][second], x.at[2 * second],
                                   x.at[2 * second + 1]);
        }
      }
    }
    ES_UNROLL
    for (int j = 0; j < kRowTiles; ++j) {
      ES_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const float scale = load<float>(stage + scale_at + (8 * j + odd) * kRowBytes);
        ES_UNROLL
        for (int i = 0; i < kWarpTiles; ++i) {
          sums[i][j].at[odd] = fmaf(of_chunk[i][j].at[odd], scale, sums[i][j].at[odd]);
          sums[i][j].at[odd + 2] = fmaf(of_chunk[i][j].at[odd + 2], scale, sums[i][j].at[odd + 2]);
        }
      }
    }
  }

  ES_DEVICE static int row_of(int row_tile, int odd) {
    return 8 * row_tile + lane_index() % 4 * 2 + odd;
  }

  // Every block stores its sums, and the last to finish adds them all in the order of the splits.
  ES_DEVICE bool merge_splits() {
    const int splits = grid_size().z, block = block_index().y * grid_size().x + block_index().x;
    float* const partials = a.partial_sums + u64(block) * splits * kPartialFloats;
    const auto place = [&](int split, int i, int j) {
      const int fragment = j * kBlockTiles + warp_index() * kWarpTiles + i;
      const int lane = lane_index() % 4 * 8 + lane_index() / 4;  // few rows fill whole sectors
      return partials + split * kPartialFloats + kRows + (fragment * kWarp + lane) * 4;
    };
    for_own_sums([&](int i, int j) { store(place(block_index().z, i, j), sums[i][j]); });
    if (thread_index() < rows) {
      store(partials + block_index().z * kPartialFloats + thread_index(), squares);
    }
    if (!arrives_last(a.counters + block, splits)) return false;

    const auto add = [](Floats4& total, Floats4 x) {
      ES_UNROLL
      for (int k = 0; k < 4; ++k) total.at[k] += x.at[k];
    };
    Floats4 all_squares = {};
    const bool adds_squares = 4 * thread_index() < rows;
    for_own_sums([&](int i, int j) { sums[i][j] = {}; });
    // Loads are issued a batch at a time, since each takes a round trip to L2.
    constexpr int kBatch = kRows > 16 ? 1 : 4;
    ES_NO_UNROLL
    for (int first = 0; first < splits; first += kBatch) {
      Floats4 parts[kBatch][kWarpTiles][kRowTiles] = {}, square_parts[kBatch] = {};
      ES_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        if (first + k >= splits) continue;
        for_own_sums([&](int i, int j) { parts[k][i][j] = load<Floats4>(place(first + k, i, j)); });
        const float* of_split = partials + (first + k) * kPartialFloats;
        if (adds_squares) square_parts[k] = load<Floats4>(of_split + 4 * thread_index());
      }
      ES_UNROLL
      for (int k = 0; k < kBatch; ++k) {
        for_own_sums([&](int i, int j) { add(sums[i][j], parts[k][i][j]); });
        add(all_squares, square_parts[k]);
      }
    }
    if (adds_squares) store(row_squares() + 4 * thread_index(), all_squares);
    return true;
  }

  ES_DEVICE void normalise() {
    float of_outputs[kWarpTiles][2];
    ES_UNROLL
    for (int k = 0; k < 2 * kWarpTiles; ++k) {
      const int output = tile_of(k / 2) * kTileOutputs + k % 2 * 8 + lane_index() / 4;
      of_outputs[k / 2][k % 2] = F::factor(a.matrix.factors + shift / 4, output);
    }
    for_own_sums([&](int i, int j) {
      const Floats2 of_rows = load<Floats2>(row_squares() + row_of(j, 0));
      ES_UNROLL
      for (int k = 0; k < 4; ++k) {
        sums[i][j].at[k] =
            sums[i][j].at[k] * of_outputs[i][k / 2] * a.inverse_rms(of_rows.at[k % 2]);
      }
    });
  }

  template <class Visit>
  ES_DEVICE void for_own_sums(Visit visit) {
    ES_UNROLL
    for (int j = 0; j < kRowTiles; ++j) {
      if (row_of(j, 0) >= rows) continue;
      ES_UNROLL
      for (int i = 0; i < kWarpTiles; ++i) visit(i, j);
    }
  }

  // Calls visit(sums, k, row, column) for each result sums.at[k]. With `swiglu`, a gate and its up
  // have the same column.
  template <class Visit>
  ES_DEVICE void for_own_outputs(bool swiglu, Visit visit) {
    for_own_sums([&](int i, int j) {
      ES_UNROLL
      for (int k = 0; k < 4; ++k) {
        const int tile = first_tile + i, g = lane_index() / 4, row = row_of(j, k % 2);
        const int column = swiglu ? tile * 8 + g : tile * kTileOutputs + k / 2 * 8 + g;
        if (row < rows && column < a.matrix.width) visit(sums[i][j], k, row, column);
      }
    });
  }

  const ProductArguments& a;
  const int stages, rows;
  const i64 shift;
  int first_chunk, chunks, first_tile;
  bool has_tiles;
  // This thread's parts of the next chunk to fetch.
  const u8 *weights[kWarpTiles], *records;
  int to_low;  // from a high record to its low one
  int copy_bytes;
  int weights_to, rows_to, values_at, header_at, operand_at, scale_at;  // within a stage
  Floats4 sums[kWarpTiles][kRowTiles] = {};
  float squares = 0;  // of row thread_index()
};

}  // namespace edgespec
