// Attention of one new token to its beam's history, which also appends the token to the cache.
//
// Beams are reordered by rewriting `origins`, so the cache is never copied. One warp serves a row
// and head. It splits into groups just wide enough for a key at 16 bytes per lane, each group runs
// an online softmax over its own share of the positions, and shuffles merge them at the end.
#include <cfloat>

#include "elements.cuh"
#include "launch.cuh"

namespace fastformer {
namespace {

constexpr int kWarps = 4;

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kWarps * kWarp)
    cached_attention_kernel(CachedAttention p, int group_lanes) {
  const int64_t task = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  const int64_t step = *p.step;
  if (task >= p.rows * p.heads || step < 0 || step >= p.positions) return;
  const int64_t row = task / p.heads, width = int64_t{p.heads} * p.dim;
  const int lane = threadIdx.x % kWarp, group = lane / group_lanes;
  const int count = p.dim - lane % group_lanes * kPack;
  const int64_t column = task % p.heads * p.dim + lane % group_lanes * kPack;
  const T* fresh = static_cast<const T*>(p.qkv) + row * 3 * width + column;
  T* cache = static_cast<T*>(p.cache) + column;

  const float scale = p.distances ? 1.0f : p.scale;  // of a difference of scores
  float q[kPack] = {}, out[kPack] = {}, maximum = -FLT_MAX, total = 0.0f;
  if (count > 0) load_floats<kAligned>(q, fresh, count);
  for (int first = 0; first <= step; first += kWarp / group_lanes) {
    const int position = first + group;
    float k[kPack] = {}, v[kPack] = {};
    const int64_t origin = position < step ? p.origins[row * p.positions + position] : row;
    const bool seen = position <= step && origin >= 0;
    if (seen && count > 0) {
      // The new token is read from its projection, so no thread reads what this launch writes.
      T* slot = cache + (origin * p.positions + position) * 2 * width;
      const T* source = position < step ? slot : fresh + width;
      load_floats<kAligned>(k, source, count);
      load_floats<kAligned>(v, source + width, count);
      if (position == step) {
        store_pack<kAligned>(slot, k, count);
        store_pack<kAligned>(slot + width, v, count);
      }
    }
    float score = 0.0f;
#pragma unroll
    for (int i = 0; i < kPack; ++i) score += q[i] * k[i];
    for (int distance = 1; distance < group_lanes; distance *= 2)
      score += exchange(score, distance);
    if (!seen) continue;
    if (p.distances) {
      const int distance = max(position - int(step), -p.reach);
      score =
          score * p.scale + p.distances[task % p.heads * (2 * p.reach + 1) + p.reach + distance];
    }
    const float raised = fmaxf(maximum, score);
    const float decay = exponential<T>((maximum - raised) * scale);
    const float weight = exponential<T>((score - raised) * scale);
    maximum = raised;
    total = total * decay + weight;
#pragma unroll
    for (int i = 0; i < kPack; ++i) out[i] = out[i] * decay + weight * v[i];
  }

  float overall = maximum;
  for (int distance = group_lanes; distance < kWarp; distance *= 2)
    overall = fmaxf(overall, exchange(overall, distance));
  const float share = expf((maximum - overall) * scale);
  total *= share;
  for (int distance = group_lanes; distance < kWarp; distance *= 2)
    total += exchange(total, distance);
#pragma unroll
  for (int i = 0; i < kPack; ++i) out[i] *= share / total;
  for (int distance = group_lanes; distance < kWarp; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) out[i] += exchange(out[i], distance);
  }
  if (group == 0 && count > 0)
    store_pack<kAligned>(static_cast<T*>(p.out) + row * width + column, out, count);
}

}  // namespace

void cached_attention(Queue queue, const CachedAttention& p) {
  if (p.dim > kWarp * kPack) throw std::invalid_argument("the head dimension is over 256");
  int group_lanes = 1;
  while (group_lanes * kPack < p.dim) group_lanes *= 2;
  const bool vectors = aligned(p.qkv, p.dim) && aligned(p.cache, 0) && aligned(p.out, 0);
  with_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    launch(queue, vectors ? cached_attention_kernel<T, true> : cached_attention_kernel<T, false>,
           ceil_div(p.rows * p.heads, kWarps), kWarps * kWarp, p, group_lanes);
  });
}

}  // namespace fastformer
