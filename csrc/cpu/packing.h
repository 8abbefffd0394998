// A weight is packed once, in the order in which the matmul reads it, so that reading it is one
// forward stream:
//
//   for each strip of 64 columns:
//     their biases
//     for each slice of the input channels:
//       for each panel of the strip:
//         float32: [channel][column]      int8: a WeightGroup for each 128 channels
//
// A strip of a gated matrix holds 32 columns and then their gates. Spare columns hold zeros.
#pragma once

#include "quantize.h"
#include "tiles.h"

namespace fastformer::FASTFORMER_ISA {

constexpr Index kPanelsPerStrip = kStripColumns / kPanelColumns;
// A panel's slice stays in the first-level cache while all of a block's rows pass over it.
constexpr Index kSliceBytes = 16 * 1024;

// A panel is a sequence of units: a channel's row of floats, or in int8 a WeightGroup.
struct StripLayout {
  Index units, unit_bytes, slices;

  explicit StripLayout(const Matrix& matrix)
      : units(matrix.int8 ? matrix.groups() : matrix.inputs),
        unit_bytes(matrix.int8 ? sizeof(WeightGroup) : kPanelColumns * sizeof(float)),
        slices(ceil_div(units, kSliceBytes / unit_bytes)) {}

  Range slice(Index index) const { return Range{0, units}.part(index, slices); }
};

inline std::byte* first_panel(const Matrix& matrix, Index strip) {
  return reinterpret_cast<std::byte*>(matrix.bias(strip) + kStripColumns);
}

inline Index strip_bytes(const Matrix& matrix) {
  const StripLayout layout(matrix);
  return kStripColumns * sizeof(float) + kPanelsPerStrip * layout.units * layout.unit_bytes;
}

// The row of the weight that a column of a strip holds, or -1 for a spare column.
inline Index weight_row(const Matrix& matrix, Index strip, Index column) {
  const Index per_strip = matrix.outputs_per_strip();
  const Index output = strip * per_strip + column % per_strip;
  if (output >= matrix.outputs) return -1;
  return column < per_strip ? output : matrix.outputs + output;
}

inline void pack_int8_column(const float* row, Index width, Range groups, WeightGroup* panel,
                             Index column) {
  const Index v = column / kLanes, lane = column % kLanes;
  for (Index group = groups.begin; group < groups.end; ++group, ++panel) {
    const QuantizedWeights w = quantize_weights(row, width, group);
    panel->offsets[v][lane] = w.offset;
    panel->scales[v][lane] = w.scale;
    for (int word = 0; word < kGroupWords; ++word) panel->codes[word][v][lane] = w.codes[word];
  }
}

inline void pack_float_column(const float* row, Range channels, float* panel, Index column) {
  for (Index k = 0; k < channels.size(); ++k)
    panel[k * kPanelColumns + column] = row[channels.begin + k];
}

// The strip's memory must hold zeros.
inline void pack(const Matrix& matrix, const Linear& linear, Index strip) {
  const StripLayout layout(matrix);
  std::byte* slice_data = first_panel(matrix, strip);
  for (Index slice = 0; slice < layout.slices; ++slice) {
    const Range units = layout.slice(slice);
    const Index panel_bytes = units.size() * layout.unit_bytes;
    for (Index column = 0; column < kStripColumns; ++column) {
      const Index row = weight_row(matrix, strip, column);
      if (row < 0) continue;
      if (linear.bias) matrix.bias(strip)[column] = linear.bias[row];
      std::byte* panel = slice_data + column / kPanelColumns * panel_bytes;
      if (matrix.int8) {
        pack_int8_column(linear.weight[row], matrix.inputs, units,
                         reinterpret_cast<WeightGroup*>(panel), column % kPanelColumns);
      } else {
        pack_float_column(linear.weight[row], units, reinterpret_cast<float*>(panel),
                          column % kPanelColumns);
      }
    }
    slice_data += kPanelsPerStrip * panel_bytes;
  }
}

}  // namespace fastformer::FASTFORMER_ISA
