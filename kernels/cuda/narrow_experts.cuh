// The `down` products of ReLU-routed experts, and their sum.
//
// Such experts are many and narrow: DECO's are 64 wide, and a result per pair would move far more
// bytes than their weights. So a block keeps 128 outputs of up to 64 rows in shared memory, walks
// a fixed range of the experts in order, and adds each chunk's product to the rows that chose that
// expert. The last block to finish adds the ranges in order.
#pragma once

#include "expert_lists.cuh"
#include "product.cuh"

namespace edgespec {

// A wider chunk would be half padding.
constexpr int kNarrowChunk = 64;
constexpr int kNarrowThreads = kBlockTiles * kWarp;

struct AccumulateArguments {
  StepView step;
  ExpertLists lists;
  Matrix matrix;  // the first expert's
  i64 stride;
  Records source;  // of the pairs
  const float* residual;
  float* output;
  float* partial_sums;  // [range][row][width]
  u32* counters;        // one per block of a range, zero between launches
  Consumer consumer;
  int block_rows;  // a multiple of 8, and 64 if there are several runs of rows
};

template <class F>
struct NarrowBlock {
  static constexpr int kScaleAt = Records::value_bytes(F::kChunk), kRowBytes = kScaleAt + 16;
  static constexpr int kRowsAt = kBlockTiles * F::kRecordBytes;
  static constexpr int kSumStride = kBlockOutputs + 4;  // padded against bank conflicts

  ES_DEVICE NarrowBlock(const AccumulateArguments& arguments, int ring_stages)
      : a(arguments), stages(ring_stages), stage_bytes(kRowsAt + a.block_rows * kRowBytes) {
    first_row = block_index().x * a.block_rows;
    rows = smaller(a.step.rows() - first_row, a.block_rows);
    tile = block_index().y * kBlockTiles + warp_index();
  }

  // Shared memory: a flag, the length of the list, the sums, the ring, the list of experts.
  ES_DEVICE float* sums_of(int row) const {
    return reinterpret_cast<float*>(shared_memory() + 16) + row * kSumStride;
  }
  ES_DEVICE u8* stage_at(int index) const {
    return reinterpret_cast<u8*>(sums_of(a.block_rows)) + index * stage_bytes;
  }
  ES_DEVICE ExpertTile* list() const { return reinterpret_cast<ExpertTile*>(stage_at(stages)); }

  ES_DEVICE void run() {
    await_previous_kernel();
    if (rows <= 0) return;
    if (warp_index() == 0) list_experts();
    for (int i = thread_index(); i < rows * kSumStride; i += kNarrowThreads)
      store(sums_of(0) + i, 0.0f);
    sync_block();  // the list is whole
    listed = load<int>(shared_memory() + 4);
    for (int stage = 0; stage < stages - 1; ++stage) fetch(stage);
    int stage = 0, free_stage = stages - 1;
    ES_NO_UNROLL
    for (int entry = 0; entry < listed; ++entry) {
      const int members = load<int>(&list()[entry].rows);
      ES_NO_UNROLL
      for (int chunk = 0; chunk < a.matrix.chunks; ++chunk) {
        await_copies(stages - 2);
        sync_block();  // this stage has arrived for all, and all have left the previous one
        fetch(free_stage);
        if (tile < a.matrix.tiles) multiply(stage_at(stage), members);
        free_stage = stage;
        stage = stage + 1 == stages ? 0 : stage + 1;
      }
    }
    sync_block();  // the sums are whole
    finish();
  }

  // Those of this block's range that any of its rows chose.
  ES_DEVICE void list_experts() const {
    const ExpertLists& lists = a.lists;
    const int ranges = grid_size().z, word = first_row / kWarp;
    const int end = (block_index().z + 1) * lists.experts / ranges;
    int count = 0;
    for (int first = block_index().z * lists.experts / ranges; first < end; first += kWarp) {
      ExpertTile own = {first + lane_index(), 0, 0};
      if (own.expert < end) {
        own.first_pair = lists.first_pair_of(own.expert, word);
        own.rows = count_ones(lists.members_of(own.expert, word));
        if (rows > kWarp) own.rows += count_ones(lists.members_of(own.expert, word + 1));
      }
      const u32 lanes = lanes_where(own.rows > 0);
      if (own.rows > 0) store(list() + count + rank_among(lanes), own);
      count += count_ones(lanes);
    }
    if (lane_index() == 0) store(shared_memory() + 4, count);
  }

