// What SparseExperts needs besides matrix products.
#pragma once

#include "activations.h"
#include "prefetch.h"

namespace edgespec {
namespace {

void choose_top_k(const ExpertRules& rules, const float* logits, float* gates, bool* chosen) {
  float best = 0;
  for (int expert = 0; expert < rules.experts; ++expert) chosen[expert] = false;
  for (int rank = 0; rank < rules.top_k; ++rank) {
    int next = -1;
    for (int expert = 0; expert < rules.experts; ++expert) {
      if (!chosen[expert] && (next < 0 || logits[expert] > logits[next])) next = expert;
    }
    chosen[next] = true;
    if (rank == 0) best = logits[next];
  }
  for (int i = 0; i < rules.experts; i += kLanes) {
    const int count = rules.experts - i;
    store_first(gates + i, count, exp(load_first(logits + i, count) - splat(best)));
  }
  float total = 0;
  for (int expert = 0; expert < rules.experts; ++expert) {
    if (chosen[expert] || !rules.normalise_gates) total += gates[expert];
  }
  for (int i = 0; i < rules.experts; ++i) gates[i] = chosen[i] ? gates[i] / total : 0;
}

void choose_positive(const ExpertRules& rules, const float* logits, float* gates, bool* chosen) {
  for (int expert = 0; expert < rules.experts; ++expert) {
    chosen[expert] = logits[expert] > 0;
    gates[expert] = chosen[expert] ? logits[expert] : 0;
  }
  if (!rules.normalise_gates) return;
  const float factor = inverse_rms(gates, rules.experts, rules.epsilon);
  for (int expert = 0; expert < rules.experts; ++expert) gates[expert] *= factor;
}

void route(const ExpertRules& rules, const float* logits, float* gates, bool* chosen) {
  (rules.top_k ? choose_top_k : choose_positive)(rules, logits, gates, chosen);
  if (!rules.gate_scales) return;
  for (int expert = 0; expert < rules.experts; ++expert) gates[expert] *= rules.gate_scales[expert];
}

template <class Block>
void gather_blocks(const LinearJob& job, const int* rows, int count, void* activations) {
  LinearJob gathered = job;
  gathered.activations = activations;
  const int end = job.weight.blocks() * kTileRows;
  for (int i = 0; i < count; ++i) {
    const Block* from = tile_of<Block>(job, rows[i]) + rows[i] % kTileRows;
    Block* to = tile_of<Block>(gathered, i) + i % kTileRows;
    for (int at = 0; at < end; at += kTileRows) to[at] = from[at];
  }
}

void gather_rows(const LinearJob& job, const int* rows, int count, void* activations) {
  (job.weight.bits <= 8 ? gather_blocks<QuantisedBlock>
                        : gather_blocks<FloatBlock>)(job, rows, count, activations);
}

void prefetch_panel(const Matrix& matrix, int panel) {
  for (int stripe = 0; stripe < kStripes; ++stripe) {
    prefetch<kPrefetchDistance>(matrix.block(panel, 0), stripe * matrix.stripe_bytes());
  }
  prefetch<kPrefetchDistance / 2>(matrix.header(panel, 0), 0);
}

// `output` has room for whole lanes.
void activate(const ExpertRules& rules, const float* projected, float mean, float gate,
              float* output) {
  const int width = rules.width;
  for (int i = 0; i < width; i += kLanes) {
    store(output + i, load_first(projected + i, width - i) - splat(mean));
  }
  const float* norm = rules.activation_norm;
  const Lanes factor = splat(norm ? inverse_rms(output, width, rules.epsilon) : 1);
  for (int i = 0; i < width; i += kLanes) {
    Lanes z = load(output + i);
    if (norm) z = z * factor * load_first(norm + i, width - i);
    z = rules.gelu ? gelu(z) : silu(z);
    if (rules.is_gated) z = z * load_first(projected + width + i, width - i);
    store(output + i, z * splat(gate));
  }
}

void add_rows(const float* first, const float* const* terms, int count, int start, int stop,
              float* output) {
  for (int i = start; i < stop; i += kLanes) {
    Lanes total = first ? load(first + i) : splat(0);
    for (int term = 0; term < count; ++term) total = total + load(terms[term] + i);
    store(output + i, total);
  }
}

}  // namespace
}  // namespace edgespec
