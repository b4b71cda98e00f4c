// Writing and moving keys and values. kernel_table.h has the layout.
#pragma once

#include "../simd/lanes.h"

namespace edgespec {
namespace {

// The addresses of one slot of one head. T is Half or float.
template <class T>
struct Slot {
  static constexpr int kSliceStride = kKvBlock * kLanes;

  ES_INLINE Slot(const KvCache& cache, int head, int slot) {
    uint8_t* kv_block =
        cache.data + slot / kKvBlock * cache.kv_block_stride + head * cache.head_bytes();
    const int index = slot % kKvBlock, lane = index % kLanes;
    key = reinterpret_cast<T*>(kv_block) + (index - lane) * cache.head_dim + lane;
    value = reinterpret_cast<T*>(kv_block + cache.key_bytes()) + index * kLanes;
    key_scale =
        reinterpret_cast<float*>(kv_block + cache.key_bytes() + cache.value_bytes()) + index;
    value_scale = key_scale + kKvBlock;
  }

  T* key;    // element d is at d * kLanes
  T* value;  // elements 16 s ... 16 s + 15 are at s * kSliceStride
  float *key_scale, *value_scale;
};

// Rounds a row to the cache's type, and returns the power of two that it was divided by: 1 unless
// it would overflow fp16.
template <class T>
ES_INLINE float round_for_cache(const float* row, int count, T* rounded, int slice_stride) {
  Lanes magnitudes = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    magnitudes = max(magnitudes, abs(load_first(row + i, count - i)));
  }
  const int exponent =
      static_cast<int>(__builtin_bit_cast(uint32_t, max_of(magnitudes)) >> 23 & 255) - 127;
  const float scale = __builtin_bit_cast(float, (larger(exponent - 14, 0) + 127) << 23);
  for (int i = 0; i < count; i += kLanes, rounded += slice_stride) {
    store(rounded, load_first(row + i, count - i) * splat(1 / scale));
  }
  return scale;
}

// Optional RMSNorm, then RoPE on the pairs (i, i + head_dim / 2), then a factor.
ES_INLINE void rotate(const AttentionJob& job, int row, const float* x, const float* norm,
                      float factor, float* rotated) {
  const int half = job.cache.head_dim / 2;
  const float* rotation = job.rotations + row * job.cache.head_dim;
  const Lanes inverse = splat(norm ? inverse_rms(x, job.cache.head_dim, job.epsilon) : 1);
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    Lanes a = load_first(x + i, count), b = load_first(x + half + i, count);
    if (norm) {
      a = a * inverse * load_first(norm + i, count);
      b = b * inverse * load_first(norm + half + i, count);
    }
    const Lanes cos = load_first(rotation + i, count), sin = load_first(rotation + half + i, count);
    store_first(rotated + i, count, (a * cos - b * sin) * splat(factor));
    store_first(rotated + half + i, count, (b * cos + a * sin) * splat(factor));
  }
}

ES_INLINE float* query_of(const AttentionJob& job, int kv_head, int query) {
  const size_t index = static_cast<size_t>(kv_head) * job.rows * job.group() + query;
  return job.queries + index * job.cache.head_dim;
}

template <class T>
void write_kv_as(const AttentionJob& job, int kv_head, int row) {
  const int dim = job.cache.head_dim, group = job.group();
  const float* input = job.input + static_cast<size_t>(row) * job.input_stride;
  for (int member = 0; member < group; ++member) {
    rotate(job, row, input + (kv_head * group + member) * dim, job.query_norm, job.scale,
           query_of(job, kv_head, row * group + member));
  }
  if (!job.writes_cache) return;
  const Slot<T> slot(job.cache, kv_head, job.past + row);
  float key[kMaxHeadDim];
  T rounded_key[kMaxHeadDim];
  rotate(job, row, input + (job.heads + kv_head) * dim, job.key_norm, 1, key);
  *slot.key_scale = round_for_cache(key, dim, rounded_key, kLanes);
  for (int d = 0; d < dim; ++d) slot.key[d * kLanes] = rounded_key[d];
  const float* value = input + (job.heads + job.cache.heads + kv_head) * dim;
  float normalised[kMaxHeadDim];
  if (job.value_norm) {
    const float inverse = inverse_rms(value, dim, job.epsilon);
    for (int d = 0; d < dim; ++d) normalised[d] = value[d] * inverse;
    value = normalised;
  }
  *slot.value_scale = round_for_cache(value, dim, slot.value, slot.kSliceStride);
}

template <class T>
void move_kv_as(const KvCache& cache, int kv_head, int from_slot, int to_slot) {
  const Slot<T> from(cache, kv_head, from_slot), to(cache, kv_head, to_slot);
  for (int d = 0; d < cache.head_dim; ++d) to.key[d * kLanes] = from.key[d * kLanes];
  for (int slice = 0; slice < cache.padded_dim() / kLanes; ++slice) {
    const int offset = slice * from.kSliceStride;
    __builtin_memcpy(to.value + offset, from.value + offset, kLanes * sizeof(T));
  }
  *to.key_scale = *from.key_scale;
  *to.value_scale = *from.value_scale;
}

void write_kv(const AttentionJob& job, int kv_head, int row) {
  (job.cache.bits == 16 ? write_kv_as<Half> : write_kv_as<float>)(job, kv_head, row);
}

void move_kv(const KvCache& cache, int kv_head, int from_slot, int to_slot) {
  (cache.bits == 16 ? move_kv_as<Half> : move_kv_as<float>)(cache, kv_head, from_slot, to_slot);
}

}  // namespace
}  // namespace edgespec
