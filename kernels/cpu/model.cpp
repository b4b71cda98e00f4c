#include "model.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "status.h"

namespace edgespec {
namespace {

constexpr size_t kChunk = ES_MAX_CHUNK_ROWS;
static_assert(kChunk % kTileRowsMultiple == 0);
constexpr int kMostPanelsPerTask = 4, kLeastTasksPerThread = 6;

}  // namespace

struct CpuModel::Pass {
  const int32_t* tokens;
  StateRows states;
  int32_t* top_ids;
  float* top_probabilities;
  size_t next_cache = 0;
  // Whose rotations have been computed.
  const TreeAttention* rotated = nullptr;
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
      queries_(kChunk * plan_.row_stride * sizeof(float)),
      rotations_(kChunk * kMaxHeadDim * sizeof(float)),
      partials_(sizeof(PartialAttention) * kQueryBlock * enough_query_blocks() *
                count_of(context, kKvBlock)),
      logits_(sizeof(float) * ES_MAX_TREE_ROWS * logit_stride()),
      parents_(kChunk),
      places_(kChunk) {
  if (plan_.most_experts) experts_.emplace(plan_, kernels_, pool_, dense_experts);
  if (!lenders.empty()) {
    borrow_caches(lenders);
    return;
  }
  uint8_t* next = cache_->memory.as<uint8_t>();
  for (const Operator& any : plan_.operators) {
    const auto* op = std::get_if<TreeAttention>(&any);
    if (!op) continue;
    caches_.push_back(
        {next, plan_.cache_kv_block_bytes, plan_.cache_bits, op->kv_heads, op->head_dim});
    next += op->kv_heads * caches_.back().head_bytes();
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
  auto cache = caches_.begin();
  for (const Operator& any : plan_.operators) {
    const auto* op = std::get_if<TreeAttention>(&any);
    if (!op) continue;
    require(cache != caches_.end() && cache->bits == plan_.cache_bits &&
                cache->heads == op->kv_heads && cache->head_dim == op->head_dim,
            "a lent cache does not fit");
    ++cache;
  }
}

void CpuModel::require_own_cache() const { require(lent_.empty(), "the cache is another model's"); }

void CpuModel::step(const int32_t* tokens, const int32_t* parents, int rows, int first_logit_row,
                    StateRows states, int32_t* top_ids, float* top_probabilities) {
  rows_ = 0;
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
  place_rows(parents, rows);
  require(!plan_.is_bidirectional || (rows <= ES_MAX_TREE_ROWS && longest_row_ == length_ + rows),
          "bidirectional attention takes a chain of up to 64 rows");
  rows_ = rows;
  first_logit_row_ = first_logit_row;
  // A row of logits is as long as the vocabulary, so 64 of them would take up to 40 MB.
  logit_batch_ = parents ? int{ES_MAX_TREE_ROWS} : int{ES_CHAIN_LOGIT_ROWS};
  if (experts_) experts_->experts_read = 0;

  Pass pass{tokens, states, top_ids, top_probabilities};
  for (size_t i = 0; i < plan_.operators.size(); ++i) {
    pass.ends_here = i == plan_.last_for_all_rows && first_logit_row == rows;
    std::visit([&](const auto& op) { run(op, pass); }, plan_.operators[i]);
    if (i == plan_.last_for_all_rows) pass.first_row = first_logit_row;
    if (pass.first_row == rows) return;
  }
}

void CpuModel::place_rows(const int32_t* parents, int rows) {
  longest_row_ = 0;
  for (int row = 0; row < rows; ++row) {
    const int parent = parents_[row] = parents ? parents[row] : row - 1;
    require(row == 0 ? parent == -1 : parent >= 0 && parent < row,
            "a tree has one root, and parents come before their children");
    RowPlace& place = places_[row] = row == 0 ? RowPlace{length_, length_, {}} : places_[parent];
    const int depth = place.length++ - length_;
    if (depth == row) place.in_place = place.length;
    if (depth < ES_MAX_TREE_ROWS) place.path[depth] = static_cast<uint8_t>(row);
    longest_row_ = std::max(longest_row_, place.length);
  }
  require(longest_row_ <= context_, "a row lies beyond the context");
}

void CpuModel::run(const Embed& op, Pass& pass) {
  pool_.parallel(rows_, [&](size_t row) {
    kernels_.embed(op.weight, pass.tokens[row], row_of(op.output, row));
  });
}

// These three only pass over their rows once, which takes less time than a parallel phase does.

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

void CpuModel::run(const Norm& op, Pass& pass) {
  const int width = op.input.width;
  for (int row = pass.first_row; row < rows_; ++row) {
    const float *x = row_of(op.input, row), *residual = row_of(op.residual, row);
    float *y = row_of(op.output, row), factor = op.scale;
    if (op.gain) {
      const double squares = std::transform_reduce(x, x + width, 0.0, std::plus<>(),
                                                   [](double each) { return each * each; });
      factor /= static_cast<float>(std::sqrt(squares / width + op.epsilon));
    }
    for (int i = 0; i < width; ++i) {
      y[i] = x[i] * factor * (op.gain ? op.gain[i] : 1) + (residual ? residual[i] : 0);
    }
  }
}

void CpuModel::run(const Linear& op, Pass& pass) {
  LinearJob job = linear_job(op, pass.first_row);
  job.bias = op.bias;
  job.swiglu = op.swiglu;
  job.residual = row_of(op.residual, pass.first_row);
  job.output = row_of(op.output, pass.first_row);
  multiply(job);
}

void CpuModel::run(const TreeAttention& op, Pass& pass) {
  const TreeAttention* last = pass.rotated;
  if (!last || last->frequencies != op.frequencies || last->head_dim != op.head_dim) {
    compute_rotations(op);
    pass.rotated = &op;
  }
  attention(op, caches_[pass.next_cache++], op.is_read && !pass.ends_here);
}

void CpuModel::run(const SparseExperts& op, Pass& pass) {
  LinearJob job = linear_job(op, pass.first_row);
  job.residual = row_of(op.residual, pass.first_row);
  job.output = row_of(op.output, pass.first_row);
  experts_->run(op, job);
}

void CpuModel::run(const Head& op, Pass& pass) {
  // The short batch goes first, so that the last full one keeps its logits.
  for (int first = first_logit_row_, count; first < rows_; first += count) {
    LinearJob job = linear_job(op, first);
    job.rows = count = (job.rows - 1) % logit_batch_ + 1;
    job.output = logits_.as<float>();
    job.output_stride = logit_stride();
    multiply(job);
    pool_.parallel(job.rows, [&](size_t row) {
      const size_t result = (first - first_logit_row_ + row) * ES_TOP_K;
      kernels_.top_k(job.output + row * job.output_stride, plan_.vocab_size, pass.top_ids + result,
                     pass.top_probabilities + result);
    });
  }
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

void CpuModel::compute_rotations(const TreeAttention& op) {
  const int half = op.head_dim / 2;
  pool_.parallel(rows_, [&](int row) {
    float* rotation = rotations_.as<float>() + row * op.head_dim;
    for (int i = 0; i < half; ++i) {
      // The product is rounded to float, as it was in training.
      const double angle = static_cast<float>(places_[row].length - 1) * op.frequencies[i];
      rotation[i] = static_cast<float>(std::cos(angle));
      rotation[half + i] = static_cast<float>(std::sin(angle));
    }
  });
}

void CpuModel::attention(const TreeAttention& op, const KvCache& cache, bool needs_output) {
  AttentionJob job{};
  job.cache = cache;
  job.heads = op.heads;
  job.rows = rows_;
  job.past = length_;
  job.places = places_.data();
  job.input = row_of(op.input);
  job.query_norm = op.query_norm;
  job.key_norm = op.key_norm;
  job.epsilon = op.epsilon;
  job.scale = op.scale;
  job.rotations = rotations_.as<float>();
  job.queries = queries_.as<float>();
  job.output = row_of(op.output);
  job.input_stride = job.output_stride = plan_.row_stride;
  job.window = op.window;
  job.bidirectional = op.bidirectional;

  // A head's rows go to one thread, because neighbouring keys share cache lines.
  pool_.parallel(cache.heads, [&](int kv_head) {
    for (int row = 0; row < rows_; ++row) kernels_.write_kv(job, kv_head, row);
  });
  if (!needs_output) return;

  // No row sees further back than the root does.
  const int skipped = job.first_seen(0) / kKvBlock;
  const int queries = rows_ * job.group(), kv_blocks = count_of(longest_row_, kKvBlock) - skipped;
  const int blocks_per_head = count_of(queries, kQueryBlock);
  const int blocks = cache.heads * blocks_per_head, block_size = std::min(queries, kQueryBlock);
  const auto range_of = [&](int block) {
    const int first = block % blocks_per_head * kQueryBlock;
    return QueryRange{block / blocks_per_head, first, std::min(kQueryBlock, queries - first)};
  };

  // Both schedules fold the same partials in the same order.
  if (kv_blocks == 1 || blocks >= enough_query_blocks()) {
    pool_.parallel(blocks, [&](int block) {
      const QueryRange range = range_of(block);
      PartialAttention totals[kQueryBlock], partials[kQueryBlock];
      kernels_.attend_kv_block(job, range, skipped, totals);
      for (int kv_block = skipped + 1; kv_block < skipped + kv_blocks; ++kv_block) {
        kernels_.attend_kv_block(job, range, kv_block, partials);
        kernels_.merge_kv_block(job, range, kv_block, partials, totals);
      }
      kernels_.finish_attention(job, range, totals);
    });
    return;
  }
  const auto partials_of = [&](int block, int kv_block) {
    return partials_.as<PartialAttention>() + size_t(block * kv_blocks + kv_block) * block_size;
  };
  pool_.parallel(blocks * kv_blocks, [&](int task) {
    const int block = task / kv_blocks, kv_block = task % kv_blocks;
    kernels_.attend_kv_block(job, range_of(block), skipped + kv_block,
                             partials_of(block, kv_block));
  });
  pool_.parallel(blocks, [&](int block) {
    PartialAttention* totals = partials_of(block, 0);
    for (int kv_block = 1; kv_block < kv_blocks; ++kv_block) {
      kernels_.merge_kv_block(job, range_of(block), skipped + kv_block,
                              partials_of(block, kv_block), totals);
    }
    kernels_.finish_attention(job, range_of(block), totals);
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

void CpuModel::rewind(int length) {
  require_own_cache();
  require(length >= 0 && length <= length_, "the cache cannot be rewound to a greater length");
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
  length_ = length;
  rows_ = 0;
}

const float* CpuModel::logits(int row) const {
  const int first = std::max(first_logit_row_, rows_ - logit_batch_);
  require(row >= first && row < rows_, "the last step has no logits for that row");
  return logits_.as<float>() + static_cast<size_t>(row - first) * logit_stride();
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
