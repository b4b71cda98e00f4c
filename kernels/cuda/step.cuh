// What changes from step to step lies in device memory, so that one CUDA graph serves all steps.
//
// TensorRT may run a plugin on made-up inputs. So whatever is read here is first brought within
// the sizes that the launch was given.
#pragma once

#include "common.cuh"

namespace edgespec {

constexpr int kMaxTreeRows = 64;
constexpr int kMaxChunkRows = 512;
constexpr int kStateRows = 1280;  // of the buffer of hidden states

// Of a longer chain, only so many of the last rows keep their logits.
constexpr int kChainLogitRows = 16;

// How a step's tokens are chosen.
struct Rule {
  u64 seed;
  int root;      // the row of the first choice, or -1 for none
  int position;  // of the token that follows it
  int is_greedy;
  int top_k;  // 0 keeps all
  float inverse_temperature, top_p, log_min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  int is_adjusted;  // whether any penalty or bias applies
  int biases, marks;
  int is_masked;
};

struct Step {
  int past;  // tokens in the cache
  int rows;  // without padding
  int is_chain, is_image;
  int first_logit_row;
  int is_coarse;                  // whether the head may leave out its low nibbles
  int kept_past, kept_count;      // a path of the previous step, to be moved into the cache
  int kept_side, replayed_count;  // see recurrent.cuh
  u8 kept[kMaxTreeRows], replayed[kMaxTreeRows];  // the rows of those two paths
  Rule rule;
  u64 ancestors[kMaxTreeRows];  // bit j is set if row j is this row or one of its ancestors
  int tokens[kMaxChunkRows];
  // Rows of the hidden states, or -1. Only a plan with a Tap or an Input gets these.
  int destination;
  int sources[kMaxChunkRows];
};

struct StepView {
  const Step* step;
  int most_rows;  // what the buffers have room for

  ES_DEVICE int rows() const {
    return most_rows == 1 ? 1 : clamp(load<int>(&step->rows), 1, most_rows);
  }

  ES_DEVICE int first_logit_row() const { return load<int>(&step->first_logit_row); }

  // Row r leaves them in row r % kMaxTreeRows of the buffer.
  ES_DEVICE bool keeps_logits(int row) const {
    return most_rows <= kMaxTreeRows || row >= rows() - kChainLogitRows;
  }

  ES_DEVICE bool is_chain() const {
    return most_rows == 1 || most_rows > kMaxTreeRows || load<int>(&step->is_chain);
  }

  ES_DEVICE bool is_image() const { return load<int>(&step->is_image); }

  // Not for a chain, which may have more rows than a mask has bits.
  ES_DEVICE u64 ancestors(int row) const {
    const u64 self = u64(1) << row;
    return (load<u64>(&step->ancestors[row]) & (self - 1)) | self;
  }
};

// Where the rows of a step lie in the cache. Row i is in slot past + i, whatever its position.
struct Placement {
  ES_DEVICE Placement(StepView view, int capacity, bool ignores_tree = false)
      : step(view), is_chain(ignores_tree || view.is_chain()) {
    rows = smaller(view.rows(), capacity);
    past = clamp(load<int>(&view.step->past), 0, capacity - rows);
  }

  ES_DEVICE int position(int row) const {
    return past + (is_chain ? row : count_ones(step.ancestors(row)) - 1);
  }

  StepView step;
  bool is_chain;
  int past, rows;
};

}  // namespace edgespec
