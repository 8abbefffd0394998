// Rounding to int8 without calibration: the rotation, the search for the scale and the rounding are
// fused, so that a group of channels is loaded once.
//
// Trained models have a few channels that are far larger than the rest, and these would set the
// scale for all. So each group of 128 channels, in inputs and weights alike, is first multiplied by
// a Hadamard matrix H. That spreads an outlier over its group, and changes no product, because
// (x H) . (w H) = 128 x . w.
//
// Without VNNI, products are first summed in 16 bits. Inputs then have 191 levels, and a group's
// weights get a scale under which no such sum can saturate or overflow, whatever the input. Rotated
// weights are seldom large together, so inputs and weights each lose less than half a bit.
#pragma once

#include "vectors.h"

namespace fastformer::FASTFORMER_ISA {

constexpr int kGroupVectors = kGroupChannels / kLanes;
constexpr int kGroupWords = kGroupChannels / 4;

// An input's code is unsigned, and stands for (code - kInputZero) * scale.
constexpr int kInputZero = kVnni ? 128 : 96;
// How many words of codes add up in 16-bit lanes before these are widened. A lane takes two of
// each word's four bytes.
constexpr int kNarrowWords = 2;
// The most that the positive weights of such a lane, or its negative ones, add up to before they
// are rounded. Rounding adds at most a half to each.
constexpr int kMostPerLane = 168;
static_assert(kVnni || (kMostPerLane + kNarrowWords) * (2 * kInputZero - 1) <= INT16_MAX);

using Group = Floats[kGroupVectors];

// H turns a constant row, such as the mean of a ReLU's outputs, into one large outlier. Flipping
// the signs of an arbitrary half of the channels beforehand prevents that.
struct Signs {
  alignas(kCacheLine) float of[kGroupChannels] = {};

  constexpr Signs() {
    constexpr uint64_t kBits[] = {0x243f6a8885a308d3, 0x13198a2e03707344};  // the fraction of pi
    for (int i = 0; i < kGroupChannels; ++i) of[i] = kBits[i / 64] >> i % 64 & 1 ? -1.0f : 1.0f;
  }
};
constexpr Signs kSigns;

template <int kBit = 1>
FASTFORMER_INLINE Floats hadamard_of_lanes(Floats x) {
  if constexpr (kBit == kLanes) {
    return x;
  } else {
    const Floats signs = blend<kBit>(broadcast(1.0f), broadcast(-1.0f));
    return hadamard_of_lanes<2 * kBit>(x * signs + swap_lanes<kBit>(x));
  }
}

template <int kBit = 1>
FASTFORMER_INLINE void hadamard_of_vectors(Group& x) {
  if constexpr (kBit < kGroupVectors) {
    FASTFORMER_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      if (i & kBit) continue;
      const Floats a = x[i], b = x[i | kBit];
      x[i] = a + b;
      x[i | kBit] = a - b;
    }
    hadamard_of_vectors<2 * kBit>(x);
  }
}

// Loads and rotates one group of a row. The last group is filled up with zeros.
FASTFORMER_INLINE void load_rotated(const float* row, Index width, Index group, Group& x) {
  const float* from = row + group * kGroupChannels;
  float filled[kGroupChannels];
  if (const Index left = width - group * kGroupChannels; left < kGroupChannels) {
    std::memset(filled, 0, sizeof filled);
    std::memcpy(filled, from, left * sizeof(float));
    from = filled;
  }
  FASTFORMER_UNROLL
  for (int i = 0; i < kGroupVectors; ++i)
    x[i] = hadamard_of_lanes(load(from + i * kLanes) * load(kSigns.of + i * kLanes));
  hadamard_of_vectors(x);
}

// Compared as integers, NaN is larger than any number. So it reaches the scale, and from there
// every result of its row. The floor keeps the scale's inverse finite.
FASTFORMER_INLINE float largest_magnitude(const Group& x) {
  Ints largest = Ints(broadcast(0x1p-100f));
  FASTFORMER_UNROLL
  for (int i = 0; i < kGroupVectors; ++i) largest = max(largest, Ints(abs(x[i])));
  return Floats(max_in_every_lane(largest))[0];
}

// Rounds x * factor + zero to bytes. A word takes one lane from each of four vectors, which needs
// no shuffle. That reorders the channels, and does so for inputs and weights alike.
FASTFORMER_INLINE void encode(const Group& x, float factor, int zero, uint32_t* codes) {
  FASTFORMER_UNROLL
  for (int i = 0; i < kGroupVectors; i += 4) {
    Words words{};
    FASTFORMER_UNROLL
    for (int byte = 0; byte < 4; ++byte)
      words |= (Words(x[i + byte] * factor + (kRounder + zero)) & 255) << 8 * byte;
    std::memcpy(codes + i / 4 * kLanes, &words, sizeof words);
  }
}

inline void quantize(const Matmul& op, Range rows) {
  constexpr float kLevels = kInputZero - 1;
  for (Index row = rows.begin; row < rows.end; ++row) {
    for (Index group = 0; group < op.matrix->groups(); ++group) {
      Group x;
      load_rotated(op.x[row], op.matrix->inputs, group, x);
      const float largest = largest_magnitude(x);
      InputGroup& out = op.quantized[group][row];
      out.scale = largest / kLevels;
      encode(x, kLevels / largest, kInputZero, out.codes);
    }
  }
}

// The largest sum of the weights of one sign that meet in a 16-bit lane.
FASTFORMER_INLINE float largest_lane_sum(const Group& w) {
  static_assert(kNarrowWords == 2, "the swap below adds up two words");
  Floats largest{};
  for (int i = 0; i < kGroupVectors; i += 2) {
    for (const float sign : {1.0f, -1.0f}) {
      const Floats sums = max(w[i] * sign, Floats{}) + max(w[i + 1] * sign, Floats{});
      largest = max(largest, sums + swap_lanes<1>(sums));
    }
  }
  return max_in_every_lane(largest)[0];
}

// One output's share of a group of channels.
struct QuantizedWeights {
  uint32_t codes[kGroupWords];  // four signed bytes each
  int32_t offset;               // takes kInputZero back out of the sum of products
  float scale;                  // includes the rotation's factor
};

inline QuantizedWeights quantize_weights(const float* row, Index width, Index group) {
  Group w;
  load_rotated(row, width, group, w);
  float scale = largest_magnitude(w) / 127;
  if (!kVnni) scale = max(scale, largest_lane_sum(w) / kMostPerLane);
  QuantizedWeights out{};
  out.scale = scale / kGroupChannels;
  encode(w, 1 / scale, 0, out.codes);
  const auto* bytes = reinterpret_cast<const int8_t*>(out.codes);
  int32_t sum = 0;
  for (int i = 0; i < kGroupChannels; ++i) sum += bytes[i];
  out.offset = -kInputZero * sum;
  return out;
}

}  // namespace fastformer::FASTFORMER_ISA
