// Attention in which every row sees every other, as in FlashAttention-2. A block takes 64 queries
// of one head, and a warp keeps 16 of them, their scores and their sums in registers. Shared memory
// holds 64 keys and 64 values, and each tile is fetched while the other is in use.
#pragma once

#include "common.cuh"

namespace edgespec {

constexpr int kFullThreads = 128, kFullTile = 64;

struct FullAttentionArguments {
  const u8 *queries, *keys, *values;  // fp16 or float32 [sequences][rows][heads][kSize]
  const float* mask;                  // by row: 0 for padding, and else 1. It may be null
  float* output;                      // [sequences][rows][heads][size]
  int rows, heads, size;              // the channels from size to kSize are zeros
  float scale, masked_score;
};

template <int kBits, int kSize>
struct FullAttention {
  static constexpr bool kFloats = kBits == 32;
  static constexpr int kBytes = kSize * kBits / 8, kSteps = kBytes / 32;
  // So that the eight rows of an ldmatrix fall into different banks.
  static constexpr int kPitch = kBytes + 16;

  ES_DEVICE static u8* keys() { return shared_memory(); }
  ES_DEVICE static u8* values() { return shared_memory() + kFullTile * kPitch; }

  ES_DEVICE static int first_row(const FullAttentionArguments& a) {
    return block_index().z * a.rows;
  }

  // Past the last row, the last is read again.
  ES_DEVICE static const u8* head_at(const FullAttentionArguments& a, const u8* rows, int row) {
    row = first_row(a) + smaller(row, a.rows - 1);
    return rows + u64(row * a.heads + block_index().y) * kBytes;
  }

  ES_DEVICE static void fetch(const FullAttentionArguments& a, u8* to, const u8* rows, int first) {
    for (int piece = thread_index(); piece < kFullTile * kBytes / 16; piece += kFullThreads) {
      const int row = piece / (kBytes / 16), byte = piece % (kBytes / 16) * 16;
      copy_async(to + row * kPitch + byte, head_at(a, rows, first + row) + byte, first < a.rows);
    }
    commit_copies();
  }

  ES_DEVICE static Words4 query_step(const FullAttentionArguments& a, int row, int step) {
    Words4 words;
    ES_UNROLL
    for (int r = 0; r < 4; ++r) {
      const int byte = 32 * step + r / 2 * 16 + lane_index() % 4 * 4;
      words.at[r] = load<u32>(head_at(a, a.queries, row + r % 2 * 8) + byte);
    }
    return words;
  }

