// A stand-in for libcuda.so.1, with the calls that edgespec makes and the rules that bind them.
//
// Work is queued, and runs only when the host waits for it. A capture freezes arguments, and is
// invalidated by an allocation, a wait, or a copy of memory that is not pinned.
#include <elf.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <utility>

#include "catalogue.h"
#include "machine.h"
#include "memory.h"

#define ES_EXPORT extern "C" __attribute__((visibility("default")))

namespace edgespec::emulator {

Machine machine;

namespace {

enum Status {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialised = 3,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kInvalidHandle = 400,
  kIllegalState = 401,
  kNotFound = 500,
  kIllegalAddress = 700,
  kNotSupported = 801,
  kCaptureUnsupported = 900,
  kCaptureInvalidated = 901,
};

// ---- Objects --------------------------------------------------------------------------------

struct Object {
  virtual ~Object() = default;
};

using Work = std::function<void()>;

struct Graph : Object {
  std::vector<Work> nodes;
};
struct GraphExec : Object {
  std::vector<Work> nodes;
};
struct Stream : Object {
  std::vector<Work> queue;
};
struct Event : Object {
  bool sleeps = false;
  Stream* stream = nullptr;
};
struct Function : Object {
  const Kernel* kernel = nullptr;
  size_t most_shared_bytes = 48 << 10;
};
struct Module : Object {
  std::string image;
  std::vector<Function*> functions;
};

struct LaunchAttribute {
  int id;
  alignas(8) int value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

std::mutex one_call_at_a_time;
std::map<const void*, std::unique_ptr<Object>> objects;
std::map<const uint8_t*, size_t> pinned;
bool initialised;
int primary_context_users;
thread_local int pushed_contexts;

struct Capture {
  Stream* stream = nullptr;
  std::vector<Work> nodes;
  bool is_valid = true;
} capture;

template <class T>
T* create() {
  T* object = new T;
  objects[object].reset(object);
  return object;
}

void require(bool holds, Status otherwise) {
  if (!holds) throw otherwise;
}

template <class T>
T& live(T* handle) {
  const auto found = objects.find(handle);
  require(found != objects.end() && dynamic_cast<T*>(found->second.get()), kInvalidHandle);
  return *handle;
}

template <class T>
void destroy(T* handle) {
  objects.erase(&live(handle));
}

// ---- Rules ----------------------------------------------------------------------------------

void refuse_in_capture() {
  if (!capture.stream) return;
  capture.is_valid = false;
  throw kCaptureUnsupported;
}

// Cleaning up is allowed after a fault, so that one test's fault does not leak into the next.
void require_context() { require(pushed_contexts > 0, kInvalidContext); }

void require_health() {
  require_context();
  require(machine.fault.empty(), kIllegalAddress);
}

void enqueue(Stream* stream, Work work) {
  require_health();
  (&live(stream) == capture.stream ? capture.nodes : stream->queue).push_back(std::move(work));
}

void drain(Stream& stream) {
  for (const Work& work : std::exchange(stream.queue, {})) {
    if (machine.fault.empty()) work();
  }
  require_health();
}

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

// ---- The calls ------------------------------------------------------------------------------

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
                                        {76, machine.capability % 10}};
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
  --primary_context_users;
}

void cuCtxPushCurrent(void* context) {
  require(context == &primary_context_users && primary_context_users > 0, kInvalidContext);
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
    ++machine.spinning_waits;
    drain(*stream);
  }
}

void cuMemGetInfo(size_t* free, size_t* total) {
  require_health();
  *total = machine.memory_bytes;
  *free = machine.memory_bytes - machine.allocated_bytes;
}

void cuMemAlloc(uint64_t* address, size_t size) {
  require_health();
  refuse_in_capture();
  require(size > 0, kInvalidValue);
  require((*address = allocate(size)), kOutOfMemory);
}

