// The matrix products: each variant that tuning.py can ask for. They take long to compile, so they
// are apart from the other kernels.
#include "catalogue.h"

#define ES_EMULATED
#include "../cuda/embed.cuh"
#include "../cuda/experts.cuh"
#include "../cuda/head.cuh"
#include "../cuda/linear.cuh"
#include "../cuda/narrow_experts.cuh"

namespace edgespec::emulator {
namespace {

#define WITH_STAGES(name, ...) \
  KERNEL(name<__VA_ARGS__, 2>) \
  KERNEL(name<__VA_ARGS__, 3>) \
  KERNEL(name<__VA_ARGS__, 4>) KERNEL(name<__VA_ARGS__, 5>) KERNEL(name<__VA_ARGS__, 6>)
#define USUAL_ROWS(...)          \
  WITH_STAGES(__VA_ARGS__, 8, 1) \
  WITH_STAGES(__VA_ARGS__, 16, 1) WITH_STAGES(__VA_ARGS__, 32, 2) WITH_STAGES(__VA_ARGS__, 64, 2)
#define TUNED_ROWS(...)           \
  WITH_STAGES(__VA_ARGS__, 8, 2)  \
  WITH_STAGES(__VA_ARGS__, 16, 2) \
  WITH_STAGES(__VA_ARGS__, 32, 1) WITH_STAGES(__VA_ARGS__, 24, 2) WITH_STAGES(__VA_ARGS__, 48, 2)
#define DENSE(...) \
  KERNEL(embed<__VA_ARGS__>) USUAL_ROWS(linear, __VA_ARGS__) USUAL_ROWS(head, __VA_ARGS__)
#define FORMAT(...) DENSE(__VA_ARGS__) USUAL_ROWS(multiply_experts, __VA_ARGS__)
#define NARROW(...) WITH_STAGES(accumulate_experts, __VA_ARGS__)
#define EXPORTED(...) FORMAT(__VA_ARGS__) TUNED_ROWS(linear, __VA_ARGS__)

// clang-format off
constexpr Kernel kProducts[] = {
    EXPORTED(4, 64) EXPORTED(4, 128) EXPORTED(8, 32) EXPORTED(16, 32) EXPORTED(32, 32)
    FORMAT(4, 32) FORMAT(8, 64) FORMAT(8, 128)
    NARROW(4, 32) NARROW(4, 64) NARROW(8, 32) NARROW(8, 64) NARROW(16, 32) NARROW(32, 32)
};
// clang-format on

}  // namespace

const Kernel* find_product(const std::string& name) { return find_among(kProducts, name); }

}  // namespace edgespec::emulator
