#pragma once

#include "pages.h"
#include "plan.h"
#include "thread_pool.h"

namespace edgespec {

// Deals a step's attention out to the threads, and owns its working memory.
class AttentionRunner {
 public:
  AttentionRunner(const Plan& plan, const KernelTable& kernels, ThreadPool& pool, int context);

  // Before the operators of a step, whose rows follow `past` kept positions.
  void begin(const RowPlace* places, int rows, int past, bool is_image);
  // For the rows from `first_row` on, with which `input` and `output` start. `shifts` are
  // optional, and start with the step's first row.
  void run(const Attention& op, const KvCache& cache, int first_row, const float* input,
           const float* shifts, float* output, bool needs_output);

 private:
  // Models alternate between two tables at most: those of sliding layers and of full ones.
  static constexpr int kRotationTables = 2;

  const float* rotations_for(const Attention& op, const float* shifts);
  void attend(const AttentionJob& job);

  // With fewer blocks of queries than this, threads share out the KV blocks of each.
  int enough_query_blocks() const { return 4 * pool_.threads(); }

  const Plan& plan_;
  const KernelTable& kernels_;
  ThreadPool& pool_;
  Pages queries_, rotations_, partials_;

  const RowPlace* places_ = nullptr;
  int rows_ = 0, past_ = 0;
  bool is_image_ = false;
  std::vector<RowPlace> past_places_;
  // Whose rotations each table holds, and which table was used last.
  const Attention* rotated_[kRotationTables] = {};
  int newest_table_ = 0;
};

}  // namespace edgespec
