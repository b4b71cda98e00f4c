// Optional RMSNorm, a matrix product on the tensor cores, then optional bias, SwiGLU and residual.
//
// Weights are operand A, so rows pad to 8 and not to 16. A block computes 128 outputs of up to
// kRows rows over one split of the inputs. Each warp streams its own tiles through a ring in
// shared memory. Up to 16 rows are converted here, a window of chunks at a time, and between
// windows no warp waits for another. More rows come from `prepare_rows`, through the ring.
//
// Every variant adds in the same order, which is what makes a row independent of the others:
// within a chunk on the tensor cores, then chunk by chunk, then split by split. The number of
// splits depends on the matrix and the device alone.
#pragma once

#include "activations.cuh"

namespace edgespec {

constexpr int kBlockTiles = 8;
constexpr int kMostRowsConvertedInPlace = 16;

struct LinearArguments {
  StepView step;
  Matrix matrix;
  Activations source;
  const u8* prepared;
  const float* bias;
  const float* residual;
  float* output;  // its row 0 is `first_row`
  float* partial_sums;
  u32* counters;  // one per block of a split, zero between launches
  float epsilon;
  int swiglu;
  int first_row;
  int only_asked_rows;
  int window_records;
  int prefetched_chunks;
};

// Which records a block multiplies: here, its split of an ordinary matrix. experts.cuh has others.
struct WholeMatrix {
  static constexpr int kMostChunk = kWideChunk;
  static constexpr bool kIsAlwaysPrepared = false;

  ES_DEVICE explicit WholeMatrix(const Matrix& matrix)
      : tiles(matrix.tiles), columns(matrix.width), chunks_of_row(matrix.chunks) {
    const int splits = grid_size().z, split = block_index().z;
    first_chunk = split * matrix.chunks / splits;
    chunks = (split + 1) * matrix.chunks / splits - first_chunk;
  }

  // The offset of a tile's first record, and the distance to its next, which is asked in order.
  ES_DEVICE u64 start_of(int tile, int record_bytes) const {
    return (u64(tile) * chunks_of_row + first_chunk) * record_bytes;
  }
  ES_DEVICE int advance(int record_bytes) { return record_bytes; }

  int tiles, columns;
  int chunks_of_row, first_chunk, chunks;
};

template <int kBits, int kGroup, int kRows, int kWarpTiles, int kStages, class Walk>
struct LinearBlock {
  using F = Format<kBits, Walk::kMostChunk>;
  using R = Record<kBits, Walk::kMostChunk>;
  using Reader = OperandReader<kBits, kGroup, Walk::kMostChunk>;
  static constexpr bool kPrepared = Walk::kIsAlwaysPrepared || kRows > kMostRowsConvertedInPlace;
  static constexpr int kThreads = kBlockTiles / kWarpTiles * kWarp;
  static constexpr int kRowTiles = kRows / 8;
  static constexpr int kLocatedTiles = kPrepared ? 1 : kRowTiles;
  static constexpr int kTileBytes = F::record_bytes(kGroup);
  static constexpr int kWeightStage = kBlockTiles * kTileBytes;
  static constexpr int kRowStage = kRows * R::kBytes;
  static constexpr int kPartialFloats = (kBlockTiles * kTileOutputs + 1) * kRows;

  // Shared memory: a flag, each row's sum of squares, the weights' ring, the rows' records.
  static constexpr int kSquaresAt = 16, kRingAt = 384,
                       kRecordsAt = kRingAt + kStages * kWeightStage;

  ES_DEVICE LinearBlock(const LinearArguments& arguments, const Walk& own_walk)
      : a(arguments), walk(own_walk), first_chunk(walk.first_chunk), chunks(walk.chunks) {
    first_row = a.first_row + block_index().x * kRows;
    first_tile = block_index().y * kBlockTiles + warp_index() * kWarpTiles;
    const int ring = kRingAt + warp_index() * kWarpTiles * kTileBytes;
    values_at = held_in_register(ring + Reader::values_at());
    header_at = held_in_register(ring + Reader::header_at());
    ES_UNROLL
    for (int i = 0; i < kWarpTiles; ++i) {
      // Past the last tile, a warp repeats it and stores nothing.
      const int tile = smaller(first_tile + i, walk.tiles - 1);
      weights[i] = a.matrix.data + walk.start_of(tile, kTileBytes) + Reader::values_at();
    }
  }

  ES_DEVICE void run() {
    if constexpr (kPrepared) {
      if (!count_rows()) return await_previous_kernel();
    }
    for (int chunk = 0; chunk < kStages - 1; ++chunk) {
      fetch_weights(chunk, chunk);
      if constexpr (!kPrepared) commit_copies();
    }
    prefetch_weights();
    if constexpr (!kPrepared) count_rows();
    await_previous_kernel();
    if constexpr (kPrepared) {
      for (int chunk = 0; chunk < kStages - 1; ++chunk) {
        fetch_rows(chunk, chunk);
        commit_copies();
      }
    }
    multiply();
    if (thread_index() < rows) store(row_squares() + thread_index(), squares);
    if (grid_size().z > 1 && !merge_splits()) return;
    sync_block();  // the sums of squares are written
    finish();
  }

