// The KV cache of one layer: writing a step's rows, keeping one path of a tree, copying slots out.
//
// Per KV head it holds keys as [slot][dims], then values as [dims / 16][slot][16], then a key's
// and a value's scale per slot. `dims` is head_dim padded with zeros to a multiple of 32. The
// numbers are always finite, because attention multiplies hidden values by zero: a vector that is
// not is stored as zeros, with NaN for its scale.
#pragma once

#include "step.cuh"

namespace edgespec {

constexpr int kSliceDims = 16;

struct KvCache {
  u8* data;
  int kv_heads, capacity, dims, element_bytes;

  ES_DEVICE int row_bytes() const { return dims * element_bytes; }
  ES_DEVICE u8* keys(int head) const { return data + u64(head) * capacity * (2 * row_bytes() + 8); }
  ES_DEVICE u8* values(int head, int slice) const {
    return keys(head) + u64(capacity) * (dims + slice * kSliceDims) * element_bytes;
  }
  ES_DEVICE float* scales(int head) const {
    return reinterpret_cast<float*>(keys(head) + u64(capacity) * 2 * row_bytes());
  }
};

// Rotated queries as [kv_head][row][member of its group], each followed by its scores' factor.
struct Queries {
  u8* data;
  int group;

  ES_DEVICE u8* at(const KvCache& cache, int most_rows, int kv_head, int query) const {
    return data + u64(kv_head * most_rows * group + query) * (cache.row_bytes() + 16);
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
  int head_dim;
  float epsilon, scale;
};

// A lane holds elements i and i + head_dim / 2, for i = lane, lane + 32, ...
struct HeadVector {
  static constexpr int kMostPairs = 4;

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
  ES_DEVICE void read_rotation(const float* frequencies, int position) {
    for_own_pairs([&](int k, int i) {
      const float angle = position * load<float>(frequencies + i);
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

  // Element d goes to d % 16 of slice d / 16. Returns the factor that restores the values.
  template <int kBits>
  ES_DEVICE float write(u8* to, u64 slice_stride, bool may_enlarge) {
    u32 magnitude = 0;
    for_own_pairs([&](int k, int) {
      magnitude = larger(magnitude, larger(magnitude_of(low[k]), magnitude_of(high[k])));
    });
    magnitude = warp_max(magnitude);
    const HalfScale power(magnitude, may_enlarge);
    const auto put = [&](int d, float x) {
      u8* element = to + d / kSliceDims * slice_stride + d % kSliceDims * (kBits / 8);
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
    if (lane_index() < (-2 * half & 31)) put(2 * half + lane_index(), 0);
    return !is_finite(magnitude) ? not_a_number() : kBits == 16 ? power.back() : 1;
  }

  int half;
  float low[kMostPairs] = {}, high[kMostPairs] = {};
};

// Optional Q/K norm, RoPE, and rounding. A warp takes one query, key or value.
// Grid: (runs of 4 vectors, rows).
template <int kBits>
ES_KERNEL(kWriteKvThreads, 1)
void write_kv(const WriteKvArguments a) {
  const KvCache& cache = a.cache;
  const Placement placement(a.step, cache.capacity);
  const int heads = cache.kv_heads * a.queries.group, vectors = heads + 2 * cache.kv_heads;
  const int row = block_index().y, index = block_index().x * kWriteKvThreads / kWarp + warp_index();
  if (row >= placement.rows || index >= vectors) return await_previous_kernel();

  const bool is_query = index < heads, is_value = index >= heads + cache.kv_heads;
  const float* norm = is_value ? nullptr : is_query ? a.query_norm : a.key_norm;
  HeadVector x{a.head_dim / 2}, gain{x.half}, rotation{x.half};
  if (norm) gain.read(norm);
  rotation.read_rotation(a.frequencies, placement.position(row));
  await_previous_kernel();
  x.read(a.input + (row * vectors + index) * a.head_dim);
  if (norm) x.normalise(gain, a.epsilon);
  if (!is_value) x.rotate(rotation);

  constexpr int kSliceBytes = kSliceDims * kBits / 8;
  const int head = (index - heads) % cache.kv_heads, slot = placement.past + row;
  u8* to;
  void* factor_at;
  if (is_query) {
    const int group = a.queries.group;
    to = a.queries.at(cache, a.step.most_rows, index / group, row * group + index % group);
    factor_at = to + cache.row_bytes();
  } else {
    to = is_value ? cache.values(head, 0) + slot * kSliceBytes
                  : cache.keys(head) + u64(slot) * cache.row_bytes();
    factor_at = cache.scales(head) + 2 * slot + is_value;
  }
  const float factor =
      x.write<kBits>(to, u64(is_value ? cache.capacity : 1) * kSliceBytes, is_query);
  if (lane_index() == 0) store(factor_at, is_query ? factor * (a.scale * kLog2E) : factor);
}

constexpr int kKeepThreads = 160;

struct KeepArguments {
  const Step* step;
  const KvCache* caches;
};

// Moves the rows of an accepted path to their positions. A thread moves its own 16 bytes of each,
// from the root down, and a row never lies before its position: so this is safe in place.
// Grid: (KV heads, layers).
ES_KERNEL(kKeepThreads, 1)
void keep_path(const KeepArguments a) {
  const int count = smaller(load<int>(&a.step->kept_count), kMaxTreeRows);
  if (count <= 0) return;
  const KvCache cache = load<KvCache>(a.caches + block_index().y);
  const int head = block_index().x, pieces = cache.row_bytes() / 16, piece = thread_index();
  if (head >= cache.kv_heads || piece > 2 * pieces) return;

  const int past = clamp(load<int>(&a.step->kept_past), 0, cache.capacity - kMaxTreeRows);
  const int slice_bytes = kSliceDims * cache.element_bytes, in_value = (piece - pieces) * 16;
  const bool is_key = piece < pieces;
  u8* const base = is_key ? cache.keys(head) + piece * 16
                          : cache.values(head, in_value / slice_bytes) + in_value % slice_bytes;
  const u64 stride = is_key ? cache.row_bytes() : slice_bytes;
  for (int depth = 0; depth < count; ++depth) {
    const int from = past + load<u8>(&a.step->kept[depth]) % kMaxTreeRows, to = past + depth;
    if (from == to) continue;
    if (piece == 2 * pieces) {
      store(cache.scales(head) + 2 * to, load<Floats2>(cache.scales(head) + 2 * from));
    } else {
      store(base + to * stride, load<Words4>(base + from * stride));
    }
  }
}

constexpr int kCopyThreads = 256;

struct CopySlotsArguments {
  const KvCache* caches;
  u8* packed;  // [layer][head], `head_bytes` each
  int head_bytes, first_slot, slots, restores;
};

// Gathers a run of slots into one piece of memory, or scatters it back. `slots` must be even.
// Grid: (KV heads, layers).
ES_KERNEL(kCopyThreads, 1)
void copy_slots(const CopySlotsArguments a) {
  const KvCache cache = load<KvCache>(a.caches + block_index().y);
  const int head = block_index().x;
  if (head >= cache.kv_heads) return;
  u8* packed = a.packed + u64(block_index().y * grid_size().x + head) * a.head_bytes;
  const auto copy = [&](u8* slot_0, int slot_bytes) {
    u8* const run = slot_0 + u64(a.first_slot) * slot_bytes;
    u8* const to = a.restores ? run : packed;
    const u8* const from = a.restores ? packed : run;
    for (int at = 16 * thread_index(); at < a.slots * slot_bytes; at += 16 * kCopyThreads) {
      store(to + at, load<Words4>(from + at));
    }
    packed += a.slots * slot_bytes;
  };
  copy(cache.keys(head), cache.row_bytes());
  for (int slice = 0; slice < cache.dims / kSliceDims; ++slice) {
    copy(cache.values(head, slice), kSliceDims * cache.element_bytes);
  }
  copy(reinterpret_cast<u8*>(cache.scales(head)), 8);
}

}  // namespace edgespec
