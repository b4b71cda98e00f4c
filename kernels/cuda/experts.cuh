// The experts of one batch's union. Each is read once, and computes all rows of the batch.
//
//   project_experts   `linear` over the tiles of the union's `up` matrices
//   activate_experts  the activation times the gate, as records; zeros where not chosen
//   contract_experts  `linear` over the chunks of the union's `down` matrices
//
// Adding a zero changes no bit, and the last product is split by the experts' own numbers and not
// by their slots. So a row's result is the same in any union. Grids fit the largest union that can
// occur, and surplus blocks end at once.
#pragma once

#include "linear.cuh"
#include "routing.cuh"

namespace edgespec {

// DECO's experts are 64 wide, and a wider chunk would be half padding.
constexpr int kNarrowChunk = 64;

struct Experts {
  const Union* list;
  i64 stride;  // bytes from one expert's matrices to the next one's
  int count, most_slots;
  // Of `down`: the chunks of an expert that go to one split.
  int split_chunks;

  ES_DEVICE int slots_before(int expert) const { return load<int>(&list->slots_before[expert]); }
  ES_DEVICE int slots() const { return slots_before(count); }
  ES_DEVICE int in_slot(int slot) const { return load<int>(&list->experts[slot]); }
};

// The matrix is the first expert's, with the width of the whole result.
struct ExpertArguments {
  LinearArguments linear;
  Experts experts;
};

// The union's `up` matrices, as if they lay one below the other.
struct UnionOfUps : WholeMatrix {
  ES_DEVICE explicit UnionOfUps(const ExpertArguments& arguments)
      : WholeMatrix(arguments.linear.matrix), a(arguments) {
    tiles *= a.experts.slots();
    columns = tiles * kTileOutputs;
  }

  ES_DEVICE u64 start_of(int tile, int record_bytes) const {
    const int each = a.linear.matrix.tiles;
    return a.experts.in_slot(tile / each) * a.experts.stride +
           WholeMatrix::start_of(tile % each, record_bytes);
  }

  const ExpertArguments& a;
};

// The rows' records lie as [run of chunks][slot][chunk of the run], so that a split's are in a row.
struct ChunkRun {
  ES_DEVICE ChunkRun(const Experts& experts, int chunks_of_expert, int index)
      : first(index * experts.split_chunks),
        length(smaller(experts.split_chunks, chunks_of_expert - first)),
        first_record(first * experts.most_slots) {}

  ES_DEVICE int record_of(int slot) const { return first_record + slot * length; }

  int first, length, first_record;
};

// The union's `down` matrices, side by side. A split is a run of chunks of a range of experts.
struct UnionOfDowns {
  static constexpr int kMostChunk = kNarrowChunk;
  static constexpr bool kIsAlwaysPrepared = true;
  static constexpr int chunks_of_row = 0;  // only this batch has records

  ES_DEVICE explicit UnionOfDowns(const ExpertArguments& arguments)
      : a(arguments), tiles(a.linear.matrix.tiles), columns(a.linear.matrix.width) {
    const int runs = divide_up(a.linear.matrix.chunks, a.experts.split_chunks);
    const int ranges = grid_size().z / runs, range = block_index().z / runs;
    const ChunkRun run(a.experts, a.linear.matrix.chunks, block_index().z % runs);
    slot = a.experts.slots_before(range * a.experts.count / ranges);
    end_slot = a.experts.slots_before((range + 1) * a.experts.count / ranges);
    first_chunk = run.record_of(slot);
    chunks = (end_slot - slot) * run.length;
    first_of_run = run.first;
    left = length = run.length;
    expert = a.experts.in_slot(slot);
    next_expert = a.experts.in_slot(slot + 1);
  }

  ES_DEVICE u64 start_of(int tile, int record_bytes) const {
    const u64 record = u64(tile) * a.linear.matrix.chunks + first_of_run;
    return (chunks ? expert * a.experts.stride : 0) + record * record_bytes;
  }

  // The list is read one expert ahead, so that no copy waits for it.
  ES_DEVICE i64 advance(int record_bytes) {
    if (--left > 0) return record_bytes;
    left = length;
    if (++slot >= end_slot) return 0;
    const i64 distance = (next_expert - expert) * a.experts.stride - (length - 1) * record_bytes;
    expert = next_expert;
    next_expert = a.experts.in_slot(slot + 1);
    return distance;
  }