  ES_DEVICE bool count_rows() {
    const int end = smaller(a.step.rows(), first_row + kRows);
    rows = end - first_row;
    return rows > 0 && !(a.only_asked_rows && end <= a.step.first_logit_row());
  }

  ES_DEVICE float* row_squares() const {
    return reinterpret_cast<float*>(shared_memory() + kSquaresAt);
  }

  // Chunks must come in order.
  ES_DEVICE void fetch_weights(int chunk, int stage) {
    const bool has_header = F::kValueBytes + Reader::values_at() < kTileBytes;
    const auto distance = walk.advance(kTileBytes);
    ES_UNROLL
    for (int i = 0; i < kWarpTiles; ++i) {
      u8* to = shared_memory() + values_at + stage * kWeightStage + i * kTileBytes;
      ES_UNROLL
      for (int at = 0; at < kTileBytes; at += kLoadBytes) {
        copy_async(to + at, weights[i] + at, chunk < chunks && (at < F::kValueBytes || has_header));
      }
      weights[i] += distance;
    }
  }

  // Keeps the memory busy beyond the ring, for as long as the previous kernel takes to end.
  ES_DEVICE void prefetch_weights() {
    const int end = smaller(a.prefetched_chunks, chunks - (kStages - 1)) * kTileBytes;
    ES_NO_UNROLL
    for (int at = lane_index() * 128; at < end; at += kWarp * 128) {
      ES_UNROLL
      for (int i = 0; i < kWarpTiles; ++i) prefetch_to_l2(weights[i] - Reader::values_at() + at);
    }
  }

  ES_DEVICE void fetch_rows(int chunk, int stage) {
    if (chunk >= chunks) return;
    const u64 index = first_row / kRows * walk.chunks_of_row + first_chunk + chunk;
    const u8* from = a.prepared + index * kRowStage + thread_index() * 16;
    u8* to = shared_memory() + kRecordsAt + stage * kRowStage + thread_index() * 16;
    ES_UNROLL
    for (int at = 0; at < kRowStage; at += kThreads * 16) {
      copy_async(to + at, from + at, at + thread_index() * 16 < rows * R::kBytes);
    }
  }

