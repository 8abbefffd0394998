// The innermost loops of every matmul: a tile of a few rows by one panel of columns, whose sums
// stay in registers while the panel streams past.
//
// Each computes out = start + x @ panel. `start` may be a bias or a mask, with a stride of 0, or
// `out` itself, so neither adding a bias nor continuing a sum takes a pass or a branch.
#pragma once

#include "quantize.h"
#include "vectors.h"

namespace fastformer::FASTFORMER_ISA {

// A tile's sums take three quarters of the registers.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = kRegisters / 8;
constexpr Index kPanelColumns = kPanelVectors * kLanes;
// Without VNNI each sum has a second one of 16 bits beside it.
constexpr int kInt8TileRows = kVnni ? kTileRows : 4;

// An int8 panel's share of a group of channels, with one lane for each column.
struct WeightGroup {
  Ints offsets[kPanelVectors];
  Words codes[kGroupWords][kPanelVectors];
  Floats scales[kPanelVectors];
};

// With few rows, a matmul waits for its weights. So while a panel is in use its tiles fetch the
// next one, each an equal share, which keeps memory evenly busy.
struct Lookahead {
  uintptr_t address = 0;
  Index bytes_per_step = 0;

  // A step is one row of a panel, or for int8 one row of words.
  template <int kSteps>
  FASTFORMER_INLINE void advance() {
    constexpr int kMostLines = kSteps * kPanelVectors * kVectorBytes / kCacheLine;
    const Index bytes = bytes_per_step * kSteps;
    prefetch(address);
    if (bytes > kCacheLine) {
      FASTFORMER_UNROLL
      for (int line = 1; line < kMostLines; ++line) prefetch(address + line * (bytes / kMostLines));
    }
    address += bytes;
  }
};

template <int kVectors, bool kLooksAhead>
struct FloatMatmul {
  static constexpr int kMostRows = kTileRows;

  Rows<const float> x;
  const float* panel;  // [depth][kVectors * kLanes]
  Index depth;
  Rows<const float> start;
  Rows<float> out;
  Lookahead lookahead = {};

  template <int kRows>
  FASTFORMER_INLINE void tile(Index first) {
    constexpr int kStepsPerPrefetch = 8;
    const Rows<const float> rows = x.from(first);
    Lookahead ahead = lookahead;
    Floats sums[kRows][kVectors] = {};
    const auto step = [&](Index k) __attribute__((always_inline)) {
      Floats w[kVectors];
      FASTFORMER_UNROLL
      for (int v = 0; v < kVectors; ++v) w[v] = load(panel + (k * kVectors + v) * kLanes);
      FASTFORMER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        FASTFORMER_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[r][v] += rows[r][k] * w[v];
      }
    };
    // Unrolling these loops gains nothing, and makes GCC spill sums.
    Index k = 0;
    if constexpr (kLooksAhead) {
      for (; k + kStepsPerPrefetch <= depth; k += kStepsPerPrefetch) {
        ahead.advance<kStepsPerPrefetch>();
#pragma GCC unroll 1
        for (int i = 0; i < kStepsPerPrefetch; ++i) step(k + i);
      }
      lookahead = ahead;
    }
#pragma GCC unroll 1
    for (; k < depth; ++k) step(k);
    const Rows<const float> from = start.from(first);
    const Rows<float> to = out.from(first);
    FASTFORMER_UNROLL
    for (int r = 0; r < kRows; ++r) {
      FASTFORMER_UNROLL
      for (int v = 0; v < kVectors; ++v)
        store(to[r] + v * kLanes, load(from[r] + v * kLanes) + sums[r][v]);
    }
  }
};

// Keeps the compiler from reordering a chain of integer sums, for which it would spill registers.
template <typename Vector>
FASTFORMER_INLINE void pin([[maybe_unused]] Vector& x) {
#ifdef __AVX2__
  asm("" : "+v"(x));
#endif
}

struct Int8Matmul {
  static constexpr int kMostRows = kInt8TileRows;

  Rows<const InputGroup> x;  // [group][row]
  const WeightGroup* panel;
  Index groups;
  Rows<const float> start;
  Rows<float> out;
  Lookahead lookahead;

  // Adds the products of kNarrowWords words of codes, from `first` on.
  template <int kRows>
  static FASTFORMER_INLINE void add_words(Ints (&sums)[kRows][kPanelVectors],
                                          const InputGroup* rows, const WeightGroup& w, int first) {
    UnsignedShorts narrow[kRows][kPanelVectors];
    FASTFORMER_UNROLL
    for (int word = 0; word < kNarrowWords; ++word) {
      FASTFORMER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Words inputs = broadcast(rows[r].codes[first + word]);
        FASTFORMER_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Words weights = w.codes[first + word][v];
          if constexpr (kVnni) {
            sums[r][v] = add_dot_quads(sums[r][v], inputs, weights);
          } else {
            const UnsignedShorts pairs = dot_pairs(inputs, weights);
            narrow[r][v] = word == 0 ? pairs : narrow[r][v] + pairs;
            pin(narrow[r][v]);
            if (word == kNarrowWords - 1) sums[r][v] += widen_pairs(narrow[r][v]);
          }
        }
      }
    }
  }

  template <int kRows>
  FASTFORMER_INLINE void tile(Index first) {
    Rows<const float> from = start.from(first);
    const Rows<float> to = out.from(first);
    Lookahead ahead = lookahead;
    for (Index group = 0; group < groups; ++group, from = to) {
      const InputGroup* rows = x[group] + first;
      const WeightGroup& w = panel[group];
      Ints sums[kRows][kPanelVectors];
      FASTFORMER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        FASTFORMER_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = w.offsets[v];
      }
      ahead.advance<2>();  // the offsets and scales
#pragma GCC unroll 1
      for (int word = 0; word < kGroupWords; word += kNarrowWords) {
        ahead.advance<kNarrowWords>();
        add_words(sums, rows, w, word);
      }
      FASTFORMER_UNROLL
      for (int r = 0; r < kRows; ++r) {
        FASTFORMER_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          const Floats product = to_floats(sums[r][v]) * w.scales[v] * rows[r].scale;
          store(to[r] + v * kLanes, load(from[r] + v * kLanes) + product);
        }
      }
    }
    lookahead = ahead;
  }
};

// Covers `rows` rows with tiles of nearly equal height, so that 13 rows are 5, 4 and 4. A last tile
// of one row would have too few sums to hide the latency of its additions.
struct Tiling {
  Index tiles, height, taller;  // the first `taller` tiles have one row more than `height`

  Tiling(Index rows, Index most_rows)
      : tiles(ceil_div(rows, most_rows)), height(rows / tiles), taller(rows % tiles) {}
};

template <typename Tiled, int kRows = Tiled::kMostRows>
FASTFORMER_INLINE void run_tile(Tiled& matmul, Index first, Index height) {
  if (height == kRows)
    matmul.template tile<kRows>(first);
  else if constexpr (kRows > 1)
    run_tile<Tiled, kRows - 1>(matmul, first, height);
}

template <typename Tiled>
[[gnu::noinline]] void multiply(Tiled matmul, const Tiling& tiling) {
  for (Index tile = 0, first = 0; tile < tiling.tiles; ++tile) {
    const Index height = tiling.height + (tile < tiling.taller);
    run_tile(matmul, first, height);
    first += height;
  }
}

}  // namespace fastformer::FASTFORMER_ISA
