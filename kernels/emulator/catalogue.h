#pragma once

#include <string>

#include "threads.h"

namespace edgespec::emulator {

// The host's build of the kernel that a cubin calls `symbol`, or null.
const Kernel* find_kernel(const std::string& symbol);

}  // namespace edgespec::emulator