  // Writes records as [chunk][row].
  ES_DEVICE void convert_window(int first, int count) {
    constexpr int kAtOnce = kThreads / R::kLanes, kInFlight = 2;
    const int records = count * rows;
    const u32 inverse_rows = (65536 + rows - 1) / rows;
    const int warp_first = warp_index() * (kWarp / R::kLanes), own = lane_index() / R::kLanes;
    ES_NO_UNROLL
    for (int base = warp_first; base < records; base += kInFlight * kAtOnce) {
      RecordPart<kBits, Walk::kMostChunk> parts[kInFlight];
      ES_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int index = base + i * kAtOnce + own, chunk = index * inverse_rows >> 16;
        if (index < records) parts[i].read(a.source, index - chunk * rows, first + chunk);
      }
      ES_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (base + i * kAtOnce >= records) break;
        const int index = base + i * kAtOnce + own;
        u8* record = shared_memory() + kRecordsAt + index * R::kBytes;
        parts[i].write(a.source.gain, index < records ? record : nullptr);
      }
    }
  }

  ES_DEVICE void multiply() {
    const int window = kPrepared ? chunks : a.window_records / rows;
    locate_rows();
    int stage = 0, free_stage = kStages - 1;
    for (int start = 0; start < chunks; start += window) {
      const int end = smaller(start + window, chunks);
      if constexpr (!kPrepared) {
        if (start > 0) sync_block();  // no warp still reads the last window
        convert_window(first_chunk + start, end - start);
        sync_block();  // the window is whole
      }
      ES_NO_UNROLL
      for (int chunk = start; chunk < end; ++chunk) {
        await_copies<kStages - 2>();
        if constexpr (kPrepared) {
          sync_block();  // this stage has arrived for all, and all have left the previous one
          fetch_rows(chunk + kStages - 1, free_stage);
        } else {
          sync_warp();  // the same, within the warp that owns these weights
        }
        fetch_weights(chunk + kStages - 1, free_stage);
        commit_copies();
        const int records = kPrepared ? stage * kRowStage : (chunk - start) * rows * R::kBytes;
        multiply_chunk(shared_memory() + stage * kWeightStage,
                       shared_memory() + kRecordsAt + records);
        free_stage = stage;
        stage = stage + 1 == kStages ? 0 : stage + 1;
      }
    }
  }

  // Padding rows repeat the last row, or compute on whatever the ring holds.
  ES_DEVICE void locate_rows() {
    const auto record_of = [&](int row) {
      return (kPrepared ? row : smaller(row, rows - 1)) * R::kBytes;
    };
    ES_UNROLL
    for (int j = 0; j < kLocatedTiles; ++j) {
      operand_at[j] = held_in_register(record_of(8 * j + lane_index() % 8) + lane_index() / 8 * 16);
      ES_UNROLL
      for (int odd = 0; odd < 2; ++odd)
        scale_at[j][odd] = held_in_register(record_of(row_of(j, odd)));
    }
  }

  ES_DEVICE void multiply_chunk(const u8* stage, const u8* records) {
    const auto records_of = [&](int j) { return records + (kPrepared ? 8 * j * R::kBytes : 0); };
    Floats4 of_chunk[kWarpTiles][kRowTiles] = {};
    Reader readers[kWarpTiles];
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
        const Words4 x = load_matrices(records_of(j) + operand_at[j % kLocatedTiles] + 64 * pair);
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
        const float scale =
            load<float>(records_of(j) + scale_at[j % kLocatedTiles][odd] + R::kScale);
        ES_UNROLL
        for (int i = 0; i < kWarpTiles; ++i) {
          sums[i][j].at[odd] = fmaf(of_chunk[i][j].at[odd], scale, sums[i][j].at[odd]);
          sums[i][j].at[odd + 2] = fmaf(of_chunk[i][j].at[odd + 2], scale, sums[i][j].at[odd + 2]);
        }
      }
    }
    if (thread_index() < rows) {
      squares += load<float>(records + thread_index() * R::kBytes + R::kSquares);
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
    if (!arrives_last(a.counters + block, splits, reinterpret_cast<u32*>(shared_memory()))) {
      return false;
    }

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

  template <class Visit>
  ES_DEVICE void for_own_sums(Visit visit) {
    ES_UNROLL
    for (int j = 0; j < kRowTiles; ++j) {
      if (row_of(j, 0) >= rows) continue;
      ES_UNROLL
      for (int i = 0; i < kWarpTiles; ++i) visit(i, j);
    }
  }

  ES_DEVICE void finish() {
    const int width = a.matrix.width;
    const auto column_of = [&](int i, int half) {
      const int tile = first_tile + i, g = lane_index() / 4;
      return a.swiglu ? tile * 8 + g : tile * kTileOutputs + 8 * half + g;
    };
    const auto for_own_outputs = [&](auto visit) {
      for_own_sums([&](int i, int j) {
        ES_UNROLL
        for (int k = 0; k < 4; ++k) {
          const int row = row_of(j, k % 2), column = column_of(i, k / 2);
          if (row < rows && column < walk.columns) visit(sums[i][j], k, row, column);
        }
      });
    };
    const float inverse_inputs = fast_inverse(a.matrix.inputs);
    if (a.source.gain) {
      for_own_outputs([&](Floats4& y, int k, int row, int) {
        const float mean_square = fmaf(load<float>(row_squares() + row), inverse_inputs, a.epsilon);
        y.at[k] *= fast_inverse_root(mean_square);
      });
    }
    if (a.bias) {
      for_own_outputs([&](Floats4& y, int k, int, int column) {
        y.at[k] += load<float>(a.bias + column + (a.swiglu && k >= 2 ? width : 0));
      });
    }
    if (a.swiglu) {
      for_own_outputs([&](Floats4& y, int k, int, int) {
        if (k < 2) y.at[k] *= sigmoid(y.at[k]) * y.at[k + 2];
      });
    }
    // All loads come before all stores, or each would wait for the one before.
    if (a.residual) {
      for_own_outputs([&](Floats4& y, int k, int row, int column) {
        y.at[k] += load<float>(a.residual + (first_row + row) * width + column);
      });
    }
    for_own_outputs([&](Floats4& y, int k, int row, int column) {
      const int index = (block_index().x * kRows + row) * width + column;
      if (k < 2 || !a.swiglu) store(a.output + index, y.at[k]);
    });
  }

  const LinearArguments& a;
  Walk walk;
  int first_chunk, chunks, first_row, rows, first_tile;
  const u8* weights[kWarpTiles];  // this lane's part of the next chunk to fetch
  int values_at, header_at, operand_at[kLocatedTiles], scale_at[kLocatedTiles][2];
  Floats4 sums[kWarpTiles][kRowTiles] = {};
  float squares = 0;  // of row thread_index()
};

// Grid: (runs of kRows rows, runs of 8 tiles, splits). Blocks that share weights run together.
template <int kBits, int kGroup, int kRows, int kWarpTiles, int kStages>
ES_KERNEL(kBlockTiles / kWarpTiles * kWarp, kBits == 4 && kRows <= 16 ? 3 : 2)
void linear(const LinearArguments a) {
  LinearBlock<kBits, kGroup, kRows, kWarpTiles, kStages, WholeMatrix>(a, WholeMatrix(a.matrix))
      .run();
}

}  // namespace edgespec
