// Input and Tap, which read and write the buffer of hidden states.
#pragma once

#include "activations.cuh"

namespace edgespec {

constexpr int kStateThreads = 256;

// Some columns of the buffer, from `data` on.
struct StateColumns {
  float* data;
  int stride, width;

  ES_DEVICE float* row(int index) const { return data + u64(index) * stride; }
};

struct InputArguments {
  StepView step;
  StateColumns states;
  const float* otherwise;  // null for zeros
  float* output;
  Consumer consumer;
};

// Grid: (runs of columns, rows).
ES_KERNEL(kStateThreads, 1)
void input(const InputArguments a) {
  await_previous_kernel();
  const int row = block_index().y, column = block_index().x * kStateThreads + thread_index();
  if (row >= a.step.rows()) return;
  const int source = smaller(load<int>(&a.step.step->sources[row]), kStateRows - 1);
  if (column < a.states.width) {
    const int at = row * a.states.width + column;
    float x = 0;
    if (source >= 0) {
      x = load<float>(a.states.row(source) + column);
    } else if (a.otherwise) {
      x = load<float>(a.otherwise + at);
    }
    store(a.output + at, x);
  }
  hand_over_columns<kStateThreads>(a.consumer, a.output, a.states.width, row);
}

struct TapArguments {
  StepView step;
  StateColumns states;
  const float* input;
  float scale;
};

// Grid: (runs of columns, rows).
ES_KERNEL(kStateThreads, 1)
void tap(const TapArguments a) {
  await_previous_kernel();
  const int row = block_index().y, column = block_index().x * kStateThreads + thread_index();
  const int rows = a.step.rows(), destination = load<int>(&a.step.step->destination);
  if (destination < 0 || row >= rows || column >= a.states.width) return;
  store(a.states.row(smaller(destination, kStateRows - rows) + row) + column,
        load<float>(a.input + row * a.states.width + column) * a.scale);
}

}  // namespace edgespec
