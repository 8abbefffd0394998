// The two terms that DeBERTa's relative positions add to a block of scores.
//
// Each table is packed with a column for every distance that occurs, so a bucket that serves
// several distances is repeated. A few tokens are then multiplied by just the columns at which the
// other side lies from them, and each token's results are that side's terms, shifted by one from
// the last.
#pragma once

#include "panels.h"

namespace fastformer::FASTFORMER_ISA {

class PositionTerms {
 public:
  // No window and no causal mask applies, so each query has a score for all of `keys`.
  PositionTerms(const Attention& op, Range queries, Range keys, float* scratch)
      : op_(op), queries_(queries), keys_(keys), scratch_(scratch) {}

  static Index scratch_size(Index head_dim, Index queries, Index keys) {
    return 2 * table_size(head_dim, queries + keys) + kTileRows * products_stride(keys);
  }

  void pack(Index head) const {
    const Disentangled& from = op_.disentangled;
    for (const bool of_keys : {false, true}) {
      const Rows<const float> table = of_keys ? from.keys : from.queries;
      const auto row = [&](Index column) {
        const Index distance = min(max(least_distance() + column, -from.reach), from.reach);
        return table[from.buckets[from.reach + distance]] + head * op_.heads.dim;
      };
      if (table.data)
        pack_transposed(row, distances(), op_.heads.dim, op_.scoring.scale, panels(of_keys));
    }
  }

  // `scores` has a row for each query of `block`, and a column for each key.
  void add(Index head, Range block, Rows<float> scores) const {
    if (op_.disentangled.keys.data) add_content_to_position(head, block, scores);
    if (op_.disentangled.queries.data) add_position_to_content(head, block, scores);
    // A query that is padding attends to every position alike.
    for (Index query = block.begin; op_.padding && query < block.end; ++query)
      if (op_.padding[query])
        std::memset(scores[query - block.begin], 0, keys_.size() * sizeof(float));
  }

 private:
  static Index table_size(Index head_dim, Index distances) {
    return round_up(distances, kAttentionColumns) * round_up(head_dim, kAttentionColumns);
  }
  // Room for the distances of a tile's rows, which begin and end inside a panel.
  static Index products_stride(Index keys) {
    return round_up(max(keys, kQueryBlock) + kTileRows, kAttentionColumns) + 2 * kAttentionColumns;
  }

  Index least_distance() const { return keys_.begin - (queries_.end - 1); }
  Index distances() const { return queries_.size() + keys_.size() - 1; }
  Index column_of(Index query, Index key) const { return key - query - least_distance(); }
  float* panels(Index table) const {
    return scratch_ + table * table_size(op_.heads.dim, distances());
  }

  // Multiplies up to kTileRows rows of `x` by the columns from `first` to `last` of a table. The
  // result's first column is `first`.
  Rows<const float> products(Rows<const float> x, Index rows, const float* table, Index first,
                             Index last) const {
    const Rows<float> out{panels(2), products_stride(keys_.size())};
    const Index start = first - first % kAttentionColumns;
    for (Index column = start; column <= last; column += kAttentionColumns) {
      multiply(AttentionMatmul{.x = x,
                               .panel = table + column * round_up(op_.heads.dim, kAttentionColumns),
                               .depth = op_.heads.dim,
                               .start = {kZeroColumns, 0},
                               .out = out.from(0, column - start)},
               Tiling(rows, kTileRows));
    }
    return out.from(0, first - start);
  }

  // Each query times the position keys.
  void add_content_to_position(Index head, Range block, Rows<float> scores) const {
    for (Index query = block.begin; query < block.end; query += kTileRows) {
      const Index rows = min<Index>(kTileRows, block.end - query);
      const Rows<const float> terms =
          products(op_.q.from(query, head * op_.heads.dim), rows, panels(true),
                   column_of(query + rows - 1, keys_.begin), column_of(query, keys_.end - 1));
      for (Index row = 0; row < rows; ++row) {
        const float* own = terms[row] + (rows - 1 - row);
        float* to = scores[query + row - block.begin];
        for_each_vector(keys_.size(), [&](Index i, Index count) {
          store(to + i, load(to + i, count) + load(own + i, count), count);
        });
      }
    }
  }

  // Each key times the position queries. A key's terms go down a column.
  void add_position_to_content(Index head, Range block, Rows<float> scores) const {
    for (Index key = keys_.begin; key < keys_.end; key += kTileRows) {
      const Index rows = min<Index>(kTileRows, keys_.end - key);
      const Rows<const float> terms =
          products(op_.k.from(key, head * op_.heads.dim), rows, panels(false),
                   column_of(block.end - 1, key), column_of(block.begin, key + rows - 1));
      for (Index query = 0; query < block.size(); ++query) {
        float* to = scores[query] + (key - keys_.begin);
        for (Index row = 0; row < rows; ++row)
          to[row] += terms[row][row + block.size() - 1 - query];
      }
    }
  }

  const Attention& op_;
  const Range queries_, keys_;
  float* const scratch_;
};

}  // namespace fastformer::FASTFORMER_ISA
