// The register types of one instruction set. Its header defines ES_VECTOR_BYTES, includes this, and
// adds what the compiler's vector operators cannot say: fused multiply-add, halves, dot products.
// With kNarrowSums, dot_narrow() sums in 16 bits, and widen() then makes 32 of them.
//
// Kernels are compiled once per instruction set. Their namespace is unnamed, and they use nothing
// from std, or the linker could pick a function's AVX-512 copy for all callers.
#pragma once

#include <stdint.h>

#include "../kernel_table.h"

namespace edgespec {
namespace {

typedef float FloatReg __attribute__((vector_size(ES_VECTOR_BYTES)));
typedef int32_t IntReg __attribute__((vector_size(ES_VECTOR_BYTES)));
typedef uint32_t UnsignedReg __attribute__((vector_size(ES_VECTOR_BYTES)));
typedef uint64_t PairReg __attribute__((vector_size(ES_VECTOR_BYTES)));

constexpr int kRegLanes = ES_VECTOR_BYTES / 4;

// Whether integer weights have the layout for smmla.
#ifdef ES_PAIRS_ROWS
constexpr bool kPairsRows = true;
#else
constexpr bool kPairsRows = false;
#endif

// Four activations, which every lane multiplies with its own four weights: those of a block from
// `first` on. That is a constant once the loops are unrolled.
struct Four {
  typedef int32_t Word __attribute__((may_alias));

  const QuantisedBlock& block;
  int first;

  ES_INLINE const Word& word() const {
    return *reinterpret_cast<const Word*>(block.values + first);
  }
};

ES_INLINE IntReg in_every_lane(int32_t x) { return x + IntReg{}; }

}  // namespace
}  // namespace edgespec