  // Each call takes the next chunk of the listed experts.
  ES_DEVICE void fetch(int stage) {
    if (next_entry < listed) {
      const ExpertTile own = load<ExpertTile>(list() + next_entry);
      const u8* record = a.matrix.data + own.expert * a.stride + u64(tile) * a.matrix.tile_bytes +
                         next_chunk * F::kRecordBytes;
      ES_UNROLL
      for (int first = 0; first < F::kRecordBytes; first += kLoadBytes) {
        const int at = first + 16 * lane_index();
        copy_async(stage_at(stage) + warp_index() * F::kRecordBytes + at, record + at,
                   tile < a.matrix.tiles && at < F::kRecordBytes);
      }
      const u8* records = a.source.at(next_chunk, own.first_pair);
      ES_NO_UNROLL
      for (int at = 16 * thread_index(); at < own.rows * kRowBytes; at += 16 * kNarrowThreads) {
        copy_async(stage_at(stage) + kRowsAt + at, records + at);
      }
      if (++next_chunk == a.matrix.chunks) next_chunk = 0, ++next_entry;
    }
    commit_copies();
  }

  ES_DEVICE void multiply(const u8* stage, int members) const {
    const u8* record = stage + warp_index() * F::kRecordBytes;
    const int lane = lane_index();
    Words4 operands[F::kPairs][2];
    F reader;
    ES_UNROLL
    for (int pair = 0; pair < F::kPairs; ++pair) {
      reader.read(record + F::values_at(), record + F::header_at(), pair, operands[pair]);
    }
    ES_NO_UNROLL
    for (int first = 0; first < members; first += 8) {
      const u8* records = stage + kRowsAt + first * kRowBytes;
      Floats4 products = {};
      ES_UNROLL
      for (int pair = 0; pair < F::kPairs; ++pair) {
        const Words4 x = load_matrices(records + lane % 8 * kRowBytes + lane / 8 * 16 + 64 * pair);
        multiply_add<F::kFloats>(products, operands[pair][0], x.at[0], x.at[1]);
        multiply_add<F::kFloats>(products, operands[pair][1], x.at[2], x.at[3]);
      }
      ES_UNROLL
      for (int odd = 0; odd < 2; ++odd) {
        const int member = lane % 4 * 2 + odd;
        if (first + member >= members) continue;
        const Floats2 trailer = load<Floats2>(records + member * kRowBytes + kScaleAt);
        const float scale = trailer.at[0], row = trailer.at[1];
        float* const sum = sums_of(int(row) - first_row) + warp_index() * kTileOutputs + lane / 4;
        const float upper = load<float>(sum), lower = load<float>(sum + 8);
        store(sum, fmaf(products.at[odd], scale, upper));
        store(sum + 8, fmaf(products.at[odd + 2], scale, lower));
      }
    }
  }

  ES_DEVICE void finish() const {
    const int width = a.matrix.width, ranges = grid_size().z, span = block_index().y;
    const int own = thread_index() % kBlockOutputs, column = span * kBlockOutputs + own;
    const auto for_own_rows = [&](auto visit) {
      for (int row = thread_index() / kBlockOutputs; column < width && row < rows;
           row += kNarrowThreads / kBlockOutputs) {
        visit(row, (first_row + row) * width + column);
      }
    };
    const auto of_range = [&](int range) {
      return a.partial_sums + u64(range) * a.step.most_rows * width;
    };
    for_own_rows([&](int row, int at) {
      store(of_range(block_index().z) + at, load<float>(sums_of(row) + own));
    });
    if (!arrives_last(a.counters + span * grid_size().x + block_index().x, ranges)) return;
    for_own_rows([&](int, int at) {
      const float residual = a.residual ? load<float>(a.residual + at) : 0;
      const auto part = [&](int range) { return load<float>(of_range(range) + at); };
      store(a.output + at, sum_in_order(ranges, part) + residual);
    });
    if (!a.consumer.records.data) return;
    sync_block();  // the span is stored
    hand_over_rows(a.consumer, a.output, width, span, first_row, first_row + rows, kNarrowThreads);
  }

  const AccumulateArguments& a;
  const int stages, stage_bytes;
  int first_row, rows, tile;
  int listed = 0, next_entry = 0, next_chunk = 0;
};

// Grid: (runs of rows, runs of 8 tiles, ranges of experts).
template <int kBits, int kGroup, int kStages>
ES_KERNEL(kNarrowThreads, 2)
void accumulate_experts(const AccumulateArguments a) {
  NarrowBlock<Format<kBits, kGroup, kNarrowChunk>>(a, kStages).run();
}

}  // namespace edgespec
