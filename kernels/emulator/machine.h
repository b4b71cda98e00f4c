// The emulated GPU's settings and counters, which tests reach through es_emulator_variable().
#pragma once

#include <cstdint>
#include <string>

namespace edgespec::emulator {

// Of a multiprocessor's shared memory, for each block.
constexpr int kReservedSharedBytes = 1024;

// A small GPU by default, with the rules of overlapping kernels in force.
#define ES_MACHINE_SETTINGS(X)                                            \
  X(capability, 90)                                                       \
  X(multiprocessors, 4)                                                   \
  X(integrated, 0)                                                        \
  X(l2_bytes, 4 << 20)                                                    \
  X(shared_bytes, 100 << 10) /* of a multiprocessor */                    \
  X(memory_bytes, int64_t{8} << 30)                                       \
  X(largest_allocation, int64_t{8} << 30)                                 \
  X(failing_allocations, 0) /* so many of the next ones */                \
  X(driver_version, 13000)                                                \
  X(init_status, 0)                                                       \
  X(seed, 0)            /* of the order of blocks, warps and lanes */     \
  X(forbidden_start, 0) /* reading or prefetching from here is a fault */ \
  X(forbidden_end, 0)                                                     \
  X(watched_start, 0) /* loads from here count in watched_bytes too */    \
  X(watched_end, 0)

#define ES_MACHINE_VARIABLES(X)                        \
  ES_MACHINE_SETTINGS(X)                               \
  X(allocated_bytes, 0)                                \
  X(downloaded_bytes, 0)                               \
  X(loaded_bytes, 0) /* from global memory, by lane */ \
  X(watched_bytes, 0)                                  \
  X(mma, 0) /* by warp */                              \
  X(direct_launches, 0)                                \
  X(graph_launches, 0)                                 \
  X(host_waits, 0)                                     \
  X(spinning_waits, 0)                                 \
  X(polls, 0)                                          \
  X(context_resets, 0)

struct Machine {
#define ES_DECLARE(name, value) int64_t name = value;
  ES_MACHINE_VARIABLES(ES_DECLARE)
#undef ES_DECLARE

  // The barrier or wait on this line does nothing, as if it had been deleted.
  std::string deleted_file;
  int64_t deleted_line = 0;

  // Why a kernel was stopped. As on a GPU, every later call fails.
  std::string fault;
};

extern Machine machine;

}  // namespace edgespec::emulator
