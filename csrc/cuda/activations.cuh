// Each activation's value and slope, computed together because they share their costly part.
//
// A half-precision element should take at most 24 instructions, to keep the kernel bound by memory,
// and dropout takes 7 of them. So half types use the hardware's exp2 and reciprocal, whose errors
// are far below their rounding. Float32 uses the maths library.
#pragma once

#include <cmath>

#include "launch.cuh"

namespace fastformer {

struct Activated {
  float value, slope;
};

constexpr float kRsqrt2 = 0.7071067811865476f;
constexpr float kRsqrt2Pi = 0.3989422804014327f;
constexpr float kLog2Rsqrt2Pi = -1.3257480647361594f;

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
  } else if constexpr (kKind == Activation::kQuickGelu) {
    const auto [gate, slope] = sigmoid<kPrecise>(1.702f * x);
    return {x * gate, gate + 1.702f * x * slope};
  } else if constexpr (kKind == Activation::kGeluTanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u).
    constexpr float kLinear = 4.0f * kRsqrt2Pi, kCubic = 0.044715f * kLinear;
    const auto [gate, slope] = sigmoid<kPrecise>(x * (kLinear + kCubic * (x * x)));
    return {x * gate, gate + x * slope * (kLinear + 3.0f * kCubic * (x * x))};
  } else if constexpr (kPrecise) {
    const float cdf = 0.5f + 0.5f * erff(x * kRsqrt2);
    return {x * cdf, cdf + x * kRsqrt2Pi * expf(-0.5f * x * x)};
  } else {
    // The normal tail as 2^polynomial, from a minimax fit on [0, 9] that is within 7e-7 of it.
    // Beyond 9 the polynomial keeps falling, so it needs no clamp.
    constexpr float kTerms[] = {7.3006789e-3f, -5.2388063e-2f, -0.45936819f, -1.1510702f, -1.0f};
    float exponent = -5.0287065e-4f;
#pragma unroll
    for (const float term : kTerms) exponent = exponent * fabsf(x) + term;
    const float tail = fast_exp2(exponent);
    const float density = fast_exp2(-0.5f * kLog2E * x * x + kLog2Rsqrt2Pi);
    const float cdf = x < 0.0f ? tail : 1.0f - tail;
    return {x * cdf, cdf + x * density};
  }
}

}  // namespace fastformer
