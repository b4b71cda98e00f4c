// The shipped CUDA sources, compiled for the host: each variant that tuning.py can ask for.
#include "catalogue.h"

#include <cxxabi.h>

#include <cstdlib>

#define ES_EMULATED
#include "../cuda/attention.cuh"
#include "../cuda/bandwidth.cuh"
#include "../cuda/embed.cuh"
#include "../cuda/experts.cuh"
#include "../cuda/linear.cuh"
#include "../cuda/sampler.cuh"
#include "../cuda/top_k.cuh"

namespace edgespec::emulator {
namespace {

template <class Arguments>
Arguments arguments_of(void (*)(Arguments));

template <auto kFunction>
Kernel kernel(const char* name) {
  using Arguments = decltype(arguments_of(kFunction));
  const auto run = [](const void* bytes) { kFunction(*static_cast<const Arguments*>(bytes)); };
  return {name, run, sizeof(Arguments)};
}

#define KERNEL(...) kernel<__VA_ARGS__>(#__VA_ARGS__)

const Kernel kKernels[] = {
    KERNEL(embed<4>),
    KERNEL(embed<8>),
    KERNEL(embed<16>),
    KERNEL(embed<32>),
    KERNEL(prepare_rows<4>),
    KERNEL(prepare_rows<8>),
    KERNEL(prepare_rows<16>),
    KERNEL(prepare_rows<32>),
    KERNEL(linear<4, 32, 8, 1, 4>),
    KERNEL(linear<4, 32, 16, 1, 4>),
    KERNEL(linear<4, 32, 32, 2, 4>),
    KERNEL(linear<4, 32, 64, 2, 2>),
    KERNEL(linear<4, 64, 8, 1, 4>),
    KERNEL(linear<4, 64, 16, 1, 4>),
    KERNEL(linear<4, 64, 32, 2, 4>),
    KERNEL(linear<4, 64, 64, 2, 3>),
    KERNEL(linear<4, 128, 8, 1, 4>),
    KERNEL(linear<4, 128, 16, 1, 4>),
    KERNEL(linear<4, 128, 32, 2, 4>),
    KERNEL(linear<4, 128, 64, 2, 3>),
    KERNEL(linear<8, 32, 8, 1, 3>),
    KERNEL(linear<8, 32, 16, 1, 3>),
    KERNEL(linear<8, 32, 32, 2, 3>),
    KERNEL(linear<8, 32, 64, 2, 2>),
    KERNEL(linear<8, 64, 8, 1, 3>),
    KERNEL(linear<8, 64, 16, 1, 3>),
    KERNEL(linear<8, 64, 32, 2, 3>),
    KERNEL(linear<8, 64, 64, 2, 2>),
    KERNEL(linear<8, 128, 8, 1, 3>),
    KERNEL(linear<8, 128, 16, 1, 3>),
    KERNEL(linear<8, 128, 32, 2, 3>),
    KERNEL(linear<8, 128, 64, 2, 2>),
    KERNEL(linear<16, 32, 8, 1, 3>),
    KERNEL(linear<16, 32, 16, 1, 3>),
    KERNEL(linear<16, 32, 32, 2, 3>),
    KERNEL(linear<16, 32, 64, 2, 3>),
    KERNEL(linear<32, 32, 8, 1, 3>),
    KERNEL(linear<32, 32, 16, 1, 3>),
    KERNEL(linear<32, 32, 32, 2, 3>),
    KERNEL(linear<32, 32, 64, 2, 3>),
    KERNEL(activate_experts<4>),
    KERNEL(activate_experts<8>),
    KERNEL(activate_experts<16>),
    KERNEL(activate_experts<32>),
    KERNEL(contract_experts<4, 64, 8, 1, 6>),
    KERNEL(contract_experts<4, 64, 16, 1, 6>),
    KERNEL(contract_experts<4, 64, 32, 2, 6>),
    KERNEL(contract_experts<4, 64, 64, 2, 5>),
    KERNEL(contract_experts<8, 32, 8, 1, 4>),
    KERNEL(contract_experts<8, 32, 16, 1, 4>),
    KERNEL(contract_experts<8, 32, 32, 2, 4>),
    KERNEL(contract_experts<8, 32, 64, 2, 4>),
    KERNEL(contract_experts<16, 32, 8, 1, 3>),
    KERNEL(contract_experts<16, 32, 16, 1, 3>),
    KERNEL(contract_experts<16, 32, 32, 2, 3>),
    KERNEL(contract_experts<16, 32, 64, 2, 3>),
    KERNEL(contract_experts<32, 32, 8, 1, 3>),
    KERNEL(contract_experts<32, 32, 16, 1, 3>),
    KERNEL(contract_experts<32, 32, 32, 2, 3>),
    KERNEL(contract_experts<32, 32, 64, 2, 3>),
    KERNEL(project_experts<4, 64, 8, 1, 4>),
    KERNEL(project_experts<4, 64, 16, 1, 4>),
    KERNEL(project_experts<4, 64, 32, 2, 4>),
    KERNEL(project_experts<4, 64, 64, 2, 3>),
    KERNEL(project_experts<8, 32, 8, 1, 3>),
    KERNEL(project_experts<8, 32, 16, 1, 3>),
    KERNEL(project_experts<8, 32, 32, 2, 3>),
    KERNEL(project_experts<8, 32, 64, 2, 2>),
    KERNEL(project_experts<16, 32, 8, 1, 3>),
    KERNEL(project_experts<16, 32, 16, 1, 3>),
    KERNEL(project_experts<16, 32, 32, 2, 3>),
    KERNEL(project_experts<16, 32, 64, 2, 3>),
    KERNEL(project_experts<32, 32, 8, 1, 3>),
    KERNEL(project_experts<32, 32, 16, 1, 3>),
    KERNEL(project_experts<32, 32, 32, 2, 3>),
    KERNEL(project_experts<32, 32, 64, 2, 3>),
    KERNEL(route),
    KERNEL(write_kv<16>),
    KERNEL(write_kv<32>),
    KERNEL(attend<16, 8>),
    KERNEL(attend<16, 32>),
    KERNEL(attend<32, 8>),
    KERNEL(attend<32, 32>),
    KERNEL(keep_path),
    KERNEL(copy_slots),
    KERNEL(top_k),
    KERNEL(sample),
    KERNEL(read_memory),
};

}  // namespace

const Kernel* find_kernel(const std::string& symbol) {
  char* demangled = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
  const std::string signature = demangled ? demangled : "";
  std::free(demangled);
  for (const Kernel& known : kKernels) {
    if (signature.find(std::string("edgespec::") + known.name + "(") != std::string::npos)
      return &known;
  }
  return nullptr;
}

}  // namespace edgespec::emulator
