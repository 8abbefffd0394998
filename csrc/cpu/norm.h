// The residual sum, its scale and the norm, fused so that a row is read from memory once.
//
// The variance is taken about the mean in a pass of its own, which survives a large mean. That pass
// is cheap, since the row is in the first-level cache by then.
#pragma once

#include <cmath>

#include "vectors.h"

namespace fastformer::FASTFORMER_ISA {

// Writes the row's total, and returns the sum of its elements.
FASTFORMER_INLINE float add_row(const AddNorm& op, Index row) {
  const float *x = op.x[row], *scale = op.scale;
  const float* residual = op.residual.data ? op.residual[row] : nullptr;
  float* total = op.total[row];
  Floats sum{};
  for_each_vector(op.width, [&](Index i, Index count) {
    Floats y = load(x + i, count);
    if (scale) y *= load(scale + i, count);
    if (residual) y += load(residual + i, count);
    store(total + i, y, count);
    sum += y;
  });
  return sum_of_lanes(sum);
}

FASTFORMER_INLINE void normalize_row(const AddNorm& op, Index row, float mean) {
  const float *total = op.total[row], *weight = op.weight, *bias = op.bias;
  float* normed = op.normed[row];
  Floats sum{}, squares{};
  for_each_vector(op.width, [&](Index i, Index count) {
    Floats centered = load(total + i, count) - mean;
    if (count < kLanes) centered = lane_numbers() < int32_t(count) ? centered : Floats{};
    sum += centered;
    squares += centered * centered;
  });
  // What is left of the mean is its rounding error. Taking that out too makes a constant row give
  // zeros, where an eps of 1e-12 would blow the error up to 1.
  const float rest = op.norm == Norm::rms ? 0.0f : sum_of_lanes(sum) / op.width;
  const float variance = max(sum_of_lanes(squares) / op.width - rest * rest, 0.0f);
  const float factor = 1.0f / std::sqrt(variance + op.eps);
  for_each_vector(op.width, [&](Index i, Index count) {
    Floats y = (load(total + i, count) - mean - rest) * factor;
    if (weight) y *= load(weight + i, count) + op.offset;
    if (bias) y += load(bias + i, count);
    store(normed + i, y, count);
  });
}

inline void add_norm(const AddNorm& op, Range rows) {
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float sum = add_row(op, row);
    if (op.norm != Norm::none) normalize_row(op, row, op.norm == Norm::rms ? 0.0f : sum / op.width);
  }
}

}  // namespace fastformer::FASTFORMER_ISA
