// Sixteen floats, in as many registers as that takes. Because the width and the order of every sum
// are the same on all instruction sets, so are the results.
#pragma once

#include ES_ISA_HEADER

namespace edgespec {
namespace {

constexpr int kParts = kLanes / kRegLanes;

#define ES_UNROLL _Pragma("GCC unroll 16")
#define ES_EACH_PART(p) ES_UNROLL for (int p = 0; p < kParts; ++p)

template <class T>
ES_INLINE T read(const void* source) {
  T value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
ES_INLINE void write(void* target, T value) {
  __builtin_memcpy(target, &value, sizeof value);
}

ES_INLINE int smaller(int a, int b) { return a < b ? a : b; }
ES_INLINE int larger(int a, int b) { return a > b ? a : b; }

struct Lanes {
  FloatReg part[kParts];
};

template <class Function, class... Operands>
ES_INLINE Lanes each(Function function, const Operands&... operands) {
  Lanes result;
  ES_EACH_PART(p) result.part[p] = function(operands.part[p]...);
  return result;
}

ES_INLINE Lanes splat(float x) {
  return each([x] { return x - FloatReg{}; });
}

ES_INLINE Lanes load(const float* source) {
  Lanes x;
  ES_EACH_PART(p) x.part[p] = read<FloatReg>(source + p * kRegLanes);
  return x;
}

ES_INLINE Lanes load(const Half* source) {
  Lanes x;
  ES_EACH_PART(p) x.part[p] = load_halves(source + p * kRegLanes);
  return x;
}

ES_INLINE void store(float* target, const Lanes& x) {
  ES_EACH_PART(p) write(target + p * kRegLanes, x.part[p]);
}

ES_INLINE void store(Half* target, const Lanes& x) {
  ES_EACH_PART(p) store_halves(target + p * kRegLanes, x.part[p]);
}

// Out of line, because tails are rare and this would crowd the loops that may meet one.
__attribute__((noinline)) void pad(const float* source, int count, float filler, float* padded) {
  for (int i = 0; i < kLanes; ++i) padded[i] = i < count ? source[i] : filler;
}

// The first `count` values, then `filler`.
ES_INLINE Lanes load_first(const float* source, int count, float filler = 0) {
  float padded[kLanes];
  if (__builtin_expect(count < kLanes, false)) {
    pad(source, count, filler, padded);
    source = padded;
  }
  return load(source);
}

ES_INLINE void store_first(float* target, int count, const Lanes& x) {
  if (count >= kLanes) return store(target, x);
  float all[kLanes];
  store(all, x);
  for (int i = 0; i < count; ++i) target[i] = all[i];
}

#define ES_OPERATOR(symbol)                                               \
  ES_INLINE Lanes operator symbol(const Lanes& a, const Lanes& b) {       \
    return each([](FloatReg x, FloatReg y) { return x symbol y; }, a, b); \
  }
ES_OPERATOR(+)
ES_OPERATOR(-)
ES_OPERATOR(*)
ES_OPERATOR(/)
#undef ES_OPERATOR

ES_INLINE Lanes fma(const Lanes& a, const Lanes& b, const Lanes& c) {
  return each([](FloatReg x, FloatReg y, FloatReg z) { return fused(x, y, z); }, a, b, c);
}

// If either is NaN, these give `b`.
ES_INLINE Lanes max(const Lanes& a, const Lanes& b) {
  return each([](FloatReg x, FloatReg y) { return x > y ? x : y; }, a, b);
}
ES_INLINE Lanes min(const Lanes& a, const Lanes& b) {
  return each([](FloatReg x, FloatReg y) { return x < y ? x : y; }, a, b);
}

ES_INLINE Lanes abs(const Lanes& a) {
  return each([](FloatReg x) { return (FloatReg)((IntReg)x & 0x7fffffff); }, a);
}

// Lanes 0 and 1 change places, and so on.
ES_INLINE Lanes swap_neighbours(const Lanes& a) {
  return each([](FloatReg x) { return (FloatReg)((PairReg)x << 32 | (PairReg)x >> 32); }, a);
}

// Halves are combined with each other until one lane is left, on every register width.
template <class Combine>
ES_INLINE float reduce(const Lanes& x, Combine combine) {
  FloatReg all = x.part[0];
  if constexpr (kParts == 2) all = combine(all, x.part[1]);
  if constexpr (kParts == 4) all = combine(combine(all, x.part[2]), combine(x.part[1], x.part[3]));
  typedef float Quad __attribute__((vector_size(16)));
  const auto quad = [&](int i) { return read<Quad>(reinterpret_cast<const char*>(&all) + 4 * i); };
  Quad q = quad(0);
  if constexpr (kRegLanes == 8) q = combine(q, quad(4));
  if constexpr (kRegLanes == 16) q = combine(combine(q, quad(8)), combine(quad(4), quad(12)));
  q = combine(q, Quad{q[2], q[3], q[0], q[1]});
  return combine(q, Quad{q[1], q[0], q[3], q[2]})[0];
}

ES_INLINE float sum_of(const Lanes& x) {
  return reduce(x, [](auto a, auto b) { return a + b; });
}

ES_INLINE float max_of(const Lanes& x) {
  return reduce(x, [](auto a, auto b) { return a > b ? a : b; });
}

// Added to |x| < 2^22, this leaves round(x) in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

// Accurate to 2 units in the last place, and NaN for NaN. Below -60 it is exactly 0, which keeps
// slow subnormals out of the products that follow; above 80 it stays finite.
ES_INLINE Lanes exp(const Lanes& argument) {
  const Lanes x = min(splat(80), max(splat(-61), argument));
  const Lanes shifted = fma(x, splat(1.44269504f), splat(kRounder));
  const Lanes n = shifted - splat(kRounder);
  // x - n ln 2, with ln 2 in two pieces of which the first multiplies exactly.
  const Lanes r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
  Lanes series = splat(1.f / 5040);
  ES_UNROLL for (float coefficient : kTaylor) series = fma(series, r, splat(coefficient));
  const auto scale = [](FloatReg value, FloatReg exponent, FloatReg input) {
    const FloatReg power = (FloatReg)(((UnsignedReg)exponent + 127) << 23);
    return input < -60 ? FloatReg{} : value * power;
  };
  return each(scale, series, shifted, x);
}

// x * sigmoid(gate)
ES_INLINE Lanes gated(const Lanes& x, const Lanes& gate) {
  return x / (splat(1) + exp(splat(0) - gate));
}

ES_INLINE Lanes silu(const Lanes& x) { return gated(x, x); }

// The tanh form, since (1 + tanh(u)) / 2 is sigmoid(2 u).
ES_INLINE Lanes gelu(const Lanes& x) {
  constexpr float kFactor = 1.59576912f;
  return gated(x, x * fma(x * x, splat(kFactor * 0.044715f), splat(kFactor)));
}

// 1 / sqrt(mean(x^2) + epsilon)
ES_INLINE float inverse_rms(const float* x, int count, float epsilon) {
  Lanes squares = splat(0);
  for (int i = 0; i < count; i += kLanes) {
    const Lanes value = load_first(x + i, count - i);
    squares = fma(value, value, squares);
  }
  const float total = sum_of(squares);
  // An overflow must end as an error, not as a row of zeros.
  return 1 / __builtin_sqrtf(total / static_cast<float>(count) + epsilon) + total * 0;
}

}  // namespace
}  // namespace edgespec
