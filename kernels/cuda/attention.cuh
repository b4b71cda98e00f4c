// Attention of a tree's rows over the context and their ancestors.
//
// A block takes kQueries queries of one KV head: the heads of a group, row after row. It works on
// splits of 128 positions, counted from zero, in three phases:
//
//   scores   each warp takes 16 slots of the cache. A score is the same in any slot.
//   softmax  each warp takes a query, and gathers its scores into the order of positions.
//   values   each warp takes 16 dimensions, and adds 16 positions at a time. Steps within the
//            context serve all queries at once; for the rest, each row gathers its ancestors.
//
// So a row's sums have the same terms in the same places, wherever a tree put its ancestors.
// Splits are folded in order, in registers if one block has them all, and otherwise by the last
// block to finish. A key or value is needed by one warp only, and goes straight to its registers.
#pragma once

#include "kv_cache.cuh"

namespace edgespec {

constexpr int kSplit = 128;
constexpr int kAttentionWarps = 8;

struct AttentionArguments {
  StepView step;
  KvCache cache;
  Queries queries;
  float* output;
  float* partial_sums;
  u32* counters;  // one per block of a split, zero between launches
  int head_dim;
};

// Two queries' softmax so far: for each, the largest score and the sum of the weights; and the
// weighted sums of two dimensions, laid out as the tensor cores leave them.
struct Softmax {
  ES_DEVICE Softmax() : totals{{minus_infinity(), 0, minus_infinity(), 0}}, sums{} {}
  ES_DEVICE Softmax(Floats4 of_scores, Floats4 of_values) : totals(of_scores), sums(of_values) {}

  // A split that a query cannot see changes nothing: its factors are exactly 1 and 0.
  ES_DEVICE void fold(const Softmax& next) {
    ES_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const float top = fmaxf(totals.at[2 * odd], next.totals.at[2 * odd]);
      const float old_share = fast_exp2(totals.at[2 * odd] - top);
      const float new_share = fast_exp2(next.totals.at[2 * odd] - top);
      const auto mix = [&](float& x, float y) { x = fmaf(x, old_share, y * new_share); };
      totals.at[2 * odd] = top;
      mix(totals.at[2 * odd + 1], next.totals.at[2 * odd + 1]);
      mix(sums.at[odd], next.sums.at[odd]);
      mix(sums.at[odd + 2], next.sums.at[odd + 2]);
    }
  }

  Floats4 totals, sums;
};

template <int kBits, int kQueries>
struct AttentionBlock {
  static constexpr bool kFloats = kBits == 32;
  static constexpr int kTiles = kQueries / 8;
  static constexpr int kThreads = kAttentionWarps * kWarp;
  static constexpr int kSteps = kSplit / 16;
  static constexpr int kSliceBytes = kSliceDims * kBits / 8;
  // A split's positions lie in its own slots, or in those of a tree that starts within it.
  static constexpr int kMostSlots = kSplit + kMaxTreeRows;
  static constexpr int kScoreBytes = (kMostSlots + 8) * 4;  // padded against bank conflicts
  static constexpr int kPartialFloats = kQueries * (2 + kAttentionWarps * kSliceDims);

  // Shared memory. A query's weights overwrite its scores.
  static constexpr int kTotalsAt = 16;
  static constexpr int kPositionsAt = kTotalsAt + kQueries * 8;
  static constexpr int kFactorsAt = kPositionsAt + kQueries * 4;
  static constexpr int kValueScalesAt = kFactorsAt + kQueries * 4;
  static constexpr int kAncestorsAt = kValueScalesAt + kMostSlots * 4;  // [query][depth]
  static constexpr int kScoresAt = kAncestorsAt + kQueries * kMaxTreeRows;
  static constexpr int kQueriesAt = kScoresAt + kQueries * kScoreBytes;

  // Dimensions 2g and 2g + 1 of the values at positions t, t + 4, t + 8 and t + 12 of a step.
  struct Values {
    Pack<u32, kBits / 16> at[4];
  };