void cuMemFree(uint64_t address) {
  require_context();
  refuse_in_capture();
  require(release(address), kInvalidValue);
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

void cuStreamCreate(Stream** stream, unsigned) {
  require_health();
  *stream = create<Stream>();
}

void cuStreamDestroy(Stream* stream) { destroy(stream); }

void cuEventCreate(Event** event, unsigned flags) {
  require_health();
  *event = create<Event>();
  (*event)->sleeps = flags & 1;
}

void cuEventDestroy(Event* event) { destroy(event); }

void cuEventRecord(Event* event, Stream* stream) {
  require_health();
  live(event).stream = &live(stream);
}

void cuEventSynchronize(Event* event) {
  require_health();
  refuse_in_capture();
  machine.spinning_waits += !live(event).sleeps;
  if (event->stream) drain(live(event->stream));
}

void cuModuleLoadData(Module** module, const char* image) {
  require_health();
  refuse_in_capture();
  Elf64_Ehdr header;
  require(std::memcmp(image, ELFMAG, SELFMAG) == 0, kInvalidImage);
  std::memcpy(&header, image, sizeof header);
  require(header.e_machine == EM_CUDA, kInvalidImage);
  *module = create<Module>();
  (*module)->image.assign(image, header.e_shoff);
}

void cuModuleUnload(Module* module) {
  for (Function* function : live(module).functions) destroy(function);
  destroy(module);
}

void cuModuleGetFunction(Function** function, Module* module, const char* symbol) {
  const Kernel* kernel = find_kernel(symbol);
  require(kernel && live(module).image.find(symbol) != std::string::npos, kNotFound);
  module->functions.push_back(*function = create<Function>());
  (*function)->kernel = kernel;
}

void cuFuncSetAttribute(Function* function, int attribute, int value) {
  constexpr int kMaxDynamicSharedBytes = 8;
  require(attribute == kMaxDynamicSharedBytes && value >= 0 && value <= 99 << 10, kInvalidValue);
  live(function).most_shared_bytes = value;
}

void cuLaunchKernelEx(const LaunchConfig* config, Function* function, const u8* const* parameters,
                      void** extra) {
  constexpr int kProgrammaticStreamSerialization = 6;
  const auto& [grid, block, shared_bytes, stream, attributes, attribute_count] = *config;
  require(parameters && !extra && shared_bytes <= live(function).most_shared_bytes, kInvalidValue);
  require(grid[0] && grid[1] && grid[2] && grid[1] < 65536 && grid[2] < 65536, kInvalidValue);
  require(block[0] && block[0] <= 1024 && block[0] % kWarp == 0, kInvalidValue);
  require(block[1] == 1 && block[2] == 1, kNotSupported);
  Launch launch{function->kernel,
                {int(grid[0]), int(grid[1]), int(grid[2])},
                int(block[0]),
                shared_bytes,
                {parameters[0], parameters[0] + function->kernel->argument_bytes},
                false};
  for (unsigned i = 0; i < attribute_count; ++i) {
    require(attributes[i].id == kProgrammaticStreamSerialization, kInvalidValue);
    require(machine.capability >= 90, kNotSupported);
    launch.overlaps = attributes[i].value[0];
  }
  machine.direct_launches += stream != capture.stream;
  enqueue(stream, [launch] { run(launch); });
}

void cuStreamBeginCapture(Stream* stream, int) {
  require_health();
  require(!capture.stream, kIllegalState);
  capture.stream = &live(stream);
}

void cuStreamEndCapture(Stream* stream, Graph** graph) {
  require(&live(stream) == capture.stream, kIllegalState);
  Capture ended = std::exchange(capture, {});
  require(ended.is_valid, kCaptureInvalidated);
  *graph = create<Graph>();
  (*graph)->nodes = std::move(ended.nodes);
}

void cuGraphDestroy(Graph* graph) { destroy(graph); }

void cuGraphInstantiateWithFlags(GraphExec** exec, Graph* graph, unsigned long long flags) {
  require_health();
  require(flags == 0, kNotSupported);
  *exec = create<GraphExec>();
  (*exec)->nodes = live(graph).nodes;
}

void cuGraphExecDestroy(GraphExec* exec) { destroy(exec); }

void cuGraphLaunch(GraphExec* exec, Stream* stream) {
  refuse_in_capture();
  ++machine.graph_launches;
  enqueue(stream, [nodes = &live(exec).nodes] {
    for (const Work& node : *nodes) {
      if (machine.fault.empty()) node();
    }
  });
}

// ---- The table ------------------------------------------------------------------------------

template <auto kCall, class... Arguments>
void* entry_point(void (*)(Arguments...)) {
  return reinterpret_cast<void*>(+[](Arguments... arguments) -> int {
    const std::lock_guard<std::mutex> lock(one_call_at_a_time);
    try {
      kCall(arguments...);
      return kSuccess;
    } catch (const Status status) {
      return status;
    }
  });
}

#define CALL(name) {#name, entry_point<name>(name)}

const std::map<std::string_view, void*> kCalls = {
    CALL(cuCtxPopCurrent),
    CALL(cuCtxPushCurrent),
    CALL(cuCtxSynchronize),
    CALL(cuDeviceGet),
    CALL(cuDeviceGetAttribute),
    CALL(cuDeviceGetName),
    CALL(cuDevicePrimaryCtxRelease),
    CALL(cuDevicePrimaryCtxRetain),
    CALL(cuDriverGetVersion),
    CALL(cuEventCreate),
    CALL(cuEventDestroy),
    CALL(cuEventRecord),
    CALL(cuEventSynchronize),
    CALL(cuFuncSetAttribute),
    CALL(cuGraphDestroy),
    CALL(cuGraphExecDestroy),
    CALL(cuGraphInstantiateWithFlags),
    CALL(cuGraphLaunch),
    CALL(cuInit),
    CALL(cuLaunchKernelEx),
    CALL(cuMemAlloc),
    CALL(cuMemFree),
    CALL(cuMemFreeHost),
    CALL(cuMemGetInfo),
    CALL(cuMemHostAlloc),
    CALL(cuMemcpyDtoHAsync),
    CALL(cuMemcpyHtoDAsync),
    CALL(cuMemsetD8Async),
    CALL(cuModuleGetFunction),
    CALL(cuModuleLoadData),
    CALL(cuModuleUnload),
    CALL(cuStreamBeginCapture),
    CALL(cuStreamCreate),
    CALL(cuStreamDestroy),
    CALL(cuStreamEndCapture),
};

}  // namespace
}  // namespace edgespec::emulator

