// Tree attention whose result does not depend on where a tree put a row's ancestors.
//
// A score is one lane's sum over the head's dimensions, so it is the same in any slot. Scores are
// then gathered into the order of positions, and all that follows runs in that order: the softmax
// of each KV block of 128 positions, the sum of values one position at a time, the fold of the KV
// blocks. Positions before a window weigh exactly 0, and a KV block that has no others is empty.
#pragma once

#include "kv_cache.h"
#include "prefetch.h"

namespace edgespec {
namespace {

// Runs of 16-lane rows, side by side: tiles of keys, or slices of values.
template <class T>
struct Columns {
  const T* first;
  int stride, count;
  size_t ahead;  // bytes to what will be read in their place next
};

// sums[q][c] += factors[q][i] * column c's row i, for i in [begin, end). Both products of attention
// have this form. Queries share each load, and few queries take several columns at once, since one
// chain of sums cannot keep the core or the bus busy.
template <class T, int Queries, int Width>
ES_INLINE void accumulate_tile(const float* factors, int factor_stride, const T* matrix,
                               const Columns<T>& columns, int begin, int end, float* sums,
                               int sum_stride) {
  Lanes totals[Queries][Width];
  ES_UNROLL for (int q = 0; q < Queries; ++q) {
    ES_UNROLL for (int c = 0; c < Width; ++c) {
      totals[q][c] = begin ? load(sums + q * sum_stride + c * kLanes) : splat(0);
    }
  }
  for (int i = begin; i < end; ++i) {
    Lanes rows[Width];
    ES_UNROLL for (int c = 0; c < Width; ++c) {
      const T* row = matrix + c * columns.stride + i * kLanes;
      prefetch<1>(row, columns.ahead);
      rows[c] = load(row);
    }
    ES_UNROLL for (int q = 0; q < Queries; ++q) {
      const Lanes factor = splat(factors[q * factor_stride + i]);
      ES_UNROLL for (int c = 0; c < Width; ++c) totals[q][c] = fma(rows[c], factor, totals[q][c]);
    }
  }
  ES_UNROLL for (int q = 0; q < Queries; ++q) {
    ES_UNROLL for (int c = 0; c < Width; ++c) {
      store(sums + q * sum_stride + c * kLanes, totals[q][c]);
    }
  }
}

// All columns, for `queries` <= Queries queries. The sums start from zero if `begin` is 0.
template <class T, int Queries = kTileQueries>
__attribute__((noinline)) void accumulate(int queries, const float* factors, int factor_stride,
                                          const Columns<T> columns, int begin, int end, float* sums,
                                          int sum_stride) {
  if constexpr (Queries > 1) {
    if (queries < Queries) {
      return accumulate<T, Queries - 1>(queries, factors, factor_stride, columns, begin, end, sums,
                                        sum_stride);
    }
  }
  constexpr int kWidth = 4 * Queries <= kTileSums ? 4 : 2 * Queries <= kTileSums ? 2 : 1;
  int c = 0;
  for (; kWidth > 1 && c + kWidth <= columns.count; c += kWidth) {
    accumulate_tile<T, Queries, kWidth>(factors, factor_stride, columns.first + c * columns.stride,
                                        columns, begin, end, sums + c * kLanes, sum_stride);
  }
  for (; c < columns.count; ++c) {
    accumulate_tile<T, Queries, 1>(factors, factor_stride, columns.first + c * columns.stride,
                                   columns, begin, end, sums + c * kLanes, sum_stride);
  }
}

// One KV block, for as many queries as fit in registers.
template <class T>
class KvBlockAttention {
 public:
  KvBlockAttention(const AttentionJob& job, QueryRange range, int kv_block)
      : job_(job),
        range_(range),
        start_(kv_block * kKvBlock),
        first_(job.cache, range.kv_head, start_) {
    for (int q = 0; q < range.count; ++q) {
      const int row = (range.first + q) / job.group();
      const RowPlace& place = job.seen(row);
      paths_[q] = place.path;
      firsts_[q] = job.first_seen(row) - start_;
      const int most = firsts_[q] < kKvBlock ? kKvBlock : 0;
      lengths_[q] = larger(0, smaller(place.length - start_, most));
      in_place_[q] = larger(0, smaller(place.in_place - start_, most));
    }
  }

