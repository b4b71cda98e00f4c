// The C interface of the native library. edgespec/native/ is its only caller.
//
// Functions that return int give 0 on success. On failure, es_last_error() says why.
// A handle serves one thread at a time.
#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ES_API __attribute__((visibility("default")))

enum { ES_MAX_TREE_ROWS = 64, ES_MAX_CHUNK_ROWS = 512, ES_TOP_K = 8, ES_MAX_EXPERTS = 512 };
enum { ES_CHAIN_LOGIT_ROWS = 16, ES_STATE_ROWS = 1280 };
enum { ES_OK = 0, ES_INVALID = 1, ES_OUT_OF_MEMORY = 2, ES_PREEMPTED = 3 };

ES_API const char* es_last_error(void);

// ---- The plan: a model as a list of operators over numbered buffers -------------------------

// As a buffer or an offset: the operator's field is None.
enum { ES_ABSENT = -1 };

// An offset from here on lies in the weights of the target, as a draft head sees them.
#define ES_BORROWED (INT64_C(1) << 48)

// float32 [rows][width]
typedef struct {
  int32_t buffer, width;
} EsValue;

// A stack of `count` matrices, `stride` bytes apart. The other members are those of the first.
typedef struct {
  int64_t offset, bytes;  // within the packed weights
  int64_t stride;
  int32_t count;
  int32_t bits;        // 4 and 8 are integers; 16 and 32 are floats
  int32_t group_size;  // inputs that share a scale; 32 for floats
  int32_t outputs;     // with SwiGLU, gate and up together
  int32_t inputs;
  int32_t layout;  // each backend has its own
} EsMatrix;

// float32
typedef struct {
  int64_t offset, bytes;
} EsVector;

// A class of edgespec/bundle/ops. Its fields fill these arrays in their order.
typedef struct {
  char kind[24];  // the class's name
  EsValue output, values[3];
  EsMatrix matrices[3];
  EsVector vectors[5];
  int32_t integers[10];
  float floats[4];
} EsOperator;

// ---- The CPU backend ------------------------------------------------------------------------

typedef struct EsCpuModel EsCpuModel;

// The layout of a matrix in which panels of the gate and of up alternate. Others have 0.
enum { ES_CPU_ALTERNATING = 1 };

typedef struct {
  char isa[16];
  int32_t threads, context, cache_bits;
  int32_t dense_experts;  // whether every expert is computed, chosen or not
  int32_t state_width;    // of the buffer of hidden states
} EsCpuOptions;

// The caches of a model's first `count` attention operators.
typedef struct {
  const EsCpuModel* owner;
  int32_t count;
} EsLentCaches;

// The target lends its threads, hidden states and weights. A model with lent caches has none of its
// own: it runs at their length, and keeps no row. Models that share serve one thread at a time.
typedef struct {
  const EsCpuModel* target;
  const EsLentCaches* caches;
  int32_t count;
} EsCpuSharing;

// The instruction sets that this CPU can run, best first; null past the last.
ES_API const char* es_cpu_isa(int32_t index);

// `weights` must outlive the model, and those that share them. `sharing` may be null.
ES_API int es_cpu_create(const EsCpuOptions* options, const EsOperator* operators, int32_t count,
                         const void* weights, int64_t weight_bytes, const EsCpuSharing* sharing,
                         EsCpuModel** model);
ES_API void es_cpu_destroy(EsCpuModel* model);

// Runs `rows` rows after the cached context. parents[i] < i, and parents[0] is -1; null means a
// chain. Each row from `first_logit_row` on writes ES_TOP_K ids and probabilities, best first.
// If a row has a logit that is not finite, its probabilities are NaN.
// Input reads row sources[i] of the hidden states, and Tap writes row destination + i. Each source,
// and the destination, may be ES_ABSENT; null means that all sources are.
// With `is_image`, a chain's rows see each other in attention that has `mutual_images`.
ES_API int es_cpu_step(EsCpuModel* model, const int32_t* tokens, const int32_t* parents,
                       int32_t rows, int32_t first_logit_row, const int32_t* sources,
                       int32_t destination, int32_t is_image, int32_t* top_ids,
                       float* top_probabilities);

// From now on, a step that finds *flag set between two operators ends with ES_PREEMPTED, and has no
// rows to keep. Any thread may set it. It must live until it is replaced, which may be by null.
ES_API int es_cpu_watch(EsCpuModel* model, const int32_t* flag);

// Rows of the hidden states, to read or to write.
ES_API int es_cpu_states(EsCpuModel* model, int32_t start, int32_t count, float** rows);

// Appends one path of the last step, root first, to the cached context.
ES_API int es_cpu_keep(EsCpuModel* model, const int32_t* path, int32_t count);
// A recurrent state cannot be undone, so such a model reaches 0 unless it is at `length` already.
ES_API int es_cpu_rewind(EsCpuModel* model, int32_t length, int32_t* reached);

// A snapshot is the recurrent state after the kept tokens. Restoring it needs their keys and
// values.
ES_API int es_cpu_snapshot_bytes(const EsCpuModel* model, int64_t* bytes);
ES_API int es_cpu_save_snapshot(EsCpuModel* model, void* to);
ES_API int es_cpu_restore_snapshot(EsCpuModel* model, int32_t length, const void* from);

// The cache is made of KV blocks of 128 positions, which can be copied out and back in. Restoring
// one needs all before it, and leaves `length` tokens in the cache, of which the last lies in that
// KV block.
ES_API int es_cpu_kv_block_bytes(const EsCpuModel* model, int64_t* bytes);
ES_API int es_cpu_save_kv_block(const EsCpuModel* model, int32_t kv_block, void* to);
ES_API int es_cpu_restore_kv_block(EsCpuModel* model, int32_t length, const void* from);

