// Dot products for x86 without VNNI, from the instruction set's pair_products() and widen().
#pragma once

namespace edgespec {
namespace {

constexpr bool kUnsignedDot = true;
constexpr bool kNarrowSums = true;

// Stops the compiler from regrouping a chain of sums, which would spill registers.
ES_INLINE IntReg pinned(IntReg x) {
  asm("" : "+v"(x));
  return x;
}

// A block's 16 products per lane stay below 16 * 15 * 127 < 2^15, so they are summed in 16 bits.
ES_INLINE IntReg dot_narrow(IntReg sums, IntReg weights, const Four& x) {
  typedef uint16_t Shorts __attribute__((vector_size(ES_VECTOR_BYTES)));
  return pinned((IntReg)((Shorts)sums + (Shorts)pair_products(weights, x)));
}

// Four products with bytes fit 16 bits too: see block_bound().
ES_INLINE IntReg dot_bytes(IntReg sums, IntReg low, const Four& low_x, IntReg high,
                           const Four& high_x) {
  return pinned(sums + widen(dot_narrow(pair_products(low, low_x), high, high_x)));
}

}  // namespace
}  // namespace edgespec
