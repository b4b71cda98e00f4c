// Which rows of a batch each expert computes. `route` writes these lists.
//
// A pair is an expert and a row that chose it. Pairs are numbered by expert and then by row, and
// the values between an expert's two products lie in that order.
#pragma once

#include "step.cuh"

namespace edgespec {

struct alignas(8) Pair {
  int expert, row;
};

// Consecutive pairs of one expert: the rows of one block.
struct alignas(16) ExpertTile {
  int expert, first_pair, rows;
};

struct alignas(8) ExpertCounts {
  int pairs, tiles;
};

struct ExpertLists {
  u32* members;      // [run of 32 rows][expert]: a bit for each row that chose it
  int* first_pairs;  // likewise: the number of its first pair from that run on
  Pair* pairs;
  ExpertTile* tiles;
  ExpertCounts* counts;
  int experts, first_row, tile_rows;

  ES_DEVICE u32 members_of(int expert, int word) const {
    return load<u32>(members + word * experts + expert);
  }
  ES_DEVICE int first_pair_of(int expert, int word) const {
    return load<int>(first_pairs + word * experts + expert);
  }
};

}  // namespace edgespec
