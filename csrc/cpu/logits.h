// The end of the output layer. A search looks only at a row's few best logits, and int8 can swap
// two that are close. So those few are computed again from the float32 weight, at almost no cost.
#pragma once

#include "vectors.h"

namespace fastformer::FASTFORMER_ISA {

// Writes the indices of the `count` largest logits, best first, and returns how many there are.
// NaN and -inf are never among them.
inline Index find_best(const float* logits, Index size, Index count, Index* best) {
  constexpr Index kRun = 8 * kLanes;
  Index found = 0;
  float threshold = -kInfinity;
  for (Index first = 0; first < size; first += kRun) {
    // The threshold soon rises so far that almost no run holds a candidate.
    if (first + kRun <= size) {
      Floats largest = broadcast(threshold);
      for (Index i = 0; i < kRun; i += kLanes) largest = max(largest, load(logits + first + i));
      if (max_in_every_lane(largest)[0] == threshold) continue;
    }
    for (Index i = first; i < min(first + kRun, size); ++i) {
      if (!(logits[i] > threshold)) continue;
      found = min(found + 1, count);
      Index place = found - 1;
      for (; place > 0 && logits[best[place - 1]] < logits[i]; --place)
        best[place] = best[place - 1];
      best[place] = i;
      if (found == count) threshold = logits[best[count - 1]];
    }
  }
  return found;
}

inline float dot(const float* a, const float* b, Index size) {
  Floats sums{};
  for_each_vector(size,
                  [&](Index i, Index count) { sums += load(a + i, count) * load(b + i, count); });
  return sum_of_lanes(sums);
}

inline void finish_logits(const FinishLogits& op, Range rows) {
  const Matrix& matrix = *op.matrix;
  for (Index row = rows.begin; row < rows.end; ++row) {
    float* logits = op.logits[row];
    if (const float* bias = op.bias) {
      for_each_vector(matrix.outputs, [&](Index i, Index count) {
        store(logits + i, load(logits + i, count) + load(bias + i, count), count);
      });
    }
    if (!op.weight.data) continue;
    Index best[kMostCandidates];
    const Index found = find_best(logits, matrix.outputs, op.candidates, best);
    for (Index i = 0; i < found; ++i) {
      const Index token = best[i];
      logits[token] = dot(op.x[row], op.weight[token], matrix.inputs) +
                      matrix.bias(token / kStripColumns)[token % kStripColumns] +
                      (op.bias ? op.bias[token] : 0.0f);
    }
  }
}

}  // namespace fastformer::FASTFORMER_ISA
