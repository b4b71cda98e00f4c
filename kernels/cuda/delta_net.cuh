// Gated DeltaNet over a tree, with its gated norm. A block takes one value head, and keeps its
// state S in registers from the replay of the kept path to the last row.
//
// A warp owns 16 columns, which are independent of the others. Eight lanes share four of them, and
// each has 16 of the keys. A row reads only its parent's state:
//
//     delta = beta (v - alpha S'k);   o = alpha S'q + (k'q) delta
//
// and S = alpha S + k delta' follows only if it has children. A tree is walked depth first. To
// change branch, the walk starts again from a copy of the root's state and replays the ancestors,
// which takes no sum. Those two routines serve prompts, trees and kept paths, so the bits agree.
//
// A side holds each head's state as [warp][key % 4][key / 4][16 columns]. Then come the records:
// k as [key head][row], delta as [head][row], and alpha likewise.
#pragma once

#include "activations.cuh"
#include "recurrent.cuh"

namespace edgespec {

constexpr int kDeltaNetThreads = 256;
constexpr int kMaxStateDim = 128;

struct DeltaNetArguments {
  StepView step;
  Sides sides;
  const float* input;
  const float* gate;  // the first row's z
  const float* rates;
  const float* decay;
  const float* rate_bias;
  const float* norm;
  float* output;
  Consumer consumer;  // only if a head is a span
  int key_heads, value_heads, key_dim, value_dim, gate_width;
  float epsilon;
};

struct DeltaNetBlock {
  static constexpr int kWarps = kDeltaNetThreads / kWarp;
  static constexpr int kKeyLanes = 8, kPieces = kMaxStateDim / kKeyLanes / 4;

  struct alignas(16) Rates {
    float alpha, beta, overlap, query_scale;  // the overlap is k'q
  };

  // In shared memory, for up to a tree's rows. Keys and queries are padded with zeros.
  struct Row {
    float key[kMaxStateDim], query[kMaxStateDim];
    float value[kMaxStateDim];  // which delta replaces
    Rates rates;
  };

  // A lane's share of a key or a query: four elements of every 32.
  struct Share {
    ES_DEVICE explicit Share(const float* vector) {
      ES_UNROLL
      for (int i = 0; i < kPieces; ++i) pieces[i] = load<Floats4>(vector + first_key(i));
    }
    ES_DEVICE float operator[](int i) const { return pieces[i / 4].at[i % 4]; }

    Floats4 pieces[kPieces];
  };

  struct State {
    Floats4 of_key[4 * kPieces];
  };

  ES_DEVICE explicit DeltaNetBlock(const DeltaNetArguments& arguments)
      : a(arguments),
        memory(a.step, a.sides),
        head(block_index().x),
        key_head(head / (a.value_heads / a.key_heads)),
        column(16 * warp_index() + lane_index() / kKeyLanes * 4),
        has_columns(16 * warp_index() < a.value_dim) {}

  ES_DEVICE void run() {
    const int rows = a.step.rows(), head_floats = a.key_dim * a.value_dim;
    for (int at = 32 * thread_index(); at < head_floats; at += 32 * kDeltaNetThreads) {
      prefetch_to_l2(memory.kept + head * head_floats + at);
    }
    await_previous_kernel();
    replay_kept_path();
    if (!memory.is_chunk()) write_state();
    ES_NO_UNROLL
    for (int first = 0; first < rows; first += kMaxTreeRows) {
      const int count = smaller(rows - first, kMaxTreeRows);
      stage_rows(first, count);
      if (has_columns) a.step.is_chain() ? walk_chain(first, count) : walk_tree(count);
      sync_block();  // every column of the outputs and of delta is stored
      finish_rows(first, count);
    }
    if (memory.is_chunk()) write_state();

    if (!a.consumer.records.data) return;
    sync_block();  // the head's outputs are final
    hand_over_rows(a.consumer, a.output, width(), head, 0, rows, kDeltaNetThreads);
  }

  // ---- Places ---------------------------------------------------------------------------------

