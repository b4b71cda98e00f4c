#pragma once

#include <memory>
#include <vector>

#include "pages.h"
#include "plan.h"
#include "thread_pool.h"

namespace edgespec {

// Runs SparseExperts, and owns its working memory.
//
// A pair is a row and an expert that it chose. Each expert is read once and computes only its own
// pairs, each into a row of its own. A row's results are then added in the order of the experts,
// so they depend neither on the other rows nor on the threads.
class ExpertRunner {
 public:
  ExpertRunner(const Plan& plan, const KernelTable& kernels, ThreadPool& pool, bool is_dense);

  // `job` is the operator as a Linear: the router's matrix, and the input, residual and output.
  void run(const SparseExperts& op, const LinearJob& job);

  int experts_read = 0;

 private:
  // An expert of the union. Its pairs are numbered from `first_pair` on.
  struct Slot {
    int expert, first_pair, pairs;
  };
  // Some slots in a row, whose results fit the buffers together.
  struct Wave {
    int first_slot, slots, first_pair;
  };
  struct Layer;
  // The input that a thread has made ready.
  struct alignas(128) Prepared {
    uint64_t phase;
    int slot;
    LinearJob job;
  };

  void route(const Layer& layer);
  void list_pairs(int rows, int experts);
  void project(const Layer& layer, Wave wave);
  void contract(const Layer& layer, Wave wave);
  void add_up(const Layer& layer, Wave wave);

  template <class Prepare>
  void multiply(Wave wave, const Weight& first_matrix, Prepare prepare);

  // Indexed by row * plan_.most_experts + expert.
  size_t at(int row, int expert) const { return size_t(row) * plan_.most_experts + expert; }
  float* logits_of(int row) const { return logits_.as<float>() + row * logit_stride_; }
  void* own_activations(int thread) const {
    return own_activations_.as<uint8_t>() + thread * activation_bytes_;
  }

  const Plan& plan_;
  const KernelTable& kernels_;
  ThreadPool& pool_;
  const bool is_dense_;
  const size_t logit_stride_, activation_bytes_;
  Pages router_activations_, own_activations_, own_floats_, logits_, projected_, results_;
  std::vector<float> gates_;
  std::unique_ptr<bool[]> chosen_;
  std::vector<int> pair_at_, row_of_pair_;
  std::vector<Slot> slots_;
  std::vector<Prepared> prepared_;
  uint64_t phase_ = 0;
};

}  // namespace edgespec
