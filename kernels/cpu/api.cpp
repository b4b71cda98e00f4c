#include <cstring>
#include <string>

#include "model.h"
#include "status.h"

using edgespec::guarded;
using edgespec::require;

struct EsCpuModel : edgespec::CpuModel {
  using CpuModel::CpuModel;
};

const char* es_cpu_isa(int32_t index) {
  const edgespec::KernelTable* kernels = edgespec::supported_kernels(index);
  return kernels ? kernels->name : nullptr;
}

int es_cpu_create(const EsCpuOptions* options, const EsOperator* operators, int32_t count,
                  const void* weights, int64_t weight_bytes, const EsCpuSharing* sharing,
                  EsCpuModel** model) {
  return guarded([&] {
    const std::string isa(options->isa, strnlen(options->isa, sizeof options->isa));
    const edgespec::KernelTable* kernels = edgespec::find_kernels(isa.c_str());
    require(kernels != nullptr, "this CPU lacks that instruction set");
    require(options->threads >= 1 && options->threads <= 1024, "the thread count is out of range");
    require(options->context >= 1 && options->context <= 1 << 24, "the context is out of range");
    require(options->state_width >= 0 && options->state_width <= 1 << 20,
            "the hidden states' width is out of range");
    const edgespec::Bytes own{static_cast<const uint8_t*>(weights), weight_bytes};
    const auto runtime =
        sharing ? sharing->target->runtime()
                : std::make_shared<edgespec::Runtime>(options->threads, options->state_width, own);
    std::vector<std::pair<const edgespec::CpuModel*, int>> lenders;
    for (int i = 0; sharing && i < sharing->count; ++i) {
      lenders.emplace_back(sharing->caches[i].owner, sharing->caches[i].count);
    }
    edgespec::Plan plan(operators, count, own, runtime->target_weights, options->cache_bits,
                        runtime->state_width);
    *model = new EsCpuModel(std::move(plan), *kernels, runtime, lenders, options->context,
                            options->dense_experts);
  });
}

void es_cpu_destroy(EsCpuModel* model) { delete model; }

int es_cpu_step(EsCpuModel* model, const int32_t* tokens, const int32_t* parents, int32_t rows,
                int32_t first_logit_row, const int32_t* sources, int32_t destination,
                int32_t is_image, int32_t* top_ids, float* top_probabilities) {
  return guarded([&] {
    model->step(tokens, parents, rows, first_logit_row, {sources, destination, is_image != 0},
                top_ids, top_probabilities);
  });
}

int es_cpu_watch(EsCpuModel* model, const int32_t* flag) {
  return guarded([&] { model->watch(flag); });
}

int es_cpu_states(EsCpuModel* model, int32_t start, int32_t count, float** rows) {
  return guarded([&] { *rows = model->runtime()->state_rows(start, count); });
}

int es_cpu_keep(EsCpuModel* model, const int32_t* path, int32_t count) {
  return guarded([&] { model->keep(path, count); });
}

int es_cpu_rewind(EsCpuModel* model, int32_t length, int32_t* reached) {
  return guarded([&] { *reached = model->rewind(length); });
}

int es_cpu_snapshot_bytes(const EsCpuModel* model, int64_t* bytes) {
  return guarded([&] { *bytes = model->snapshot_bytes(); });
}

int es_cpu_save_snapshot(EsCpuModel* model, void* to) {
  return guarded([&] { model->save_snapshot(to); });
}

int es_cpu_restore_snapshot(EsCpuModel* model, int32_t length, const void* from) {
  return guarded([&] { model->restore_snapshot(length, from); });
}

int es_cpu_kv_block_bytes(const EsCpuModel* model, int64_t* bytes) {
  return guarded([&] { *bytes = model->kv_block_bytes(); });
}

int es_cpu_save_kv_block(const EsCpuModel* model, int32_t kv_block, void* to) {
  return guarded([&] { model->save_kv_block(kv_block, to); });
}

int es_cpu_restore_kv_block(EsCpuModel* model, int32_t length, const void* from) {
  return guarded([&] { model->restore_kv_block(length, from); });
}

int es_cpu_logits(EsCpuModel* model, int32_t row, const float** logits) {
  return guarded([&] { *logits = model->logits(row); });
}

int es_cpu_experts_read(const EsCpuModel* model, int32_t* count) {
  return guarded([&] { *count = model->experts_read(); });
}

int es_cpu_use_threads(EsCpuModel* model, int32_t count) {
  return guarded([&] { model->use_threads(count); });
}

int es_cpu_seconds(EsCpuModel* model, double* seconds) {
  return guarded([&] { *seconds = model->cpu_seconds(); });
}

int es_cpu_stream_weights(EsCpuModel* model, int32_t streams) {
  return guarded([&] { model->stream_weights(streams); });
}
