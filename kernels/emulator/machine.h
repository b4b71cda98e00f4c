// The emulated GPU's settings and counters, which tests reach through es_emulator_variable().
#pragma once

#include <cstdint>
#include <string>

namespace edgespec::emulator {

struct Machine {
  // A small GPU by default, with the rules of overlapping kernels in force.
  int64_t capability = 90, multiprocessors = 4, integrated = 0, l2_bytes = 4 << 20;
  int64_t memory_bytes = int64_t{8} << 30;
  int64_t driver_version = 13000;
  int64_t init_status = 0;
  int64_t seed = 0;  // of the order of blocks, warps and lanes

  // Reading or prefetching these device addresses is a fault.
  int64_t forbidden_start = 0, forbidden_end = 0;

  int64_t allocated_bytes = 0, downloaded_bytes = 0;
  int64_t direct_launches = 0, graph_launches = 0, spinning_waits = 0;

  // The barrier or wait on this line does nothing, as if it had been deleted.
  std::string deleted_file;
  int64_t deleted_line = 0;

  // Why a kernel was stopped. As on a GPU, every later call fails.
  std::string fault;
};

extern Machine machine;

}  // namespace edgespec::emulator
