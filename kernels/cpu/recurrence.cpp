#include "recurrence.h"

#include <algorithm>
#include <cstring>

#include "status.h"

namespace edgespec {
namespace {

constexpr int kColumnsPerTask = 32 * kLanes;

}  // namespace

Recurrence::Recurrence(const Plan& plan, const KernelTable& kernels, ThreadPool& pool)
    : plan_(plan),
      kernels_(kernels),
      pool_(pool),
      state_(bytes()),
      records_(std::max(bytes(), sizeof(float) * ES_MAX_TREE_ROWS * plan.record_floats)),
      scratch_(sizeof(DeltaScratch) * pool.threads()) {
  state_.prefer_huge_pages();
}

void Recurrence::begin(const int32_t* parents, int rows, bool is_chain) {
  if (is_chain) replay();
  replayed_.swap(kept_);
  kept_.clear();
  visits_.clear();
  step_ = {rows, parents, nullptr, is_chain, replayed_.data(), static_cast<int>(replayed_.size())};
  if (is_chain) {
    for (int row = 0; row < rows; ++row) visits_.push_back({row, row - 1, row > 1, row > 0});
  } else if (rows) {
    subtree_rows_.assign(rows, 1);
    for (int row = rows - 1; row > 0; --row) subtree_rows_[parents[row]] += subtree_rows_[row];
    walk(0, -1, 0, 0, false);
  }
  step_.visits = visits_.data();
}

// Depth first. The child with the most rows goes last, and may then overwrite its parent's state.
void Recurrence::walk(int row, int advancing, int from, int to, bool is_last_reader) {
  visits_.push_back({row, advancing, from, to});
  int children[ES_MAX_TREE_ROWS], count = 0;
  for (int child = row + 1; child < step_.rows; ++child) {
    if (step_.parents[child] != row) continue;
    children[count++] = child;
    if (count > 1 && subtree_rows_[children[count - 2]] > subtree_rows_[child]) {
      std::swap(children[count - 2], children[count - 1]);
    }
  }
  const int own = is_last_reader ? to : to + 1;
  for (int i = 0; i < count; ++i)
    walk(children[i], i ? -1 : row, i ? own : to, own, i == count - 1);
}

RecurrentMemory Recurrence::memory_of(const Recurrent& op) const {
  return {state_.as<float>() + op.state_offset, records_.as<float>() + op.state_offset,
          records_.as<float>() + op.record_offset, plan_.record_floats};
}

void Recurrence::run(const TreeConvolution& op, const float* input, float* output) {
  const ConvolutionJob job{op.rules, step_, memory_of(op), input, output, size_t(plan_.row_stride)};
  pool_.parallel(count_of(job.width, kColumnsPerTask), [&](int task) {
    const int start = task * kColumnsPerTask;
    kernels_.convolve(job, start, std::min(job.width, start + kColumnsPerTask));
  });
}

void Recurrence::run(const TreeDeltaNet& op, const float* input, const float* gate,
                     const float* rates, float* output) {
  const DeltaJob job{op.rules, step_, memory_of(op), input,
                     gate,     rates, output,        size_t(plan_.row_stride)};
  pool_.parallel(job.value_heads, [&](int head, int thread) {
    kernels_.delta_net(job, head, scratch_.as<DeltaScratch>()[thread]);
  });
}

void Recurrence::keep(const int32_t* path, int count) {
  if (count == 0) return;
  if (!step_.is_chain) return kept_.assign(path, path + count);
  require(count == step_.rows, "a recurrent model keeps all of a chain or none");
  std::memcpy(state_.as<void>(), records_.as<void>(), bytes());
}

void Recurrence::clear() {
  kept_.clear();
  std::memset(state_.as<void>(), 0, bytes());
}

// Without a step, which frees the records.
void Recurrence::replay() {
  if (kept_.empty()) return;
  begin(nullptr, 0, false);
  abandon_step(0);
}

void Recurrence::abandon_step(size_t first_operator) {
  step_.rows = 0;
  for (size_t i = first_operator; step_.kept_count && i < plan_.operators.size(); ++i) {
    const Operator& any = plan_.operators[i];
    if (const auto* op = std::get_if<TreeConvolution>(&any)) run(*op, nullptr, nullptr);
    if (const auto* op = std::get_if<TreeDeltaNet>(&any)) {
      run(*op, nullptr, nullptr, nullptr, nullptr);
    }
  }
}

void Recurrence::save(void* to) {
  replay();
  std::memcpy(to, state_.as<void>(), bytes());
}

void Recurrence::restore(const void* from) {
  kept_.clear();
  std::memcpy(state_.as<void>(), from, bytes());
}

}  // namespace edgespec
