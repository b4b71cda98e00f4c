// Optional norms, RoPE and rounding: a step's keys and values into the cache, and its queries into
// operands.
#pragma once

#include "kv_cache.cuh"

namespace edgespec {

constexpr int kTileQueries = 16;

// A KV head's queries are numbered [row][member of its group]. They lie as A operands,
// [KV head][tile][32 bytes of the vector][lane], padded with zeros to whole slices.
struct Queries {
  u8* data;
  float* factors;  // a power of two for each one's scores
  int group, tiles, slices;

  ES_DEVICE u8* operand(int head, int tile, int index) const {
    return data + (u64(head * tiles + tile) * 4 * slices + index) * 16 * kWarp;
  }

  ES_DEVICE u8* at(int head, int query, int byte) const {
    const int lane = query % 8 * 4 + byte % 16 / 4,
              r = query % kTileQueries / 8 + byte % 32 / 16 * 2;
    return operand(head, query / kTileQueries, byte / 32) + 16 * lane + 4 * r + byte % 4;
  }

  ES_DEVICE float* factor_at(int head, int query) const {
    return factors + head * tiles * kTileQueries + query;
  }
};

constexpr int kWriteKvThreads = 128;

struct WriteKvArguments {
  StepView step;
  KvCache cache;
  Queries queries;
  const float* input;
  const float* frequencies;
  const float* query_norm;
  const float* key_norm;
  const float* shifts;  // of each row's position, by frequency; or null
  int head_dim, input_width;
  int vectors;  // of a row: its queries, and unless the cache is another layer's, the rest
  int has_value_norm, is_past_only;
  float epsilon, scale;
};

// A lane holds elements i and i + head_dim / 2, for i = lane, lane + 32, ...
template <int kMostPairs>
struct HeadVector {
  template <class Visit>
  ES_DEVICE void for_own_pairs(Visit visit) {
    ES_UNROLL
    for (int k = 0; k < kMostPairs; ++k) {
      const int i = k * kWarp + lane_index();
      if (i < half) visit(k, i);
    }
  }

  ES_DEVICE void read(const float* from) {
    for_own_pairs([&](int k, int i) {
      low[k] = load<float>(from + i);
      high[k] = load<float>(from + half + i);
    });
  }

  ES_DEVICE void fill(float x) {
    for_own_pairs([&](int k, int) { low[k] = high[k] = x; });
  }

  ES_DEVICE void normalise(const HeadVector& gain, float epsilon) {
    float squares = 0;
    for_own_pairs(
        [&](int k, int) { squares = fmaf(high[k], high[k], fmaf(low[k], low[k], squares)); });
    const float inverse =
        fast_inverse_root(fmaf(warp_sum(squares), fast_inverse(2 * half), epsilon));
    for_own_pairs([&](int k, int) {
      low[k] = low[k] * inverse * gain.low[k];
      high[k] = high[k] * inverse * gain.high[k];
    });
  }

  // Cosines in `low` and sines in `high`.
  ES_DEVICE void read_rotation(const float* frequencies, int position, const float* shifts) {
    for_own_pairs([&](int k, int i) {
      const float angle =
          (position + (shifts ? load<float>(shifts + i) : 0)) * load<float>(frequencies + i);
      // 2 pi in two parts, so that the remainder is good after any number of turns.
      const float turns = rintf(angle * 0.159154943f);
      const float rest = fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, angle));
      low[k] = fast_cos(rest);
      high[k] = fast_sin(rest);
    });
  }

  ES_DEVICE void rotate(const HeadVector& by) {
    for_own_pairs([&](int k, int) {
      const float x = low[k], y = high[k];
      low[k] = x * by.low[k] - y * by.high[k];
      high[k] = y * by.low[k] + x * by.high[k];
    });
  }

  ES_DEVICE void scale_by(float factor) {
    for_own_pairs([&](int k, int) { low[k] *= factor, high[k] *= factor; });
  }

  // Pads the vector to `bytes`. Returns the factor that restores the values.
  template <int kBits, class Place>
  ES_DEVICE float write(Place place_of_byte, int bytes, bool may_enlarge) {
    u32 magnitude = 0;
    for_own_pairs([&](int k, int) {
      magnitude = larger(magnitude, larger(magnitude_of(low[k]), magnitude_of(high[k])));
    });
    magnitude = warp_max(magnitude);
    const HalfScale power(magnitude, may_enlarge);
    const auto put = [&](int d, float x) {
      u8* element = place_of_byte(d * (kBits / 8));
      if (!is_finite(magnitude)) x = 0;
      if constexpr (kBits == 16) {
        store(element, u16(to_halves(x * power.to_half(), 0)));
      } else {
        store(element, x);
      }
    };
    for_own_pairs([&](int k, int i) {
      put(i, low[k]);
      put(half + i, high[k]);
    });
    for (int d = 2 * half + lane_index(); d < bytes / (kBits / 8); d += kWarp) put(d, 0);
    return !is_finite(magnitude) ? not_a_number() : kBits == 16 ? power.back() : 1;
  }

  int half;
  float low[kMostPairs] = {}, high[kMostPairs] = {};
};

// A warp takes one query, key or value. Grid: (runs of 4 vectors, rows).
template <int kBits, int kMostDims>
ES_KERNEL(kWriteKvThreads, 1)
void write_kv(const WriteKvArguments a) {
  const KvCache& cache = a.cache;
  const Placement placement(a.step, cache.capacity);
  const int heads = cache.kv_heads * a.queries.group;
  const int row = block_index().y, index = block_index().x * kWriteKvThreads / kWarp + warp_index();
  if (row >= placement.rows || index >= a.vectors) return await_previous_kernel();

  const bool is_query = index < heads, is_value = index >= heads + cache.kv_heads;
  const float* norm = is_value ? nullptr : is_query ? a.query_norm : a.key_norm;
  HeadVector<kMostDims / 2 / kWarp> x{a.head_dim / 2}, gain{x.half}, rotation{x.half};
  norm ? gain.read(norm) : gain.fill(1);
  const int position = a.is_past_only ? placement.past : placement.position(row);
  if (!a.shifts) rotation.read_rotation(a.frequencies, position, nullptr);
  await_previous_kernel();
  // An earlier kernel of the step writes them.
  if (a.shifts) rotation.read_rotation(a.frequencies, position, a.shifts + row * x.half);
  x.read(a.input + row * a.input_width + index * a.head_dim);
  if (norm || (is_value && a.has_value_norm)) x.normalise(gain, a.epsilon);
  if (!is_value) x.rotate(rotation);

  if (is_query) {
    const int head = index / a.queries.group,
              query = row * a.queries.group + index % a.queries.group;
    const auto place = [&](int byte) { return a.queries.at(head, query, byte); };
    x.scale_by(a.scale * kLog2E);
    const float factor = x.template write<kBits>(place, a.queries.slices * kSliceBytes, true);
    if (lane_index() == 0) store(a.queries.factor_at(head, query), factor);
  } else {
    const int head = (index - heads) % cache.kv_heads, slot = placement.past + row;
    const auto place = [&](int byte) {
      return cache.slice(head, is_value, byte / kSliceBytes).at(slot) + byte % kSliceBytes;
    };
    const float factor = x.template write<kBits>(place, cache.row_bytes(), false);
    if (lane_index() == 0) store(cache.scales(head).at(slot) + 4 * is_value, factor);
  }
}

}  // namespace edgespec
