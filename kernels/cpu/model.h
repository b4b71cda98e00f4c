#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "attention.h"
#include "experts.h"
#include "recurrence.h"
#include "runtime.h"

namespace edgespec {

// As in es_cpu_step.
struct StateRows {
  const int32_t* sources;
  int destination;
  bool is_image;
};

// Runs a plan: owns its working memory, and deals the kernels out to the runtime's threads.
class CpuModel {
 public:
  // Each lends the caches of so many attention operators.
  using Lenders = std::vector<std::pair<const CpuModel*, int>>;

  CpuModel(Plan plan, const KernelTable& kernels, std::shared_ptr<Runtime> runtime,
           const Lenders& lenders, int context, bool dense_experts);

  const std::shared_ptr<Runtime>& runtime() const { return runtime_; }
  void step(const int32_t* tokens, const int32_t* parents, int rows, int first_logit_row,
            StateRows states, int32_t* top_ids, float* top_probabilities);
  void watch(const int32_t* flag) { preempting_ = flag; }
  void keep(const int32_t* path, int count);
  int rewind(int length);
  size_t snapshot_bytes() const { return recurrence_ ? recurrence_->bytes() : 0; }
  void save_snapshot(void* to);
  void restore_snapshot(int length, const void* from);
  size_t kv_block_bytes() const { return plan_.cache_kv_block_bytes; }
  void save_kv_block(int kv_block, void* to) const;
  void restore_kv_block(int length, const void* from);
  const float* logits(int row);
  int experts_read() const { return experts_ ? experts_->experts_read : 0; }
  void use_threads(int count);
  double cpu_seconds() { return pool_.cpu_seconds(); }
  void stream_weights(int streams);

 private:
  // A step on its way through the operators.
  struct Pass;

  void borrow_caches(const Lenders& lenders);
  void require_own_cache() const;
  void require_state() const;
  void place_rows(const int32_t* parents, int rows);
  void run(const Embed& op, Pass& pass);
  void run(const Input& op, Pass& pass);
  void run(const Linear& op, Pass& pass);
  void run(const Norm& op, Pass& pass);
  void run(const Tap& op, Pass& pass);
  void run(const Gate& op, Pass& pass);
  void run(const Attention& op, Pass& pass);
  void run(const TreeConvolution& op, Pass& pass);
  void run(const TreeDeltaNet& op, Pass& pass);
  void run(const SparseExperts& op, Pass& pass);
  void run(const Head& op, Pass& pass);

  LinearJob linear_job(const Projection& op, int first_row) const;
  void multiply(const LinearJob& job);
  void multiply_head(const Head& op, int first_row, int rows, float* logits);
  void cap(const Head& op, float* logits) const;
  template <class Task>
  void each_row(int first_row, const Task& task);

  // Null if the operator lacks that value.
  float* row_of(EsValue value, size_t row = 0) const {
    if (value.buffer == ES_ABSENT) return nullptr;
    const size_t rows_before = size_t{ES_MAX_CHUNK_ROWS} * value.buffer + row;
    return buffers_.as<float>() + rows_before * plan_.row_stride;
  }
  int logit_stride() const { return stride_for(plan_.vocab_size); }
  float* logits_of(size_t slot) const { return logits_.as<float>() + slot * logit_stride(); }

  const Plan plan_;
  const KernelTable& kernels_;
  const int context_;
  const std::shared_ptr<Runtime> runtime_;
  ThreadPool& pool_;
  const std::shared_ptr<Cache> cache_;
  std::vector<std::shared_ptr<const Cache>> lent_;
  int& length_;  // the cache's
  Pages buffers_, activations_, logits_;
  std::vector<KvCache> caches_;
  AttentionRunner attention_;
  std::optional<ExpertRunner> experts_;
  std::optional<Recurrence> recurrence_;
  // A restored KV block has no recurrent state that goes with it.
  bool has_state_ = true;
  const int32_t* preempting_ = nullptr;

  // The last step.
  int rows_ = 0, first_logit_row_ = 0;
  int held_begin_ = 0, held_end_ = 0;  // the rows whose logits are in `logits_`
  std::vector<int32_t> parents_;
  std::vector<RowPlace> places_;
};

}  // namespace edgespec
