// A GPU thread is a fiber. swapcontext() makes a system call, and would be fifty times slower.
#pragma once

#include <cstdint>

// Saves this stack in *from and continues the one in `to`.
extern "C" void es_switch_stack(void** from, void* to);

namespace edgespec::emulator {

// A stack that calls `entry`, which must not return.
inline void* new_stack(uint8_t* top, void (*entry)()) {
  constexpr int kSavedRegisters = 6;
  void** stack = reinterpret_cast<void**>(top) - 2;
  stack[0] = reinterpret_cast<void*>(entry);
  stack[1] = nullptr;
  return stack - kSavedRegisters;
}

}  // namespace edgespec::emulator