  void run(PartialAttention* partials) {
    int longest = 0, shared = kKvBlock;
    bool scattered = false;
    for (int q = 0; q < range_.count; ++q) {
      longest = larger(longest, in_place_[q]);
      shared = smaller(shared, in_place_[q]);
      scattered |= in_place_[q] < lengths_[q];
    }
    score(start_, start_ + longest, weights_[0], kKvBlock);
    if (scattered) gather_scattered_scores();
    for (int q = 0; q < range_.count; ++q) exponentiate(q, partials[q]);
    sum_values(shared, partials);
  }

 private:
  static constexpr float kMasked = -__builtin_inff();

  ES_INLINE int slot_of(int q, int index) const {
    return job_.past + paths_[q][start_ + index - job_.past];
  }

  // The scores of the slots [begin, end), in whole tiles. Their values are fetched meanwhile.
  void score(int begin, int end, float* scores, int stride) const {
    const int dim = job_.cache.head_dim;
    const float* queries = query_of(job_, range_.kv_head, range_.first);
    while (begin < end) {
      const int tiles = count_of(smaller(end - begin, kKvBlock - begin % kKvBlock), kLanes);
      const Slot<T> first(job_.cache, range_.kv_head, begin);
      prefetch<2 * kKvBlock * sizeof(float)>(first.key_scale, 0);
      accumulate<T>(range_.count, queries, dim,
                    {first.key, dim * kLanes, tiles, job_.cache.key_bytes()}, 0, dim, scores,
                    stride);
      for (int i = 0; i < tiles * kLanes; i += kLanes, scores += kLanes, begin += kLanes) {
        const Lanes scales = load(first.key_scale + i);
        for (int q = 0; q < range_.count; ++q) {
          store(scores + q * stride, load(scores + q * stride) * scales);
        }
      }
    }
  }

  void gather_scattered_scores() {
    constexpr int kStride = ES_MAX_TREE_ROWS + kLanes;
    float scores[kTileQueries][kStride];
    const int begin = job_.past / kLanes * kLanes;
    const int last_row = job_.first_row + (range_.first + range_.count - 1) / job_.group();
    score(begin, job_.past + last_row + 1, scores[0], kStride);
    for (int q = 0; q < range_.count; ++q) {
      for (int i = in_place_[q]; i < lengths_[q]; ++i) {
        weights_[q][i] = scores[q][slot_of(q, i) - begin];
      }
    }
  }

  // Turns scores into the factors of the stored values.
  void exponentiate(int q, PartialAttention& partial) {
    float* weights = weights_[q];
    const int padded = round_up(lengths_[q], kLanes);
    for (int i = lengths_[q]; i < padded; ++i) weights[i] = kMasked;
    for (int i = smaller(firsts_[q], lengths_[q]); i > 0; --i) weights[i - 1] = kMasked;
    Lanes highest = splat(kMasked), sum = splat(0);
    for (int i = 0; i < padded; i += kLanes) highest = max(highest, load(weights + i));
    partial.max = max_of(highest);
    const Lanes top = splat(partial.max);
    for (int i = 0; i < padded; i += kLanes) {
      const Lanes weight = exp(load(weights + i) - top);
      sum = sum + weight;
      store(weights + i, weight);
    }
    partial.sum = sum_of(sum);
    int i = 0;
    for (; i + kLanes <= in_place_[q]; i += kLanes) {
      store(weights + i, load(weights + i) * load(first_.value_scale + i));
    }
    for (; i < in_place_[q]; ++i) weights[i] *= first_.value_scale[i];
    for (; i < lengths_[q]; ++i) {
      const Slot<T> slot(job_.cache, range_.kv_head, slot_of(q, i));
      weights[i] *= *slot.value_scale;
      scattered_values_[q][i - in_place_[q]] = slot.value;
    }
  }

  // From this KV block's values to the keys that this thread will probably read next: those of the
  // next KV block or, after the last, the next head's first.
  ES_INLINE size_t bytes_to_next_keys() const {
    const KvCache& cache = job_.cache;
    if (start_ + kKvBlock < job_.past + job_.first_row + job_.rows)
      return cache.kv_block_stride - cache.key_bytes();
    return cache.head_bytes() - cache.key_bytes() - start_ / kKvBlock * cache.kv_block_stride;
  }

