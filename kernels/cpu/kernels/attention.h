// Tree attention whose result does not depend on where a tree put a row's ancestors.
//
// A score is one lane's sum over the head's dimensions, so it is the same in any slot. Scores are
// then gathered into the order of positions, and all that follows runs in that order: the softmax
// of each split of 128 positions, the sum of values one position at a time, the fold of the splits.
#pragma once

#include "kv_cache.h"
#include "prefetch.h"

namespace edgespec {
namespace {

constexpr int kKvPrefetchDistance = 2048;

// sums[q] += factors[q][i] * matrix[i] for i in [begin, end), for `queries` <= Queries queries that
// share each load. Both products of attention have this form.
template <class T, int Queries = kTileQueries>
ES_INLINE void accumulate(int queries, const float* factors, int factor_stride, const T* matrix,
                          int begin, int end, Lanes* sums) {
  if constexpr (Queries > 1) {
    if (queries < Queries) {
      return accumulate<T, Queries - 1>(queries, factors, factor_stride, matrix, begin, end, sums);
    }
  }
  Lanes totals[Queries];
  ES_UNROLL for (int q = 0; q < Queries; ++q) totals[q] = sums[q];
  for (int i = begin; i < end; ++i) {
    prefetch<1>(matrix + i * kLanes, kKvPrefetchDistance);
    const Lanes row = load(matrix + i * kLanes);
    ES_UNROLL for (int q = 0; q < Queries; ++q) {
      totals[q] = fma(row, splat(factors[q * factor_stride + i]), totals[q]);
    }
  }
  ES_UNROLL for (int q = 0; q < Queries; ++q) sums[q] = totals[q];
}

// One split, for as many queries as fit in registers.
template <class T>
class SplitAttention {
 public:
  SplitAttention(const AttentionJob& job, QueryRange range, int split)
      : job_(job), range_(range), start_(split * kSplit), first_(job.cache, range.kv_head, start_) {
    for (int q = 0; q < range.count; ++q) {
      const RowPlace& place = job.places[(range.first + q) / job.group()];
      paths_[q] = place.path;
      lengths_[q] = larger(0, smaller(place.length - start_, kSplit));
      in_place_[q] = larger(0, smaller(place.in_place - start_, kSplit));
    }
  }

  void run(PartialAttention* partials) {
    int longest = 0, shared = kSplit;
    bool scattered = false;
    for (int q = 0; q < range_.count; ++q) {
      longest = larger(longest, in_place_[q]);
      shared = smaller(shared, in_place_[q]);
      scattered |= in_place_[q] < lengths_[q];
    }
    score(start_, start_ + longest, weights_[0], kSplit);
    if (scattered) gather_scattered_scores();
    for (int q = 0; q < range_.count; ++q) exponentiate(q, partials[q]);
    sum_values(shared, partials);
  }

 private:
  static constexpr float kMasked = -__builtin_inff();

  ES_INLINE int slot_of(int q, int index) const {
    return job_.past + paths_[q][start_ + index - job_.past];
  }

  // The scores of the slots [begin, end), in whole tiles.
  __attribute__((noinline)) void score(int begin, int end, float* scores, int stride) const {
    const int dim = job_.cache.head_dim;
    const float* queries = query_of(job_, range_.kv_head, range_.first);
    for (int slot = begin; slot < end; slot += kLanes, scores += kLanes) {
      const Slot<T> tile(job_.cache, range_.kv_head, slot);
      Lanes sums[kTileQueries];
      for (Lanes& sum : sums) sum = splat(0);
      accumulate<T>(range_.count, queries, dim, tile.key, 0, dim, sums);
      const Lanes scales = load(tile.key_scale);
      for (int q = 0; q < range_.count; ++q) store(scores + q * stride, sums[q] * scales);
    }
  }

  void gather_scattered_scores() {
    constexpr int kStride = ES_MAX_TREE_ROWS + kLanes;
    float scores[kTileQueries][kStride];
    const int begin = job_.past / kLanes * kLanes;
    const int last_row = (range_.first + range_.count - 1) / job_.group();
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

  // All queries go through the first `shared` positions together; each then continues alone.
  __attribute__((noinline)) void sum_values(int shared, PartialAttention* partials) const {
    for (int slice = 0; slice < job_.cache.padded_dim() / kLanes; ++slice) {
      const int offset = slice * first_.kSliceStride;
      Lanes sums[kTileQueries];
      for (Lanes& sum : sums) sum = splat(0);
      accumulate<T>(range_.count, weights_[0], kSplit, first_.value + offset, 0, shared, sums);
      for (int q = 0; q < range_.count; ++q) {
        accumulate<T, 1>(1, weights_[q], 0, first_.value + offset, shared, in_place_[q], sums + q);
        Lanes sum = sums[q];
        for (int i = in_place_[q]; i < lengths_[q]; ++i) {
          const T* value = scattered_values_[q][i - in_place_[q]];
          sum = fma(load(value + offset), splat(weights_[q][i]), sum);
        }
        store(partials[q].values + slice * kLanes, sum);
      }
    }
  }

  const AttentionJob& job_;
  const QueryRange range_;
  const int start_;
  const Slot<T> first_;
  int lengths_[kTileQueries], in_place_[kTileQueries];  // counted from start_
  const uint8_t* paths_[kTileQueries];
  const T* scattered_values_[kTileQueries][ES_MAX_TREE_ROWS];
  alignas(64) float weights_[kTileQueries][kSplit];
};

void attend_split(const AttentionJob& job, QueryRange range, int split,
                  PartialAttention* partials) {
  for (int done = 0; done < range.count; done += kTileQueries) {
    const QueryRange tile{range.kv_head, range.first + done,
                          smaller(kTileQueries, range.count - done)};
    if (job.cache.bits == 16) {
      SplitAttention<Half>(job, tile, split).run(partials + done);
    } else {
      SplitAttention<float>(job, tile, split).run(partials + done);
    }
  }
}

void merge_split(const AttentionJob& job, QueryRange range, int split,
                 const PartialAttention* partials, PartialAttention* totals) {
  for (int q = 0; q < range.count; ++q) {
    if (job.places[(range.first + q) / job.group()].length <= split * kSplit) continue;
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
      store_first(output + i, dim - i, load(totals[q].values + i) * inverse);
    }
  }
}

}  // namespace
}  // namespace edgespec