  ES_DEVICE static void score_step(Floats4 (&scores)[8], Words4 queries, int step) {
    const int lane = lane_index();
    const u8* own = keys() + (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16 + 32 * step;
    ES_UNROLL
    for (int n = 0; n < 8; n += 2) {
      const Words4 pair = load_matrices(own + 8 * n * kPitch);
      multiply_add<kFloats>(scores[n], queries, pair.at[0], pair.at[1]);
      multiply_add<kFloats>(scores[n + 1], queries, pair.at[2], pair.at[3]);
    }
  }

  ES_DEVICE static void add_values(Floats4 (&sums)[kSize / 8], const Floats4 (&shares)[8]) {
    const int lane = lane_index();
    ES_UNROLL
    for (int n = 0; n < 8; n += kFloats ? 1 : 2) {
      const float* x = shares[n].at;
      if constexpr (kFloats) {
        // A lane has the shares of keys 2t and 2t + 1, so it takes those for terms t and t + 4.
        const Words4 terms = {{bits_of(x[0]), bits_of(x[2]), bits_of(x[1]), bits_of(x[3])}};
        const u8* own = values() + (8 * n + lane % 4 * 2) * kPitch + lane / 4 * 4;
        ES_UNROLL
        for (int d = 0; d < kSize / 8; ++d) {
          multiply_add<true>(sums[d], terms, load<u32>(own + 32 * d),
                             load<u32>(own + 32 * d + kPitch));
        }
      } else {
        const float* y = shares[n + 1].at;
        const Words4 terms = {{to_halves(x[0], x[1]), to_halves(x[2], x[3]), to_halves(y[0], y[1]),
                               to_halves(y[2], y[3])}};
        const u8* own = values() + (8 * n + lane % 16) * kPitch + lane / 16 * 16;
        ES_UNROLL
        for (int d = 0; d < kSize / 8; d += 2) {
          const Words4 pair = load_transposed(own + 16 * d);
          multiply_add<false>(sums[d], terms, pair.at[0], pair.at[1]);
          multiply_add<false>(sums[d + 1], terms, pair.at[2], pair.at[3]);
        }
      }
    }
  }

  // Turns one row's scores into shares of its best so far, and rescales what it has summed.
  ES_DEVICE static void soften(Floats4 (&scores)[8], Floats4 (&sums)[kSize / 8], int half,
                               float& best, float& total) {
    const float earlier = best;
    ES_UNROLL
    for (int k = 0; k < 16; ++k) best = larger(best, scores[k / 2].at[2 * half + k % 2]);
    best = larger(best, float_of(shuffle_xor(bits_of(best), 1)));
    best = larger(best, float_of(shuffle_xor(bits_of(best), 2)));
    const float factor = relative_weight(earlier, best);
    total *= factor;
    ES_UNROLL
    for (int k = 0; k < kSize / 4; ++k) sums[k / 2].at[2 * half + k % 2] *= factor;
    ES_UNROLL
    for (int k = 0; k < 16; ++k) {
      float& score = scores[k / 2].at[2 * half + k % 2];
      total += score = relative_weight(score, best);
    }
  }
};

// Grid: (tiles of queries, heads, sequences).
template <int kBits, int kSize>
ES_KERNEL(kFullThreads, 1)
void encoder_attend(const FullAttentionArguments a) {
  using A = FullAttention<kBits, kSize>;
  const int row = block_index().x * kFullTile + warp_index() * 16 + lane_index() / 4;
  const int column = lane_index() % 4 * 2;
  A::fetch(a, A::keys(), a.keys, 0);
  // In float32 they would not fit the registers, and are read again for each tile.
  Words4 queries[A::kSteps];
  ES_UNROLL
  for (int step = 0; step < A::kSteps * !A::kFloats; ++step) {
    queries[step] = A::query_step(a, row, step);
  }
  Floats4 sums[kSize / 8] = {};
  float best[2] = {minus_infinity(), minus_infinity()}, totals[2] = {};

  ES_NO_UNROLL
  for (int first = 0; first < a.rows; first += kFullTile) {
    await_copies(0);
    sync_block();  // the keys are there, and every warp has left the values
    A::fetch(a, A::values(), a.values, first);
    Floats4 scores[8] = {};
    if constexpr (A::kFloats) {
      ES_NO_UNROLL
      for (int step = 0; step < A::kSteps; ++step) {
        A::score_step(scores, A::query_step(a, row, step), step);
      }
    } else {
      ES_UNROLL
      for (int step = 0; step < A::kSteps; ++step) A::score_step(scores, queries[step], step);
    }
    ES_UNROLL
    for (int k = 0; k < 16; ++k) {
      const int key = first + k / 2 * 8 + column + k % 2;
      float shift = key < a.rows ? 0 : minus_infinity();
      if (a.mask && key < a.rows) {
        shift = (1 - load<float>(a.mask + A::first_row(a) + key)) * a.masked_score;
      }
      float* pair = scores[k / 2].at + k % 2;
      pair[0] = fmaf(pair[0], a.scale, shift);
      pair[2] = fmaf(pair[2], a.scale, shift);
    }
    A::soften(scores, sums, 0, best[0], totals[0]);
    A::soften(scores, sums, 1, best[1], totals[1]);
    await_copies(0);
    sync_block();  // the values are there, and every warp has left the keys
    A::fetch(a, A::keys(), a.keys, first + kFullTile);
    A::add_values(sums, scores);
  }

  ES_UNROLL
  for (int half = 0; half < 2; ++half) {
    const float factor = fast_inverse(warp_sum(totals[half], 4));
    float* output =
        a.output + ((A::first_row(a) + row + 8 * half) * a.heads + block_index().y) * a.size;
    ES_UNROLL
    for (int k = 0; k < kSize / 4; ++k) {
      const int channel = k / 2 * 8 + column + k % 2;
      if (row + 8 * half < a.rows && channel < a.size) {
        store(output + channel, sums[k / 2].at[2 * half + k % 2] * factor);
      }
    }
  }
}

}  // namespace edgespec
