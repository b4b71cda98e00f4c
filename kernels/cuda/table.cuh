// The packed form of an int8 embedding or head: its high and low nibbles lie apart, so that a
// coarse pass can read the high ones alone.
//
// A tile is the high records of all its chunks, and then their low records:
//
//   high  [two groups of 32 inputs][row][t][group] words, then [two groups][g][row / 8] two scales
//   low   the words alone
//
// So one token's words fill whole sectors. A word holds one row's part of a pair of operands:
// nibbles k and k + 4 are inputs 8k + 2t and the next. Values are stored plus 128. Scales are fp16,
// and stored times the power of two that brings an output's largest below 256.
#pragma once

#include "weights.cuh"

namespace edgespec {

template <bool kCoarse>
struct Planes {
  static constexpr bool kFloats = false;
  static constexpr int kChunk = kWideChunk, kPairs = 4;
  static constexpr int kValueBytes = 2 * kLoadBytes, kRecordBytes = kValueBytes + 128;
  // That follow a high record in shared memory.
  static constexpr int kLowBytes = kCoarse ? 0 : kValueBytes;

  ES_DEVICE static int values_at() { return lane_index() * 8; }
  ES_DEVICE static int header_at() { return kValueBytes + lane_index() / 4 * 8; }

  ES_DEVICE static float factor(const float* factors, int output) {
    return load<float>(factors + output) * (kCoarse ? 0x1p20f : 1);
  }

  ES_DEVICE void read(const u8* values, const u8* header, int pair, Words4 (&operands)[2]) {
    if (pair % 2 == 0) {
      scales = load<Words2>(header + pair / 2 * 64);
      ES_UNROLL
      for (int half = 0; half < 2; ++half) {
        const u8* words = values + pair / 2 * kLoadBytes + half * kLoadBytes / 2;
        high[half] = load<Words2>(words);
        if constexpr (!kCoarse) low[half] = load<Words2>(words + kRecordBytes);
      }
    }
    expand(pair % 2, operands);
  }

  // Takes 64 inputs of any token from global memory, as row g + 8 half.
  ES_DEVICE void gather(const Matrix& table, int token, int first_input, int half) {
    const Place place(table, token, first_input + lane_index() % 4 * 2);
    high[half] = load<Words2>(place.high);
    low[half] = load<Words2>(place.low);
    scales.at[half] = load<u32>(place.scales);
  }

  // The first or the second group of those that were read.
  ES_DEVICE void expand(int group, Words4 (&operands)[2]) const {
    ES_UNROLL
    for (int half = 0; half < 2; ++half) {
      const u32 word = high[half].at[group], rest = low[half].at[group];
      const auto scale_times = [&](u32 constant) {
        return repeat_half(multiply_halves(scales.at[half], constant), group);
      };
      ES_UNROLL
      for (int k = 0; k < 4; ++k) {
        u32& weights = operands[k / 2].at[k % 2 * 2 + half];
        if constexpr (kCoarse) {
          // (16 n - 120.5) 2^-20: an absent low nibble counts as 7.5.
          constexpr u32 k256 = 0x5c005c00, k16 = 0x4c004c00, kOffset = 0x87888788;
          weights = fma_halves(nibble_pair(word, k), scale_times(k % 2 ? k16 : k256),
                               scale_times(kOffset));
        } else {
          const u32 bytes = k % 2 ? select_bits(0xf0f0f0f0, word, rest >> 4)
                                  : select_bits(0xf0f0f0f0, word << 4, rest);
          weights = multiply_halves(byte_pair(bytes, k / 2 ? 0x4341 : 0x4240),
                                    repeat_half(scales.at[half], group));
        }
      }
    }
  }

  ES_DEVICE static float weight_at(const Matrix& table, int token, int input) {
    const Place place(table, token, input);
    const int group = input % 64 / 32, shift = 4 * (input % 32 / 8 + input % 2 * 4);
    const auto nibble = [&](const u8* words) {
      return int(load<u32>(words + 4 * group) >> shift & 15);
    };
    const float scale = from_half(load<u16>(place.scales + 2 * group));
    return (16 * nibble(place.high) + nibble(place.low) - 128) * scale *
           factor(table.factors, token);
  }

  // Of the two words and the two scales among which a weight is.
  struct Place {
    ES_DEVICE Place(const Matrix& table, int token, int input) {
      const u8* tile = table.data + u64(token / kTileOutputs) * table.tile_bytes;
      const int row = token % kTileOutputs, chunk = input / kChunk, second = input % kChunk / 64;
      const int words = second * kLoadBytes + row * 32 + input % 8 / 2 * 8;
      high = tile + chunk * kRecordBytes + words;
      scales = tile + chunk * kRecordBytes + kValueBytes + second * 64 + row % 8 * 8 + row / 8 * 4;
      low = tile + table.chunks * kRecordBytes + chunk * kValueBytes + words;
    }

    const u8 *high, *low, *scales;
  };

  Words2 high[2] = {}, low[2] = {}, scales = {};
};

// The format of an embedding or a head.
template <int kBits, int kGroup>
struct Table {
  using F = Format<kBits, kGroup>;
  static constexpr bool kHasPlanes = false;
};

template <>
struct Table<8, 32> {
  using F = Planes<false>;
  static constexpr bool kHasPlanes = true;
};

}  // namespace edgespec