  const ExpertArguments& a;
  int tiles, columns, first_chunk, chunks;
  int slot, end_slot, expert, next_expert, first_of_run, length, left;
};

// Grid: (1, runs of 8 tiles, splits).
template <int kBits, int kGroup, int kRows, int kWarpTiles, int kStages>
ES_KERNEL(kBlockTiles / kWarpTiles * kWarp, 2)
void project_experts(const ExpertArguments a) {
  await_previous_kernel();
  const UnionOfUps walk(a);
  if (block_index().y * kBlockTiles >= walk.tiles) return;
  LinearBlock<kBits, kGroup, kRows, kWarpTiles, kStages, UnionOfUps>(a.linear, walk).run();
}

template <int kBits, int kGroup, int kRows, int kWarpTiles, int kStages>
ES_KERNEL(kBlockTiles / kWarpTiles * kWarp, 2)
void contract_experts(const ExpertArguments a) {
  await_previous_kernel();
  LinearBlock<kBits, kGroup, kRows, kWarpTiles, kStages, UnionOfDowns>(a.linear, UnionOfDowns(a))
      .run();
}

constexpr int kActivateWarps = 4;

struct ActivateArguments {
  StepView step;
  Experts experts;
  const float* projected;  // [row of the batch][slot][projected_width]
  const float* means;      // a column of the router's logits, or null
  const float* gates;
  const float* norm;
  u8* records;
  int first_row, block_rows, width, projected_width, logit_width, is_gated;
  float epsilon;
};

// A warp takes 256 of an expert's values. Grid: (runs of 4 such pieces, rows of the batch).
template <int kBits>
ES_KERNEL(kActivateWarps* kWarp, 1)
void activate_experts(const ActivateArguments a) {
  using R = Record<kBits, kNarrowChunk>;
  constexpr int kPiece = 8 * kWarp;
  const int pieces = divide_up(a.width, kPiece), own_row = block_index().y;
  const int index = block_index().x * kActivateWarps + warp_index(), slot = index / pieces;
  const int row = a.first_row + own_row, rows = a.step.rows();
  await_previous_kernel();
  if (row >= rows || slot >= a.experts.slots()) return;

  const float gate = load<float>(a.gates + row * a.experts.count + a.experts.in_slot(slot));
  const int first = index % pieces * kPiece + 8 * lane_index();
  RecordPart<kBits, kNarrowChunk> part;
  if (gate != 0) {
    const float* z = a.projected + (u64(own_row) * a.experts.most_slots + slot) * a.projected_width;
    const float mean = a.means ? load<float>(a.means + row * a.logit_width) : 0;
    const Eight values = load_eight(z, first, a.width);
    Eight gain = {}, factors = {};
    if (a.is_gated) factors = load_eight(z + a.width, first, a.width);
    float inverse_rms = 1;
    if (a.norm) {
      gain = load_eight(a.norm, first, a.width);
      float squares = 0;
      for (int i = lane_index(); i < a.width; i += kWarp) {
        const float centred = load<float>(z + i) - mean;
        squares = fmaf(centred, centred, squares);
      }
      inverse_rms = fast_inverse_root(fmaf(warp_sum(squares), fast_inverse(a.width), a.epsilon));
    }
    ES_UNROLL
    for (int i = 0; i < 8; ++i) {
      const float x = (values.at[i] - mean) * (a.norm ? inverse_rms * gain.at[i] : 1);
      const float activated = x * sigmoid(x) * (a.is_gated ? factors.at[i] : 1);
      if (first + i < a.width) part.x.at[i] = activated * gate;
    }
  }
  const int chunk = first / R::F::kChunk, chunks = divide_up(a.width, R::F::kChunk);
  const ChunkRun run(a.experts, chunks, chunk / a.experts.split_chunks);
  const u64 record = u64(run.record_of(slot) + chunk - run.first) * a.block_rows + own_row;
  part.write(false, chunk < chunks ? a.records + record * R::kBytes : nullptr);
}

}  // namespace edgespec
