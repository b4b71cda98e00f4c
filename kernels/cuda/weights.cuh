// The packed form of a matrix, and how its bytes become operands of the tensor cores.
// edgespec/backends/cuda/packing.py writes it.
//
// A tile is 16 outputs; with SwiGLU, 8 gates and then their 8 ups. A chunk is a run of inputs. The
// matrix is [tile][chunk] records, and a record is values followed by a header:
//
//   values  [load][lane][16 bytes]: each lane's own parts of the A operands, in the order of use
//   header  [group][g] fp16 scales of rows g and g + 8; for int4, each followed by its offset
//
// An operand has four registers. Register r holds row g + 8 (r % 2), and inputs 8 (r / 2) + 2t and
// the next; or, for floats, the one input 4 (r / 2) + t. int8 values are stored plus 128. With
// int4, an operand is one word, with register r in nibbles r and r + 4.
#pragma once

#include "common.cuh"

namespace edgespec {

constexpr int kTileOutputs = 16;

struct Matrix {
  const u8* data;
  int tiles, chunks;
  int group_size;
  int inputs;
  int width;  // of the result
};

constexpr int kWideChunk = 128;

template <int kBits, int kMostChunk = kWideChunk>
struct Format {
  static constexpr bool kFloats = kBits == 32;
  static constexpr int kChunk = kBits <= 8 ? kMostChunk : 1024 / kBits;
  static constexpr int kValueBytes = kTileOutputs * kChunk * kBits / 8;
  static constexpr int kHeaderEntry = kBits == 4 ? 8 : kBits == 8 ? 4 : 0;
  // Operands are made two at a time. With integers, such a pair lies within one group.
  static constexpr int kPairs = kFloats ? 2 : kChunk / 32;

  ES_DEVICE static constexpr int record_bytes(int group_size) {
    return kValueBytes + kChunk / group_size * 8 * kHeaderEntry;
  }
};

constexpr int kLoadBytes = 16 * kWarp;

// A nibble in the mantissa of 1024, or four bits higher in that of 64, counts whole numbers.
ES_DEVICE Words4 int4_operand(u32 word, Words2 header) {
  Words4 operand;
  ES_UNROLL
  for (int r = 0; r < 4; ++r) {
    const u32 base = r % 2 ? 0x54005400 : 0x64006400;
    const u32 raised = and_or(word >> 8 * (r / 2), r % 2 ? 0x00f000f0 : 0x000f000f, base);
    const u32 entry = header.at[r % 2];
    operand.at[r] = fma_halves(subtract_halves(raised, base), repeat_half(entry, false),
                               repeat_half(entry, true));
  }
  return operand;
}

ES_DEVICE Words4 int8_operand(u32 first, u32 second, u32 scales) {
  constexpr u32 k1152 = 0x64806480;
  Words4 operand;
  ES_UNROLL
  for (int r = 0; r < 4; ++r) {
    const u32 raised = permute_bytes(r / 2 ? second : first, 0x64646464, r % 2 ? 0x4342 : 0x4140);
    operand.at[r] = multiply_halves(subtract_halves(raised, k1152), repeat_half(scales, r % 2));
  }
  return operand;
}

// Reads a record in shared memory, a pair of operands at a time and in order.
template <int kBits, int kGroup, int kMostChunk>
struct OperandReader {
  using F = Format<kBits, kMostChunk>;

  // Where this lane's first values and its first header entry lie in a record.
  ES_DEVICE static int values_at() { return lane_index() * 16; }
  ES_DEVICE static int header_at() { return F::kValueBytes + lane_index() / 4 * F::kHeaderEntry; }

  ES_DEVICE void read(const u8* values, const u8* header, int pair, Words4 (&operands)[2]) {
    const bool starts_group = pair * 32 % kGroup == 0;
    const u8* entry = header + pair * 32 / kGroup * 8 * F::kHeaderEntry;
    if constexpr (kBits == 4) {
      if (pair % 2 == 0) words = load<Words4>(values + pair / 2 * kLoadBytes);
      if (starts_group) scales = load<Words2>(entry);
      operands[0] = int4_operand(words.at[pair % 2 * 2], scales);
      operands[1] = int4_operand(words.at[pair % 2 * 2 + 1], scales);
    } else if constexpr (kBits == 8) {
      words = load<Words4>(values + pair * kLoadBytes);
      if (starts_group) scales.at[0] = load<u32>(entry);
      operands[0] = int8_operand(words.at[0], words.at[1], scales.at[0]);
      operands[1] = int8_operand(words.at[2], words.at[3], scales.at[0]);
    } else {
      operands[0] = load<Words4>(values + 2 * pair * kLoadBytes);
      operands[1] = load<Words4>(values + (2 * pair + 1) * kLoadBytes);
    }
  }

  Words4 words = {};
  Words2 scales = {};
};

// One weight, in full precision.
template <int kBits>
ES_DEVICE float weight_at(const Matrix& matrix, int output, int input) {
  using F = Format<kBits>;
  constexpr int kPerRegister = F::kFloats ? 1 : 2, kDepth = 8 * kPerRegister;
  constexpr int kOperandsPerLoad = kBits >= 16 ? 1 : 16 / kBits;
  const int row = output % kTileOutputs, column = input % F::kChunk;
  const int operand = column / kDepth, element = column % kPerRegister;
  const int r = row / 8 + column % kDepth / (kDepth / 2) * 2;
  const int lane = row % 8 * 4 + column / kPerRegister % 4;

  const u64 index = u64(output / kTileOutputs) * matrix.chunks + input / F::kChunk;
  const u8* record = matrix.data + index * F::record_bytes(matrix.group_size);
  const u8* bytes = record + operand / kOperandsPerLoad * kLoadBytes + lane * 16 +
                    operand % kOperandsPerLoad * (16 / kOperandsPerLoad);
  const int entry = column / matrix.group_size * 8 + row % 8;
  const u8* header = record + F::kValueBytes + (2 * entry + row / 8) * F::kHeaderEntry / 2;
  if constexpr (kBits == 4) {
    const float nibble = load<u32>(bytes) >> 4 * (r + 4 * element) & 15;
    return fmaf(nibble, from_half(load<u16>(header)), from_half(load<u16>(header + 2)));
  } else if constexpr (kBits == 8) {
    return (load<u8>(bytes + 2 * r + element) - 128) * from_half(load<u16>(header));
  } else if constexpr (kBits == 16) {
    return from_half(load<u16>(bytes + 4 * r + 2 * element));
  } else {
    return load<float>(bytes + 4 * r);
  }
}

}  // namespace edgespec
