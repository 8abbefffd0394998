// Attention within one sequence: both matmuls, the masks, the bias by distance and the softmax.
//
// One head's keys and values are packed into panels, so both matmuls run on the tiles of tiles.h.
// Queries then go through in blocks whose scores stay in cache. A block visits only the keys that
// its window or causality lets it see.
#pragma once

#include "disentangled.h"
#include "panels.h"
#include "softmax.h"

namespace fastformer::FASTFORMER_ISA {

constexpr Index kKeySlice = 128;  // how many values are summed before their panel gives way

// Where each array lies in the scratch memory, in floats.
struct AttentionScratch {
  Index keys;    // [panel of keys][channel][key]
  Index values;  // [panel of channels][key][channel]
  Index mask;    // [key]: 0 or -inf
  Index scores;  // [query][key]
  Index sums;    // [query][channel]
  Index bias;    // [key - query], from the least such distance on
  Index size = 0;
  Index padded_keys, padded_dim, scores_stride;

  AttentionScratch(Index head_dim, Index queries, Index key_count)
      : padded_keys(round_up(key_count, kAttentionColumns)),
        padded_dim(round_up(head_dim, kAttentionColumns)),
        scores_stride(padded_keys + kLanes) {  // rows 4 KiB apart would evict each other
    const auto take = [&](Index floats) { return std::exchange(size, size + floats); };
    keys = take(padded_keys * padded_dim);
    values = take(padded_keys * padded_dim);
    mask = take(padded_keys);
    scores = take(kQueryBlock * scores_stride);
    sums = take(kQueryBlock * padded_dim);
    bias = take(round_up(queries + padded_keys, kAttentionColumns));
  }
};

inline Index attention_scratch(Index head_dim, Index queries, Index keys, bool disentangled) {
  const Index terms = disentangled ? PositionTerms::scratch_size(head_dim, queries, keys) : 0;
  return AttentionScratch(head_dim, queries, keys).size + terms;
}

// Some queries' attention to one head's keys. Its arrays count keys from `keys_.begin`.
class HeadAttention {
 public:
  HeadAttention(const Attention& op, Index key_head, Range queries, float* scratch)
      : op_(op),
        key_head_(key_head),
        queries_(queries),
        keys_(visible_keys(op, queries)),
        at_(op.heads.dim, queries.size(), keys_.size()),
        scratch_(scratch),
        terms_(op, queries, keys_, scratch + at_.size) {}

  void run() {
    pack_keys();
    pack_values();
    fill_mask();
    const Index per_key = op_.heads.per_key(), blocks = ceil_div(queries_.size(), kQueryBlock);
    for (Index head = key_head_ * per_key; head < (key_head_ + 1) * per_key; ++head) {
      if (op_.scoring.distances.data) fill_bias(head);
      if (op_.disentangled.is_on) terms_.pack(head);
      for (Index block = 0; block < blocks; ++block) attend(head, queries_.part(block, blocks));
    }
  }

 private:
  float* key_panel(Index key) const { return scratch_ + at_.keys + key * at_.padded_dim; }
  float* value_panel(Index channel) const {
    return scratch_ + at_.values + channel * at_.padded_keys;
  }
  Rows<float> scores() const { return {scratch_ + at_.scores, at_.scores_stride}; }
  Range seen_by(Range queries) const {
    const Range seen = visible_keys(op_, queries);
    return {seen.begin - keys_.begin, seen.end - keys_.begin};
  }

  // Transposes the keys, and applies the scale of the scores to them.
  void pack_keys() const {
    const auto key = [&](Index i) { return op_.k[keys_.begin + i] + key_head_ * op_.heads.dim; };
    pack_transposed(key, keys_.size(), op_.heads.dim, op_.scoring.scale, key_panel(0));
  }

