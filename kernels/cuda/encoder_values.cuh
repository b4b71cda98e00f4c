// An encoder's operations that need no matrix multiplication. A value is float32 [rows, width].
#pragma once

#include "common.cuh"

namespace edgespec {

constexpr int kValueThreads = 256;

// In the order of cuda_launches.py.
enum class Mapping : int {
  kAffine,
  kGelu,
  kGeluTanh,
  kRelu,
  kSilu,
  kClip,
  kAdd,
  kMultiply,
  kRope,
  kMean
};

struct MapArguments {
  // The second and the third are gain and bias, or cosines and sines. Those of kAffine may be null.
  const float *first, *second, *third;
  float* output;
  Mapping mapping;
  int count, width;  // of the output
  int span;          // RoPE's, or the rows of a mean
  int pairs;         // of a head
  float low, high;
};

ES_DEVICE float turned(const MapArguments& a, int at) {
  const int half = a.span / 2, channel = at % (2 * a.pairs), within = channel % a.span;
  const int pair = at / a.width * a.pairs + channel / a.span * half + within % half;
  const float other =
      within < half ? -load<float>(a.first + at + half) : load<float>(a.first + at - half);
  return fmaf(load<float>(a.first + at), load<float>(a.second + pair),
              other * load<float>(a.third + pair));
}

ES_DEVICE float mapped(const MapArguments& a, int at) {
  if (a.mapping == Mapping::kRope) return turned(a, at);
  if (a.mapping == Mapping::kMean) {
    const float* column = a.first + at / a.width * a.span * a.width + at % a.width;
    return sum_in_order(a.span, [&](int row) { return load<float>(column + row * a.width); }) *
           fast_inverse(a.span);
  }
  float x = load<float>(a.first + at);
  switch (a.mapping) {
    case Mapping::kGelu:
      return 0.5f * x * (1 + erff(x * 0.70710678f));
    case Mapping::kGeluTanh:
    case Mapping::kSilu:
      return x * passed_share(x, a.mapping == Mapping::kGeluTanh);
    // These comparisons let a NaN through.
    case Mapping::kRelu:
      return x < 0 ? 0 : x;
    case Mapping::kClip:
      return x < a.low ? a.low : x > a.high ? a.high : x;
    case Mapping::kAdd:
      return x + load<float>(a.second + at);
    case Mapping::kMultiply:
      return x * load<float>(a.second + at);
    default:
      if (a.second) x *= load<float>(a.second + at % a.width);
      return a.third ? x + load<float>(a.third + at % a.width) : x;
  }
}

// Grid: runs of 4 x kValueThreads numbers.
ES_KERNEL(kValueThreads, 2)
void encoder_map(const MapArguments a) {
  const int first = block_index().x * 4 * kValueThreads;
  const int end = smaller(first + 4 * kValueThreads, a.count);
  for (int at = first + thread_index(); at < end; at += kValueThreads) {
    store(a.output + at, mapped(a, at));
  }
}

// A warp takes one run of `size` numbers: a row, or a head of one.
ES_DEVICE int run_index() { return block_index().x * (kValueThreads / kWarp) + warp_index(); }

struct RunNormArguments {
  const float *input, *gain, *bias;  // the last two may be null
  float* output;
  int runs, size, is_centred;
  float epsilon;
};

// LayerNorm or RMSNorm. Grid: a warp for each run.
ES_KERNEL(kValueThreads, 2)
void encoder_norm(const RunNormArguments a) {
  if (run_index() >= a.runs) return;
  const int first = run_index() * a.size, turns = divide_up(a.size - lane_index(), kWarp);
  const auto own = [&](int turn) {
    return load<float>(a.input + first + turn * kWarp + lane_index());
  };
  const float share = fast_inverse(a.size);
  const float mean = a.is_centred ? warp_sum(sum_in_order(turns, own)) * share : 0;
  const float squares = warp_sum(sum_in_order(turns, [&](int turn) {
    const float x = own(turn) - mean;
    return x * x;
  }));
  const float factor = fast_inverse_root(fmaf(squares, share, a.epsilon));
  for (int turn = 0; turn < turns; ++turn) {
    const int channel = turn * kWarp + lane_index();
    float y = (own(turn) - mean) * factor;
    if (a.gain) y *= load<float>(a.gain + channel);
    if (a.bias) y += load<float>(a.bias + channel);
    store(a.output + first + channel, y);
  }
}

struct OperandArguments {
  const float* input;
  u8* output;      // fp16 or float32 [runs][padded], filled up with zeros
  float* factors;  // if not null, a run is scaled into fp16's range, and this brings it back
  int runs, size, padded;
};

// What the tensor cores read. Grid: a warp for each run.
template <int kBits>
ES_KERNEL(kValueThreads, 2)
void encoder_operands(const OperandArguments a) {
  if (run_index() >= a.runs) return;
  const auto input = [&](int at) {
    return at < a.size ? load<float>(a.input + run_index() * a.size + at) : 0;
  };
  float factor = 1;
  if (a.factors) {
    u32 largest = 0;
    for (int at = lane_index(); at < a.size; at += kWarp) {
      largest = larger(largest, magnitude_of(input(at)));
    }
    const HalfScale scale(warp_max(largest), false);
    factor = scale.to_half();
    if (lane_index() == 0) store(a.factors + run_index(), scale.back());
  }
  for (int at = 2 * lane_index(); at < a.padded; at += 2 * kWarp) {
    const float x = input(at) * factor, y = input(at + 1) * factor;
    u8* to = a.output + (u64(run_index()) * a.padded + at) * (kBits / 8);
    if constexpr (kBits == 16) {
      store(to, to_halves(x, y));
    } else {
      store(to, Floats2{{x, y}});
    }
  }
}

}  // namespace edgespec