  // All queries go through the first `shared` positions together; each then continues alone. The
  // next keys are fetched meanwhile.
  void sum_values(int shared, PartialAttention* partials) const {
    const KvCache& cache = job_.cache;
    const Columns<T> slices{first_.value, first_.kSliceStride, cache.padded_dim() / kLanes,
                            bytes_to_next_keys()};
    accumulate<T>(range_.count, weights_[0], kKvBlock, slices, 0, shared, partials[0].values,
                  sizeof(PartialAttention) / sizeof(float));
    for (int q = 0; q < range_.count; ++q) {
      float* sums = partials[q].values;
      if (shared < in_place_[q]) {
        accumulate<T, 1>(1, weights_[q], 0, slices, shared, in_place_[q], sums, 0);
      }
      for (int i = in_place_[q]; i < lengths_[q]; ++i) {
        const T* value = scattered_values_[q][i - in_place_[q]];
        const Lanes weight = splat(weights_[q][i]);
        for (int d = 0; d < cache.head_dim; d += kLanes, value += first_.kSliceStride) {
          store(sums + d, fma(load(value), weight, load(sums + d)));
        }
      }
    }
  }

  const AttentionJob& job_;
  const QueryRange range_;
  const int start_;
  const Slot<T> first_;
  int firsts_[kTileQueries], lengths_[kTileQueries],
      in_place_[kTileQueries];  // counted from start_
  const uint8_t* paths_[kTileQueries];
  const T* scattered_values_[kTileQueries][ES_MAX_TREE_ROWS];
  alignas(64) float weights_[kTileQueries][kKvBlock];
};

void attend_kv_block(const AttentionJob& job, QueryRange range, int kv_block,
                     PartialAttention* partials) {
  for (int done = 0; done < range.count; done += kTileQueries) {
    const QueryRange tile{range.kv_head, range.first + done,
                          smaller(kTileQueries, range.count - done)};
    if (job.cache.bits == 16) {
      KvBlockAttention<Half>(job, tile, kv_block).run(partials + done);
    } else {
      KvBlockAttention<float>(job, tile, kv_block).run(partials + done);
    }
  }
}

void merge_kv_block(const AttentionJob& job, QueryRange range, int kv_block,
                    const PartialAttention* partials, PartialAttention* totals) {
  for (int q = 0; q < range.count; ++q) {
    const int row = (range.first + q) / job.group(), start = kv_block * kKvBlock;
    if (job.seen(row).length <= start || job.first_seen(row) >= start + kKvBlock) continue;
    const PartialAttention& partial = partials[q];
    PartialAttention& total = totals[q];
    // One of the two factors is exp(0).
    const bool rises = partial.max > total.max;
    const float fade = exp(splat(-__builtin_fabsf(partial.max - total.max))).part[0][0];
    const float old_factor = rises ? fade : 1, new_factor = rises ? 1 : fade;
    if (rises) total.max = partial.max;
    total.sum = total.sum * old_factor + partial.sum * new_factor;
    for (int i = 0; i < job.cache.head_dim; i += kLanes) {
      store(total.values + i, fma(load(total.values + i), splat(old_factor),
                                  load(partial.values + i) * splat(new_factor)));
    }
  }
}

void finish_attention(const AttentionJob& job, QueryRange range, const PartialAttention* totals) {
  const int dim = job.cache.head_dim, group = job.group();
  for (int q = 0; q < range.count; ++q) {
    const size_t row = (range.first + q) / group;
    const int head = range.kv_head * group + (range.first + q) % group;
    float* output = job.output + row * job.output_stride + head * dim;
    const Lanes inverse = splat(1 / totals[q].sum);
    for (int i = 0; i < dim; i += kLanes) {
      Lanes y = load(totals[q].values + i) * inverse;
      if (job.gates) {
        y = gated(y, load_first(job.gates + row * job.input_stride + head * dim + i, dim - i));
      }
      store_first(output + i, dim - i, y);
    }
  }
}

}  // namespace
}  // namespace edgespec
