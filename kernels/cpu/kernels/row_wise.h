// The operators that only pass over a row. Their rows have room for whole lanes.
#pragma once

#include "../simd/lanes.h"

namespace edgespec {
namespace {

void norm_row(const NormRules& rules, const float* x, const float* residual, float* y) {
  const int size = rules.width / rules.groups;
  for (int start = 0; start < rules.width; start += size) {
    const float inverse = rules.gain ? inverse_rms(x + start, size, rules.epsilon) : 1;
    for (int i = 0; i < size; i += kLanes) {
      const int count = size - i;
      Lanes value = load_first(x + start + i, count) * splat(inverse * rules.scale);
      if (rules.gain) value = value * load_first(rules.gain + i, count);
      if (residual) {
        value = fma(load_first(residual + start + i, count), splat(rules.residual_scale), value);
      }
      store_first(y + start + i, count, value);
    }
  }
}

void gate_row(const GateRules& rules, const float* x, const float* gate, const float* residual,
              float* y) {
  for (int i = 0; i < rules.width; i += kLanes) {
    const Lanes z = rules.is_one_column ? splat(*gate) : load(gate + i);
    const Lanes value = load_first(x + i, rules.width - i);
    const Lanes product = rules.gelu ? gelu(z) * value : gated(value, z);
    store(y + i, residual ? product + load(residual + i) : product);
  }
}

void cap_logits(float* logits, int count, float cap) {
  for (int i = 0; i < count; i += kLanes) {
    const Lanes z = load(logits + i), rise = exp(z * splat(2 / cap));
    // An infinite logit must still end as an error.
    store(logits + i, fma(z, splat(0), splat(cap) * (rise - splat(1)) / (rise + splat(1))));
  }
}

}  // namespace
}  // namespace edgespec
