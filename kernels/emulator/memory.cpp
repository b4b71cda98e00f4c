#include "memory.h"

#include <cstring>
#include <vector>

#include "machine.h"

namespace edgespec::emulator {
namespace {

// Windows are never used twice, so a freed address stays invalid. The first is shared memory.
std::vector<Allocation> allocations(1);

}  // namespace

uint64_t allocate(size_t size) {
  if (machine.allocated_bytes + int64_t(size) > machine.memory_bytes) return 0;
  allocations.push_back({new uint8_t[size], size});
  std::memset(allocations.back().bytes, 0xff, size);
  machine.allocated_bytes += size;
  return kSharedBase + ((allocations.size() - 1) << kWindowBits);
}

bool release(uint64_t address) {
  Allocation* allocation = find_allocation(address, 1);
  if (!allocation || offset_of(address)) return false;
  machine.allocated_bytes -= allocation->size;
  delete[] allocation->bytes;
  *allocation = {};
  return true;
}

Allocation* find_allocation(uint64_t address, size_t size) {
  const uint64_t window = (address - kSharedBase) >> kWindowBits;
  if (window >= allocations.size()) return nullptr;
  Allocation& allocation = allocations[window];
  return offset_of(address) + size <= allocation.size ? &allocation : nullptr;
}

}  // namespace edgespec::emulator
