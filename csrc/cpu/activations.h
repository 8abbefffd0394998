// The exponential and the activations, as polynomials over vectors. All of them keep NaN.
#pragma once

#include "vectors.h"

namespace fastformer::FASTFORMER_ISA {

constexpr float kLog2E = 1.44269504f;

// A polynomial is one long chain of dependent operations. So several vectors go through each step
// together, and the processor has something to do while it waits.
template <int kCount>
struct Bundle {
  Floats of[kCount];

  template <typename Make>
  static FASTFORMER_INLINE Bundle from(Make make) {
    Bundle bundle;
    FASTFORMER_UNROLL
    for (int i = 0; i < kCount; ++i) bundle.of[i] = make(i);
    return bundle;
  }
  Floats operator[](int i) const { return of[i]; }
};

constexpr int kBundleVectors = 4;

// The coefficients begin with the constant term.
template <int n, typename... Rest>
FASTFORMER_INLINE Bundle<n> polynomial(const Bundle<n>& x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Bundle<n>::from([&](int) { return broadcast(first); });
  } else {
    const Bundle<n> higher = polynomial(x, rest...);
    return Bundle<n>::from([&](int i) { return higher[i] * x[i] + first; });
  }
}

// 2^x for x up to 128, with a relative error of 2e-7. It is exactly 0 below -126.5.
template <int n>
FASTFORMER_INLINE Bundle<n> exp2(const Bundle<n>& unbounded) {
  constexpr float kBiased = kRounder + 127;  // leaves the exponent field of 2^round(x)
  const auto x = Bundle<n>::from([&](int i) { return max(unbounded[i], broadcast(-127.0f)); });
  const auto rounded = Bundle<n>::from([&](int i) { return x[i] + kBiased; });
  const auto fraction = Bundle<n>::from([&](int i) { return x[i] - (rounded[i] - kBiased); });
  const auto mantissa = polynomial(fraction, 1.0f, 0.693146978f, 0.24022242f, 0.0555073376f,
                                   0.00967151801f, 0.00132647426f);
  return Bundle<n>::from([&](int i) { return Floats(Words(rounded[i]) << 23) * mantissa[i]; });
}

template <int n>
FASTFORMER_INLINE Bundle<n> times_sigmoid(const Bundle<n>& x, const Bundle<n>& argument) {
  const auto odds =
      exp2(Bundle<n>::from([&](int i) { return min(argument[i] * -kLog2E, broadcast(128.0f)); }));
  return Bundle<n>::from([&](int i) { return x[i] / (1.0f + odds[i]); });
}

// The logarithm of the normal distribution's tail is nearly a parabola. This minimax fit of it
// gives the tail within 2e-8, and keeps falling beyond the fitted range of 0 to 7.
template <int n>
FASTFORMER_INLINE Bundle<n> gelu(const Bundle<n>& x) {
  const auto magnitude = Bundle<n>::from([&](int i) { return abs(x[i]); });
  const auto tail =
      exp2(polynomial(magnitude, -1.0f, -1.15110604f, -0.45919828f, -0.0525336185f, 0.00712687227f,
                      -0.000191708578f, -0.000161291902f, 3.37374374e-05f, -2.33491943e-06f));
  return Bundle<n>::from([&](int i) { return x[i] * (x[i] < 0.0f ? tail[i] : 1.0f - tail[i]); });
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
template <int n>
FASTFORMER_INLINE Bundle<n> gelu_tanh(const Bundle<n>& x) {
  const auto twice_u = [&](int i) { return x[i] * (x[i] * x[i] * 0.0713548163f + 1.59576912f); };
  return times_sigmoid(x, Bundle<n>::from(twice_u));
}

template <Activation kActivation, int n>
FASTFORMER_INLINE Bundle<n> activated(const Bundle<n>& x) {
  if constexpr (kActivation == Activation::relu)
    return Bundle<n>::from([&](int i) { return max(x[i], Floats{}); });
  if constexpr (kActivation == Activation::gelu) return gelu(x);
  if constexpr (kActivation == Activation::gelu_tanh) return gelu_tanh(x);
  if constexpr (kActivation == Activation::silu) return times_sigmoid(x, x);
  if constexpr (kActivation == Activation::quick_gelu)
    return times_sigmoid(x, Bundle<n>::from([&](int i) { return x[i] * 1.702f; }));
  return x;
}

// For `n` vectors of `count` lanes each, from `column` on.
template <Activation kActivation, int n>
FASTFORMER_INLINE void activate_vectors(const Activate& op, Index row, Index column, Index count) {
  const auto load_from = [&](Rows<const float> rows) {
    return Bundle<n>::from([&](int i) { return load(rows[row] + column + i * kLanes, count); });
  };
  Bundle<n> y = activated<kActivation>(load_from(op.x));
  if (op.gate.data) {
    const Bundle<n> gate = load_from(op.gate);
    y = Bundle<n>::from([&](int i) { return y[i] * gate[i]; });
  }
  FASTFORMER_UNROLL
  for (int i = 0; i < n; ++i) store(op.out[row] + column + i * kLanes, y[i], count);
}

template <Activation kActivation>
[[gnu::flatten]] void activate_as(const Activate op, Range rows) {
  constexpr Index kBundleColumns = kBundleVectors * kLanes;
  for (Index row = rows.begin; row < rows.end; ++row) {
    Index column = 0;
    for (; column + kBundleColumns <= op.width; column += kBundleColumns)
      activate_vectors<kActivation, kBundleVectors>(op, row, column, kLanes);
    for (; column < op.width; column += kLanes)
      activate_vectors<kActivation, 1>(op, row, column, min<Index>(kLanes, op.width - column));
  }
}

inline void activate(const Activate& op, Range rows) {
  switch (op.activation) {
    case Activation::none:
      return activate_as<Activation::none>(op, rows);
    case Activation::relu:
      return activate_as<Activation::relu>(op, rows);
    case Activation::gelu:
      return activate_as<Activation::gelu>(op, rows);
    case Activation::gelu_tanh:
      return activate_as<Activation::gelu_tanh>(op, rows);
    case Activation::silu:
      return activate_as<Activation::silu>(op, rows);
    case Activation::quick_gelu:
      return activate_as<Activation::quick_gelu>(op, rows);
  }
}

}  // namespace fastformer::FASTFORMER_ISA
