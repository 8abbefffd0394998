// A matmul on a packed matrix, fused with its bias, activation and gate.
//
// A block of rows is multiplied by one strip at a time. The strip's sums begin at the bias, and go
// through the activation while they are still in cache. A gate is never written out.
#pragma once

#include "activations.h"
#include "packing.h"
#include "tiles.h"

namespace fastformer::FASTFORMER_ISA {

// sums = x[rows] @ strip + bias
inline void multiply_strip(const Matmul& op, Range rows, Index strip, Rows<float> sums) {
  const Matrix& matrix = *op.matrix;
  const StripLayout layout(matrix);
  const Tiling tiling(rows.size(), matrix.int8 ? kInt8TileRows : kTileRows);
  const Index bytes_per_step = ceil_div(kPanelVectors * kVectorBytes, tiling.tiles);
  const std::byte* panel = first_panel(matrix, strip);
  Rows<const float> start{matrix.bias(strip), 0};
  for (Index slice = 0; slice < layout.slices; ++slice, start = sums) {
    const Range units = layout.slice(slice);
    for (Index column = 0; column < kStripColumns; column += kPanelColumns) {
      const std::byte* next = panel + units.size() * layout.unit_bytes;
      const Lookahead lookahead{reinterpret_cast<uintptr_t>(next), bytes_per_step};
      if (matrix.int8) {
        multiply(Int8Matmul{.x = op.quantized.from(units.begin, rows.begin),
                            .panel = reinterpret_cast<const WeightGroup*>(panel),
                            .groups = units.size(),
                            .start = start.from(0, column),
                            .out = sums.from(0, column),
                            .lookahead = lookahead},
                 tiling);
      } else {
        multiply(FloatMatmul<kPanelVectors, true>{.x = op.x.from(rows.begin, units.begin),
                                                  .panel = reinterpret_cast<const float*>(panel),
                                                  .depth = units.size(),
                                                  .start = start.from(0, column),
                                                  .out = sums.from(0, column),
                                                  .lookahead = lookahead},
                 tiling);
      }
      panel = next;
    }
  }
}

// `rows` holds 1 to kBlockRows rows.
inline void matmul(const Matmul& op, Range rows, Range strips) {
  const Matrix& matrix = *op.matrix;
  const Index per_strip = matrix.outputs_per_strip();
  alignas(kCacheLine) float scratch[kBlockRows * kStripColumns];
  for (Index strip = strips.begin; strip < strips.end; ++strip) {
    const Index width = min(per_strip, matrix.outputs - strip * per_strip);
    const Rows<float> out = op.out.from(rows.begin, strip * per_strip);
    if (width == kStripColumns && op.activation == Activation::none) {
      multiply_strip(op, rows, strip, out);
      continue;
    }
    const Rows<float> sums{scratch, kStripColumns};
    multiply_strip(op, rows, strip, sums);
    const Rows<float> gate = matrix.gated ? sums.from(0, per_strip) : Rows<float>{};
    activate({op.activation, width, sums, gate, out}, {0, rows.size()});
  }
}

}  // namespace fastformer::FASTFORMER_ISA
