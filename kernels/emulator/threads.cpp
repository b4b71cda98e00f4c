#include "threads.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <unordered_map>

#include "fiber.h"
#include "machine.h"
#include "memory.h"
#include "races.h"

namespace edgespec::emulator {

Position position;

namespace {

constexpr int kMostThreads = 1024;
// Not a power of two, or the tops of all stacks would compete for one set of the cache.
constexpr size_t kStackBytes = (64 << 10) + 320;

struct Copy {
  size_t offset;
  Words4 bytes;
  int group;
};

enum class State { kInWarpInstruction, kAtBarrier, kFinished };

struct Thread {
  void* stack;
  State state;
  WarpInstruction instruction;
  bool has_awaited_previous;
  int copy_groups;
  std::vector<Copy> copies;
};

Thread threads[kMostThreads];
Operands operands[kMostThreads];
const std::unique_ptr<uint8_t[]> stacks(new uint8_t[kMostThreads * kStackBytes]);
void* scheduler_stack;
int lane_order[kWarp], turn;

const Launch* launch;
int64_t launch_number;
std::vector<uint8_t> shared;
RaceDetector races;
// Since the last barrier: whether a thread wrote global memory, and whether one published it.
bool wrote_global, published;
// Since then too: which thread wrote at each global address.
std::unordered_map<uint64_t, int> global_writers;

Thread& self() { return threads[position.thread]; }

void record_fault(const std::string& reason) {
  const Index3 b = position.block;
  machine.fault = std::string(launch->kernel->name) + ", block (" + std::to_string(b.x) + ", " +
                  std::to_string(b.y) + ", " + std::to_string(b.z) + "), thread " +
                  std::to_string(position.thread) + ": " + reason;
}

[[noreturn]] __attribute__((noinline, cold)) void fault(const char* reason) {
  record_fault(reason);
  es_switch_stack(&self().stack, scheduler_stack);
  __builtin_unreachable();
}

// Continues with the warp's next lane, or with the scheduler after the last.
void pass_on(void** own_stack) {
  const int first = position.thread / kWarp * kWarp;
  while (++turn < kWarp) {
    if (threads[first + lane_order[turn]].state == State::kFinished) continue;
    position.thread = first + lane_order[turn];
    return es_switch_stack(own_stack, self().stack);
  }
  if (own_stack != &scheduler_stack) es_switch_stack(own_stack, scheduler_stack);
}

void wait_in(State state) {
  self().state = state;
  pass_on(&self().stack);
}

void thread_main() {
  launch->kernel->run(launch->arguments.data());
  if (!self().has_awaited_previous) fault("it ended without waiting for the previous kernel");
  if (!self().copies.empty()) fault("it ended with copies in flight");
  wait_in(State::kFinished);
}

// Runs a warp until it has finished or reached a barrier, and says whether it reached one.
bool run_warp(int warp) {
  Thread* const lanes = threads + warp * kWarp;
  for (;;) {
    position.thread = warp * kWarp;
    turn = -1;
    pass_on(&scheduler_stack);
    if (!machine.fault.empty()) return false;
    int joined = 0, at_barrier = 0;
    for (int lane = 0; lane < kWarp; ++lane) {
      const bool has_joined = lanes[lane].state == State::kInWarpInstruction;
      joined += has_joined ? (lanes[lane].instruction == lanes[0].instruction ? 1 : 100) : 0;
      at_barrier += lanes[lane].state == State::kAtBarrier;
    }
    if (joined == 0) return at_barrier > 0;
    if (joined != kWarp) {
      record_fault("its warp diverged at an instruction that needs all lanes");
      return false;
    }
    lanes[0].instruction(operands + warp * kWarp);
  }
}

// One warp runs as far ahead as it can before the next starts: the worst case for a race.
void run_block(std::mt19937& random) {
  shared.assign(launch->shared_bytes, 0xff);
  races.begin_block(launch->shared_bytes);
  for (int i = 0; i < launch->threads; ++i) {
    Thread& thread = threads[i];
    thread.stack = new_stack(stacks.get() + (i + 1) * kStackBytes, thread_main);
    thread.state = State::kAtBarrier;
    thread.has_awaited_previous = !launch->overlaps;
    thread.copy_groups = 0;
    thread.copies.clear();
  }
  std::vector<int> warps(launch->threads / kWarp);
  std::iota(warps.begin(), warps.end(), 0);
  for (bool at_barrier = true; at_barrier;) {
    at_barrier = wrote_global = published = false;
    if (!global_writers.empty()) global_writers = {};
    std::shuffle(warps.begin(), warps.end(), random);
    std::shuffle(lane_order, lane_order + kWarp, random);
    for (const int warp : warps) {
      at_barrier |= run_warp(warp);
      if (!machine.fault.empty()) return;
    }
    races.block_barrier();
  }
}

bool is_deleted(Site site) {
  return site.line == machine.deleted_line &&
         machine.deleted_file == std::strrchr(site.file, '/') + 1;
}

uint8_t* shared_bytes(uint64_t address, size_t size) {
  if (offset_of(address) + size > shared.size()) fault("an access lies outside shared memory");
  return shared.data() + offset_of(address);
}

Allocation& global_allocation(uint64_t address, size_t size) {
  Allocation* allocation = find_allocation(address, size);
  if (!allocation) fault("an access lies outside every allocation");
  if (address + size > uint64_t(machine.forbidden_start) &&
      address < uint64_t(machine.forbidden_end)) {
    fault("it touched forbidden memory");
  }
  return *allocation;
}

uint64_t aligned(const void* address, size_t alignment) {
  const uint64_t number = reinterpret_cast<uint64_t>(address);
  if (number & (alignment - 1)) fault("an access is misaligned");
  return number;
}

uint8_t* global_for_writing(uint64_t address, size_t size) {
  Allocation& allocation = global_allocation(address, size);
  if (!self().has_awaited_previous) fault("it wrote while the previous kernel may be running");
  allocation.last_writer = launch_number;
  return allocation.bytes + offset_of(address);
}

}  // namespace

void run(const Launch& what) {
  launch = &what;
  ++launch_number;
  std::mt19937 random(machine.seed++);
  std::iota(lane_order, lane_order + kWarp, 0);
  const Index3 grid = position.grid = what.grid;
  std::vector<int> blocks(grid.x * grid.y * grid.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), random);
  for (const int block : blocks) {
    position.block = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
    run_block(random);
    if (!machine.fault.empty()) return;
  }
}