  ES_DEVICE static Row* staged(int row) { return reinterpret_cast<Row*>(shared_memory()) + row; }
  ES_DEVICE static int first_key(int piece) { return 32 * piece + lane_index() % kKeyLanes * 4; }
  ES_DEVICE static bool leads_columns() { return lane_index() % kKeyLanes == 0; }
  ES_DEVICE int width() const { return a.value_heads * a.value_dim; }
  ES_DEVICE float* output_of(int row) const {
    return a.output + row * width() + head * a.value_dim;
  }

  ES_DEVICE int key_at(int row) const {
    return a.key_dim * (width() + key_head * kMaxTreeRows + row);
  }
  ES_DEVICE int deltas_at() const { return a.key_dim * (width() + a.key_heads * kMaxTreeRows); }
  ES_DEVICE int delta_at(int row) const {
    return deltas_at() + (head * kMaxTreeRows + row) * a.value_dim;
  }
  ES_DEVICE int alpha_at(int row) const {
    return deltas_at() + (width() + head) * kMaxTreeRows + row;
  }

  // Calls visit(four columns of a key, their place in a side). A warp's places are contiguous.
  template <class Visit>
  ES_DEVICE void for_own_state(Visit visit) {
    const int first = (head * a.value_dim + 16 * warp_index()) * a.key_dim + column % 16;
    ES_UNROLL
    for (int i = 0; i < 4 * kPieces; ++i) {
      if (!has_columns || first_key(i / 4) >= a.key_dim) continue;
      visit(state.of_key[i], first + 4 * (i % 4 * a.key_dim + first_key(i / 4)));
    }
  }

  ES_DEVICE void write_state() {
    for_own_state([&](const Floats4& x, int at) { store(memory.next + at, x); });
  }

  // ---- One token ------------------------------------------------------------------------------

  // S'x for this lane's keys and columns.
  ES_DEVICE Floats4 project(const Share& x) const {
    Floats4 sums = {};
    ES_UNROLL
    for (int i = 0; i < 16 * kPieces; ++i) {
      sums.at[i % 4] = fmaf(state.of_key[i / 4].at[i % 4], x[i / 4], sums.at[i % 4]);
    }
    return sums;
  }

  // From its parent's state. Stores the row's o and delta, and returns delta.
  ES_DEVICE Floats4 attend(Row* row, const Share& key, float* output) const {
    const Rates rates = load<Rates>(&row->rates);
    const Floats4 recalled = project(key);
    Floats4 o = project(Share(row->query));
    // The value joins the sum in one lane, which alone may then replace it.
    Floats4 delta = leads_columns() ? load<Floats4>(row->value + column) : Floats4{};
    ES_UNROLL
    for (int c = 0; c < 4; ++c) {
      const float error = fmaf(-rates.alpha, recalled.at[c], delta.at[c]);
      delta.at[c] = rates.beta * warp_sum(error, kKeyLanes);
      const float earlier = rates.alpha * warp_sum(o.at[c], kKeyLanes);
      o.at[c] = fmaf(rates.overlap, delta.at[c], earlier) * rates.query_scale;
    }
    if (leads_columns()) {
      store(row->value + column, delta);
      store(output + column, o);
    }
    return delta;
  }

  ES_DEVICE void advance(const Share& key, float alpha, Floats4 delta) {
    ES_UNROLL
    for (int i = 0; i < 16 * kPieces; ++i) {
      float& s = state.of_key[i / 4].at[i % 4];
      s = fmaf(key[i / 4], delta.at[i % 4], alpha * s);
    }
  }

  ES_DEVICE void replay(const Row* row) {
    advance(Share(row->key), load<float>(&row->rates.alpha), load<Floats4>(row->value + column));
  }

  // ---- The step -------------------------------------------------------------------------------

  // A warp copies a vector, and pads it.
  ES_DEVICE static void fetch(float* to, const float* from, int length) {
    const int at = 4 * lane_index();
    copy_async(to + at, from + at, at < length);
    if (at >= length) store(to + at, Floats4{});
  }

  ES_DEVICE static void receive_rows() {
    commit_copies();
    await_copies(0);
    sync_block();  // they have arrived for all
  }

