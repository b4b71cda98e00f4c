// The driver's calls for the device and its contexts.
#include <cstdio>

#include "driver.h"

namespace edgespec::emulator {
namespace {

// The start of CUdevResource. Only its number of multiprocessors is modelled.
struct Resource {
  int type;
  unsigned char padding[92];
  unsigned multiprocessors;
};
struct ResourceDescription : Object {};
struct GreenContext : Object {};

bool initialised;
int primary_context_users;

void cuDriverGetVersion(int* version) { *version = machine.driver_version; }

void cuInit(unsigned flags) {
  require(flags == 0, kInvalidValue);
  require(machine.init_status == 0, Status(machine.init_status));
  initialised = true;
}

void cuDeviceGet(int* device, int ordinal) {
  require(initialised, kNotInitialised);
  require(ordinal == 0, kInvalidValue);
  *device = 0;
}

void cuDeviceGetName(char* name, int length, int) { std::snprintf(name, length, "Emulated GPU"); }

void cuDeviceGetAttribute(int* value, int attribute, int) {
  const std::map<int, int64_t> known = {{16, machine.multiprocessors},
                                        {18, machine.integrated},
                                        {38, machine.l2_bytes},
                                        {75, machine.capability / 10},
                                        {76, machine.capability % 10},
                                        {81, machine.shared_bytes},
                                        {97, machine.shared_bytes - kReservedSharedBytes}};
  require(known.count(attribute), kInvalidValue);
  *value = known.at(attribute);
}

void cuDevicePrimaryCtxRetain(void** context, int) {
  require(initialised, kNotInitialised);
  ++primary_context_users;
  *context = &primary_context_users;
}

void cuDevicePrimaryCtxRelease(int) {
  require(primary_context_users > 0, kInvalidContext);
  machine.context_resets += --primary_context_users == 0;
}

void cuCtxPushCurrent(void* context) {
  const bool is_primary = context == &primary_context_users && primary_context_users > 0;
  require(is_primary || objects.count(context), kInvalidContext);
  ++pushed_contexts;
}

void cuCtxPopCurrent(void** context) {
  require_context();
  --pushed_contexts;
  if (context) *context = &primary_context_users;
}

void cuCtxSynchronize() {
  require_context();
  refuse_in_capture();
  for (auto& [_, object] : objects) {
    auto* stream = dynamic_cast<Stream*>(object.get());
    if (!stream || stream->queue.empty()) continue;
    ++machine.host_waits, ++machine.spinning_waits;
    drain(*stream);
  }
}

void cuDeviceGetDevResource(int, Resource* resource, int type) {
  constexpr int kMultiprocessors = 1;
  require(type == kMultiprocessors, kInvalidValue);
  *resource = {type, {}, unsigned(machine.multiprocessors)};
}

void cuDevSmResourceSplitByCount(Resource* groups, unsigned* count, const Resource* whole,
                                 Resource*, unsigned, unsigned least) {
  require(groups && *count == 1 && least <= whole->multiprocessors, kInvalidValue);
  *groups = {whole->type, {}, least};
}

void cuDevResourceGenerateDesc(ResourceDescription** description, Resource*, unsigned count) {
  require(count == 1, kInvalidValue);
  *description = create<ResourceDescription>();
}

void cuGreenCtxCreate(GreenContext** context, ResourceDescription* description, int,
                      unsigned flags) {
  constexpr unsigned kDefaultStream = 1;
  require(flags == kDefaultStream, kInvalidValue);
  destroy(description);
  *context = create<GreenContext>();
}

void cuCtxFromGreenCtx(void** context, GreenContext* green) { *context = &live(green); }

const Calls kCalls = {
    ES_CALL(cuCtxFromGreenCtx),
    ES_CALL(cuCtxPopCurrent),
    ES_CALL(cuCtxPushCurrent),
    ES_CALL(cuCtxSynchronize),
    ES_CALL(cuDevResourceGenerateDesc),
    ES_CALL(cuDevSmResourceSplitByCount),
    ES_CALL(cuDeviceGet),
    ES_CALL(cuDeviceGetAttribute),
    ES_CALL(cuDeviceGetDevResource),
    ES_CALL(cuDeviceGetName),
    ES_CALL(cuDevicePrimaryCtxRelease),
    ES_CALL(cuDevicePrimaryCtxRetain),
    ES_CALL(cuDriverGetVersion),
    ES_CALL(cuGreenCtxCreate),
    ES_CALL(cuInit),
};

}  // namespace
}  // namespace edgespec::emulator
