// The driver's calls for streams, events, modules, launches and graphs.
#include <elf.h>

#include <algorithm>
#include <cstring>

#include "catalogue.h"
#include "driver.h"

namespace edgespec::emulator {
namespace {

struct Graph : Object {
  std::vector<Work> nodes;
};
struct GraphExec : Object {
  std::vector<Work> nodes;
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
  ++machine.host_waits;
  machine.spinning_waits += !live(event).sleeps;
  if (event->stream) drain(live(event->stream));
}

// Work runs only while the host waits, so a poll finds it done only if there was none.
void cuEventQuery(Event* event) {
  require_health();
  refuse_in_capture();
  ++machine.polls;
  require(!live(event).stream || live(event->stream).queue.empty(), kNotReady);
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
  require(attribute == kMaxDynamicSharedBytes && value >= 0, kInvalidValue);
  require(value <= machine.shared_bytes - kReservedSharedBytes, kInvalidValue);
  live(function).most_shared_bytes = value;
}

// Registers are not modelled.
void cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Function* function, int threads,
                                                 size_t shared_bytes) {
  require(shared_bytes <= live(function).most_shared_bytes, kInvalidValue);
  *blocks =
      std::min<int>(1536 / threads, machine.shared_bytes / (shared_bytes + kReservedSharedBytes));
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

const Calls kCalls = {
    ES_CALL(cuEventCreate),
    ES_CALL(cuEventDestroy),
    ES_CALL(cuEventQuery),
    ES_CALL(cuEventRecord),
    ES_CALL(cuEventSynchronize),
    ES_CALL(cuFuncSetAttribute),
    ES_CALL(cuGraphDestroy),
    ES_CALL(cuGraphExecDestroy),
    ES_CALL(cuGraphInstantiateWithFlags),
    ES_CALL(cuGraphLaunch),
    ES_CALL(cuLaunchKernelEx),
    ES_CALL(cuModuleGetFunction),
    ES_CALL(cuModuleLoadData),
    ES_CALL(cuModuleUnload),
    ES_CALL(cuOccupancyMaxActiveBlocksPerMultiprocessor),
    ES_CALL(cuStreamBeginCapture),
    ES_CALL(cuStreamCreate),
    ES_CALL(cuStreamDestroy),
    ES_CALL(cuStreamEndCapture),
};

}  // namespace
}  // namespace edgespec::emulator
