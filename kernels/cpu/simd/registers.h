// The register types of one instruction set. Its header defines ES_VECTOR_BYTES, includes this, and
// adds what the compiler's vector operators cannot say: fused multiply-add, halves, dot products.
// dot_narrow() may sum in 16 bits, and widen() then makes 32 of them.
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

// Four activations, which every lane multiplies with its own four weights.
typedef int32_t Four __attribute__((may_alias));

ES_INLINE IntReg in_every_lane(int32_t x) { return x + IntReg{}; }

}  // namespace
}  // namespace edgespec
