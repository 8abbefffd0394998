// The right-hand operand of attention's first matmul, and of those for relative positions.
#pragma once

#include "tiles.h"

namespace fastformer::FASTFORMER_ISA {

// Panels are two vectors wide on every instruction set, since sequences and heads are often short.
using AttentionMatmul = FloatMatmul<2, false>;
constexpr Index kAttentionColumns = 2 * kLanes;
constexpr Index kQueryBlock = 4 * kTileRows;

// Transposes `count` rows into panels of [channel][row], and scales them. `row(i)` is the address
// of a row's `dim` floats. The last panel is filled up with zeros.
template <typename Row>
FASTFORMER_INLINE void pack_transposed(Row row, Index count, Index dim, float scale,
                                       float* panels) {
  const Index padded_dim = round_up(dim, kAttentionColumns);
  for (Index first = 0; first < round_up(count, kAttentionColumns); first += kLanes) {
    const Index within = first % kAttentionColumns;
    float* to = panels + (first - within) * padded_dim + within;
    for_each_vector(dim, [&](Index channel, Index lanes) {
      Floats square[kLanes];
      FASTFORMER_UNROLL
      for (int i = 0; i < kLanes; ++i)
        square[i] = first + i < count ? load(row(first + i) + channel, lanes) * scale : Floats{};
      transpose(square);
      FASTFORMER_UNROLL
      for (int i = 0; i < kLanes; ++i) store(to + (channel + i) * kAttentionColumns, square[i]);
    });
  }
}

constexpr float kZeroColumns[kAttentionColumns] = {};

}  // namespace fastformer::FASTFORMER_ISA
