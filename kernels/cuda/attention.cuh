// Attention of a tree's rows over the context and their ancestors, in the manner of
// FlashAttention-2.
//
// A thread block takes 64 queries of one KV head: the heads of a group, row after row. A warp owns
// 16 of them as operand A, and keeps a KV block's scores in registers. The KV block's keys, and
// then its values, arrive a slice at a time in two stages of shared memory.
//
// A row's sums must have the same terms in the same places wherever a tree put its ancestors. So
// where a KV block reaches into the tree, its steps of 16 positions are repeated for each row: the
// addresses of `ldmatrix` gather that row's ancestors in order, and all other queries are zero.
// kMasked marks that general form. The lean one leaves out only what would change no bit.
//
// The options of Sight have a kernel of their own, kOptions, so that they cost the usual one no
// register.
#pragma once

#include "softmax.cuh"
#include "write_kv.cuh"

namespace edgespec {

constexpr int kAttentionWarps = 4;

struct AttentionArguments {
  StepView step;
  KvCache cache;
  Queries queries;
  Partials partials;
  int tree_slots;  // that a stage holds beyond a KV block; a multiple of 16
  int warp_rows;   // the most rows of a tree that a warp's queries belong to
  Sight sight;
};

// A pass computes kSlices slices of the output. Longer heads take several, and repeat the scores.
template <int kBits, int kSlices, bool kOptions>
struct AttentionBlock {
  static constexpr bool kFloats = kBits == 32;
  static constexpr int kThreads = kAttentionWarps * kWarp;
  static constexpr int kSteps = kKvBlock / 16;
  static constexpr int kSliceTiles = kSliceBytes / kBits;  // of 8 dimensions

  // As the tensor cores leave them: queries g and g + 8, at columns 2t and 2t + 1 of each tile.
  using Scores = Floats4[2 * kSteps];

  struct Softmax {
    float top[2] = {kNoScore, kNoScore}, total[2] = {};
    Floats4 sums[kSlices][kSliceTiles] = {};
  };

  ES_DEVICE explicit AttentionBlock(const AttentionArguments& arguments)
      : a(arguments), placement(a.step, a.cache.capacity, is_past_only()) {
    head = block_index().z / a.partials.passes;
    pass = block_index().z % a.partials.passes;
    // The last rows of a chunk have the most to do, so they start first.
    const int first_tile = (grid_size().y - 1 - block_index().y) * kAttentionWarps;
    // With few queries, the blocks of an SM should not all use the same one of its tensor cores.
    tile = first_tile + (warp_index() + block_index().x) % kAttentionWarps;
    queries = placement.rows * a.queries.group;
    first_row = first_tile * kTileQueries / a.queries.group;
    end = placement.past + last_seen_by(row_of((first_tile + kAttentionWarps) * kTileQueries - 1)) +
          1;
    has_queries = tile * kTileQueries < queries;
    stage_bytes = (kKvBlock + a.tree_slots) * (kSliceBytes + 8);
  }

  ES_DEVICE void run() {
    const int kv_blocks = divide_up(end, kKvBlock), turn = a.partials.turn_kv_blocks(placement);
    int first = (block_index().x + skipped_kv_blocks() / turn) * turn;
    const auto seen_from = [&](int kv_block) {
      return kOptions ? larger(kv_block, skipped_kv_blocks()) : kv_block;
    };
    if (first_row >= placement.rows || first >= kv_blocks) return await_previous_kernel();
    prefetch(seen_from(first));
    await_previous_kernel();
    fetch<true>(seen_from(first), false, 0);
    ES_UNROLL
    for (int half = 0; half < 2; ++half) {
      factors[half] = has_queries ? load<float>(a.queries.factor_at(head, query_of(half))) : 0;
    }

    // In these, every query sees every position, and in its own slot.
    const int context_kv_blocks = (first_position() + !is_past_only()) / kKvBlock;
    const int lean_kv_blocks = a.cache.row_bytes() % kSliceBytes ? 0 : context_kv_blocks;
    next_stage();
    ES_NO_UNROLL
    for (; first < kv_blocks; first += grid_size().x * turn) {
      const int last = smaller(first + turn, kv_blocks) - 1;
      const auto after = [&](int kv_block) {
        return kv_block < last ? kv_block + 1 : first + grid_size().x * turn;
      };
      Softmax softmax;
      ES_NO_UNROLL
      for (int kv_block = seen_from(first); kv_block <= last; ++kv_block) {
        ES_NO_UNROLL
        for (; kv_block <= smaller(last, lean_kv_blocks - 1) && is_within_windows(kv_block) &&
               has_unit_scales(kKvBlock);
             ++kv_block) {
          attend_to<false>(kv_block, after(kv_block), softmax);
        }
        if (kv_block <= last) attend_to<true>(kv_block, after(kv_block), softmax);
      }
      leave(softmax, first / turn - (grid_size().x == 1 ? skipped_kv_blocks() / turn : 0));
    }
  }

