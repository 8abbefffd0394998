// Rotary positions, applied in place to a block of queries and keys that was just projected.
#pragma once

#include <cmath>

#include "vectors.h"

namespace fastformer::FASTFORMER_ISA {

FASTFORMER_INLINE void normalize_head(const Rotate& op, Index head, float* x) {
  const float* weight = head < op.norms.query_heads ? op.norms.queries : op.norms.keys;
  Floats squares{};
  for_each_vector(op.head_dim, [&](Index i, Index count) {
    const Floats y = load(x + i, count);
    squares += y * y;
  });
  const float factor = 1.0f / std::sqrt(sum_of_lanes(squares) / op.head_dim + op.norms.eps);
  for_each_vector(op.head_dim, [&](Index i, Index count) {
    store(x + i, load(x + i, count) * factor * (load(weight + i, count) + op.norms.offset), count);
  });
}

inline void rotate(const Rotate& op, Range rows) {
  const Index half = op.head_dim / 2;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* table = op.table[row];
    for (Index head = 0; head < op.heads; ++head) {
      float* x = op.x[row] + head * op.head_dim;
      if (op.norms.queries) normalize_head(op, head, x);
      for_each_vector(half, [&](Index i, Index count) {
        const Floats cos = load(table + i, count), sin = load(table + half + i, count);
        const Floats a = load(x + i, count), b = load(x + half + i, count);
        store(x + i, a * cos - b * sin, count);
        store(x + half + i, b * cos + a * sin, count);
      });
    }
  }
}

}  // namespace fastformer::FASTFORMER_ISA
