// The KV cache of one layer.
//
// Per KV head it holds keys as [slice][slot], then values likewise, then a key's and a value's
// scale per slot. A slice is 128 bytes of a vector, or the 64 that are left. `dims` is head_dim
// padded with zeros to a multiple of 32. The numbers are always finite, because attention
// multiplies hidden ones by zero: a vector that is not is stored as zeros, with NaN for its scale.
#pragma once

#include "step.cuh"

namespace edgespec {

constexpr int kSliceBytes = 128;

// One slice of all slots.
struct Slice {
  ES_DEVICE u8* at(int slot) const { return data + u64(slot) * slot_bytes; }

  u8* data;
  int slot_bytes;
};

struct KvCache {
  u8* data;
  int kv_heads, capacity, dims, element_bytes;

  ES_DEVICE int row_bytes() const { return dims * element_bytes; }
  ES_DEVICE int slices() const { return divide_up(row_bytes(), kSliceBytes); }
  ES_DEVICE int slot_bytes() const { return 2 * row_bytes() + 8; }
  ES_DEVICE u8* of_head(int head) const { return data + u64(head) * capacity * slot_bytes(); }

  ES_DEVICE Slice slice(int head, bool of_values, int index) const {
    return {of_head(head) + u64(capacity) * (of_values * row_bytes() + index * kSliceBytes),
            smaller(row_bytes() - index * kSliceBytes, kSliceBytes)};
  }
  ES_DEVICE Slice scales(int head) const {
    return {of_head(head) + u64(capacity) * 2 * row_bytes(), 8};
  }
};

}  // namespace edgespec
