// The activation of one value times some columns of another, and an optional residual.
#pragma once

#include "activations.cuh"

namespace edgespec {

constexpr int kGateThreads = 256;

struct GateArguments {
  StepView step;
  const float* input;  // the first of the columns
  const float* gate;
  const float* residual;
  float* output;
  Consumer consumer;
  int width, input_width, gate_width;  // the gate's is `width` or 1
  int is_gelu;                         // otherwise a sigmoid
};

// Grid: (runs of columns, rows).
ES_KERNEL(kGateThreads, 1)
void gate(const GateArguments a) {
  await_previous_kernel();
  const int row = block_index().y, column = block_index().x * kGateThreads + thread_index();
  if (row >= a.step.rows()) return;
  if (column < a.width) {
    const float z = load<float>(a.gate + row * a.gate_width + smaller(column, a.gate_width - 1));
    const float activated = a.is_gelu ? z * passed_share(z, true) : sigmoid(z);
    float y = activated * load<float>(a.input + row * a.input_width + column);
    if (a.residual) y += load<float>(a.residual + row * a.width + column);
    store(a.output + row * a.width + column, y);
  }
  hand_over_columns<kGateThreads>(a.consumer, a.output, a.width, row);
}

}  // namespace edgespec
