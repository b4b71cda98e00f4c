// How attention adds up.
//
// The context is cut into KV blocks of 128 positions, counted from zero. Each has a softmax of its
// own. Four KV blocks are folded in order into a segment, and the segments are folded in order. A
// thread block of `attend` may do any first part of that, and `finish_attention` does the rest: so
// the bits do not depend on how thread blocks shared the context.
#pragma once

#include "step.cuh"

namespace edgespec {

constexpr int kKvBlock = 128;
constexpr int kSegmentKvBlocks = 4;
// The largest score of no position. Minus infinity would make the fold of two such NaN.
constexpr float kNoScore = -3e38f;

// Which positions a row sees, where an operator has options. A KV block that a row does not see
// changes no bit, so it may be left out for some rows and not for others.
struct Sight {
  int window;  // 0 is no limit
  int is_bidirectional, has_mutual_images;
  int is_past_only;  // every row stands where the first does, and sees none of the step

  ES_DEVICE int first_from(int position) const {
    return window ? larger(position + 1 - window, 0) : 0;
  }

  ES_DEVICE int first_seen(const Placement& placement, int row) const {
    return first_from(is_past_only ? placement.past : placement.position(row));
  }

  // The row up to whose position this one sees.
  ES_DEVICE int last_row(const Placement& placement, int row) const {
    if (is_past_only) return -1;
    const bool is_mutual = is_bidirectional || (has_mutual_images && placement.step.is_image());
    return is_mutual && placement.is_chain ? placement.rows - 1 : row;
  }
};

// Folds two softmaxes. One that saw no position changes nothing: the shares are exactly 1 and 0.
struct Fold {
  // Replaces the earlier one's largest score by that of both.
  ES_DEVICE Fold(float& top, float next_top) {
    const float both = fmaxf(top, next_top);
    earlier_share = fast_exp2(top - both);
    later_share = fast_exp2(next_top - both);
    top = both;
  }

  ES_DEVICE float operator()(float earlier, float later) const {
    return fmaf(earlier, earlier_share, later * later_share);
  }

  float earlier_share, later_share;
};

// What `attend` leaves, as [part][row][head][pass] records. A record has `pass_dims` weighted sums,
// and then, once for each of four lanes, the largest score and the sum of the weights.
struct Partials {
  float* data;
  int blocks;  // that share the context; a single one folds it all into one part
  int heads, passes, pass_dims;

  // Of one thread block. Whole segments leave fewer parts, but may leave thread blocks idle.
  ES_DEVICE int turn_kv_blocks(const Placement& placement) const {
    const int segments = divide_up(placement.past + placement.rows, kSegmentKvBlocks * kKvBlock);
    return segments >= blocks ? kSegmentKvBlocks : 1;
  }

  ES_DEVICE float* at(const StepView& step, int part, int row, int head, int pass) const {
    const u64 vector = (u64(part) * step.most_rows + row) * heads + head;
    return data + (vector * passes + pass) * (pass_dims + 8);
  }
};

}  // namespace edgespec
