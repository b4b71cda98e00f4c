// Device memory. Its addresses are not the host's, so a host that touches one crashes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace edgespec::emulator {

// Outside the canonical range. Each allocation has a window of its own, which nothing overruns.
constexpr uint64_t kSharedBase = uint64_t{1} << 56;
constexpr int kWindowBits = 36;

struct Allocation {
  uint8_t* bytes = nullptr;
  size_t reserved = 0;
  size_t size = 0;           // that may be accessed
  int64_t last_writer = -1;  // a launch's number
};

// New memory holds NaN, and is not accessible until it is given a size.
uint64_t reserve(size_t size);
void release(uint64_t address);

// Null unless the whole range lies in one allocation.
Allocation* find_allocation(uint64_t address, size_t size);

inline size_t offset_of(uint64_t address) { return address & ((uint64_t{1} << kWindowBits) - 1); }
inline bool is_shared(uint64_t address) { return address - offset_of(address) == kSharedBase; }

}  // namespace edgespec::emulator