Operands& own_operands() { return operands[position.thread]; }

void join_warp(WarpInstruction instruction) {
  self().instruction = instruction;
  wait_in(State::kInWarpInstruction);
}

void warp_barrier(Site site) {
  if (!is_deleted(site)) join_warp([](Operands*) { races.warp_barrier(position.thread / kWarp); });
}

void block_barrier(Site site) {
  if (!is_deleted(site)) wait_in(State::kAtBarrier);
}

void await_previous(Site site) { self().has_awaited_previous |= !is_deleted(site); }

void publish_block() {
  if (wrote_global) fault("it published its block's writes with no barrier after them");
  published = true;
}

const void* readable(const void* pointer, size_t size, size_t alignment) {
  const uint64_t address = aligned(pointer, alignment);
  if (is_shared(address)) {
    const uint8_t* bytes = shared_bytes(address, size);
    if (!races.read(position.thread, offset_of(address), size)) fault("a read races with a write");
    return bytes;
  }
  const Allocation& allocation = global_allocation(address, size);
  machine.loaded_bytes += size;
  if (address >= uint64_t(machine.watched_start) && address < uint64_t(machine.watched_end)) {
    machine.watched_bytes += size;
  }
  if (allocation.last_writer == launch_number) {
    const auto writer = global_writers.find(address);
    if (writer != global_writers.end() && writer->second != position.thread) {
      fault("it read another thread's write with no barrier between them");
    }
  }
  if (!self().has_awaited_previous && allocation.last_writer >= launch_number - 1) {
    fault("it read what the previous kernel may still be writing");
  }
  return allocation.bytes + offset_of(address);
}

void* writable(void* pointer, size_t size, size_t alignment) {
  const uint64_t address = aligned(pointer, alignment);
  if (is_shared(address)) {
    uint8_t* bytes = shared_bytes(address, size);
    if (!races.write(position.thread, offset_of(address), size)) fault("a write races");
    return bytes;
  }
  if (published) fault("it wrote after its block's writes were published");
  wrote_global = true;
  if (global_writers.emplace(address, position.thread).first->second != position.thread) {
    fault("it overwrote another thread's write with no barrier between them");
  }
  return global_for_writing(address, size);
}

void* atomic_word(void* pointer) {
  const uint64_t address = aligned(pointer, 4);
  if (!is_shared(address)) return global_for_writing(address, 4);
  uint8_t* bytes = shared_bytes(address, 4);
  if (!races.update_atomically(position.thread, offset_of(address))) fault("an atomic races");
  return bytes;
}

void check_prefetch(const void* address) { global_allocation(aligned(address, 1), 1); }

void require_shared(const void* address) {
  if (!is_shared(aligned(address, 1)))
    fault("an instruction for shared memory got another address");
}

// Until the copy is awaited, its destination holds NaN.
void start_copy(void* to, const void* from) {
  require_shared(to);
  check_prefetch(from);
  Copy copy{offset_of(aligned(to, 16)), {}, self().copy_groups};
  std::memcpy(&copy.bytes, readable(from, 16, 16), 16);
  std::memset(writable(to, 16, 16), 0xff, 16);
  self().copies.push_back(copy);
}

void commit_copy_group() { ++self().copy_groups; }

void finish_copies(int pending_groups, Site site) {
  if (is_deleted(site)) return;
  std::vector<Copy>& copies = self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < self().copy_groups - pending_groups; ++copy) {
    void* to = reinterpret_cast<void*>(kSharedBase + copy->offset);
    std::memcpy(writable(to, 16, 16), &copy->bytes, 16);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace edgespec::emulator
