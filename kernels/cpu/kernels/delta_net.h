// Gated DeltaNet, a token at a time. The chunked form would round by chunk.
//
// A row needs only two products with its parent's state S:
//   delta = beta (v - alpha S'k),   output = alpha S'q + (k . q) delta
// So a leaf's own state is never made, and another row's is made by the pass of its first child.
// A lane is a column of S, and each sum runs down the rows in order, on every instruction set.
#pragma once

#include "../simd/lanes.h"
#include "prefetch.h"

namespace edgespec {
namespace {

// Runs of 16 columns that a pass takes at once, so that it has eight registers of sums.
constexpr int kStateTiles = 4 / kParts;
static_assert(sizeof DeltaScratch::slots[0] >= sizeof(float) * kStateTiles * kLanes * kMaxStateDim);

ES_INLINE DeltaUpdate* record_of(const DeltaJob& job, int row, int head) {
  return reinterpret_cast<DeltaUpdate*>(job.records + row * job.record_stride) + head;
}

// Some columns of one head's state, on their way through a step.
template <int Tiles>
class StateColumns {
 public:
  StateColumns(const DeltaJob& job, int head, int column, DeltaScratch& scratch)
      : job_(job),
        head_(head),
        column_(column),
        offset_((size_t(head) * job.value_dim + column) * job.key_dim),
        scratch_(scratch) {}

  void run() const {
    const DeltaUpdate* last_kept = nullptr;
    for (int depth = 0; depth < job_.kept_count; ++depth) {
      if (last_kept) pass<true, false>(0, 0, last_kept, 0);
      last_kept = record_of(job_, job_.kept[depth], head_);
    }
    if (last_kept && !job_.rows) pass<true, false>(0, 0, last_kept, 0);
    for (int i = 0; i < job_.rows; ++i) {
      const Visit& visit = job_.visits[i];
      const DeltaUpdate* update = i == 0                ? last_kept
                                  : visit.advancing < 0 ? nullptr
                                                        : &scratch_.rows[visit.advancing].update;
      if (update) {
        pass<true, true>(visit.from, visit.to, update, visit.row);
      } else {
        pass<false, true>(visit.from, visit.to, update, visit.row);
      }
    }
    if (job_.is_chain) pass<true, false>(job_.rows > 1, 1, &scratch_.rows[job_.rows - 1].update, 0);
  }

 private:
  ES_INLINE float* slot(int index) const {
    if (index == 0) return job_.state + offset_;
    return job_.is_chain ? job_.next + offset_ : scratch_.slots[index - 1];
  }

  template <bool Advances, bool Computes>
  __attribute__((noinline)) void pass(int from_slot, int to_slot, const DeltaUpdate* update,
                                      int row) const {
    const float* from = slot(from_slot);
    float* to = slot(to_slot);
    DeltaScratch::Row& own = scratch_.rows[row];
    const int dim = job_.key_dim, tile = dim * kLanes;
    // The kept state comes from main memory, and these columns' successors are next.
    const size_t ahead = from_slot ? 0 : sizeof(float) * Tiles * tile;
    const Lanes alpha = splat(Advances ? update->alpha : 0);
    Lanes delta[Tiles], by_key[Tiles], by_query[Tiles];
    ES_UNROLL for (int t = 0; t < Tiles; ++t) {
      by_key[t] = by_query[t] = splat(0);
      delta[t] = Advances ? load(update->delta + column_ + t * kLanes) : splat(0);
    }
    for (int i = 0; i < dim; ++i, from += kLanes, to += kLanes) {
      const Lanes old_key = splat(Advances ? update->key[i] : 0);
      const Lanes key = splat(Computes ? own.update.key[i] : 0),
                  query = splat(Computes ? own.query[i] : 0);
      ES_UNROLL for (int t = 0; t < Tiles; ++t) {
        if (ahead) prefetch<1>(from + t * tile, ahead);
        Lanes state = load(from + t * tile);
        if constexpr (Advances) {
          state = fma(old_key, delta[t], alpha * state);
          store(to + t * tile, state);
        }
        if constexpr (Computes) {
          by_key[t] = fma(state, key, by_key[t]);
          by_query[t] = fma(state, query, by_query[t]);
        }
      }
    }
    if constexpr (Computes) {
      const size_t place = row * job_.stride + head_ * job_.value_dim + column_;
      const float* values = job_.input + place + 2 * job_.key_heads * dim;
      ES_UNROLL for (int t = 0; t < Tiles; ++t) {
        const Lanes missing = fma(by_key[t], splat(-own.update.alpha), load(values + t * kLanes));
        const Lanes new_delta = missing * splat(own.beta);
        store(own.update.delta + column_ + t * kLanes, new_delta);
        store(job_.output + place + t * kLanes,
              fma(new_delta, splat(own.key_times_query), by_query[t] * splat(own.update.alpha)));
      }
    }
  }

  const DeltaJob& job_;
  const int head_, column_;
  const size_t offset_;
  DeltaScratch& scratch_;
};

ES_INLINE void store_with_length(const float* x, int dim, float length, float* scaled) {
  const float factor = inverse_rms(x, dim, 1e-6f / dim) * length / __builtin_sqrtf(dim);
  for (int i = 0; i < dim; i += kLanes) store(scaled + i, load(x + i) * splat(factor));
}

ES_INLINE float exp_of(float x) { return exp(splat(x)).part[0][0]; }

ES_INLINE void prepare_delta_row(const DeltaJob& job, int head, int row, DeltaScratch::Row& own) {
  const int dim = job.key_dim, key_head = head / (job.value_heads / job.key_heads);
  const float* query = job.input + row * job.stride + key_head * dim;
  store_with_length(query, dim, 1 / __builtin_sqrtf(dim), own.query);
  store_with_length(query + job.key_heads * dim, dim, 1, own.update.key);
  Lanes products = splat(0);
  for (int i = 0; i < dim; i += kLanes) {
    products = fma(load(own.update.key + i), load(own.query + i), products);
  }
  own.key_times_query = sum_of(products);
  const float* rates = job.rates + row * job.stride + head;
  const float a = rates[job.value_heads] + job.rate_bias[head];
  const float softplus = a > 20 ? a : static_cast<float>(__builtin_log1p(exp_of(a)));
  own.update.alpha = exp_of(job.decay[head] * softplus);
  own.beta = 1 / (1 + exp_of(-rates[0]));
}

// One value head, for every row.
void delta_net(const DeltaJob& job, int head, DeltaScratch& scratch) {
  for (int row = 0; row < job.rows; ++row) prepare_delta_row(job, head, row, scratch.rows[row]);
  const int dim = job.value_dim;
  int column = 0;
  for (; column + kStateTiles * kLanes <= dim; column += kStateTiles * kLanes) {
    StateColumns<kStateTiles>(job, head, column, scratch).run();
  }
  for (; column < dim; column += kLanes) StateColumns<1>(job, head, column, scratch).run();

  for (int row = 0; row < job.rows; ++row) {
    if (!job.is_chain) {
      __builtin_memcpy(record_of(job, row, head), &scratch.rows[row].update, sizeof(DeltaUpdate));
    }
    const size_t place = row * job.stride + head * dim;
    float* y = job.output + place;
    const Lanes inverse = splat(inverse_rms(y, dim, job.epsilon));
    for (int i = 0; i < dim; i += kLanes) {
      store(y + i, load(y + i) * inverse * load(job.norm + i) * silu(load(job.gate + place + i)));
    }
  }
}

}  // namespace
}  // namespace edgespec