  ES_DEVICE void replay_kept_path() {
    if (!memory.is_start) {
      for_own_state([&](Floats4& x, int at) { x = load<Floats4>(memory.kept + at); });
    }
    for (int depth = warp_index(); depth < memory.replayed; depth += kWarps) {
      const int row = memory.replayed_row(depth);
      fetch(staged(depth)->key, memory.kept + key_at(row), a.key_dim);
      fetch(staged(depth)->value, memory.kept + delta_at(row), a.value_dim);
    }
    if (thread_index() < memory.replayed) {
      const float alpha = load<float>(memory.kept + alpha_at(memory.replayed_row(thread_index())));
      store(&staged(thread_index())->rates.alpha, alpha);
    }
    receive_rows();
    ES_NO_UNROLL
    for (int depth = 0; has_columns && depth < memory.replayed; ++depth) replay(staged(depth));
  }

  ES_DEVICE void stage_rows(int first, int count) {
    const int keys_width = a.key_heads * a.key_dim;
    sync_block();  // all have left the rows that these replace
    for (int row = warp_index(); row < count; row += kWarps) {
      const float* const x = a.input + (first + row) * (2 * keys_width + width());
      fetch(staged(row)->query, x + key_head * a.key_dim, a.key_dim);
      fetch(staged(row)->key, x + keys_width + key_head * a.key_dim, a.key_dim);
      fetch(staged(row)->value, x + 2 * keys_width + head * a.value_dim, a.value_dim);
    }
    if (thread_index() < count) {
      const float* const rates = a.rates + (first + thread_index()) * 2 * a.value_heads + head;
      const float x = load<float>(rates + a.value_heads) + load<float>(a.rate_bias + head);
      // The precise functions, since an error in alpha compounds.
      const float softplus = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
      const float alpha = expf(load<float>(a.decay + head) * softplus);
      store(&staged(thread_index())->rates, Floats2{{alpha, sigmoid(load<float>(rates))}});
    }
    receive_rows();
    ES_NO_UNROLL
    for (int row = thread_index() / kKeyLanes; lanes_where(row < count);
         row += kDeltaNetThreads / kKeyLanes) {
      normalise(staged(row), row < count);
    }
    sync_block();  // the keys have unit length
  }

  // Eight lanes take a row. The whole warp must call this; a row past the last holds anything.
  ES_DEVICE void normalise(Row* row, bool is_wanted) const {
    Share key(row->key);
    const Share query(row->query);
    const auto dot = [](const Share& x, const Share& y) {
      float sum = 0;
      ES_UNROLL
      for (int i = 0; i < 4 * kPieces; ++i) sum = fmaf(x[i], y[i], sum);
      return warp_sum(sum, kKeyLanes);
    };
    const float key_scale = fast_inverse_root(dot(key, key) + 1e-6f);
    const float query_scale = fast_inverse_root((dot(query, query) + 1e-6f) * a.key_dim);
    const float overlap = dot(key, query) * key_scale;
    if (!is_wanted) return;
    ES_UNROLL
    for (int i = 0; i < 4 * kPieces; ++i) key.pieces[i / 4].at[i % 4] *= key_scale;
    ES_UNROLL
    for (int i = 0; i < kPieces; ++i) store(row->key + first_key(i), key.pieces[i]);
    if (leads_columns()) store(&row->rates.overlap, Floats2{{overlap, query_scale}});
  }

  ES_DEVICE void walk_chain(int first, int count) {
    ES_NO_UNROLL
    for (int row = 0; row < count; ++row) {
      const Share key(staged(row)->key);
      const Floats4 delta = attend(staged(row), key, output_of(first + row));
      advance(key, load<float>(&staged(row)->rates.alpha), delta);
    }
  }