using edgespec::emulator::machine;

ES_EXPORT int cuGetProcAddress_v2(const char* symbol, void** function, int, uint64_t, int* found) {
  const auto call = edgespec::emulator::kCalls.find(symbol);
  *function = call == edgespec::emulator::kCalls.end() ? nullptr : call->second;
  if (found) *found = *function ? 0 : 1;
  return 0;
}

// ---- For tests ------------------------------------------------------------------------------

ES_EXPORT int64_t* es_emulator_variable(const char* name) {
#define VARIABLE(field)    \
  {                        \
    #field, &machine.field \
  }
  const std::map<std::string_view, int64_t*> variables = {
      VARIABLE(allocated_bytes),  VARIABLE(capability),      VARIABLE(direct_launches),
      VARIABLE(downloaded_bytes), VARIABLE(driver_version),  VARIABLE(graph_launches),
      VARIABLE(init_status),      VARIABLE(integrated),      VARIABLE(l2_bytes),
      VARIABLE(memory_bytes),     VARIABLE(multiprocessors), VARIABLE(seed),
      VARIABLE(spinning_waits),   VARIABLE(forbidden_start), VARIABLE(forbidden_end),
  };
  return variables.count(name) ? variables.at(name) : nullptr;
}

ES_EXPORT void es_emulator_delete_line(const char* file, int line) {
  machine.deleted_file = file;
  machine.deleted_line = line;
}

ES_EXPORT const char* es_emulator_fault() { return machine.fault.c_str(); }
ES_EXPORT void es_emulator_forget_fault() { machine.fault.clear(); }
