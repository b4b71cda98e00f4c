// NVRTC has no standard headers, so the few types that the kernels need are defined here.
#pragma once

namespace edgespec {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

// Aligned to its size, so that it moves in one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
};

using Words2 = Pack<u32, 2>;
using Words4 = Pack<u32, 4>;
using Floats2 = Pack<float, 2>;
using Floats4 = Pack<float, 4>;

struct Index3 {
  int x, y, z;
};

constexpr int kWarp = 32;

}  // namespace edgespec