  ES_DEVICE bool is_past_only() const { return kOptions && a.sight.is_past_only; }

  // No query of the block has an earlier one.
  ES_DEVICE int first_position() const {
    return placement.past + (placement.is_chain && !is_past_only() ? first_row : 0);
  }

  ES_DEVICE int last_seen_by(int row) const {
    return kOptions ? a.sight.last_row(placement, row) : row;
  }

  // Those before the window of every query of the block.
  ES_DEVICE int skipped_kv_blocks() const {
    if (!kOptions) return 0;
    return a.sight.first_from(first_position()) / kKvBlock;
  }

  // Whether no query's window starts after the KV block does.
  ES_DEVICE bool is_within_windows(int kv_block) const {
    return !kOptions || a.sight.first_from(end - !is_past_only()) <= kv_block * kKvBlock;
  }

  ES_DEVICE int query_of(int half) const {
    return tile * kTileQueries + 8 * half + lane_index() / 4;
  }
  // Padding queries belong to the last row.
  ES_DEVICE int row_of(int query) const { return smaller(query, queries - 1) / a.queries.group; }

  ES_DEVICE int first_own_row() const { return row_of(tile * kTileQueries); }
  ES_DEVICE int last_own_row() const { return row_of(tile * kTileQueries + kTileQueries - 1); }

  // ---- Shared memory: two stages of a slice and the scales, then each warp's lists of slots ----

  // Where one of this warp's rows finds each position of the KV block, counted from its first slot.
  // The rows of a chain share a list.
  ES_DEVICE u8* slots_of(int row) const {
    const int own = placement.is_chain ? 0 : row - first_own_row();
    return shared_memory() + 2 * stage_bytes + (warp_index() * a.warp_rows + own) * kKvBlock;
  }

  // A position that a row cannot see stays in its own slot.
  ES_DEVICE void list_slots(int start) const {
    const int first = first_own_row(), last = placement.is_chain ? first : last_own_row();
    for (int row = first; row <= last; ++row) {
      store(slots_of(row) + 4 * lane_index(), 0x03020100 + 0x04040404 * lane_index());
    }
    if (!placement.is_chain) {
      sync_warp();  // before the ancestors overwrite that
      const int root = placement.past - start;
      for (int i = 2 * first; i < 2 * last + 2; ++i) {
        const u64 mask = a.step.ancestors(i / 2);
        const int other = i % 2 * kWarp + lane_index();
        const u32 index = root + count_ones(mask & ((u64(1) << other) - 1));
        if (mask >> other & 1 && index < kKvBlock) store(slots_of(i / 2) + index, u8(root + other));
      }
    }
    sync_warp();  // the lists are whole
  }

  // Swizzled, so that eight slots' pieces lie in different banks.
  ES_DEVICE static int place_of(int slot, int byte) {
    return slot * kSliceBytes + (byte ^ (slot & 7) * 16);
  }

  // Of position first + own of the KV block. `first` is a constant and a multiple of 8.
  template <bool kMasked>
  ES_DEVICE const u8* vector_at(const u8* slots, int first, int own, int byte) const {
    if (kMasked) return stage() + place_of(load<u8>(slots + own + first), byte);
    return shared_memory() + held_in_register(stage_at + place_of(own, byte)) + first * kSliceBytes;
  }

  ES_DEVICE int scales_at(int slot) const {
    return (kKvBlock + a.tree_slots) * kSliceBytes + 8 * slot;
  }

  ES_DEVICE void prefetch(int kv_block) const {
    const int slot = kv_block * kKvBlock + thread_index();
    if (slot >= end) return;
    for (int index = 0; index < 2 * a.cache.slices(); ++index) {
      prefetch_to_l2(a.cache.slice(head, index % 2, index / 2).at(slot));
    }
  }

  ES_DEVICE int slots_from(int start) const {
    const bool has_tree = !placement.is_chain && placement.past < start + kKvBlock;
    return smaller(end - start, kKvBlock + has_tree * a.tree_slots);
  }