  void pack_values() const {
    const Index dim = op_.heads.dim;
    for (Index key = 0; key < keys_.size(); ++key) {
      const float* v = op_.v[keys_.begin + key] + key_head_ * dim;
      for (Index channel = 0; channel < at_.padded_dim; channel += kLanes) {
        const Index within = channel % kAttentionColumns;
        store(value_panel(channel - within) + key * kAttentionColumns + within,
              channel < dim ? load(v + channel, min<Index>(kLanes, dim - channel)) : Floats{});
      }
    }
  }

  void fill_mask() const {
    for (Index key = 0; key < at_.padded_keys; ++key) {
      const bool hidden = key >= keys_.size() || (op_.padding && op_.padding[keys_.begin + key]);
      scratch_[at_.mask + key] = hidden ? -kInfinity : 0.0f;
    }
  }

  // Spells out the distances beyond the table's reach, so that each query's biases are contiguous.
  void fill_bias(Index head) const {
    const Index least = keys_.begin - (queries_.end - 1);
    for (Index i = 0; i < queries_.size() + at_.padded_keys; ++i)
      scratch_[at_.bias + i] = bias_by_distance(op_.scoring, head, least + i);
  }

  // Adds the bias to a query's scores for `columns`, and hides what lies outside its window.
  void adjust_scores(Index query, Range columns, float* row) const {
    if (op_.scoring.distances.data) {
      const float* bias = scratch_ + at_.bias + (queries_.end - 1 - query);
      for (Index i = columns.begin; i < columns.end; i += kLanes)
        store(row + i, load(row + i) + load(bias + i));
    }
    const Range seen = seen_by({query, query + 1});
    for (Index i = columns.begin; i < seen.begin; ++i) row[i] = -kInfinity;
    if (seen.end < keys_.size())
      for (Index i = seen.end; i < columns.end; ++i) row[i] = -kInfinity;
  }

  void attend(Index head, Range block) const {
    const Index dim = op_.heads.dim;
    const Range seen = seen_by(block);
    const Rows<float> out = op_.out.from(block.begin, head * dim);
    if (seen.size() == 0) {
      for (Index row = 0; row < block.size(); ++row) std::memset(out[row], 0, dim * sizeof(float));
      return;
    }
    const Tiling tiling(block.size(), kTileRows);
    const Range columns{seen.begin - seen.begin % kAttentionColumns, round_up(seen.end, kLanes)};
    for (Index key = columns.begin; key < columns.end; key += kAttentionColumns) {
      multiply(AttentionMatmul{.x = op_.q.from(block.begin, head * dim),
                               .panel = key_panel(key),
                               .depth = dim,
                               .start = {scratch_ + at_.mask + key, 0},
                               .out = scores().from(0, key)},
               tiling);
    }

    if (op_.disentangled.is_on) terms_.add(head, block, scores());
    for (Index row = 0; row < block.size(); ++row)
      adjust_scores(block.begin + row, columns, scores()[row]);
    float factors[kQueryBlock];
    exponentiate(scores().from(0, columns.begin), block.size(), columns.size(), factors);

    const Rows<float> sums{scratch_ + at_.sums, at_.padded_dim};
    for (Index key = seen.begin; key < seen.end; key += kKeySlice) {
      for (Index channel = 0; channel < dim; channel += kAttentionColumns) {
        const Rows<float> to = sums.from(0, channel);
        multiply(
            AttentionMatmul{.x = scores().from(0, key),
                            .panel = value_panel(channel) + key * kAttentionColumns,
                            .depth = min(kKeySlice, seen.end - key),
                            .start = key == seen.begin ? Rows<const float>{kZeroColumns, 0} : to,
                            .out = to},
            tiling);
      }
    }
    for (Index row = 0; row < block.size(); ++row)
      scale_row(sums[row], factors[row], dim, out[row]);
  }

  const Attention& op_;
  const Index key_head_;
  const Range queries_, keys_;
  const AttentionScratch at_;
  float* const scratch_;
  const PositionTerms terms_;
};

inline void attend(const Attention& op, Index key_head, Range queries, float* scratch) {
  HeadAttention(op, key_head, queries, scratch).run();
}

}  // namespace fastformer::FASTFORMER_ISA
