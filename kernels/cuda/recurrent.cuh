// What the recurrent operators share: how a state that cannot be undone follows a tree.
//
// A layer's memory has two sides. Each holds a state, and a record of every row of a tree. The
// text's state is that of the kept side, with the records of the kept path replayed on it. A step
// replays them, leaves that state and its own rows' records on the other side, and changes nothing
// else. So the state is read and written once, and keeping a path only swaps the sides. A chunk of
// a prompt has too many rows for records, and leaves its last state instead.
#pragma once

#include "step.cuh"

namespace edgespec {

struct Sides {
  float* data;
  int side_floats;
};

struct Recurrence {
  ES_DEVICE Recurrence(StepView view, Sides sides)
      : step(view), is_start(load<int>(&view.step->past) <= 0) {
    const int side = load<int>(&step.step->kept_side) & 1;
    kept = sides.data + side * sides.side_floats;
    next = sides.data + (1 - side) * sides.side_floats;
    replayed = is_start ? 0 : clamp(load<int>(&step.step->replayed_count), 0, kMaxTreeRows);
  }

  ES_DEVICE int replayed_row(int depth) const {
    return load<u8>(&step.step->replayed[depth]) % kMaxTreeRows;
  }

  ES_DEVICE bool is_chunk() const { return step.most_rows > kMaxTreeRows; }

  // -1 for the root.
  ES_DEVICE int parent_of(int row) const {
    return step.is_chain() ? row - 1 : highest_one(step.ancestors(row) ^ u64(1) << row);
  }

  StepView step;
  bool is_start;  // of the text, where the state is zero whatever the memory holds
  const float* kept;
  float* next;
  int replayed;
};

}  // namespace edgespec
