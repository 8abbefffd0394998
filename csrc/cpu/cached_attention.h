// A decoding step's attention: one query, or a sequence's beams, on keys that are read in place.
//
// With so few queries the time goes into fetching the keys and values, so nothing is packed. Their
// rows are visited in order, a vector's worth at a time, and each serves all heads and queries
// while it is in cache.
#pragma once

#include "softmax.h"

namespace fastformer::FASTFORMER_ISA {

inline Index cached_attention_scratch(Heads heads, Index queries, Index keys) {
  const Index sums = round_up(heads.dim, kLanes), factor = 1;
  return queries * heads.queries * (round_up(keys, kLanes) + sums + factor);
}

class CachedAttention {
 public:
  CachedAttention(const Attention& op, CacheLookup lookup, Range key_heads, Index queries,
                  float* scratch)
      : op_(op),
        lookup_(lookup),
        key_heads_(key_heads),
        keys_(visible_keys(op, {lookup.step, lookup.step + 1})),
        queries_(queries),
        pairs_(queries * key_heads.size() * op.heads.per_key()),
        bytes_per_pair_(ceil_div(key_heads.size() * op.heads.dim * sizeof(float), pairs_)),
        scores_{scratch, round_up(keys_.size(), kLanes)},
        sums_{scores_[pairs_], round_up(op.heads.dim, kLanes)},
        factors_(sums_[pairs_]) {}

  void run() const {
    for (Index key = keys_.begin; key < keys_.end; key += kLanes) score(key);
    exponentiate(scores_, pairs_, scores_.stride, factors_);
    std::memset(sums_.data, 0, pairs_ * sums_.stride * sizeof(float));
    for (Index key = keys_.begin; key < keys_.end; key += kLanes) add_values(key);
    const Index dim = op_.heads.dim;
    for_each_pair([&](const Pair& pair) {
      scale_row(sums_[pair.index], factors_[pair.index], dim,
                op_.out[pair.query] + pair.head * dim);
    });
  }

 private:
  // A query and a head, which have a row of scores, a row of sums and a factor.
  struct Pair {
    Index index, query, head;
    Index key_column;  // where the head's key and value begin in their rows
  };

  template <typename Body>
  FASTFORMER_INLINE void for_each_pair(Body body) const {
    const Index per_key = op_.heads.per_key();
    for (Index index = 0, key_head = key_heads_.begin; key_head < key_heads_.end; ++key_head) {
      for (Index head = key_head * per_key; head < (key_head + 1) * per_key; ++head) {
        for (Index query = 0; query < queries_; ++query, ++index)
          body(Pair{index, query, head, key_head * op_.heads.dim});
      }
    }
  }

  // A prompt's padding has a negative origin.
  FASTFORMER_INLINE bool is_absent(Index key) const {
    return key >= keys_.end || (lookup_.origins && key < lookup_.step && lookup_.origins[key] < 0);
  }

  // The rows of kLanes keys or values. The last key stands in for any that is absent, because
  // unused slots of a cache may hold NaN.
  struct Chunk {
    const float* rows[kLanes];
  };

  FASTFORMER_INLINE Chunk chunk_of(Rows<const float> all, Index first) const {
    Chunk chunk;
    FASTFORMER_UNROLL
    for (int i = 0; i < kLanes; ++i)
      chunk.rows[i] = all[lookup_.row_of(is_absent(first + i) ? keys_.end - 1 : first + i)];
    return chunk;
  }

  // Each pair fetches its share of the next chunk, which keeps memory busy while it computes.
  FASTFORMER_INLINE void prefetch_share(const Chunk& next, const Pair& pair) const {
    const Index begin =
        key_heads_.begin * op_.heads.dim * sizeof(float) + pair.index * bytes_per_pair_;
    for (Index byte = round_up(begin, kCacheLine); byte < begin + bytes_per_pair_;
         byte += kCacheLine) {
      FASTFORMER_UNROLL
      for (int i = 0; i < kLanes; ++i) prefetch(reinterpret_cast<uintptr_t>(next.rows[i]) + byte);
    }
  }

  [[gnu::flatten]] void score(Index first) const {
    const Chunk keys = chunk_of(op_.k, first), next = chunk_of(op_.k, first + kLanes);
    float mask[kLanes];
    for (Index i = 0, key = first; i < kLanes; ++i, ++key)
      mask[i] = is_absent(key) || (op_.padding && op_.padding[key]) ? -kInfinity : 0.0f;
    for_each_pair([&](const Pair& pair) {
      prefetch_share(next, pair);
      const float* q = op_.q[pair.query] + pair.head * op_.heads.dim;
      Floats dots[kLanes] = {};
      for_each_vector(op_.heads.dim, [&](Index channel, Index count) {
        const Index column = pair.key_column + channel;
        const Floats query = load(q + channel, count);
        FASTFORMER_UNROLL
        for (int i = 0; i < kLanes; ++i) dots[i] += query * load(keys.rows[i] + column, count);
      });
      float* scores = scores_[pair.index] + (first - keys_.begin);
      store(scores, sum_of_each(dots) * op_.scoring.scale + load(mask));
      if (op_.scoring.distances.data) {
        for (int i = 0; i < kLanes; ++i)
          scores[i] += bias_by_distance(op_.scoring, pair.head, first + i - lookup_.step);
      }
    });
  }

  [[gnu::flatten]] void add_values(Index first) const {
    const Chunk values = chunk_of(op_.v, first), next = chunk_of(op_.v, first + kLanes);
    for_each_pair([&](const Pair& pair) {
      prefetch_share(next, pair);
      const float* scores = scores_[pair.index] + (first - keys_.begin);
      const auto weights = Bundle<kLanes>::from([&](int i) { return broadcast(scores[i]); });
      float* sums = sums_[pair.index];
      for_each_vector(op_.heads.dim, [&](Index channel, Index count) {
        const Index column = pair.key_column + channel;
        Floats sum{};
        FASTFORMER_UNROLL
        for (int i = 0; i < kLanes; ++i) sum += weights[i] * load(values.rows[i] + column, count);
        store(sums + channel, load(sums + channel) + sum);
      });
    });
  }

  const Attention& op_;
  const CacheLookup lookup_;
  const Range key_heads_, keys_;
  const Index queries_, pairs_, bytes_per_pair_;
  const Rows<float> scores_, sums_;
  float* const factors_;
};

inline void attend_cached(const Attention& op, CacheLookup lookup, Range key_heads, Index queries,
                          float* scratch) {
  CachedAttention(op, lookup, key_heads, queries, scratch).run();
}

}  // namespace fastformer::FASTFORMER_ISA
