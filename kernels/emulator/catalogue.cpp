// The shipped CUDA sources, compiled for the host: each variant that tuning.py can ask for.
#include "catalogue.h"

#include <cxxabi.h>

#include <cstdlib>

#define ES_EMULATED
#include "../cuda/activate_experts.cuh"
#include "../cuda/attention.cuh"
#include "../cuda/bandwidth.cuh"
#include "../cuda/combine_experts.cuh"
#include "../cuda/embed.cuh"
#include "../cuda/experts.cuh"
#include "../cuda/finish_attention.cuh"
#include "../cuda/instructions.cuh"
#include "../cuda/linear.cuh"
#include "../cuda/move_slots.cuh"
#include "../cuda/narrow_experts.cuh"
#include "../cuda/norm.cuh"
#include "../cuda/predict.cuh"
#include "../cuda/prepare.cuh"
#include "../cuda/routing.cuh"
#include "../cuda/sampler.cuh"
#include "../cuda/states.cuh"
#include "../cuda/survey.cuh"

namespace edgespec::emulator {
namespace {

template <class Arguments>
Arguments arguments_of(void (*)(Arguments));

template <auto kFunction>
constexpr Kernel kernel(const char* name) {
  using Arguments = decltype(arguments_of(kFunction));
  const auto run = [](const void* bytes) { kFunction(*static_cast<const Arguments*>(bytes)); };
  return {name, run, sizeof(Arguments)};
}

#define KERNEL(...) kernel<__VA_ARGS__>(#__VA_ARGS__),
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
constexpr Kernel kKernels[] = {
    EXPORTED(4, 64) EXPORTED(4, 128) EXPORTED(8, 32) EXPORTED(16, 32) EXPORTED(32, 32)
    FORMAT(4, 32) FORMAT(8, 64) FORMAT(8, 128)
    NARROW(4, 32) NARROW(4, 64) NARROW(8, 32) NARROW(8, 64) NARROW(16, 32) NARROW(32, 32)
    KERNEL(route) KERNEL(activate_experts) KERNEL(combine_experts)
    KERNEL(write_kv<16>) KERNEL(attend<16, 1>) KERNEL(attend<16, 2>)
    KERNEL(write_kv<32>) KERNEL(attend<32, 1>) KERNEL(attend<32, 2>)
    KERNEL(attend_with_options<16, 1>) KERNEL(attend_with_options<16, 2>)
    KERNEL(attend_with_options<32, 1>) KERNEL(attend_with_options<32, 2>)
    KERNEL(finish_attention) KERNEL(finish_attention_with_options)
    KERNEL(keep_path) KERNEL(copy_slots) KERNEL(input) KERNEL(tap) KERNEL(norm_rows)
    KERNEL(prepare_rows) KERNEL(predict) KERNEL(survey) KERNEL(accept)
    KERNEL(read_memory) KERNEL(try_instructions)
};
// clang-format on

}  // namespace

const Kernel* find_kernel(const std::string& symbol) {
  char* demangled = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
  const std::string signature = demangled ? demangled : "";
  std::free(demangled);
  const size_t start = signature.find("::") + 2;
  const std::string name = signature.substr(start, signature.find('(') - start);
  for (const Kernel& known : kKernels) {
    if (name == known.name) return &known;
  }
  return nullptr;
}

}  // namespace edgespec::emulator
