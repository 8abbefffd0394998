// The kernel that shortlist.h describes.
#pragma once

#include "logits.h"
#include "shortlist.h"
#include "softmax.h"

namespace fastformer::FASTFORMER_ISA {

// As `largest_score`, for any size. It passes over NaN.
inline float largest_of(const float* x, Range range) {
  const Index whole = range.size() / kLanes * kLanes;
  float largest = largest_score(x + range.begin, whole);
  for (Index i = range.begin + whole; i < range.end; ++i) largest = max(largest, x[i]);
  return largest;
}

// The log of the sum of exp(x - largest). It is NaN if any is NaN or +inf.
[[gnu::flatten]] inline float log_total(const float* x, Range range, float largest) {
  const Index whole = range.size() / kLanes * kLanes;
  Floats sums{};
  for_each_bundle(x + range.begin, whole, [&]<int n>(Index, const Bundle<n>& some) {
    const auto exps = exp2(Bundle<n>::from([&](int i) { return (some[i] - largest) * kLog2E; }));
    Floats together = exps[0];
    FASTFORMER_UNROLL
    for (int i = 1; i < n; ++i) together += exps[i];
    sums += together;
  });
  float sum = sum_of_lanes(sums);
  for (Index i = range.begin + whole; i < range.end; ++i) sum += __builtin_expf(x[i] - largest);
  return __builtin_logf(sum);
}

inline void ban(float* x, Range range) {
  for_each_vector(range.size(), [&](Index i, Index count) {
    store(x + range.begin + i, broadcast(-kInfinity), count);
  });
}

inline void ban_flagged(const Shortlist& op, float* x) {
  // Few tokens have any flag, so eight are looked at together.
  for (Index first = 0; first < op.vocab_size; first += 8) {
    uint64_t any = 1;
    if (first + 8 <= op.vocab_size) std::memcpy(&any, op.flags + first, 8);
    for (Index i = first; any && i < min(first + 8, op.vocab_size); ++i)
      if (op.flags[i] & op.barred) x[i] = -kInfinity;
  }
}

// What stays allowed is a run of times, and a run of other tokens.
inline void ban_untimely(const Shortlist& op, const int64_t* tokens, float* x) {
  const Index first = op.timestamps.first, size = op.vocab_size, made = op.made;
  const bool after_time = made >= 1 && tokens[made - 1] >= first;
  const bool closed = after_time && made >= 2 && tokens[made - 2] < first;
  Range times{first, made ? size : min(op.timestamps.last_initial + 1, size)};
  // The time that has closed a segment may also open the next.
  for (Index i = 0; i < made; ++i)
    times.begin = max(times.begin, min<Index>(tokens[i], size - 1) + !closed);
  if (after_time && !closed) times.begin = size;
  Range others{!made ? first - 1 : closed ? op.timestamps.text_end : 0, first - 1};
  if (op.timestamps.by_total) {
    const float likeliest = largest_of(x, times);
    if (likeliest + log_total(x, times, likeliest) > largest_of(x, others))
      others.begin = others.end;
  }
  ban(x, {0, others.begin});
  ban(x, {others.end, times.begin});
  ban(x, {times.end, size});
}

// `allowed` is scratch for one row.
inline void shortlist(const Shortlist& op, Index row, float* allowed) {
  const Range all{0, op.vocab_size};
  const float largest = largest_of(op.logits[row], all);
  const float total = log_total(op.logits[row], all, largest);
  std::memcpy(allowed, op.logits[row], op.vocab_size * sizeof(float));
  ban_flagged(op, allowed);
  if (op.timestamps.first) ban_untimely(op, op.tokens[row], allowed);
  Index best[kMostCandidates];
  const Index found = find_best(allowed, op.vocab_size, op.count, best);
  const float top = found ? allowed[best[0]] : 0.0f;
  const float allowed_total = op.logprobs.data ? log_total(allowed, all, top) : 0.0f;
  for (Index i = 0; i < op.count; ++i) {
    const float logit = i < found ? allowed[best[i]] : -kInfinity;
    op.values[row][i] = (logit - largest) - total + op.scores[row];
    op.indices[row][i] = row % op.beams * op.vocab_size + (i < found ? best[i] : 0);
    if (op.logprobs.data) op.logprobs[row][i] = (logit - top) - allowed_total;
  }
}

}  // namespace fastformer::FASTFORMER_ISA