  ES_DEVICE explicit AttentionBlock(const AttentionArguments& arguments)
      : a(arguments), placement(a.step, a.cache.capacity) {
    const int passes = grid_size().z / a.cache.kv_heads;
    head = block_index().z / passes;
    slice = block_index().z % passes * kAttentionWarps + warp_index();
    // The last rows of a chunk have the most to do, so they start first.
    first_query = (grid_size().y - 1 - block_index().y) * kQueries;
    queries = smaller(placement.rows * a.queries.group - first_query, kQueries);
    end = placement.past + row_of(queries - 1) + 1;
    query_stride = a.cache.row_bytes() | 64;
  }

  ES_DEVICE void run() {
    const int splits = divide_up(end, kSplit), blocks = smaller(grid_size().x, splits);
    if (queries <= 0 || block_index().x >= blocks) return await_previous_kernel();
    prefetch(block_index().x * kSplit);
    read_tree();
    await_previous_kernel();
    read_queries();

    Softmax folded[kTiles];
    ES_NO_UNROLL
    for (int split = block_index().x; split < splits; split += blocks) {
      const int start = split * kSplit;
      sync_block();  // the queries have arrived, and the last split's weights have been used
      compute_scores(start);
      prefetch(start + blocks * kSplit);
      sync_block();  // the scores are whole
      compute_weights(start);
      Values values[kSteps] = {};
      const int shared_steps = load_shared_values(start, values);
      sync_block();  // the weights are whole
      if (!has_slice()) continue;
      ES_UNROLL
      for (int j = 0; j < kTiles; ++j) {
        if (8 * j >= queries) break;
        const Softmax part(load<Floats4>(shared_memory() + kTotalsAt + query_of(j) * 8),
                           add_values(j, start, values, shared_steps));
        if (blocks == 1) {
          folded[j].fold(part);
        } else if (query_of(j) < queries) {
          store(partial_sums(split, j), part.sums);
          if (thread_index() < 4) store(partial_totals(split, j), part.totals);
        }
      }
    }
    if (blocks > 1) {
      if (!arrives_last(a.counters + tile(), blocks, reinterpret_cast<u32*>(shared_memory()))) {
        return;
      }
      if (has_slice()) merge_splits(splits, folded);
    }
    write_output(folded);
  }

  ES_DEVICE int tile() const { return block_index().z * grid_size().y + block_index().y; }
  ES_DEVICE int row_of(int query) const { return (first_query + query) / a.queries.group; }
  ES_DEVICE bool has_slice() const { return slice * kSliceDims < a.head_dim; }
  // The first of the two queries whose sums this lane holds.
  ES_DEVICE static int query_of(int j) { return 8 * j + lane_index() % 4 * 2; }
  ES_DEVICE static u8* scores_of(int query) {
    return shared_memory() + kScoresAt + query * kScoreBytes;
  }
  ES_DEVICE static int position_of(int query) {
    return load<int>(shared_memory() + kPositionsAt + query * 4);
  }

  // `position` must be one that the query sees.
  ES_DEVICE int slot_of(int query, int position) const {
    const int depth = position - placement.past;
    if (depth < 0 || placement.is_chain) return position;
    return placement.past + load<u8>(shared_memory() + kAncestorsAt + query * kMaxTreeRows + depth);
  }

  ES_DEVICE void prefetch(int start) const {
    const int slots = smaller(end - start, kSplit);
    const u8* keys = a.cache.keys(head) + u64(start) * a.cache.row_bytes();
    for (int at = thread_index() * 128; at < slots * a.cache.row_bytes(); at += kThreads * 128) {
      prefetch_to_l2(keys + at);
    }
    if (thread_index() * 16 < slots) {
      prefetch_to_l2(a.cache.scales(head) + 2 * (start + thread_index() * 16));
    }
    if (!has_slice()) return;
    for (int at = lane_index() * 128; at < slots * kSliceBytes; at += kWarp * 128) {
      prefetch_to_l2(a.cache.values(head, slice) + start * kSliceBytes + at);
    }
  }

