// The instructions on which the guarantee and the packed formats rest, on operands from the host.
#pragma once

#include "common.cuh"

namespace edgespec {

// Each array is [block][lane].
struct InstructionArguments {
  const Words4* a;
  const Words2* b;
  const Floats4* c;
  Floats4* of_fp16;
  Floats4* of_tf32;
  Words4* rows;  // ldmatrix, where lane l's row is the `a` of lane l ^ 1
  Words4* columns;
  u32* of_halves;  // a[0] x a[1] + a[2]
};

// A block is one warp.
ES_KERNEL(kWarp, 1)
void try_instructions(const InstructionArguments a) {
  const int i = block_index().x * kWarp + thread_index();
  const Words4 x = load<Words4>(a.a + i);
  const Words2 y = load<Words2>(a.b + i);
  Floats4 of_fp16 = load<Floats4>(a.c + i), of_tf32 = of_fp16;
  mma_fp16(of_fp16, x, y.at[0], y.at[1]);
  mma_tf32(of_tf32, x, y.at[0], y.at[1]);
  store(a.of_fp16 + i, of_fp16);
  store(a.of_tf32 + i, of_tf32);
  store(a.of_halves + i, fma_halves(x.at[0], x.at[1], x.at[2]));

  store(shared_memory() + 16 * (thread_index() ^ 1), x);
  sync_block();  // all rows are written
  const u8* row = shared_memory() + 16 * thread_index();
  store(a.rows + i, load_matrices(row));
  store(a.columns + i, load_transposed(row));
}

}  // namespace edgespec
