// Each activation's value and slope, computed together because they share their costly part.
//
// A half-precision element leaves time for about 40 instructions before the kernel stops being
// bound by memory, and dropout takes 7 of them. So half types use the hardware's exp2 and
// reciprocal, whose errors are far below their rounding. Float32 uses the maths library.
#pragma once

#include <cmath>

#include "launch.cuh"

namespace fastformer {

struct Activated {
  float value, slope;
};

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kRsqrt2 = 0.7071067811865476f;
constexpr float kRsqrt2Pi = 0.3989422804014327f;

// From the small side, because the slope as s * (1 - s) would cancel for a large x.
template <bool kPrecise>
__device__ __forceinline__ Activated sigmoid(float x) {
  const float ratio = kPrecise ? expf(-fabsf(x)) : fast_exp2(-kLog2E * fabsf(x));
  const float large = kPrecise ? 1.0f / (1.0f + ratio) : fast_reciprocal(1.0f + ratio);
  const float small = ratio * large;
  return {x < 0.0f ? small : large, small * large};
}

template <Activation kKind, bool kPrecise>
__device__ __forceinline__ Activated activate(float x) {
  if constexpr (kKind == Activation::kRelu) {
    // Written so that NaN passes through, which fmaxf would not allow.
    return {x <= 0.0f ? 0.0f : x, x <= 0.0f ? 0.0f : 1.0f};
  } else if constexpr (kKind == Activation::kSilu) {
    const auto [gate, slope] = sigmoid<kPrecise>(x);
    return {x * gate, gate + x * slope};
  } else if constexpr (kKind == Activation::kGeluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 4.0f * kRsqrt2Pi, kCubic = 0.044715f * kLinear;
    const auto [gate, slope] = sigmoid<kPrecise>(x * (kLinear + kCubic * (x * x)));
    return {x * gate, gate + x * slope * (kLinear + 3.0f * kCubic * (x * x))};
  } else if constexpr (kPrecise) {
    const float cdf = 0.5f + 0.5f * erff(x * kRsqrt2);
    return {x * cdf, cdf + x * kRsqrt2Pi * expf(-0.5f * x * x)};
  } else {
    // Abramowitz and Stegun 26.2.17: the normal tail to within 7.5e-8, from its density.
    const float density = kRsqrt2Pi * fast_exp2(-0.5f * kLog2E * x * x);
    const float t = fast_reciprocal(1.0f + 0.2316419f * fabsf(x));
    const float series =
        0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    const float tail = density * t * series;
    const float cdf = x < 0.0f ? tail : 1.0f - tail;
    return {x * cdf, cdf + x * density};
  }
}

}  // namespace fastformer
