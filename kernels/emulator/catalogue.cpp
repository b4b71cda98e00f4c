// The shipped CUDA sources, compiled for the host.
#include "catalogue.h"

#include <cxxabi.h>

#include <cstdlib>

#define ES_EMULATED
#include "../cuda/activate_experts.cuh"
#include "../cuda/attention.cuh"
#include "../cuda/bandwidth.cuh"
#include "../cuda/combine_experts.cuh"
#include "../cuda/convolution.cuh"
#include "../cuda/delta_net.cuh"
#include "../cuda/encoder_attention.cuh"
#include "../cuda/encoder_linear.cuh"
#include "../cuda/encoder_values.cuh"
#include "../cuda/finish_attention.cuh"
#include "../cuda/gate.cuh"
#include "../cuda/instructions.cuh"
#include "../cuda/move_slots.cuh"
#include "../cuda/norm.cuh"
#include "../cuda/predict.cuh"
#include "../cuda/prepare.cuh"
#include "../cuda/routing.cuh"
#include "../cuda/sampler.cuh"
#include "../cuda/states.cuh"
#include "../cuda/survey.cuh"

namespace edgespec::emulator {
namespace {

// clang-format off
#define OF_ENCODERS(bits) \
  KERNEL(encoder_operands<bits>) KERNEL(encoder_linear<bits>) \
  KERNEL(encoder_attend<bits, 32>) KERNEL(encoder_attend<bits, 64>) \
  KERNEL(encoder_attend<bits, 80>) KERNEL(encoder_attend<bits, 128>)

constexpr Kernel kKernels[] = {
    KERNEL(route) KERNEL(activate_experts) KERNEL(combine_experts)
    KERNEL(write_kv<16, 256>) KERNEL(write_kv<16, 512>) KERNEL(attend<16, 1>) KERNEL(attend<16, 2>)
    KERNEL(write_kv<32, 256>) KERNEL(write_kv<32, 512>) KERNEL(attend<32, 1>) KERNEL(attend<32, 2>)
    KERNEL(attend_with_options<16, 1>) KERNEL(attend_with_options<16, 2>)
    KERNEL(attend_with_options<32, 1>) KERNEL(attend_with_options<32, 2>)
    KERNEL(finish_attention) KERNEL(finish_attention_with_options)
    KERNEL(convolve) KERNEL(replay_convolution) KERNEL(delta_net) KERNEL(replay_delta_net)
    KERNEL(gate) KERNEL(keep_path) KERNEL(copy_slots) KERNEL(input) KERNEL(tap) KERNEL(norm_rows)
    KERNEL(prepare_rows) KERNEL(predict) KERNEL(survey) KERNEL(accept)
    KERNEL(read_memory) KERNEL(try_instructions)
    KERNEL(encoder_map) KERNEL(encoder_norm) OF_ENCODERS(16) OF_ENCODERS(32)
};
// clang-format on

}  // namespace

const Kernel* find_kernel(const std::string& symbol) {
  char* demangled = abi::__cxa_demangle(symbol.c_str(), nullptr, nullptr, nullptr);
  const std::string signature = demangled ? demangled : "";
  std::free(demangled);
  const size_t start = signature.find("::") + 2;
  const std::string name = signature.substr(start, signature.find('(') - start);
  const Kernel* found = find_among(kKernels, name);
  return found ? found : find_product(name);
}

}  // namespace edgespec::emulator