// The logits of a row of the last step, valid until the next call. Of a chain, only the last
// ES_CHAIN_LOGIT_ROWS keep theirs. With a large vocabulary, a tree's later rows are computed again.
ES_API int es_cpu_logits(EsCpuModel* model, int32_t row, const float** logits);

// How many experts the last step read, over all layers.
ES_API int es_cpu_experts_read(const EsCpuModel* model, int32_t* count);

// Leaves all but `count` of the model's threads asleep. No result depends on it.
ES_API int es_cpu_use_threads(EsCpuModel* model, int32_t count);

// The CPU time so far of the model's threads and the calling one.
ES_API int es_cpu_seconds(EsCpuModel* model, double* seconds);

// Reads all weights once as `streams` sequences per thread and computes nothing: the speed limit
// of a step.
ES_API int es_cpu_stream_weights(EsCpuModel* model, int32_t streams);

// ---- Sampling -------------------------------------------------------------------------------

typedef struct {
  uint64_t seed;
  double temperature, top_p, min_p, repetition_penalty;
  int32_t top_k;  // 0 keeps all
} EsSampling;

// Raises the total probability of the drafted tokens, by at most a KL divergence of `delta`.
typedef struct {
  double delta;
  const int32_t* drafted;
  int32_t count;
} EsCactus;

// Chooses the token at `position`. `penalised` holds distinct ids. `cactus` may be null.
ES_API int es_sample(const float* logits, int32_t vocab_size, const EsSampling* sampling,
                     int32_t position, const int32_t* penalised, int32_t penalised_count,
                     const EsCactus* cactus, int32_t* token);

// What es_sample adds to the scaled logits of these tokens.
ES_API int es_noise(uint64_t seed, int32_t position, const int32_t* tokens, int32_t count,
                    double* noise);

// ---- RACER ----------------------------------------------------------------------------------

typedef struct EsRacer EsRacer;

ES_API int es_racer_create(int32_t vocab_size, int32_t ngram, int32_t max_nodes, EsRacer** racer);
ES_API void es_racer_destroy(EsRacer* racer);

// Starts a new history. What was learned from earlier ones stays.
ES_API int es_racer_begin(EsRacer* racer, const int32_t* prompt, int32_t count);
ES_API int es_racer_extend(EsRacer* racer, const int32_t* tokens, int32_t count);

// Records the ES_TOP_K ids that the target ranked best after each token.
ES_API int es_racer_observe(EsRacer* racer, const int32_t* tokens, const int32_t* top_ids,
                            int32_t count);

// Writes a tree of at most `budget` rows, rooted at the history's last token.
ES_API int es_racer_draft(EsRacer* racer, int32_t budget, int32_t* tokens, int32_t* parents,
                          int32_t* rows);

// ---- Adaptive RACER -------------------------------------------------------------------------

typedef struct EsAdaptive EsAdaptive;

// The weights that give candidates their chances: for greedy, and then for sampled decoding.
enum { ES_CHANCE_WEIGHTS = 2 * 2048 };

// `prior` holds the entries of a bundle's prior, if it has any, and must outlive the drafter.
ES_API int es_adaptive_create(int32_t vocab_size, const float* weights, const void* prior,
                              int64_t prior_entries, EsAdaptive** drafter);
ES_API void es_adaptive_destroy(EsAdaptive* drafter);
ES_API int es_adaptive_weights(const EsAdaptive* drafter, float* weights);

ES_API int es_adaptive_begin(EsAdaptive* drafter, const int32_t* history, int32_t count,
                             double temperature, uint64_t seed, int32_t image_rows);
ES_API int es_adaptive_extend(EsAdaptive* drafter, const int32_t* tokens, int32_t count);

// The target's ES_TOP_K predictions: for rows of the history from `start` on, or for a tree below
// its last token.
ES_API int es_adaptive_observe_prompt(EsAdaptive* drafter, int32_t start, int32_t rows,
                                      const int32_t* top_ids, const float* top_probabilities);
ES_API int es_adaptive_observe(EsAdaptive* drafter, const int32_t* tokens, const int32_t* parents,
                               int32_t rows, const int32_t* top_ids,
                               const float* top_probabilities);

// Rows come in the order of their chances of being accepted, so the first n are a tree too.
ES_API int es_adaptive_draft(EsAdaptive* drafter, int32_t budget, int32_t* tokens, int32_t* parents,
                             float* chances, int32_t* rows);

// The same for the weights that merge a trained head's guesses with the others.
enum { ES_MERGE_WEIGHTS = 2 * 512 };

ES_API int es_adaptive_merge_with_head(EsAdaptive* drafter, const float* weights);
ES_API int es_adaptive_merging_weights(EsAdaptive* drafter, float* weights);

// Up to ES_TOP_K rows of the last draft, less than `levels` deep, for which a head could guess
// next; with the right children that this should add, most first. A parent is the number of a row
// that has guesses, or -1 for the root's.
ES_API int es_adaptive_frontier(EsAdaptive* drafter, int32_t levels, int32_t* parents,
                                int32_t* tokens, float* gains, int32_t* count);
// ES_TOP_K for each of such rows. They count until the history changes.
ES_API int es_adaptive_add_guesses(EsAdaptive* drafter, const int32_t* parents,
                                   const int32_t* tokens, int32_t count, const int32_t* ids,
                                   const float* probabilities);

#ifdef __cplusplus
}
#endif
