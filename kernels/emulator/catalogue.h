#pragma once

#include <string>

#include "threads.h"

namespace edgespec::emulator {

// The host's build of the kernel that a cubin calls `symbol`, or null.
const Kernel* find_kernel(const std::string& symbol);

// By its name in C++, or null.
const Kernel* find_product(const std::string& name);

template <class Arguments>
Arguments arguments_of(void (*)(Arguments));

template <auto kFunction>
constexpr Kernel kernel(const char* name) {
  using Arguments = decltype(arguments_of(kFunction));
  const auto run = [](const void* bytes) { kFunction(*static_cast<const Arguments*>(bytes)); };
  return {name, run, sizeof(Arguments)};
}

#define KERNEL(...) kernel<__VA_ARGS__>(#__VA_ARGS__),

template <size_t kCount>
const Kernel* find_among(const Kernel (&kernels)[kCount], const std::string& name) {
  for (const Kernel& known : kernels) {
    if (name == known.name) return &known;
  }
  return nullptr;
}

}  // namespace edgespec::emulator
