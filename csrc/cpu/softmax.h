// The part of a softmax that both attention kernels share.
#pragma once

#include "activations.h"

namespace fastformer::FASTFORMER_ISA {

// Calls `body(offset, Bundle of scores)` for a row of whole vectors.
template <typename Body>
FASTFORMER_INLINE void for_each_bundle(const float* scores, Index size, Body body) {
  Index offset = 0;
  const auto load_at = [&](int i) { return load(scores + offset + i * kLanes); };
  for (; offset + kBundleVectors * kLanes <= size; offset += kBundleVectors * kLanes)
    body(offset, Bundle<kBundleVectors>::from(load_at));
  for (; offset < size; offset += kLanes) body(offset, Bundle<1>::from(load_at));
}

// It is never -inf, since subtracting that from a hidden key's score would give NaN.
FASTFORMER_INLINE float largest_score(const float* scores, Index size) {
  Floats largest = broadcast(std::numeric_limits<float>::lowest());
  for_each_bundle(scores, size, [&]<int n>(Index, const Bundle<n>& x) {
    Floats most = x[0];
    FASTFORMER_UNROLL
    for (int i = 1; i < n; ++i) most = max(most, x[i]);
    largest = max(largest, most);
  });
  return max_in_every_lane(largest)[0];
}

// Turns rows of scores, of whole vectors, into exp(score - largest), and gives the factors that
// make each row sum to 1. It is cheaper to apply those to the attention's output. A row in which
// every key is hidden gets the factor 0.
[[gnu::flatten]] inline void exponentiate(Rows<float> scores, Index rows, Index size,
                                          float* factors) {
  // A short row is one chain of dependent operations. In two passes, those of several rows overlap.
  for (Index row = 0; row < rows; ++row) factors[row] = largest_score(scores[row], size);
  for (Index row = 0; row < rows; ++row) {
    const float largest = factors[row];
    Floats sums{};
    for_each_bundle(scores[row], size, [&]<int n>(Index offset, const Bundle<n>& x) {
      const auto weights = exp2(Bundle<n>::from([&](int i) { return (x[i] - largest) * kLog2E; }));
      FASTFORMER_UNROLL
      for (int i = 0; i < n; ++i) {
        store(scores[row] + offset + i * kLanes, weights[i]);
        sums += weights[i];
      }
    });
    const float sum = sum_of_lanes(sums);
    factors[row] = sum == 0.0f ? 0.0f : 1.0f / sum;
  }
}

FASTFORMER_INLINE void scale_row(const float* from, float factor, Index size, float* to) {
  for_each_vector(
      size, [&](Index i, Index count) { store(to + i, load(from + i, count) * factor, count); });
}

// The keys that any of `queries` may see, padding aside.
FASTFORMER_INLINE Range visible_keys(const Attention& op, Range queries) {
  const Index end = min(op.key_count, queries.end + op.scoring.ahead);
  return {min(max(Index{0}, queries.begin - op.scoring.behind), end), end};
}

FASTFORMER_INLINE float bias_by_distance(const Scoring& scoring, Index head, Index distance) {
  return scoring.distances[head][scoring.reach + min(max(distance, -scoring.reach), scoring.reach)];
}

}  // namespace fastformer::FASTFORMER_ISA
