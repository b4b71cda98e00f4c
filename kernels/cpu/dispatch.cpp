// Finds the instruction sets that this CPU has.
#include <cstring>
#include <vector>

#include "kernel_table.h"

#if defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace edgespec {

// clang-format off
namespace avx512_vnni { extern const KernelTable kKernels; }
namespace avx512 { extern const KernelTable kKernels; }
namespace avx2 { extern const KernelTable kKernels; }
namespace neon_i8mm { extern const KernelTable kKernels; }
namespace neon_dot { extern const KernelTable kKernels; }
namespace portable { extern const KernelTable kKernels; }
// clang-format on

namespace {

std::vector<const KernelTable*> detect() {
  std::vector<const KernelTable*> tables;
#if defined(__x86_64__)
  // Every CPU with AVX2 and FMA also has F16C.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef ES_AVX512_STAND_IN
  if (has_avx2) tables.push_back(&avx512_vnni::kKernels);
#else
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512vnni")) tables.push_back(&avx512_vnni::kKernels);
    tables.push_back(&avx512::kKernels);
  }
#endif
  if (has_avx2) tables.push_back(&avx2::kKernels);
#elif defined(__aarch64__)
#ifdef ES_HAS_I8MM
  if (getauxval(AT_HWCAP2) & HWCAP2_I8MM) tables.push_back(&neon_i8mm::kKernels);
#endif
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) tables.push_back(&neon_dot::kKernels);
#endif
  tables.push_back(&portable::kKernels);
  return tables;
}

}  // namespace

const KernelTable* supported_kernels(int index) {
  static const std::vector<const KernelTable*> tables = detect();
  return index >= 0 && index < static_cast<int>(tables.size()) ? tables[index] : nullptr;
}

const KernelTable* find_kernels(const char* name) {
  for (int index = 0; const KernelTable* table = supported_kernels(index); ++index) {
    if (std::strcmp(table->name, name) == 0) return table;
  }
  return nullptr;
}

}  // namespace edgespec
