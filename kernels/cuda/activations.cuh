// Float32 rows to B operands. One chunk of one row becomes a record: its values times the norm's
// gain, scaled by a power of two and rounded to fp16; then that power, and the chunk's sum of
// squares. RMSNorm's division comes after the product, so a row needs no pass of its own.
//
// The 16 bytes after the values also shift each row to other banks of shared memory.
//
// Each value is converted once: by the kernel that computed it, where the next operator is its
// consumer, and otherwise by `prepare_rows`. The bits are the same.
#pragma once

#include "step.cuh"

namespace edgespec {

// Columns that half a warp converts together. Every kind of chunk divides it.
constexpr int kSpan = 128;
// Records of this many inputs hold floats.
constexpr int kFloatChunk = 32;

// [chunk][row]
struct Records {
  u8* data;
  int chunk_inputs, rows;

  ES_DEVICE static constexpr int value_bytes(int inputs) {
    return inputs * (inputs == kFloatChunk ? 4 : 2);
  }
  ES_DEVICE int bytes() const { return value_bytes(chunk_inputs) + 16; }
  ES_DEVICE u8* at(int chunk, int row) const { return data + (u64(chunk) * rows + row) * bytes(); }
};

// What the next operator wants of a value. Without records, nothing.
struct Consumer {
  Records records;
  u8* float_records;  // for a router, or null
  const float* gain;  // null without a norm
};

struct Eight {
  float at[8];
};

// Zeros past the end.
ES_DEVICE Eight load_eight(const float* row, int first, int width) {
  Eight x = {};
  if (width % 8 == 0) {
    if (first < width) {
      const Floats4 low = load<Floats4>(row + first), high = load<Floats4>(row + first + 4);
      x = {{low.at[0], low.at[1], low.at[2], low.at[3], high.at[0], high.at[1], high.at[2],
            high.at[3]}};
    }
  } else {
    ES_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (first + i < width) x.at[i] = load<float>(row + first + i);
    }
  }
  return x;
}

// A lane's eight values, from column `first` on, into their record. `extra` goes behind the scale,
// which is multiplied by `factor`. The whole warp must call this, also lanes that are not wanted.
ES_DEVICE void write_eight(const Records& to, int row, int first, bool is_wanted, const Eight& x,
                           float factor, float extra) {
  const int lanes = to.chunk_inputs / 8, part = lane_index() & (lanes - 1);
  u8* const record = to.at(first >> lowest_one(to.chunk_inputs), row);
  if (to.chunk_inputs == kFloatChunk) {
    if (!is_wanted) return;
    store(record + part * 32, Floats4{{x.at[0], x.at[1], x.at[2], x.at[3]}});
    store(record + part * 32 + 16, Floats4{{x.at[4], x.at[5], x.at[6], x.at[7]}});
  } else {
    float largest = 0;
    ES_UNROLL
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(x.at[i]));
    u32 magnitude = bits_of(largest);
    ES_UNROLL
    for (int step = 1; step < kSpan / 8; step *= 2) {
      if (step < lanes) magnitude = larger(magnitude, shuffle_xor(magnitude, step));
    }
    if (!is_wanted) return;
    const HalfScale power(magnitude, true);
    Words4 halves;
    ES_UNROLL
    for (int i = 0; i < 4; ++i) {
      halves.at[i] = to_halves(x.at[2 * i] * power.to_half(), x.at[2 * i + 1] * power.to_half());
    }
    store(record + part * 16, halves);
    factor *= power.back();
  }
  if (part == 0) store(record + to.bytes() - 16, Floats2{{factor, extra}});
}

// Whether column `first` lies in a chunk of a row of this width, be it in the padding.
ES_DEVICE bool has_record(const Records& records, int first, int width) {
  return (first & -records.chunk_inputs) < width;
}

// Converts a span of each of the rows first_row, first_row + stride, ... before end_row. `values`
// is [row][width]. The two halves of a warp may ask for different spans or rows.
ES_DEVICE void convert_spans(const Consumer& to, const float* values, int width, int span,
                             int first_row, int end_row, int stride = 1) {
  const int first = span * kSpan + lane_index() % (kSpan / 8) * 8;
  const Eight gain = to.gain ? load_eight(to.gain, first, width) : Eight{};
  const auto read = [&](int row) {
    return row < end_row ? load_eight(values + u64(row) * width, first, width) : Eight{};
  };
  Eight next = read(first_row);
  ES_NO_UNROLL
  for (int row = first_row; lanes_where(row < end_row); row += stride) {
    Eight x = next;
    next = read(row + stride);
    float squares = 0;
    if (to.gain) {
      ES_UNROLL
      for (int i = 0; i < 8; ++i) {
        squares = fmaf(x.at[i], x.at[i], squares);
        x.at[i] *= gain.at[i];
      }
    }
    const auto write = [&](const Records& records) {
      const float of_chunk = to.gain ? warp_sum(squares, records.chunk_inputs / 8) : 0;
      const bool is_wanted = row < end_row && has_record(records, first, width);
      write_eight(records, row, first, is_wanted, x, 1, of_chunk);
    };
    write(to.records);
    if (to.float_records) write({to.float_records, kFloatChunk, to.records.rows});
  }
}

// For a block whose span of some rows is complete in memory.
ES_DEVICE void hand_over_rows(const Consumer& to, const float* values, int width, int span,
                              int first_row, int end_row, int threads) {
  constexpr int kLanes = kSpan / 8;
  convert_spans(to, values, width, span, first_row + thread_index() / kLanes, end_row,
                threads / kLanes);
}

// For a block that has just stored run block_index().x of kColumns columns of one row.
template <int kColumns>
ES_DEVICE void hand_over_columns(const Consumer& to, const float* values, int width, int row) {
  if (!to.records.data) return;
  sync_block();  // the columns are stored
  if (thread_index() >= kColumns / 8) return;
  const int span = (block_index().x * kColumns + 8 * thread_index()) / kSpan;
  convert_spans(to, values, width, span, row, row + 1);
}

}  // namespace edgespec
