// Instructions that a whole warp executes together. The layouts are those of the PTX manual.
#pragma once

#include "threads.h"

namespace edgespec::emulator {

void shuffle_xor_lanes(Operands* lanes);  // a[0] of lane ^ b[0], into b[1]
void max_over_lanes(Operands* lanes);     // of a[0], into b[1]
void sum_over_lanes(Operands* lanes);     // likewise
void deal_rows(Operands* lanes);          // each lane's row in `a`, to ldmatrix's layout
void deal_columns(Operands* lanes);       // the same, with .trans
void multiply_fp16(Operands* lanes);
void multiply_tf32(Operands* lanes);

}  // namespace edgespec::emulator
