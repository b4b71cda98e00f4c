#include "model.h"

#include <algorithm>
#include <cstring>

#include "status.h"

namespace edgespec {
namespace {

constexpr size_t kChunk = ES_MAX_CHUNK_ROWS;
static_assert(kChunk % kTileRowsMultiple == 0);
constexpr int kMostPanelsPerTask = 4, kLeastTasksPerThread = 6;
// One pass over so few rows takes less time than a parallel phase does.
constexpr int kMostRowsWithoutPhase = 4;
// A row of logits is as long as the vocabulary, so 64 of them would take up to 67 MB.
constexpr int kHeldLogits = 1 << 22;

}  // namespace

struct CpuModel::Pass {
  const int32_t* tokens;
  StateRows states;
  int32_t* top_ids;
  float* top_probabilities;
  bool is_tree;
  // The rows before it need nothing more.
  int first_row = 0;
  // Whether no operator runs after this one.
  bool ends_here = false;
};

CpuModel::CpuModel(Plan plan, const KernelTable& kernels, std::shared_ptr<Runtime> runtime,
                   const Lenders& lenders, int context, bool dense_experts)
    : plan_(std::move(plan)),
      kernels_(kernels),
      context_(context),
      runtime_(std::move(runtime)),
      pool_(runtime_->pool),
      // A tree takes a slot per row, so it may reach past the last position.
      cache_(std::make_shared<Cache>(count_of(context + ES_MAX_TREE_ROWS, kKvBlock) *
                                     plan_.cache_kv_block_bytes * lenders.empty())),
      length_(cache_->length),
      buffers_(plan_.buffers * kChunk * plan_.row_stride * sizeof(float)),
      activations_(kChunk * plan_.activation_row_bytes),
      logits_(sizeof(float) * ES_MAX_TREE_ROWS * logit_stride()),
      attention_(plan_, kernels_, pool_, context),
      parents_(kChunk),
      places_(kChunk) {
  if (plan_.most_experts) experts_.emplace(plan_, kernels_, pool_, dense_experts);
  if (plan_.state_floats) {
    require(lenders.empty(), "a lent cache does not fit");
    recurrence_.emplace(plan_, kernels_, pool_);
  }
  borrow_caches(lenders);
  uint8_t* next = cache_->memory.as<uint8_t>();
  for (const Operator& any : plan_.operators) {
    const auto* op = std::get_if<Attention>(&any);
    if (!op) continue;
    if (op->writes_cache && lenders.empty()) {
      caches_.push_back(
          {next, plan_.cache_kv_block_bytes, plan_.cache_bits, op->kv_heads, op->head_dim});
      next += op->kv_heads * caches_.back().head_bytes();
    }
    const KvCache* cache = size_t(op->cache) < caches_.size() ? &caches_[op->cache] : nullptr;
    require(cache && cache->bits == plan_.cache_bits && cache->heads == op->kv_heads &&
                cache->head_dim == op->head_dim,
            "a lent cache does not fit");
  }
}

void CpuModel::borrow_caches(const Lenders& lenders) {
  for (const auto& [owner, count] : lenders) {
    owner->require_own_cache();
    require(owner->context_ == context_ && count >= 0 && size_t(count) <= owner->caches_.size(),
            "a lent cache does not fit");
    lent_.push_back(owner->cache_);
    caches_.insert(caches_.end(), owner->caches_.begin(), owner->caches_.begin() + count);
  }
}

void CpuModel::require_own_cache() const { require(lent_.empty(), "the cache is another model's"); }

void CpuModel::step(const int32_t* tokens, const int32_t* parents, int rows, int first_logit_row,
                    StateRows states, int32_t* top_ids, float* top_probabilities) {
  rows_ = 0;
  require_state();
  require(rows >= 1 && rows <= (parents ? int{ES_MAX_TREE_ROWS} : int{ES_MAX_CHUNK_ROWS}),
          "a step takes a tree of 1 to 64 rows or a chain of 1 to 512");
  require(first_logit_row >= 0 && first_logit_row <= rows, "logits are asked of a missing row");
  require(plan_.vocab_size || first_logit_row == rows, "logits are asked of a plan without a Head");
  for (int row = 0; row < rows; ++row) {
    require(tokens[row] >= 0 && tokens[row] < plan_.embedded_ids,
            "a token id is outside the vocabulary");
    if (states.sources && states.sources[row] != ES_ABSENT)
      runtime_->state_rows(states.sources[row], 1);
  }
  if (states.destination != ES_ABSENT) runtime_->state_rows(states.destination, rows);
  for (const auto& lent : lent_) {
    require(lent->length == lent_[0]->length, "the lent caches differ in length");
    length_ = lent->length;
  }
  require(!(states.is_image && parents), "an image's rows are a chain");
  place_rows(parents, rows);
  rows_ = rows;
  first_logit_row_ = first_logit_row;
  if (experts_) experts_->experts_read = 0;
  attention_.begin(places_.data(), rows, length_, states.is_image);
  if (recurrence_) recurrence_->begin(parents_.data(), rows, !parents);

  Pass pass{tokens, states, top_ids, top_probabilities, parents != nullptr};
  for (size_t i = 0; i < plan_.operators.size(); ++i) {
    if (preempting_ && __atomic_load_n(preempting_, __ATOMIC_RELAXED)) {
      if (recurrence_) recurrence_->abandon_step(i);
      rows_ = 0;
      throw Preempted{};
    }
    pass.ends_here = i == plan_.last_for_all_rows && first_logit_row == rows;
    std::visit([&](const auto& op) { run(op, pass); }, plan_.operators[i]);
    if (i == plan_.last_for_all_rows) pass.first_row = first_logit_row;
    if (pass.first_row == rows) return;
  }
}

void CpuModel::place_rows(const int32_t* parents, int rows) {
  int longest = 0;
  for (int row = 0; row < rows; ++row) {
    const int parent = parents_[row] = parents ? parents[row] : row - 1;
    require(row == 0 ? parent == -1 : parent >= 0 && parent < row,
            "a tree has one root, and parents come before their children");
    RowPlace& place = places_[row] = row == 0 ? RowPlace{length_, length_, {}} : places_[parent];
    const int depth = place.length++ - length_;
    if (depth == row) place.in_place = place.length;
    if (depth < ES_MAX_TREE_ROWS) place.path[depth] = static_cast<uint8_t>(row);
    longest = std::max(longest, place.length);
  }
  require(longest <= context_, "a row lies beyond the context");
  require(!plan_.is_bidirectional || (rows <= ES_MAX_TREE_ROWS && longest == length_ + rows),
          "bidirectional attention takes a chain of up to 64 rows");
}

void CpuModel::run(const Embed& op, Pass& pass) {
  pool_.parallel(rows_, [&](size_t row) {
    kernels_.embed(op.weight, pass.tokens[row], row_of(op.output, row));
  });
}

void CpuModel::run(const Input& op, Pass& pass) {
  for (int row = pass.first_row; row < rows_; ++row) {
    const int source = pass.states.sources ? pass.states.sources[row] : int{ES_ABSENT};
    const float* from = source == ES_ABSENT ? row_of(op.otherwise, row)
                                            : runtime_->state_rows(source, 1) + op.column;
    float* to = row_of(op.output, row);
    if (from) {
      std::memmove(to, from, sizeof(float) * op.output.width);
    } else {
      std::fill_n(to, op.output.width, 0.0f);
    }
  }
}

void CpuModel::run(const Tap& op, Pass& pass) {
  if (pass.states.destination == ES_ABSENT) return;
  for (int row = pass.first_row; row < rows_; ++row) {
    const float* from = row_of(op.input, row);
    float* to = runtime_->state_rows(pass.states.destination + row, 1) + op.column;
    std::transform(from, from + op.input.width, to,
                   [scale = op.scale](float x) { return x * scale; });
  }
}

template <class Task>
void CpuModel::each_row(int first_row, const Task& task) {
  if (rows_ - first_row > kMostRowsWithoutPhase) {
    return pool_.parallel(rows_ - first_row, [&](int index) { task(first_row + index); });
  }
  for (int row = first_row; row < rows_; ++row) task(row);
}

void CpuModel::run(const Norm& op, Pass& pass) {
  each_row(pass.first_row, [&](int row) {
    kernels_.norm_row(op.rules, row_of(op.input, row), row_of(op.residual, row),
                      row_of(op.output, row));
  });
}

void CpuModel::run(const Gate& op, Pass& pass) {
  each_row(pass.first_row, [&](int row) {
    kernels_.gate_row(op.rules, row_of(op.input, row) + op.column, row_of(op.gate, row),
                      row_of(op.residual, row), row_of(op.output, row));
  });
}

void CpuModel::run(const Linear& op, Pass& pass) {
  LinearJob job = linear_job(op, pass.first_row);
  job.bias = op.bias;
  job.swiglu = op.swiglu;
  job.gelu = op.gelu;
  job.residual = row_of(op.residual, pass.first_row);
  job.output = row_of(op.output, pass.first_row);
  multiply(job);
}

void CpuModel::run(const Attention& op, Pass& pass) {
  const int first = pass.first_row;
  attention_.run(op, caches_[op.cache], first, row_of(op.input, first), row_of(op.shifts),
                 row_of(op.output, first), op.is_read && !pass.ends_here);
}

void CpuModel::run(const TreeConvolution& op, Pass&) {
  recurrence_->run(op, row_of(op.input), row_of(op.output));
}

void CpuModel::run(const TreeDeltaNet& op, Pass&) {
  const float* gate = row_of(op.gate) + op.gate.width - op.output.width;
  recurrence_->run(op, row_of(op.input), gate, row_of(op.rates), row_of(op.output));
}

void CpuModel::run(const SparseExperts& op, Pass& pass) {
  LinearJob job = linear_job(op, pass.first_row);
  job.residual = row_of(op.residual, pass.first_row);
  job.output = row_of(op.output, pass.first_row);
  experts_->run(op, job);
}

void CpuModel::run(const Head& op, Pass& pass) {
  const int fitting = kHeldLogits / plan_.vocab_size / ES_CHAIN_LOGIT_ROWS;
  const int groups = pass.is_tree ? std::max(fitting, 1) : 1;
  const int batch = std::min(groups * ES_CHAIN_LOGIT_ROWS, rows_ - first_logit_row_);
  const auto predict = [&](int begin, int end) {
    for (int first = begin; first < end; first += batch) {
      const int count = std::min(batch, end - first);
      multiply_head(op, first, count, logits_of(0));
      pool_.parallel(count, [&](size_t row) {
        const size_t result = (first - first_logit_row_ + row) * ES_TOP_K;
        cap(op, logits_of(row));
        kernels_.top_k(logits_of(row), plan_.vocab_size, pass.top_ids + result,
                       pass.top_probabilities + result);
      });
    }
  };
  // The batch that goes last keeps its logits. A tree's likely rows are its first.
  held_begin_ = pass.is_tree ? first_logit_row_ : rows_ - batch;
  held_end_ = held_begin_ + batch;
  predict(first_logit_row_, held_begin_);
  predict(held_end_, rows_);
  predict(held_begin_, held_end_);
}

void CpuModel::multiply_head(const Head& op, int first_row, int rows, float* logits) {
  LinearJob job = linear_job(op, first_row);
  job.rows = rows;
  job.output = logits;
  job.output_stride = logit_stride();
  multiply(job);
}

void CpuModel::cap(const Head& op, float* logits) const {
  if (op.soft_cap > 0) kernels_.cap_logits(logits, plan_.vocab_size, op.soft_cap);
}

LinearJob CpuModel::linear_job(const Projection& op, int first_row) const {
  LinearJob job{};
  job.weight = op.weight;
  job.rows = rows_ - first_row;
  job.input = row_of(op.input, first_row);
  job.norm = op.norm;
  job.epsilon = op.epsilon;
  job.activations = activations_.as<void>();
  job.input_stride = job.residual_stride = job.output_stride = plan_.row_stride;
  return job;
}

void CpuModel::multiply(const LinearJob& job) {
  pool_.parallel(job.rows, [&](int row) { kernels_.prepare_row(job, row); });
  // Claiming a task drains the core's stores, which shows beside one tile's work.
  const int panels = job.weight.panels / (job.swiglu ? 2 : 1);
  const int most = job.rows <= kTileRowsMultiple ? kMostPanelsPerTask : 1;
  const int each = std::clamp(panels / (kLeastTasksPerThread * pool_.threads()), 1, most);
  pool_.parallel(count_of(panels, each), [&](int task) {
    for (int panel = task * each; panel < std::min(panels, (task + 1) * each); ++panel) {
      kernels_.multiply(job, panel);
    }
  });
}

void CpuModel::keep(const int32_t* path, int count) {
  require_own_cache();
  require(count >= 0 && count <= rows_, "the path is not one of the last step");
  for (int depth = 0; depth < count; ++depth) {
    require(path[depth] >= 0 && path[depth] < rows_ &&
                parents_[path[depth]] == (depth == 0 ? -1 : path[depth - 1]),
            "the path is not one of the last step");
  }
  if (recurrence_) recurrence_->keep(path, count);
  // A row never lies before its depth, so moving in order of depth overwrites nothing still needed.
  if (count > 0 && path[count - 1] != count - 1) {
    pool_.parallel(static_cast<int>(caches_.size()), [&](int layer) {
      for (int kv_head = 0; kv_head < caches_[layer].heads; ++kv_head) {
        for (int depth = 0; depth < count; ++depth) {
          if (path[depth] == depth) continue;
          kernels_.move_kv(caches_[layer], kv_head, length_ + path[depth], length_ + depth);
        }
      }
    });
  }
  length_ += count;
  rows_ = 0;
}

int CpuModel::rewind(int length) {
  require_own_cache();
  require(length >= 0 && length <= length_, "the cache cannot be rewound to a greater length");
  if (recurrence_ && (length < length_ || !has_state_)) {
    recurrence_->clear();
    length = 0;
  }
  has_state_ = true;
  rows_ = 0;
  return length_ = length;
}

void CpuModel::require_state() const {
  require(has_state_, "the recurrent state has not been restored");
}

void CpuModel::save_snapshot(void* to) {
  require_state();
  if (recurrence_) recurrence_->save(to);
  rows_ = 0;
}

void CpuModel::restore_snapshot(int length, const void* from) {
  require_own_cache();
  require(length >= 0 && length <= length_, "the cache does not reach that snapshot");
  if (recurrence_) recurrence_->restore(from);
  has_state_ = true;
  length_ = length;
  rows_ = 0;
}

void CpuModel::save_kv_block(int kv_block, void* to) const {
  require_own_cache();
  require(kv_block >= 0 && kv_block < count_of(length_, kKvBlock),
          "the cache does not reach that KV block");
  std::memcpy(to, cache_->memory.as<uint8_t>() + kv_block * kv_block_bytes(), kv_block_bytes());
}

void CpuModel::restore_kv_block(int length, const void* from) {
  require_own_cache();
  require(length >= 1 && length <= context_ && (length - 1) / kKvBlock * kKvBlock <= length_,
          "the cache does not reach that KV block");
  const int kv_block = (length - 1) / kKvBlock;
  std::memcpy(cache_->memory.as<uint8_t>() + kv_block * kv_block_bytes(), from, kv_block_bytes());
  has_state_ = !recurrence_;
  length_ = length;
  rows_ = 0;
}

const float* CpuModel::logits(int row) {
  require(row >= std::max(first_logit_row_, held_begin_) && row < rows_,
          "the last step has no logits for that row");
  if (row < held_end_) return logits_of(row - held_begin_);
  // The Head's input is still there, and a row's bits do not depend on its batch.
  const Head& op = std::get<Head>(plan_.operators.back());
  float* spare = logits_of(held_end_ - held_begin_);
  multiply_head(op, row, 1, spare);
  cap(op, spare);
  return spare;
}

void CpuModel::use_threads(int count) {
  require(count >= 1 && count <= pool_.threads(), "the model does not have that many threads");
  pool_.use_threads(count);
}

void CpuModel::stream_weights(int streams) {
  require(streams >= 1, "at least one stream is needed");
  constexpr int64_t kPiece = 1 << 20;
  const int pieces = static_cast<int>((plan_.weights.size + kPiece - 1) / kPiece);
  pool_.parallel(pieces, [&](int64_t piece) {
    kernels_.stream(plan_.weights.data + piece * kPiece,
                    std::min(kPiece, plan_.weights.size - piece * kPiece), streams);
  });
}

}  // namespace edgespec
