"""What the lowering and the backend agree on. Neither needs the other's library to read it.

A pass computes some rows, and writes their keys and values to cache slots of their own:

    tokens      int64 [rows]
    positions   float32 [rows]
    slots       int64 [rows, 1]
    span        int64 [1]          the number of slots in use, the rows' own included
    visible     bool [rows, span]
    logit_rows  int64 [asked]
    dense_experts  float32 [1]     1 to compute every expert, or else 0
    slot_positions float32 [span]  for a window
    least_position int64 [1]       of the rows; for a window
    past_length int64 [1]          the number of kept tokens; for attention that is `past_only`
    ancestors   int64 [taps, rows] the nearest, ending with the row; -1 is the last kept token
    lineage     float32 [rows, rows]  1 for a row's ancestors and itself
    levels      int64 [rows, rows] below the diagonal, the highest bit in which two rows differ;
                                   on it -1, and above it -2
    level_count int64 [1]
    has_state   bool [rows, 1]     for an Input

An Input's columns come as `state.` and its output's name, and a Tap's value leaves as `tap.` and
its name. The tapped pass is the same model with the residual stream of every layer as a further
output, `stream.N`, so that one build serves any taps.

A move copies the slots `sources` (int64 [moved]) to `slots` (int64 [moved, 1]). A read gives the
slots `sources` of each cache as `rows.` and the cache's name, and a write takes them for `slots`.

A pass only reads the recurrent states, and has outputs `record.N`. An advance takes those, and
updates the states for the rows `path` (int64 [kept]).
"""

PASS_FILE = "pass.onnx"
TAPPED_PASS_FILE = "tapped-pass.onnx"
MOVE_FILE = "move.onnx"
READ_FILE = "read.onnx"
WRITE_FILE = "write.onnx"
ADVANCE_FILE = "advance.onnx"
DATA_FILE = "data.bin"

#: Inputs of [slots, ...] have this prefix. Each has an output, to be bound to the same memory.
CACHE = "cache."
UPDATED = "updated."
ROWS = "rows."
#: With its number among all that are lent, a cache that is only read.
LENT = "lent."
RECURRENT, RECORD = "recurrent.", "record."
STATE, HAS_STATE, TAP, STREAM = "state.", "has_state", "tap.", "stream."
#: Of a pass with a Head.
RESULTS = ("logits", "top_ids", "top_logits", "top_probabilities")
EXPERTS_READ = "experts_read"

# Attention's scores and the logits grow with the rows, so a longer chunk takes several passes.
PASS_ROWS = 128
# A matrix is expanded to float32 this many weights at a time.
PIECE_WEIGHTS = 1 << 21
