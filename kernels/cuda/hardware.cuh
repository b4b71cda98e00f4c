// All that the kernels ask of the GPU. kernels/emulator/hardware.h provides the same names on a
// CPU, so every other file here runs unchanged in the tests.
#pragma once

#include "types.cuh"

#ifdef ES_EMULATED
#include "../emulator/hardware.h"
#else

#define ES_DEVICE __device__ __forceinline__
#define ES_KERNEL(threads, blocks_per_sm) __global__ __launch_bounds__(threads, blocks_per_sm)
#define ES_UNROLL _Pragma("unroll")
#define ES_NO_UNROLL _Pragma("unroll 1")

namespace edgespec {

// ---- Threads --------------------------------------------------------------------------------

ES_DEVICE int thread_index() { return threadIdx.x; }
ES_DEVICE Index3 block_index() { return {int(blockIdx.x), int(blockIdx.y), int(blockIdx.z)}; }
ES_DEVICE Index3 grid_size() { return {int(gridDim.x), int(gridDim.y), int(gridDim.z)}; }

ES_DEVICE void sync_block() { __syncthreads(); }
ES_DEVICE void sync_warp() { __syncwarp(); }
ES_DEVICE u32 shuffle_xor(u32 x, int lanes) { return __shfl_xor_sync(~0u, x, lanes); }
ES_DEVICE u32 warp_max(u32 x) { return __reduce_max_sync(~0u, x); }
ES_DEVICE u32 warp_sum(u32 x) { return __reduce_add_sync(~0u, x); }
ES_DEVICE u32 lanes_where(bool holds) { return __ballot_sync(~0u, holds); }

// From sm_90 on, a kernel starts while the one before it still runs. Until this returns, it may
// read only weights and the Step, and write only shared memory. Every thread must call it, or the
// next kernel could overtake the previous one.
ES_DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\n griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// ---- Memory ---------------------------------------------------------------------------------

ES_DEVICE u8* shared_memory() {
  extern __shared__ Words4 dynamic_shared[];
  return reinterpret_cast<u8*>(dynamic_shared);
}

// Kernels never dereference a pointer themselves, so that the emulator sees every access.
template <class T>
ES_DEVICE T load(const void* from) {
  return *static_cast<const T*>(from);
}

template <class T>
ES_DEVICE void store(void* to, T value) {
  *static_cast<T*>(to) = value;
}

ES_DEVICE void prefetch_to_l2(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(from)));
}

ES_DEVICE u32 atomic_add(u32* counter, u32 amount) { return atomicAdd(counter, amount); }

// Publishes this block's writes and sees those of the blocks counted before it. The counter
// returns to zero after `last`.
ES_DEVICE u32 count_arrival(u32* counter, u32 last) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(__cvta_generic_to_global(counter)), "r"(last)
               : "memory");
  return before;
}

// 16 bytes from global to shared memory. They arrive by the time their group is awaited.
ES_DEVICE void copy_async(void* to, const void* from, bool is_wanted = true) {
  asm volatile(
      "{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0;"
      "  @wanted cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
          u32(__cvta_generic_to_shared(to))),
      "l"(__cvta_generic_to_global(from)), "r"(int(is_wanted))
      : "memory");
}

ES_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until at most `pending` groups are in flight. It must be a constant, from 0 to 4.
ES_DEVICE void await_copies(int pending) {
  if (pending == 0) asm volatile("cp.async.wait_group 0;" ::: "memory");
  if (pending == 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
  if (pending == 2) asm volatile("cp.async.wait_group 2;" ::: "memory");
  if (pending == 3) asm volatile("cp.async.wait_group 3;" ::: "memory");
  if (pending >= 4) asm volatile("cp.async.wait_group 4;" ::: "memory");
}

// ---- Tensor cores ---------------------------------------------------------------------------
// With g = lane / 4 and t = lane % 4, a lane holds rows g and g + 8 of A and of the sums, column g
// of B, and columns 2t and 2t + 1 of the sums.

// Lane 8r + i gives the address of row i of matrix r. Word r is word t of that matrix's row g, or
// of its transpose.
#define ES_LOAD_MATRICES(name, option)                                                        \
  ES_DEVICE Words4 name(const void* row) {                                                    \
    Words4 x;                                                                                 \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" option ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])                 \
                 : "r"(u32(__cvta_generic_to_shared(row)))                                    \
                 : "memory");                                                                 \
    return x;                                                                                 \
  }
ES_LOAD_MATRICES(load_matrices, "")
ES_LOAD_MATRICES(load_transposed, ".trans")
#undef ES_LOAD_MATRICES

#define ES_MMA(name, shape_and_types)                                                         \
  ES_DEVICE void name(Floats4& sums, Words4 a, u32 b0, u32 b1) {                              \
    asm volatile("mma.sync.aligned." shape_and_types                                          \
                 " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"           \
                 : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3])     \
                 : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1)); \
  }
ES_MMA(mma_fp16, "m16n8k16.row.col.f32.f16.f16.f32")
ES_MMA(mma_tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")
#undef ES_MMA

// ---- Arithmetic -----------------------------------------------------------------------------

// Or the compiler would save the register, and compute the value again in every turn of a loop.
ES_DEVICE int held_in_register(int x) {
  asm volatile("" : "+r"(x));
  return x;
}

ES_DEVICE u32 bits_of(float x) { return __float_as_uint(x); }
ES_DEVICE float float_of(u32 x) { return __uint_as_float(x); }
ES_DEVICE int count_ones(u64 x) { return __popcll(x); }
ES_DEVICE int lowest_one(u32 x) { return __ffs(x) - 1; }
ES_DEVICE int highest_one(u64 x) { return 63 - __clzll(x); }  // -1 for none
ES_DEVICE u32 permute_bytes(u32 a, u32 b, u32 selector) { return __byte_perm(a, b, selector); }

// The bits of `a` under the mask, and the others of `b`, in one instruction.
ES_DEVICE u32 select_bits(u32 mask, u32 a, u32 b) {
  asm("lop3.b32 %0, %0, %1, %2, 0xe4;" : "+r"(a) : "r"(b), "r"(mask));
  return a;
}

ES_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

ES_DEVICE float fast_inverse(float x) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

ES_DEVICE float fast_inverse_root(float x) { return rsqrtf(x); }

// Within 2^-21 for angles from -pi to pi.
ES_DEVICE float fast_sin(float x) { return __sinf(x); }
ES_DEVICE float fast_cos(float x) { return __cosf(x); }

// Pairs of fp16 travel as u32, the first in the low half.
ES_DEVICE u32 to_halves(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

ES_DEVICE float from_half(u16 half) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(half));
  return x;
}

// ptxas folds this into the operand of the instruction that uses it.
ES_DEVICE u32 repeat_half(u32 pair, bool high) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[high]));
  return pair;
}

ES_DEVICE u32 subtract_halves(u32 a, u32 b) {
  asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

ES_DEVICE u32 multiply_halves(u32 a, u32 b) {
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

ES_DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

}  // namespace edgespec

#endif