  // Into the free stage. A narrow slice brings the next slot's bytes too, which meet zeros in the
  // queries, or end in dimensions that nobody reads.
  template <bool kMasked>
  ES_DEVICE void fetch(int kv_block, bool of_values, int index) {
    const int start = kv_block * kKvBlock, thread = held_in_register(thread_index());
    const int own = thread >> 3, byte = (thread & 7) * 16;
    const int slots = kMasked ? slots_from(start) : kKvBlock;
    const Slice slice = a.cache.slice(head, of_values, index);
    const u8* from = slice.at(start + own) + byte;
    u8* const stage = shared_memory() + (stage_bytes - stage_at);
    ES_UNROLL
    for (int first = 0; first < kKvBlock + kMasked * kMaxTreeRows; first += 16) {
      copy_async(stage + place_of(own, byte) + first * kSliceBytes, from, first < slots);
      from += 16 * (kMasked ? slice.slot_bytes : kSliceBytes);
    }
    if (kMasked && !of_values) {
      copy_async(stage + scales_at(2 * thread), a.cache.scales(head).at(start + 2 * thread),
                 2 * thread < slots);
    }
    commit_copies();
  }

  // Goes on to the stage that was fetched last.
  ES_DEVICE void next_stage() {
    await_copies(0);
    sync_block();  // it has arrived for all, and all have left the other
    stage_at = stage_bytes - stage_at;
  }

  ES_DEVICE const u8* stage() const { return shared_memory() + stage_at; }

  // As all have, unless a vector overflowed fp16 or was not finite.
  ES_DEVICE bool has_unit_scales(int slots) const {
    u32 differences = 0;
    for (int slot = lane_index(); slot < slots; slot += kWarp) {
      const Words2 scales = load<Words2>(stage() + scales_at(slot));
      differences |= (scales.at[0] ^ bits_of(1)) | (scales.at[1] ^ bits_of(1));
    }
    return !lanes_where(differences);
  }

  // ---- One KV block ---------------------------------------------------------------------------

  // Starts in the stage of its first keys, and ends in that of the next KV block's.
  template <bool kMasked>
  ES_DEVICE void attend_to(int kv_block, int next_kv_block, Softmax& softmax) {
    const int start = kv_block * kKvBlock, slices = a.partials.passes * kSlices;
    if (kMasked && has_queries) list_slots(start);
    Scores scores = {};
    ES_NO_UNROLL
    for (int first = 0; first < slices; first += kSlices) {
      ES_UNROLL
      for (int k = 0; k < kSlices; ++k) {
        if (first + k > 0) next_stage();
        const bool is_last = k + 1 == kSlices && first + kSlices == slices;
        fetch<kMasked>(kv_block, is_last, is_last ? pass * kSlices : first + k + 1);
        if (has_queries) add_scores<kMasked>(start, first + k, scores);
      }
    }

    float top[2] = {kNoScore, kNoScore}, total[2] = {};
    if (has_queries) compute_weights<kMasked>(start, scores, top, total);
    const Fold mix[2] = {{softmax.top[0], top[0]}, {softmax.top[1], top[1]}};
    ES_UNROLL
    for (int half = 0; half < 2; ++half)
      softmax.total[half] = mix[half](softmax.total[half], total[half]);
    Words4 weights[kFloats ? 2 * kSteps : kSteps];
    to_operands(scores, weights);

    ES_UNROLL
    for (int k = 0; k < kSlices; ++k) {
      next_stage();
      if (k + 1 < kSlices) {
        fetch<kMasked>(kv_block, true, pass * kSlices + k + 1);
      } else {
        fetch<true>(next_kv_block, false, 0);  // after the last KV block, this copies nothing
      }
      if (!has_queries) continue;
      Floats4 sums[kSliceTiles] = {};
      add_values<kMasked>(start, weights, sums);
      ES_UNROLL
      for (int i = 0; i < 4 * kSliceTiles; ++i) {
        float& sum = softmax.sums[k][i / 4].at[i % 4];
        sum = mix[i % 4 / 2](sum, sums[i / 4].at[i % 4]);
      }
    }
    next_stage();
  }

  // Or the compiler would compute every address before the loops, and run out of registers.
  ES_DEVICE static int fresh_lane() { return held_in_register(lane_index()); }

