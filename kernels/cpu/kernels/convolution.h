// The short convolution. Each channel adds its taps from the oldest to the row's own.
#pragma once

#include "../simd/lanes.h"

namespace edgespec {
namespace {

ES_INLINE Lanes convolved_input(const ConvolutionJob& job, int row, int at) {
  const float* x = job.input + row * job.stride + at;
  return job.gated ? load(x) * load_first(x + 2 * job.width, job.width - at) : load(x);
}

// The columns from `start` to `stop`, of every row.
void convolve(const ConvolutionJob& job, int start, int stop) {
  const int held = job.taps - 1;
  const size_t padded = round_up(job.width, kLanes), bytes = sizeof(float) * (stop - start);
  for (int slot = 0; slot < held && job.kept_count; ++slot) {
    const int later = slot + job.kept_count;
    const float* from = later < held ? job.state + later * padded
                                     : job.records + job.kept[later - held] * job.record_stride;
    __builtin_memcpy(job.state + slot * padded + start, from + start, bytes);
  }
  for (int row = 0; row < job.rows; ++row) {
    // Each tap's row. From -1 down, they are the kept positions.
    int sources[kMaxTaps];
    for (int tap = held, source = row; tap >= 0; --tap) {
      sources[tap] = source;
      source = source < 0 ? source - 1 : job.parents[source];
    }
    const bool ends_chain = job.is_chain && row == job.rows - 1;
    for (int at = start; at < stop; at += kLanes) {
      const int count = job.width - at;
      Lanes sum = job.bias ? load_first(job.bias + at, count) : splat(0), x = sum;
      for (int tap = 0; tap <= held; ++tap) {
        x = sources[tap] < 0 ? load(job.state + (held + sources[tap]) * padded + at)
                             : convolved_input(job, sources[tap], at);
        sum = fma(x, load_first(job.weight + size_t(tap) * job.width + at, count), sum);
        if (ends_chain && tap) store(job.next + (tap - 1) * padded + at, x);
      }
      if (!job.is_chain) store(job.records + row * job.record_stride + at, x);
      const size_t place = row * job.stride + at;
      store(job.output + place,
            job.gated ? sum * load_first(job.input + place + job.width, count) : silu(sum));
    }
  }
}

}  // namespace
}  // namespace edgespec
