// Keeping one path of a tree in the KV cache, and copying slots out and back.
#pragma once

#include "kv_cache.cuh"

namespace edgespec {

constexpr int kKeepThreads = 160;

struct KeepArguments {
  const Step* step;
  const KvCache* caches;
};

// Moves the rows of an accepted path to their positions. A thread moves its own 16 bytes of each,
// from the root down, and a row never lies before its position: so this is safe in place.
// Grid: (KV heads, layers, runs of pieces).
ES_KERNEL(kKeepThreads, 1)
void keep_path(const KeepArguments a) {
  const int count = smaller(load<int>(&a.step->kept_count), kMaxTreeRows);
  if (count <= 0) return;
  const KvCache cache = load<KvCache>(a.caches + block_index().y);
  const int head = block_index().x, pieces = cache.row_bytes() / 16;
  const int piece = block_index().z * kKeepThreads + thread_index();
  if (head >= cache.kv_heads || piece > 2 * pieces) return;

  const int past = clamp(load<int>(&a.step->kept_past), 0, cache.capacity - kMaxTreeRows);
  const int byte = piece % pieces * 16, at = byte % kSliceBytes;
  const Slice own = cache.slice(head, piece >= pieces, byte / kSliceBytes),
              scales = cache.scales(head);
  for (int depth = 0; depth < count; ++depth) {
    const int from = past + load<u8>(&a.step->kept[depth]) % kMaxTreeRows, to = past + depth;
    if (from == to) continue;
    if (piece == 2 * pieces) {
      store(scales.at(to), load<Floats2>(scales.at(from)));
    } else {
      store(own.at(to) + at, load<Words4>(own.at(from) + at));
    }
  }
}

constexpr int kCopyThreads = 256;

struct CopySlotsArguments {
  const KvCache* caches;
  u8* packed;  // [layer][head], with no gaps
  int first_slot, slots, restores;
};

// Gathers a run of slots into one piece of memory, or scatters it back. `slots` must be even.
// Grid: (KV heads, layers).
ES_KERNEL(kCopyThreads, 1)
void copy_slots(const CopySlotsArguments a) {
  const KvCache cache = load<KvCache>(a.caches + block_index().y);
  const int head = block_index().x;
  if (head >= cache.kv_heads) return;
  u8* packed = a.packed + head * a.slots * cache.slot_bytes();
  for (int layer = 0; layer < block_index().y; ++layer) {
    const KvCache earlier = load<KvCache>(a.caches + layer);
    packed += earlier.kv_heads * a.slots * earlier.slot_bytes();
  }
  const auto copy = [&](Slice slice) {
    u8* const to = a.restores ? slice.at(a.first_slot) : packed;
    const u8* const from = a.restores ? packed : slice.at(a.first_slot);
    for (int at = 16 * thread_index(); at < a.slots * slice.slot_bytes; at += 16 * kCopyThreads) {
      store(to + at, load<Words4>(from + at));
    }
    packed += a.slots * slice.slot_bytes;
  };
  for (int index = 0; index < 2 * cache.slices(); ++index)
    copy(cache.slice(head, index % 2, index / 2));
  copy(cache.scales(head));
}

}  // namespace edgespec
