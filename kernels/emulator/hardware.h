// kernels/cuda/hardware.cuh, on a CPU. That file says what each function means.
#pragma once

#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "memory.h"
#include "warp_instructions.h"

#define ES_DEVICE inline
#define ES_KERNEL(threads, blocks_per_sm) inline
#define ES_UNROLL
#define ES_NO_UNROLL

namespace edgespec {

using emulator::Site;

inline int thread_index() { return emulator::position.thread; }
inline Index3 block_index() { return emulator::position.block; }
inline Index3 grid_size() { return emulator::position.grid; }

inline void sync_block(Site site = {}) { emulator::block_barrier(site); }
inline void sync_warp(Site site = {}) { emulator::warp_barrier(site); }
inline void await_previous_kernel(Site site = {}) { emulator::await_previous(site); }

inline u32 exchange_word(emulator::WarpInstruction instruction, u32 x, u32 option) {
  emulator::Operands& own = emulator::own_operands();
  own.a.at[0] = x;
  own.b[0] = option;
  emulator::join_warp(instruction);
  return own.b[1];
}

inline u32 shuffle_xor(u32 x, int lanes) {
  return exchange_word(emulator::shuffle_xor_lanes, x, lanes);
}
inline u32 warp_max(u32 x) { return exchange_word(emulator::max_over_lanes, x, 0); }
inline u32 warp_sum(u32 x) { return exchange_word(emulator::sum_over_lanes, x, 0); }
inline u32 lanes_where(bool holds) { return warp_sum(u32(holds) << thread_index() % kWarp); }

inline u8* shared_memory() { return reinterpret_cast<u8*>(emulator::kSharedBase); }

template <class T>
T load(const void* from) {
  T value;
  memcpy(&value, emulator::readable(from, sizeof(T), alignof(T)), sizeof(T));
  return value;
}

template <class T>
void store(void* to, T value) {
  memcpy(emulator::writable(to, sizeof(T), alignof(T)), &value, sizeof(T));
}

inline void prefetch_to_l2(const void* from) { emulator::check_prefetch(from); }

inline u32 atomic_add(u32* counter, u32 amount) {
  u32& word = *static_cast<u32*>(emulator::atomic_word(counter));
  return (word += amount) - amount;
}

inline u32 count_arrival(u32* counter, u32 last) {
  emulator::publish_block();
  u32& word = *static_cast<u32*>(emulator::atomic_word(counter));
  const u32 before = word;
  word = before >= last ? 0 : before + 1;
  return before;
}

inline void copy_async(void* to, const void* from, bool is_wanted = true) {
  if (is_wanted) emulator::start_copy(to, from);
}
inline void commit_copies() { emulator::commit_copy_group(); }

inline void await_copies(int pending, Site site = {}) { emulator::finish_copies(pending, site); }

inline Words4 exchange_rows(emulator::WarpInstruction instruction, const void* row) {
  emulator::require_shared(row);
  emulator::own_operands().a = load<Words4>(row);
  emulator::join_warp(instruction);
  return emulator::own_operands().a;
}

inline Words4 load_matrices(const void* row) { return exchange_rows(emulator::deal_rows, row); }
inline Words4 load_transposed(const void* row) {
  return exchange_rows(emulator::deal_columns, row);
}

inline void mma(emulator::WarpInstruction multiply, Floats4& sums, Words4 a, u32 b0, u32 b1) {
  emulator::own_operands() = {a, sums, {b0, b1}};
  emulator::join_warp(multiply);
  sums = emulator::own_operands().sums;
}

inline void mma_fp16(Floats4& sums, Words4 a, u32 b0, u32 b1) {
  mma(emulator::multiply_fp16, sums, a, b0, b1);
}
inline void mma_tf32(Floats4& sums, Words4 a, u32 b0, u32 b1) {
  mma(emulator::multiply_tf32, sums, a, b0, b1);
}

inline int held_in_register(int x) { return x; }
inline u32 bits_of(float x) { return __builtin_bit_cast(u32, x); }
inline float float_of(u32 x) { return __builtin_bit_cast(float, x); }
inline int count_ones(u64 x) { return __builtin_popcountll(x); }
inline int lowest_one(u32 x) { return __builtin_ffs(x) - 1; }
inline int highest_one(u64 x) { return x ? 63 - __builtin_clzll(x) : -1; }
inline u32 select_bits(u32 mask, u32 a, u32 b) { return (a & mask) | (b & ~mask); }

inline u32 permute_bytes(u32 a, u32 b, u32 selector) {
  const u32 indices =
      (selector & 7) | (selector & 0x70) << 4 | (selector & 0x700) << 8 | (selector & 0x7000) << 12;
  return _mm_cvtsi128_si32(
      _mm_shuffle_epi8(_mm_setr_epi32(a, b, 0, 0), _mm_cvtsi32_si128(indices)));
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_inverse(float x) { return 1 / x; }
inline float fast_inverse_root(float x) { return 1 / sqrtf(x); }
// The hardware's are poor far from zero.
inline float fast_sin(float x) { return fabsf(x) < 3.3f ? sinf(x) : NAN; }
inline float fast_cos(float x) { return fabsf(x) < 3.3f ? cosf(x) : NAN; }

inline __m128 widened(u32 pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); }
inline u32 narrowed(__m128 x) {
  return _mm_cvtsi128_si32(_mm_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline u32 to_halves(float low, float high) { return narrowed(_mm_setr_ps(low, high, 0, 0)); }
inline float from_half(u16 half) { return _cvtsh_ss(half); }
inline u32 repeat_half(u32 pair, bool high) {
  return (high ? pair >> 16 : pair & 0xffff) * 0x10001;
}
inline u32 subtract_halves(u32 a, u32 b) { return narrowed(widened(a) - widened(b)); }
inline u32 multiply_halves(u32 a, u32 b) { return narrowed(widened(a) * widened(b)); }
inline u32 fma_halves(u32 a, u32 b, u32 c) {
  return narrowed(_mm_fmadd_ps(widened(a), widened(b), widened(c)));
}

}  // namespace edgespec
