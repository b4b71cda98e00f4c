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
//
// A masked nibble n is the fp16 subnormal n 2^-24, or n 2^-20 in rows g + 8, so one multiply-add
// makes a weight. For that, scales are stored times 2^(24 - k) or 2^(20 - k), and offsets times
// 2^-k. Each output has the k at which its scales just fit fp16, and 2^k follows the records.
#pragma once

#include "common.cuh"

namespace edgespec {

constexpr int kTileOutputs = 16;
constexpr int kWideChunk = 128;
constexpr int kLoadBytes = 16 * kWarp;

struct Matrix {
  const u8* data;
  const float* factors;  // [tile][16], for the formats that have them
  int tile_bytes;
  int tiles, chunks;
  int inputs;
  int width;  // of the result
};

// Pair k of a word's four pairs of nibbles, as subnormals.
ES_DEVICE u32 nibble_pair(u32 word, int k) {
  return word >> 8 * (k / 2) & (k % 2 ? 0x00f000f0 : 0x000f000f);
}

// The two bytes that `selector` picks, less 128. In the mantissa of 1024 they count whole numbers.
ES_DEVICE u32 byte_pair(u32 word, u32 selector) {
  constexpr u32 k1152 = 0x64806480;
  return subtract_halves(permute_bytes(word, 0x64646464, selector), k1152);
}

// An object reads a record in shared memory, a pair of operands at a time and in order.
template <int kBits, int kGroup, int kMostChunk = kWideChunk>
struct Format {
  static constexpr bool kFloats = kBits == 32;
  static constexpr int kChunk = kBits <= 8 ? kMostChunk : 1024 / kBits;
  // With integers, a pair of operands lies within one group.
  static constexpr int kPairs = kFloats ? 2 : kChunk / 32;
  static constexpr int kValueBytes = kTileOutputs * kChunk * kBits / 8;
  static constexpr int kHeaderEntry = kBits == 4 ? 8 : kBits == 8 ? 4 : 0;
  static constexpr int kRecordBytes = kValueBytes + kChunk / kGroup * 8 * kHeaderEntry;
  static constexpr int kLowBytes = 0;  // see table.cuh

  // Where this lane's first values and its first header entry lie in a record.
  ES_DEVICE static int values_at() { return lane_index() * 16; }
  ES_DEVICE static int header_at() { return kValueBytes + lane_index() / 4 * kHeaderEntry; }

  // What a sum of row `output` of the tiles must be multiplied by.
  ES_DEVICE static float factor(const float* factors, int output) {
    return kBits == 4 ? load<float>(factors + output) : 1;
  }

  ES_DEVICE void read(const u8* values, const u8* header, int pair, Words4 (&operands)[2]) {
    const bool starts_group = pair * 32 % kGroup == 0;
    const u8* entry = header + pair * 32 / kGroup * 8 * kHeaderEntry;
    if constexpr (kBits == 4) {
      if (pair % 2 == 0) words = load<Words4>(values + pair / 2 * kLoadBytes);
      if (starts_group) scales = load<Words2>(entry);
      ES_UNROLL
      for (int k = 0; k < 8; ++k) {
        const u32 both = scales.at[k % 2];
        operands[k / 4].at[k % 4] = fma_halves(nibble_pair(words.at[pair % 2 * 2 + k / 4], k % 4),
                                               repeat_half(both, false), repeat_half(both, true));
      }
    } else if constexpr (kBits == 8) {
      words = load<Words4>(values + pair * kLoadBytes);
      if (starts_group) scales.at[0] = load<u32>(entry);
      ES_UNROLL
      for (int k = 0; k < 8; ++k) {
        operands[k / 4].at[k % 4] = multiply_halves(
            byte_pair(words.at[k / 2], k % 2 ? 0x4342 : 0x4140), repeat_half(scales.at[0], k % 2));
      }
    } else {
      operands[0] = load<Words4>(values + 2 * pair * kLoadBytes);
      operands[1] = load<Words4>(values + (2 * pair + 1) * kLoadBytes);
    }
  }

  // One weight, in full precision.
  ES_DEVICE static float weight_at(const Matrix& matrix, int output, int input) {
    constexpr int kPerRegister = kFloats ? 1 : 2, kDepth = 8 * kPerRegister;
    constexpr int kOperandsPerLoad = kBits >= 16 ? 1 : 16 / kBits;
    const int row = output % kTileOutputs, column = input % kChunk;
    const int operand = column / kDepth, element = column % kPerRegister;
    const int r = row / 8 + column % kDepth / (kDepth / 2) * 2;
    const int lane = row % 8 * 4 + column / kPerRegister % 4;

    const u8* record = matrix.data + u64(output / kTileOutputs) * matrix.tile_bytes +
                       input / kChunk * kRecordBytes;
    const u8* bytes = record + operand / kOperandsPerLoad * kLoadBytes + lane * 16 +
                      operand % kOperandsPerLoad * (16 / kOperandsPerLoad);
    const int entry = column / kGroup * 8 + row % 8;
    const u8* header = record + kValueBytes + (2 * entry + row / 8) * kHeaderEntry / 2;
    if constexpr (kBits == 4) {
      const float nibble = load<u32>(bytes) >> 4 * (r + 4 * element) & 15;
      const float scale = from_half(load<u16>(header)) * (row / 8 ? 0x1p-20f : 0x1p-24f);
      return fmaf(nibble, scale, from_half(load<u16>(header + 2))) * factor(matrix.factors, output);
    } else if constexpr (kBits == 8) {
      return (load<u8>(bytes + 2 * r + element) - 128) * from_half(load<u16>(header));
    } else if constexpr (kBits == 16) {
      return from_half(load<u16>(bytes + 4 * r + 2 * element));
    } else {
      return load<float>(bytes + 4 * r);
    }
  }

  Words4 words = {};
  Words2 scales = {};
};

}  // namespace edgespec