  ES_DEVICE void walk_tree(int count) {
    const auto parent_at = [&](int row) { return row < count ? memory.parent_of(row) : -1; };
    const int parents[2] = {parent_at(lane_index()), parent_at(kWarp + lane_index())};
    const auto children_of = [&](int row) {
      return lanes_where(parents[0] == row) | u64(lanes_where(parents[1] == row)) << kWarp;
    };
    const State before_root = state;
    // Sets of rows: siblings to compute, parents whose children wait, and those that S includes.
    u64 siblings = 1, waiting = 0, included = 0, computed = 0;
    ES_NO_UNROLL
    for (;;) {
      u64 fresh = 0;
      computed |= siblings;
      ES_NO_UNROLL
      for (; siblings; siblings &= siblings - 1) {
        const int row = lowest_row(siblings);
        attend(staged(row), Share(staged(row)->key), output_of(row));
        fresh |= u64(children_of(row) != 0) << row;
      }
      waiting |= fresh;
      if (!waiting) return;
      const int parent = lowest_row(fresh ? fresh : waiting);
      const u64 path = a.step.ancestors(parent) & computed;
      if (included & ~path) state = before_root, included = 0;
      sync_warp();  // delta is stored
      ES_NO_UNROLL
      for (u64 left = path & ~included; left; left &= left - 1) replay(staged(lowest_row(left)));
      siblings = children_of(parent), waiting ^= u64(1) << parent, included = path;
    }
  }

  ES_DEVICE static int lowest_row(u64 rows) { return highest_one(rows & -rows); }

  // The gated norm, and a tree's records. A warp takes a row, and loads the next one's meanwhile.
  ES_DEVICE void finish_rows(int first, int count) const {
    const int at = 4 * lane_index();
    const auto read = [&](const float* from, int row) {
      return at < a.value_dim && row < count ? load<Floats4>(from + at) : Floats4{};
    };
    const auto read_gate = [&](int row) {
      // A row of gates may start anywhere.
      const float* const from = a.gate + (first + row) * a.gate_width + head * a.value_dim + at;
      Floats4 z = {};
      ES_UNROLL
      for (int c = 0; c < 4; ++c)
        z.at[c] = at < a.value_dim && row < count ? load<float>(from + c) : 0;
      return z;
    };
    int row = warp_index();
    const Floats4 gain = read(a.norm, row);
    Floats4 next = read(output_of(first + row), row), next_gate = read_gate(row);
    ES_NO_UNROLL
    for (; row < count; row += kWarps) {
      Floats4 o = next;
      const Floats4 z = next_gate;
      next = read(output_of(first + row + kWarps), row + kWarps);
      next_gate = read_gate(row + kWarps);
      float squares = 0;
      ES_UNROLL
      for (int c = 0; c < 4; ++c) squares = fmaf(o.at[c], o.at[c], squares);
      const float inverse =
          fast_inverse_root(fmaf(warp_sum(squares), fast_inverse(a.value_dim), a.epsilon));
      ES_UNROLL
      for (int c = 0; c < 4; ++c) o.at[c] *= inverse * gain.at[c] * (z.at[c] * sigmoid(z.at[c]));
      if (at < a.value_dim) store(output_of(first + row) + at, o);
      if (!memory.is_chunk()) record(row);
    }
  }

  ES_DEVICE void record(int row) const {
    const int at = 4 * lane_index();
    const Row* const from = staged(row);
    if (at < a.key_dim && head == key_head * (a.value_heads / a.key_heads)) {
      store(memory.next + key_at(row) + at, load<Floats4>(from->key + at));
    }
    if (at < a.value_dim) store(memory.next + delta_at(row) + at, load<Floats4>(from->value + at));
    if (at == 0) store(memory.next + alpha_at(row), load<float>(&from->rates.alpha));
  }

  const DeltaNetArguments& a;
  const Recurrence memory;
  const int head, key_head, column;
  const bool has_columns;
  State state = {};
};

// Grid of both: value heads.
ES_KERNEL(kDeltaNetThreads, 1)
void delta_net(const DeltaNetArguments a) { DeltaNetBlock(a).run(); }

// Leaves the text's state on the other side, for a snapshot.
ES_KERNEL(kDeltaNetThreads, 1)
void replay_delta_net(const DeltaNetArguments a) {
  DeltaNetBlock block(a);
  block.replay_kept_path();
  block.write_state();
}

}  // namespace edgespec
