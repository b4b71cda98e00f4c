#include "memory.h"

#include <cstring>
#include <vector>

namespace edgespec::emulator {
namespace {

// Windows are never used twice, so a freed address stays invalid. The first is shared memory.
std::vector<Allocation> allocations(1);

}  // namespace

uint64_t reserve(size_t size) {
  allocations.push_back({new uint8_t[size], size});
  std::memset(allocations.back().bytes, 0xff, size);
  return kSharedBase + ((allocations.size() - 1) << kWindowBits);
}

void release(uint64_t address) {
  Allocation* allocation = find_allocation(address, 0);
  delete[] allocation->bytes;
  *allocation = {};
}

Allocation* find_allocation(uint64_t address, size_t size) {
  const uint64_t window = (address - kSharedBase) >> kWindowBits;
  if (window >= allocations.size()) return nullptr;
  Allocation& allocation = allocations[window];
  return offset_of(address) + size <= allocation.size ? &allocation : nullptr;
}

}  // namespace edgespec::emulator
