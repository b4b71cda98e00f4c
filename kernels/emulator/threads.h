// Runs a launch: its blocks one after another, in a random order, and their threads as fibers.
#pragma once

#include <cstddef>
#include <vector>

#include "../cuda/types.cuh"

namespace edgespec::emulator {

struct Kernel {
  const char* name;
  void (*run)(const void* arguments);
  size_t argument_bytes;
};

struct Launch {
  const Kernel* kernel;
  Index3 grid;
  int threads;
  size_t shared_bytes;
  std::vector<u8> arguments;
  bool overlaps;
};

// On a fault, stops and sets machine.fault.
void run(const Launch& launch);

// ---- For the running thread -----------------------------------------------------------------

// A line of a kernel's source.
struct Site {
  Site(const char* in = __builtin_FILE(), int at = __builtin_LINE()) : file(in), line(at) {}
  const char* file;
  int line;
};

// What a lane brings to an instruction of the whole warp, and takes from it.
struct Operands {
  Words4 a;
  Floats4 sums;
  u32 b[2];
};
using WarpInstruction = void (*)(Operands* lanes);

struct Position {
  int thread;
  Index3 block, grid;
};
extern Position position;

Operands& own_operands();
void join_warp(WarpInstruction instruction);
void warp_barrier(Site site);
void block_barrier(Site site);
void await_previous(Site site);
void publish_block();

// The host's address of what a kernel accesses, once every check has passed.
const void* readable(const void* address, size_t size, size_t alignment);
void* writable(void* address, size_t size, size_t alignment);
void* atomic_word(void* address);
void check_prefetch(const void* address);
void require_shared(const void* address);

void start_copy(void* to, const void* from);
void commit_copy_group();
void finish_copies(int pending_groups, Site site);

}  // namespace edgespec::emulator
