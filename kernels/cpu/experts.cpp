#include "experts.h"

#include <algorithm>

namespace edgespec {
namespace {

constexpr size_t kChunk = ES_MAX_CHUNK_ROWS;
// The results of a wave should stay in the cache. Only a wave of one expert may have more pairs.
constexpr int kWavePairs = 256;
// A task is some microseconds of reading: short enough to even out, long enough to be cheap.
constexpr size_t kTaskBytes = 16 << 10;
constexpr int kSummedColumns = 256;

}  // namespace

struct ExpertRunner::Layer {
  const LinearJob& job;
  const ExpertRules& rules;
  const Weight &up, &down;  // of the first expert
  bool subtracts_mean;
  size_t projected_stride, result_stride;
};

ExpertRunner::ExpertRunner(const Plan& plan, const KernelTable& kernels, ThreadPool& pool,
                           bool is_dense)
    : plan_(plan),
      kernels_(kernels),
      pool_(pool),
      is_dense_(is_dense),
      logit_stride_(stride_for(plan.most_experts + 1)),
      activation_bytes_(kChunk * plan.activation_row_bytes),
      router_activations_(activation_bytes_),
      own_activations_(pool.threads() * activation_bytes_),
      own_floats_(sizeof(float) * pool.threads() * stride_for(plan.most_projected)),
      logits_(sizeof(float) * kChunk * logit_stride_),
      projected_(sizeof(float) * kChunk * stride_for(plan.most_projected)),
      results_(sizeof(float) * kChunk * plan.row_stride),
      gates_(at(kChunk, 0)),
      chosen_(new bool[gates_.size()]),
      pair_at_(gates_.size()),
      row_of_pair_(gates_.size()),
      prepared_(pool.threads()) {
  slots_.reserve(plan.most_experts);
}

void ExpertRunner::run(const SparseExperts& op, const LinearJob& job) {
  const Layer layer{job,
                    op.rules,
                    op.up,
                    op.down,
                    op.weight.outputs > op.rules.experts,
                    size_t(stride_for(op.up.outputs)),
                    size_t(stride_for(op.down.outputs))};
  route(layer);
  const int slots = static_cast<int>(slots_.size());
  Wave wave{0, 0, 0};
  do {
    int pairs = 0;
    for (wave.slots = 0; wave.first_slot + wave.slots < slots; ++wave.slots) {
      const int more = slots_[wave.first_slot + wave.slots].pairs;
      if (pairs > 0 && pairs + more > kWavePairs) break;
      pairs += more;
    }
    project(layer, wave);
    contract(layer, wave);
    add_up(layer, wave);
    wave.first_slot += wave.slots;
    wave.first_pair += pairs;
  } while (wave.first_slot < slots);
}

void ExpertRunner::route(const Layer& layer) {
  const int rows = layer.job.rows;
  LinearJob router = layer.job, of_experts = layer.job;
  router.activations = router_activations_.as<void>();
  router.residual = nullptr;
  router.output = logits_of(0);
  router.output_stride = static_cast<int>(logit_stride_);
  of_experts.weight = layer.up;
  pool_.parallel(2 * rows,
                 [&](int task) { kernels_.prepare_row(task % 2 ? of_experts : router, task / 2); });
  pool_.parallel(router.weight.panels, [&](int panel) { kernels_.multiply(router, panel); });

  pool_.parallel(count_of(rows, kTileRowsMultiple), [&](int task) {
    const int first = task * kTileRowsMultiple;
    for (int row = first; row < std::min(first + kTileRowsMultiple, rows); ++row) {
      kernels_.route(layer.rules, logits_of(row), &gates_[at(row, 0)], &chosen_[at(row, 0)]);
    }
  });
  list_pairs(rows, layer.rules.experts);
}

void ExpertRunner::list_pairs(int rows, int experts) {
  slots_.clear();
  int pairs = 0;
  for (int expert = 0; expert < experts; ++expert) {
    const int first_pair = pairs;
    for (int row = 0; row < rows; ++row) {
      if (!is_dense_ && !chosen_[at(row, expert)]) continue;
      pair_at_[at(row, expert)] = pairs;
      row_of_pair_[pairs++] = row;
    }
    if (pairs > first_pair) slots_.push_back({expert, first_pair, pairs - first_pair});
  }
  experts_read += static_cast<int>(slots_.size());
}

// One of the two matrices of each expert in the wave. A thread calls `prepare` for its own input
// and the output when it comes to another expert, which saves a phase.
template <class Prepare>
void ExpertRunner::multiply(Wave wave, const Weight& first_matrix, Prepare prepare) {
  const int panels = first_matrix.panels;
  const int tasks_each = std::clamp(static_cast<int>(first_matrix.bytes() / kTaskBytes), 1, panels);
  const auto matrix_of = [&](int slot) {
    Matrix matrix = first_matrix;
    matrix.data += slots_[slot].expert * first_matrix.stride;
    return matrix;
  };
  const uint64_t phase = ++phase_;
  pool_.parallel(wave.slots * tasks_each, [&](int task, int thread) {
    const int slot = wave.first_slot + task / tasks_each, part = task % tasks_each;
    const int first = part * panels / tasks_each, end = (part + 1) * panels / tasks_each;
    Prepared& own = prepared_[thread];
    LinearJob& job = own.job;
    if (own.phase != phase || own.slot != slot) {
      own = {phase, slot, {}};
      job.weight = matrix_of(slot);
      job.rows = slots_[slot].pairs;
      kernels_.prefetch_panel(job.weight, first);
      prepare(slots_[slot], job, thread);
    }
    for (int panel = first; panel < end; ++panel) {
      if (panel + 1 == panels && slot + 1 < wave.first_slot + wave.slots) {
        kernels_.prefetch_panel(matrix_of(slot + 1), 0);
      }
      kernels_.multiply(job, panel);
    }
  });
}

void ExpertRunner::project(const Layer& layer, Wave wave) {
  multiply(wave, layer.up, [&](const Slot& slot, LinearJob& job, int thread) {
    job.activations = layer.job.activations;
    if (slot.pairs < layer.job.rows) {
      kernels_.gather_rows(job, &row_of_pair_[slot.first_pair], slot.pairs,
                           own_activations(thread));
      job.activations = own_activations(thread);
    }
    job.output =
        projected_.as<float>() + (slot.first_pair - wave.first_pair) * layer.projected_stride;
    job.output_stride = static_cast<int>(layer.projected_stride);
  });
}

void ExpertRunner::contract(const Layer& layer, Wave wave) {
  multiply(wave, layer.down, [&](const Slot& slot, LinearJob& job, int thread) {
    float* const activated =
        own_floats_.as<float>() + size_t(thread) * stride_for(plan_.most_projected);
    const int first = slot.first_pair - wave.first_pair;
    job.activations = own_activations(thread);
    job.input = activated;  // with a stride of 0, for each row in turn
    for (int i = 0; i < slot.pairs; ++i) {
      const int row = row_of_pair_[slot.first_pair + i];
      const float mean = layer.subtracts_mean ? logits_of(row)[layer.rules.experts] : 0;
      kernels_.activate(layer.rules, projected_.as<float>() + (first + i) * layer.projected_stride,
                        mean, gates_[at(row, slot.expert)], activated);
      kernels_.prepare_row(job, i);
    }
    job.output = results_.as<float>() + first * layer.result_stride;
    job.output_stride = static_cast<int>(layer.result_stride);
  });
}

void ExpertRunner::add_up(const Layer& layer, Wave wave) {
  const LinearJob& job = layer.job;
  const int width = job.weight.inputs, runs = count_of(width, kSummedColumns);
  pool_.parallel(job.rows * runs, [&](int task) {
    const int row = task / runs, start = task % runs * kSummedColumns;
    const float* terms[ES_MAX_EXPERTS];
    int count = 0;
    for (int slot = wave.first_slot; slot < wave.first_slot + wave.slots; ++slot) {
      const size_t index = at(row, slots_[slot].expert);
      if (!chosen_[index]) continue;
      terms[count++] =
          results_.as<float>() + (pair_at_[index] - wave.first_pair) * layer.result_stride;
    }
    float* output = job.output + size_t(row) * job.output_stride;
    const float* residual =
        job.residual ? job.residual + size_t(row) * job.residual_stride : nullptr;
    kernels_.add_rows(wave.first_slot ? output : residual, terms, count, start,
                      std::min(start + kSummedColumns, width), output);
  });
}

}  // namespace edgespec