  // Padding queries repeat the last one.
  ES_DEVICE void read_tree() const {
    ES_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      const int query = 8 * j + warp_index(), row = row_of(smaller(query, queries - 1));
      if (lane_index() == 0) {
        store(shared_memory() + kPositionsAt + query * 4, placement.position(row));
      }
      if (placement.is_chain) continue;
      const u64 mask = placement.ancestors(row);
      for (int other = lane_index(); other <= row; other += kWarp) {
        const int depth = count_ones(mask & ((u64(1) << other) - 1));
        u8* entry = shared_memory() + kAncestorsAt + query * kMaxTreeRows + depth;
        if (mask >> other & 1) store(entry, u8(other));
      }
    }
  }

  ES_DEVICE void read_queries() const {
    const int row_bytes = a.cache.row_bytes();
    float factors[kTiles];
    ES_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      const int query = 8 * j + warp_index();
      const u8* from =
          a.queries.at(a.cache, a.step.most_rows, head, first_query + smaller(query, queries - 1));
      u8* to = shared_memory() + kQueriesAt + query * query_stride;
      for (int at = lane_index() * 16; at < row_bytes; at += kWarp * 16) {
        copy_async(to + at, from + at);
      }
      factors[j] = load<float>(from + row_bytes);
    }
    commit_copies();
    ES_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      if (lane_index() == 0)
        store(shared_memory() + kFactorsAt + (8 * j + warp_index()) * 4, factors[j]);
    }
    await_copies<0>();
  }

  // Which dimension sits where in an operand does not matter, if keys and queries agree. So a lane
  // loads 16 bytes of each as they lie.
  ES_DEVICE void compute_scores(int start) const {
    constexpr int kInFlight = 4;
    const int g = lane_index() / 4, t = lane_index() % 4, row_bytes = a.cache.row_bytes();
    const bool has_tree = !placement.is_chain && placement.past < start + kSplit;
    const int slots = smaller(end - start, has_tree ? kMostSlots : kSplit);
    ES_NO_UNROLL
    for (int first = warp_index() * 16; first < slots; first += kAttentionWarps * 16) {
      const int slot = start + first + g;
      const u8* keys = a.cache.keys(head) + u64(slot) * row_bytes + t * 16;
      const Floats2 scales[2] = {load<Floats2>(a.cache.scales(head) + 2 * slot),
                                 load<Floats2>(a.cache.scales(head) + 2 * (slot + 8))};
      Floats4 scores[kTiles] = {};
      ES_NO_UNROLL
      for (int base = 0; base < row_bytes; base += kInFlight * 64) {
        Words4 upper[kInFlight], lower[kInFlight];
        ES_UNROLL
        for (int k = 0; k < kInFlight; ++k) {
          const int at = smaller(base + k * 64, row_bytes - 64);
          upper[k] = load<Words4>(keys + at);
          lower[k] = load<Words4>(keys + 8 * row_bytes + at);
        }
        ES_UNROLL
        for (int k = 0; k < kInFlight; ++k) {
          if (base + k * 64 >= row_bytes) break;
          ES_UNROLL
          for (int j = 0; j < kTiles; ++j) {
            const Words4 q = load<Words4>(shared_memory() + kQueriesAt +
                                          (8 * j + g) * query_stride + base + k * 64 + t * 16);
            ES_UNROLL
            for (int w = 0; w < 4; w += 2) {
              const Words4 operand = {
                  {upper[k].at[w], lower[k].at[w], upper[k].at[w + 1], lower[k].at[w + 1]}};
              multiply_add<kFloats>(scores[j], operand, q.at[w], q.at[w + 1]);
            }
          }
        }
      }
      ES_UNROLL
      for (int k = 0; k < 4; ++k) {
        const int at = (first + g + k / 2 * 8) * 4;
        ES_UNROLL
        for (int j = 0; j < kTiles; ++j) {
          store(scores_of(query_of(j) + k % 2) + at, scores[j].at[k] * scales[k / 2].at[0]);
        }
        if (t == 0 && k % 2 == 0) store(shared_memory() + kValueScalesAt + at, scales[k / 2].at[1]);
      }
    }
  }

  // Lane 4s + t takes positions t, t + 4, t + 8 and t + 12 of step s: its part of operand B.
  ES_DEVICE void compute_weights(int start) const {
    const int first = start + lane_index() / 4 * 16 + lane_index() % 4;
    float weights[kTiles][4];
    Floats2 totals[kTiles];
    ES_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      const int query = 8 * j + warp_index(), last = position_of(query);
      const float factor = load<float>(shared_memory() + kFactorsAt + query * 4);
      float scores[4], value_scales[4], top = minus_infinity(), total = 0;
      ES_UNROLL
      for (int i = 0; i < 4; ++i) {
        scores[i] = minus_infinity();
        value_scales[i] = 0;
        if (first + 4 * i <= last) {
          const int at = (slot_of(query, first + 4 * i) - start) * 4;
          scores[i] = load<float>(scores_of(query) + at) * factor;
          value_scales[i] = load<float>(shared_memory() + kValueScalesAt + at);
        }
        top = fmaxf(top, scores[i]);
      }
      top = warp_max(top);
      ES_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float weight = fast_exp2(scores[i] - (top == minus_infinity() ? 0 : top));
        total += weight;
        weights[j][i] = weight * value_scales[i];
      }
      totals[j] = {{top, warp_sum(total)}};
    }
    sync_warp();  // every lane has read its scores
    ES_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      const int query = 8 * j + warp_index();
      const float* w = weights[j];
      if constexpr (kFloats) {
        store(scores_of(query) + lane_index() * 16, Floats4{{w[0], w[1], w[2], w[3]}});
      } else {
        store(scores_of(query) + lane_index() * 8,
              Words2{{to_halves(w[0], w[1]), to_halves(w[2], w[3])}});
      }
      if (lane_index() == 0) store(shared_memory() + kTotalsAt + query * 8, totals[j]);
    }
  }

  template <class SlotOf>
  ES_DEVICE Values load_values(int first_position, SlotOf slot_of_position) const {
    const u8* own = a.cache.values(head, slice) + lane_index() / 4 * (kSliceBytes / 8);
    Values values;
    ES_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int slot = slot_of_position(first_position + lane_index() % 4 + 4 * i);
      values.at[i] = load<Pack<u32, kBits / 16>>(own + u64(slot) * kSliceBytes);
    }
    return values;
  }

  // Returns the number of steps in which every position is in its own slot.
  ES_DEVICE int load_shared_values(int start, Values (&values)[kSteps]) const {
    const int steps = placement.is_chain ? divide_up(end - start, 16)
                                         : larger(placement.past + 1 - start, 0) / 16;
    ES_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step < steps && has_slice()) {
        values[step] = load_values(start + 16 * step, [](int position) { return position; });
      }
    }
    return steps;
  }

  ES_DEVICE static void add_step(Floats4& sums, int j, int step, const Values& values) {
    const u8* weights =
        scores_of(8 * j + lane_index() / 4) + (4 * step + lane_index() % 4) * kBits / 2;
    const auto& v = values.at;
    if constexpr (kFloats) {
      const Words4 w = load<Words4>(weights);
      multiply_add<true>(sums, {{v[0].at[0], v[0].at[1], v[1].at[0], v[1].at[1]}}, w.at[0],
                         w.at[1]);
      multiply_add<true>(sums, {{v[2].at[0], v[2].at[1], v[3].at[0], v[3].at[1]}}, w.at[2],
                         w.at[3]);
    } else {
      constexpr u32 kLows = 0x5410, kHighs = 0x7632;
      const Words2 w = load<Words2>(weights);
      const Words4 operand = {{permute_bytes(v[0].at[0], v[1].at[0], kLows),
                               permute_bytes(v[0].at[0], v[1].at[0], kHighs),
                               permute_bytes(v[2].at[0], v[3].at[0], kLows),
                               permute_bytes(v[2].at[0], v[3].at[0], kHighs)}};
      multiply_add<false>(sums, operand, w.at[0], w.at[1]);
    }
  }

  ES_DEVICE Floats4 add_values(int j, int start, const Values (&values)[kSteps],
                               int shared_steps) const {
    Floats4 sums = {};
    ES_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      if (step < shared_steps) add_step(sums, j, step, values[step]);
    }
    if (placement.is_chain || shared_steps >= kSteps) return sums;

    const int group = a.queries.group, tile_end = smaller(8 * j + 8, queries);
    int row_end = (row_of(8 * j) + 1) * group - first_query;
    ES_NO_UNROLL
    for (int query = 8 * j; query < tile_end; query = row_end, row_end += group) {
      const int last = position_of(query);
      const auto slot_of_position = [&](int p) { return slot_of(query, smaller(p, last)); };
      Floats4 of_row = sums;
      ES_NO_UNROLL
      for (int step = shared_steps; step < kSteps && start + 16 * step <= last; ++step) {
        add_step(of_row, j, step, load_values(start + 16 * step, slot_of_position));
      }
      ES_UNROLL
      for (int k = 0; k < 4; ++k) {
        const int own = query_of(j) + k % 2;
        if (own >= query && own < row_end) sums.at[k] = of_row.at[k];
      }
    }
    return sums;
  }

  ES_DEVICE float* partial(int split) const {
    return a.partial_sums + (u64(tile()) * (a.cache.capacity / kSplit) + split) * kPartialFloats;
  }
  ES_DEVICE float* partial_totals(int split, int j) const {
    return partial(split) + 2 * query_of(j);
  }
  ES_DEVICE float* partial_sums(int split, int j) const {
    const int lane = lane_index() % 4 * 8 + lane_index() / 4;  // few queries fill whole sectors
    return partial(split) + 2 * kQueries +
           ((j * kAttentionWarps + warp_index()) * kWarp + lane) * 4;
  }

  ES_DEVICE void merge_splits(int splits, Softmax (&folded)[kTiles]) const {
    // Loads are issued a batch at a time, since each takes a round trip to L2.
    constexpr int kBatch = 8 / kTiles;
    ES_NO_UNROLL
    for (int first = 0; first < splits; first += kBatch) {
      Softmax parts[kBatch][kTiles];
      ES_UNROLL
      for (int k = 0; k < kBatch * kTiles; ++k) {
        const int split = first + k / kTiles, j = k % kTiles;
        if (split < splits && query_of(j) < queries) {
          parts[k / kTiles][j] = {load<Floats4>(partial_totals(split, j)),
                                  load<Floats4>(partial_sums(split, j))};
        }
      }
      ES_UNROLL
      for (int k = 0; k < kBatch * kTiles; ++k)
        folded[k % kTiles].fold(parts[k / kTiles][k % kTiles]);
    }
  }

  ES_DEVICE void write_output(const Softmax (&folded)[kTiles]) const {
    const int dim = slice * kSliceDims + lane_index() / 4 * 2, group = a.queries.group;
    if (dim >= a.head_dim) return;
    ES_UNROLL
    for (int k = 0; k < 2 * kTiles; ++k) {
      const int odd = k % 2, query = query_of(k / 2) + odd, row = row_of(query);
      if (query >= queries) continue;
      const Softmax& result = folded[k / 2];
      const float inverse = fast_inverse(result.totals.at[2 * odd + 1]);
      const int vector = (row * a.cache.kv_heads + head - row) * group + first_query + query;
      store(a.output + vector * a.head_dim + dim,
            Floats2{{result.sums.at[odd] * inverse, result.sums.at[odd + 2] * inverse}});
    }
  }

  const AttentionArguments& a;
  const Placement placement;
  int head, slice, first_query, queries, query_stride;
  int end;  // of the slots that these queries can see
};

// Grid: (blocks that share the splits, runs of kQueries queries, KV heads x runs of 128
// dimensions).
template <int kBits, int kQueries>
ES_KERNEL(kAttentionWarps* kWarp, kBits == 16 ? 2 : 1)
void attend(const AttentionArguments a) {
  AttentionBlock<kBits, kQueries>(a).run();
}

}  // namespace edgespec
