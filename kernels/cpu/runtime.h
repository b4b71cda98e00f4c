#pragma once

#include "pages.h"
#include "plan.h"
#include "status.h"
#include "thread_pool.h"

namespace edgespec {

// What a target shares with the programs beside it.
struct Runtime {
  Runtime(int threads, int width, Bytes weights)
      : pool(threads),
        state_width(width),
        target_weights(weights),
        states(sizeof(float) * ES_STATE_ROWS * width) {
    states.prefer_huge_pages();
  }

  float* state_rows(int start, int count) const {
    require(start >= 0 && count >= 0 && start <= ES_STATE_ROWS - count,
            "a row lies outside the hidden states");
    return states.as<float>() + static_cast<size_t>(start) * state_width;
  }

  ThreadPool pool;
  const int state_width;
  const Bytes target_weights;
  Pages states;
};

// One model's keys and values, [KV block][layer][head], so that a short context touches few pages.
struct Cache {
  explicit Cache(size_t bytes) : memory(bytes) { memory.prefer_huge_pages(); }

  Pages memory;
  int length = 0;
};

}  // namespace edgespec
