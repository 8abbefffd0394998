// Rotary positions, applied in place to a block of queries and keys that was just projected.
#pragma once

#include "vectors.h"

namespace fastformer::FASTFORMER_ISA {

inline void rotate(const Rotate& op, Range rows) {
  const Index half = op.head_dim / 2;
  for (Index row = rows.begin; row < rows.end; ++row) {
    const float* table = op.table[row];
    for (Index head = 0; head < op.heads; ++head) {
      float* x = op.x[row] + head * op.head_dim;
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
