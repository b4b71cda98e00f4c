// The driver's calls that allocate and copy memory.
#include <cstdlib>
#include <cstring>

#include "driver.h"
#include "memory.h"

namespace edgespec::emulator {
namespace {

constexpr size_t kGranule = 64 << 10;

// The starts of CUmemAllocationProp and CUmemAccessDesc.
struct PieceProperties {
  int type, handle_types, location_type, location;
};
struct Access {
  int location_type, location, flags;
};

// What cuMemCreate makes. It lives until it is both released and unmapped.
struct Physical {
  explicit Physical(size_t bytes) : size(bytes) {}
  ~Physical() { machine.allocated_bytes -= size; }
  size_t size;
};
struct Piece : Object {
  std::shared_ptr<Physical> memory;
};

std::map<const uint8_t*, size_t> pinned;
std::map<uint64_t, std::shared_ptr<Physical>> mapped;

uint8_t* device_bytes(uint64_t address, size_t size) {
  Allocation* allocation = find_allocation(address, size);
  require(allocation, kInvalidValue);
  return allocation->bytes + offset_of(address);
}

bool is_pinned(const void* address, size_t size) {
  const auto* bytes = static_cast<const uint8_t*>(address);
  auto above = pinned.upper_bound(bytes);
  return above != pinned.begin() && (--above, bytes + size <= above->first + above->second);
}

void take_memory(size_t size) {
  require_health();
  refuse_in_capture();
  require(size > 0, kInvalidValue);
  const bool is_refused = machine.failing_allocations > 0;
  machine.failing_allocations -= is_refused;
  require(!is_refused && int64_t(size) <= machine.largest_allocation, kOutOfMemory);
  require(machine.allocated_bytes + int64_t(size) <= machine.memory_bytes, kOutOfMemory);
  machine.allocated_bytes += size;
}

void cuMemGetInfo(size_t* free, size_t* total) {
  require_health();
  *total = machine.memory_bytes;
  *free = machine.memory_bytes - machine.allocated_bytes;
}

void cuMemAlloc(uint64_t* address, size_t size) {
  take_memory(size);
  *address = reserve(size);
  find_allocation(*address, 0)->size = size;
}

void cuMemFree(uint64_t address) {
  require_context();
  refuse_in_capture();
  const Allocation* allocation = find_allocation(address, 1);
  require(allocation && !offset_of(address) && !mapped.count(address), kInvalidValue);
  machine.allocated_bytes -= allocation->size;
  release(address);
}

void require_device_memory(const PieceProperties* properties) {
  constexpr int kPinned = 1, kDevice = 1;
  require(properties->type == kPinned && properties->location_type == kDevice, kInvalidValue);
}

void cuMemGetAllocationGranularity(size_t* granule, const PieceProperties* properties, int) {
  require_device_memory(properties);
  *granule = kGranule;
}

void cuMemAddressReserve(uint64_t* address, size_t size, size_t, uint64_t, uint64_t) {
  require(size > 0 && size % kGranule == 0, kInvalidValue);
  *address = reserve(size);
}

void cuMemAddressFree(uint64_t address, size_t size) {
  const Allocation* range = find_allocation(address, 0);
  require(range && range->reserved == size && !mapped.count(address), kInvalidValue);
  release(address);
}

void cuMemCreate(Piece** piece, size_t size, const PieceProperties* properties, uint64_t) {
  require_device_memory(properties);
  require(size % kGranule == 0, kInvalidValue);
  take_memory(size);
  *piece = create<Piece>();
  (*piece)->memory = std::make_shared<Physical>(size);
}

void cuMemRelease(Piece* piece) { destroy(piece); }

void cuMemMap(uint64_t address, size_t size, size_t offset, Piece* piece, uint64_t) {
  const Allocation* range = find_allocation(address - offset_of(address), 0);
  require(range && offset_of(address) + size <= range->reserved, kInvalidValue);
  require(offset == 0 && size == live(piece).memory->size, kInvalidValue);
  require(mapped.emplace(address, piece->memory).second, kInvalidValue);
}

void cuMemUnmap(uint64_t address, size_t size) {
  require(mapped.count(address) && mapped[address]->size == size, kInvalidValue);
  mapped.erase(address);
  find_allocation(address - offset_of(address), 0)->size = 0;
}

// Only for a whole range.
void cuMemSetAccess(uint64_t address, size_t size, const Access* access, size_t count) {
  constexpr int kDevice = 1, kReadWrite = 3;
  require(count == 1 && access->location_type == kDevice && access->flags == kReadWrite,
          kInvalidValue);
  for (uint64_t at = address; at < address + size; at += mapped[at]->size) {
    require(mapped.count(at), kInvalidValue);
  }
  find_allocation(address, 0)->size = size;
}

void cuMemHostAlloc(void** address, size_t size, unsigned) {
  require_health();
  refuse_in_capture();
  *address = std::memset(std::malloc(size), 0xff, size);
  pinned[static_cast<uint8_t*>(*address)] = size;
}

void cuMemFreeHost(uint8_t* address) {
  require_context();
  refuse_in_capture();
  require(pinned.erase(address), kInvalidValue);
  std::free(address);
}

void cuMemsetD8Async(uint64_t address, unsigned char value, size_t size, Stream* stream) {
  enqueue(stream, [=, to = device_bytes(address, size)] { std::memset(to, value, size); });
}

void cuMemcpyHtoDAsync(uint64_t address, const void* from, size_t size, Stream* stream) {
  if (!is_pinned(from, size)) refuse_in_capture();
  enqueue(stream, [=, to = device_bytes(address, size)] { std::memcpy(to, from, size); });
}

void cuMemcpyDtoHAsync(void* to, uint64_t address, size_t size, Stream* stream) {
  if (!is_pinned(to, size)) refuse_in_capture();
  enqueue(stream, [=, from = device_bytes(address, size)] {
    std::memcpy(to, from, size);
    machine.downloaded_bytes += size;
  });
}

const Calls kCalls = {
    ES_CALL(cuMemAddressFree),
    ES_CALL(cuMemAddressReserve),
    ES_CALL(cuMemAlloc),
    ES_CALL(cuMemCreate),
    ES_CALL(cuMemFree),
    ES_CALL(cuMemFreeHost),
    ES_CALL(cuMemGetAllocationGranularity),
    ES_CALL(cuMemGetInfo),
    ES_CALL(cuMemHostAlloc),
    ES_CALL(cuMemMap),
    ES_CALL(cuMemRelease),
    ES_CALL(cuMemSetAccess),
    ES_CALL(cuMemUnmap),
    ES_CALL(cuMemcpyDtoHAsync),
    ES_CALL(cuMemcpyHtoDAsync),
    ES_CALL(cuMemsetD8Async),
};

}  // namespace
}  // namespace edgespec::emulator
