#include "attention.h"

#include <algorithm>
#include <cmath>

namespace edgespec {
namespace {

constexpr size_t kTableFloats = size_t{ES_MAX_CHUNK_ROWS} * kMaxHeadDim;

}  // namespace

AttentionRunner::AttentionRunner(const Plan& plan, const KernelTable& kernels, ThreadPool& pool,
                                 int context)
    : plan_(plan),
      kernels_(kernels),
      pool_(pool),
      queries_(sizeof(float) * ES_MAX_CHUNK_ROWS * plan.row_stride),
      rotations_(sizeof(float) * kRotationTables * kTableFloats),
      partials_(sizeof(PartialAttention) * kQueryBlock * enough_query_blocks() *
                count_of(context, kKvBlock)) {}

void AttentionRunner::begin(const RowPlace* places, int rows, int past, bool is_image) {
  places_ = places;
  rows_ = rows;
  past_ = past;
  is_image_ = is_image;
  std::fill_n(rotated_, kRotationTables, nullptr);
}

const float* AttentionRunner::rotations_for(const Attention& op, const float* shifts) {
  const auto held = std::find_if(rotated_, rotated_ + kRotationTables, [&](const Attention* other) {
    return other && other->frequencies == op.frequencies && other->head_dim == op.head_dim &&
           other->past_only == op.past_only && other->shifts.buffer == op.shifts.buffer;
  });
  const bool is_held = held != rotated_ + kRotationTables;
  newest_table_ = is_held ? held - rotated_ : (newest_table_ + 1) % kRotationTables;
  float* table = rotations_.as<float>() + newest_table_ * kTableFloats;
  if (is_held) return table;
  rotated_[newest_table_] = &op;
  const int half = op.head_dim / 2;
  pool_.parallel(rows_, [&](int row) {
    const float position = static_cast<float>(op.past_only ? past_ : places_[row].length - 1);
    float* rotation = table + row * op.head_dim;
    for (int i = 0; i < half; ++i) {
      const float shift = shifts ? shifts[size_t(row) * plan_.row_stride + i] : 0;
      // The product is rounded to float, as it was in training.
      const double angle = (position + shift) * op.frequencies[i];
      rotation[i] = static_cast<float>(std::cos(angle));
      rotation[half + i] = static_cast<float>(std::sin(angle));
    }
  });
  return table;
}

void AttentionRunner::run(const Attention& op, const KvCache& cache, int first_row,
                          const float* input, const float* shifts, float* output,
                          bool needs_output) {
  AttentionJob job{};
  job.cache = cache;
  job.heads = op.heads;
  job.first_row = first_row;
  job.rows = rows_ - first_row;
  job.past = past_;
  job.places = places_ + first_row;
  job.input = input;
  job.query_norm = op.query_norm;
  job.key_norm = op.key_norm;
  job.epsilon = op.epsilon;
  job.scale = op.scale;
  job.rotations = rotations_for(op, shifts) + first_row * op.head_dim;
  job.queries = queries_.as<float>();
  job.output = output;
  job.input_stride = job.output_stride = plan_.row_stride;
  job.window = op.window;
  job.bidirectional = op.bidirectional || (op.mutual_images && is_image_);
  job.writes_cache = op.writes_cache;
  job.value_norm = op.value_norm;
  job.gates = op.output_gate ? input + op.input.width - op.output.width : nullptr;
  if (op.past_only) {
    if (past_ == 0) return void(std::fill_n(output, size_t(job.rows) * plan_.row_stride, 0.0f));
    // Each row sees what the last kept one does, but its window has moved on by one.
    past_places_.assign(job.rows, {past_, past_, {}});
    job.places = past_places_.data();
    job.window = std::max(op.window - 1, 0);
  }

  // A head's rows go to one thread, because neighbouring keys share cache lines.
  pool_.parallel(cache.heads, [&](int kv_head) {
    for (int row = 0; row < job.rows; ++row) kernels_.write_kv(job, kv_head, row);
  });
  if (needs_output) attend(job);
}

void AttentionRunner::attend(const AttentionJob& job) {
  int earliest = job.first_seen(0), longest = 0;
  for (int row = 0; row < job.rows; ++row) {
    earliest = std::min(earliest, job.first_seen(row));
    longest = std::max(longest, job.places[row].length);
  }
  const int skipped = earliest / kKvBlock;
  const int queries = job.rows * job.group(), kv_blocks = count_of(longest, kKvBlock) - skipped;
  const int blocks_per_head = count_of(queries, kQueryBlock);
  const int blocks = job.cache.heads * blocks_per_head, block_size = std::min(queries, kQueryBlock);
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

}  // namespace edgespec
