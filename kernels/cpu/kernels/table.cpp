// Compiled once per instruction set, with ES_ISA, ES_ISA_NAME and ES_ISA_HEADER defined.
#include "attention.h"
#include "convolution.h"
#include "delta_net.h"
#include "embed.h"
#include "experts.h"
#include "linear.h"
#include "row_wise.h"
#include "top_k.h"

namespace edgespec::ES_ISA {

extern const KernelTable kKernels;
const KernelTable kKernels = {ES_ISA_NAME,
                              embed,
                              prepare_row,
                              multiply,
                              route,
                              gather_rows,
                              prefetch_panel,
                              activate,
                              add_rows,
                              norm_row,
                              gate_row,
                              convolve,
                              delta_net,
                              write_kv,
                              attend_kv_block,
                              merge_kv_block,
                              finish_attention,
                              move_kv,
                              cap_logits,
                              top_k,
                              stream};

}  // namespace edgespec::ES_ISA