  // Calls visit(step, slots, lane, only) for each step that all of the warp's queries share, and
  // then for each row's own steps. only(operand) zeroes the queries that take no part.
  template <bool kMasked, class Visit>
  ES_DEVICE void for_each_step(int start, Visit visit) const {
    if constexpr (!kMasked) {
      const int lane = fresh_lane();
      ES_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        // Never taken. Without a branch, ptxas starts all loads at once, and spills.
        if (step > 0 && step % 2 == 0 && start + 16 * step >= end) break;
        visit(step, nullptr, lane, [](Words4 x) { return x; });
      }
    } else {
      const auto steps_to = [&](int position) { return (position - start + 16) >> 4; };
      const int first = first_own_row(), last = last_own_row();
      const int shared = placement.is_chain ? steps_to(placement.past + last_seen_by(last))
                                            : steps_to(placement.past - 15);
      const int own[2] = {row_of(query_of(0)), row_of(query_of(1))};
      ES_NO_UNROLL
      for (int row = first - 1; row < (placement.is_chain ? first : last + 1); ++row) {
        const bool is_shared = row < first;
        const int from = is_shared ? 0 : shared,
                  to = is_shared ? shared : steps_to(placement.position(row));
        const u8* const slots = slots_of(larger(row, first));
        const auto only = [&](Words4 x) {
          ES_UNROLL
          for (int r = 0; r < 4; ++r) x.at[r] = is_shared || own[r % 2] == row ? x.at[r] : 0;
          return x;
        };
        ES_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          if (step >= from && step < to) visit(step, slots, fresh_lane(), only);
        }
      }
    }
  }

  template <bool kMasked>
  ES_DEVICE void add_scores(int start, int slice, Scores& scores) const {
    Words4 q[4];
    ES_UNROLL
    for (int i = 0; i < 4; ++i) {
      q[i] =
          load<Words4>(a.queries.operand(head, tile, 4 * slice) + 16 * (kWarp * i + lane_index()));
    }
    for_each_step<kMasked>(start, [&](int step, const u8* slots, int lane, auto only) {
      ES_UNROLL
      for (int n = 2 * step; n < 2 * step + 2; ++n) {
        ES_UNROLL
        for (int i = 0; i < 4; i += 2) {
          const Words4 keys =
              load_matrices(vector_at<kMasked>(slots, 8 * n, lane & 7, 32 * i + (lane >> 3) * 16));
          multiply_add<kFloats>(scores[n], only(q[i]), keys.at[0], keys.at[1]);
          multiply_add<kFloats>(scores[n], only(q[i + 1]), keys.at[2], keys.at[3]);
        }
      }
    });
  }

  // Replaces each score by its weight times its value's scale.
  template <bool kMasked>
  ES_DEVICE void compute_weights(int start, Scores& scores, float (&top)[2],
                                 float (&total)[2]) const {
    const bool is_scaled = kMasked && !has_unit_scales(slots_from(start));
    ES_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = kMasked ? row_of(query_of(half)) : 0, own = (fresh_lane() & 3) * 2;
      const int last = kMasked ? placement.position(last_seen_by(row)) - start - own : kKvBlock;
      const int first = kMasked && kOptions ? a.sight.first_seen(placement, row) - start - own : 0;
      const auto is_seen = [&](int index) { return index >= first && index <= last; };
      // Calls visit(score, index) for the positions own + index of the KV block.
      const auto for_own_scores = [&](auto visit) {
        ES_UNROLL
        for (int i = 0; i < 4 * kSteps; ++i)
          visit(scores[i / 2].at[2 * half + i % 2], i / 2 * 8 + i % 2);
      };
      const auto apply_scales = [&](bool of_values) {
        for_own_scores([&](float& score, int index) {
          const u8* scales = stage() + scales_at(load<u8>(slots_of(row) + own + index));
          const float scale = load<float>(scales + 4 * of_values);
          score *= is_seen(index) ? scale : 1;
        });
      };
      if (is_scaled) apply_scales(false);
      float largest = minus_infinity();
      for_own_scores([&](float& score, int index) {
        if (!is_seen(index)) score = minus_infinity();
        largest = fmaxf(largest, score);
      });
      ES_UNROLL
      for (int step = 1; step < 4; step *= 2) {
        largest = fmaxf(largest, float_of(shuffle_xor(bits_of(largest), step)));
      }
      top[half] = fmaxf(largest * factors[half], kNoScore);
      for_own_scores([&](float& score, int) {
        score = fast_exp2(fmaf(score, factors[half], -top[half]));
        total[half] += score;
      });
      total[half] = warp_sum(total[half], 4);
      if (is_scaled) apply_scales(true);
    }
  }

  // A float operand's columns t and t + 4 are the positions 2t and 2t + 1.
  template <int kCount>
  ES_DEVICE static void to_operands(const Scores& scores, Words4 (&weights)[kCount]) {
    ES_UNROLL
    for (int i = 0; i < 4 * kCount; ++i) {
      const int r = i % 4;
      if constexpr (kFloats) {
        weights[i / 4].at[r] = bits_of(scores[i / 4].at[r % 2 * 2 + r / 2]);
      } else {
        const Floats4& x = scores[i / 2];
        weights[i / 4].at[r] = to_halves(x.at[r % 2 * 2], x.at[r % 2 * 2 + 1]);
      }
    }
  }

  template <bool kMasked, int kCount>
  ES_DEVICE void add_values(int start, const Words4 (&weights)[kCount],
                            Floats4 (&sums)[kSliceTiles]) const {
    for_each_step<kMasked>(start, [&](int step, const u8* slots, int lane, auto only) {
      if constexpr (kFloats) {
        ES_UNROLL
        for (int n = 2 * step; n < 2 * step + 2; ++n) {
          ES_UNROLL
          for (int j = 0; j < kSliceTiles; ++j) {
            const auto value = [&](int odd) {
              return load<u32>(
                  vector_at<kMasked>(slots, 8 * n, (lane & 3) * 2 + odd, 32 * j + (lane >> 2) * 4));
            };
            multiply_add<true>(sums[j], only(weights[n]), value(0), value(1));
          }
        }
      } else {
        ES_UNROLL
        for (int j = 0; j < kSliceTiles; j += 2) {
          const Words4 values = load_transposed(
              vector_at<kMasked>(slots, 16 * step, lane & 15, 16 * j + (lane >> 4) * 16));
          mma_fp16(sums[j], only(weights[step]), values.at[0], values.at[1]);
          mma_fp16(sums[j + 1], only(weights[step]), values.at[2], values.at[3]);
        }
      }
    });
  }

  // A block that has the whole context folds each segment into what it left before.
  ES_DEVICE void leave(Softmax& softmax, int part) const {
    const bool is_alone = grid_size().x == 1;
    ES_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int query = query_of(half), group = a.queries.group;
      if (query >= queries) continue;
      float* const own = a.partials.at(a.step, is_alone ? 0 : part, query / group,
                                       head * group + query % group, pass) +
                         lane_index() % 4 * 2;
      const auto for_own_sums = [&](auto visit) {
        ES_UNROLL
        for (int j = 0; j < kSlices * kSliceTiles; ++j) {
          visit(own + 8 * j, softmax.sums[j / kSliceTiles][j % kSliceTiles].at + 2 * half);
        }
      };
      float* const totals_at = own + a.partials.pass_dims;
      Floats2 totals = {{softmax.top[half], softmax.total[half]}};
      if (is_alone && part > 0) {
        totals = load<Floats2>(totals_at);
        const Fold mix(totals.at[0], softmax.top[half]);
        totals.at[1] = mix(totals.at[1], softmax.total[half]);
        for_own_sums([&](const float* at, float* sums) {
          const Floats2 earlier = load<Floats2>(at);
          sums[0] = mix(earlier.at[0], sums[0]);
          sums[1] = mix(earlier.at[1], sums[1]);
        });
      }
      store(totals_at, totals);
      for_own_sums([&](float* at, const float* sums) { store(at, Floats2{{sums[0], sums[1]}}); });
    }
  }

  const AttentionArguments& a;
  const Placement placement;
  int head, pass, tile, queries, first_row;
  int end;  // of the slots that the block's queries can see
  bool has_queries;
  int stage_bytes, stage_at = 0;
  float factors[2];
};

// Grid of both: (blocks that share the context, runs of 64 queries, KV heads x passes).
template <int kBits, int kSlices>
ES_KERNEL(kAttentionWarps* kWarp, 2)
void attend(const AttentionArguments a) {
  AttentionBlock<kBits, kSlices, false>(a).run();
}

template <int kBits, int kSlices>
ES_KERNEL(kAttentionWarps* kWarp, 2)
void attend_with_options(const AttentionArguments a) {
  AttentionBlock<kBits, kSlices, true>(a).run();
}

}  // namespace edgespec
