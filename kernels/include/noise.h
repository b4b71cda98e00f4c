// The noise of seeded sampling: a pure function of (seed, position, token). Drafters may know it.
#pragma once

#include <cmath>
#include <cstdint>

namespace edgespec {

// The SplitMix64 finaliser.
inline uint64_t mix(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

inline uint64_t derive(uint64_t key, int32_t index) {
  return mix(key + 0x9e3779b97f4a7c15 * (static_cast<uint64_t>(index) + 1));
}

class Noise {
 public:
  Noise(uint64_t seed, int32_t position) : key_(derive(mix(seed), position)) {}

  uint32_t bits(int32_t token) const { return static_cast<uint32_t>(derive(key_, token) >> 32); }
  double gumbel(int32_t token) const { return gumbel_of(bits(token)); }
  static double gumbel_of(uint32_t bits) {
    return -std::log(-std::log((bits + 0.5) / 4294967296.0));
  }

 private:
  uint64_t key_;
};

}  // namespace edgespec
