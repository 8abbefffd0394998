// Log-softmax, beam score and top-k over the vocabulary, reading the logits once.
//
// Within a row the order of the logits is the order of the totals. So one block per row selects on
// the raw logits while it sums their exponentials, and only its k winners are normalised. A second,
// tiny kernel merges each sequence's beams.
#include <cfloat>

#include "elements.cuh"
#include "launch.cuh"

namespace fastformer {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;

// A value and its index in one integer, ordered by value and then by lower index. NaN comes first,
// as in torch.topk. No two are equal, and zero is below all of them.
using Ranked = unsigned long long;

__device__ __forceinline__ Ranked rank(float value, uint32_t index) {
  value += 0.0f;  // -0 ties with 0
  uint32_t bits;
  memcpy(&bits, &value, sizeof(bits));
  bits = value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
  return Ranked{bits} << 32 | ~index;
}

__device__ __forceinline__ float value_of(Ranked ranked) {
  uint32_t bits = ranked >> 32;
  bits = bits >> 31 ? bits ^ 1u << 31 : ~bits;
  float value;
  memcpy(&value, &bits, sizeof(value));
  return value;
}

__device__ __forceinline__ uint32_t index_of(Ranked ranked) { return ~uint32_t(ranked); }

struct Larger {
  template <typename T>
  __device__ T operator()(T a, T b) const { return a > b ? a : b; }
};

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

template <typename T, typename Op>
__device__ __forceinline__ T warp_reduce(T value, Op op) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2)
    value = op(value, exchange(value, distance));
  return value;
}

template <typename T, typename Op>
__device__ __forceinline__ T block_reduce(T value, Op op) {
  __shared__ T partials[kWarps];
  value = warp_reduce(value, op);
  if (threadIdx.x % kWarp == 0) partials[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = partials[0];
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) value = op(value, partials[warp]);
  __syncthreads();  // the next call writes `partials` again
  return value;
}

template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) select_tokens_kernel(BeamTopK p, int per_row) {
  const int64_t row = blockIdx.x;
  const T* logits = static_cast<const T*>(p.logits) + row * p.stride;
  const int packs = (p.vocab_size - 1) / kPack + 1;

  // With -inf past the row's end.
  const auto load = [&](int pack, float (&x)[kPack]) {
    const int count = p.vocab_size - pack * kPack;
    if (kAligned && count >= kPack) return load_floats<true>(x, logits + pack * kPack, count);
    load_floats<false>(x, logits + pack * kPack, count);
#pragma unroll
    for (int i = 0; i < kPack; ++i) x[i] = i < count ? x[i] : -INFINITY;
  };

  // A pack's best entry below `limit`.
  const auto scan = [&](int pack, Ranked limit) {
    float x[kPack];
    load(pack, x);
    Ranked best = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const int token = pack * kPack + i;
      if (token >= p.vocab_size) continue;
      const bool banned = token == p.banned[0] || token == p.banned[1];
      const Ranked entry = rank(banned ? -INFINITY : x[i], token);
      if (entry <= limit && entry > best) best = entry;
    }
    return best;
  };

  // Ranking an entry costs more than all the rest, so a thread ranks only its leading pack.
  const auto is_banned = [&](int pack) {
    return pack == p.banned[0] >> 3 || pack == p.banned[1] >> 3;
  };
  static_assert(kPack == 1 << 3);
  Ranked mine = 0;
  int leader = threadIdx.x;
  float leading = -INFINITY, maximum = -FLT_MAX, total = 0.0f;
  for (int pack = threadIdx.x; pack < packs; pack += kThreads) {
    float x[kPack];
    load(pack, x);
    float top = x[0];
#pragma unroll
    for (int i = 1; i < kPack; ++i) top = fmaxf(top, x[i]);
    if (is_banned(pack)) mine = Larger{}(mine, scan(pack, ~Ranked{0}));
    else if (top > leading) leading = top, leader = pack;
    const float previous = maximum;
    maximum = fmaxf(maximum, top);
    total *= exponential<T>(previous - maximum);
#pragma unroll
    for (int i = 0; i < kPack; ++i) total += exponential<T>(x[i] - maximum);
  }
  // A NaN, which comes first, is seen by the sum and not by fmaxf.
  if (total == total && leading > -INFINITY) mine = Larger{}(mine, scan(leader, ~Ranked{0}));
  else
    for (int pack = threadIdx.x; pack < packs; pack += kThreads)
      mine = Larger{}(mine, scan(pack, ~Ranked{0}));
  const float overall = block_reduce(maximum, Larger{});
  const float log_total = logf(block_reduce(total * expf(maximum - overall), Sum{}));

  for (int place = 0; place < per_row; ++place) {
    const Ranked best = block_reduce(mine, Larger{});
    const unsigned owner = index_of(best) / kPack % kThreads;
    if (threadIdx.x / kWarp != owner / kWarp) continue;
    // Only the winner needs a new candidate. Its warp shares the search through its packs.
    Ranked next = 0;
    for (int pack = owner + threadIdx.x % kWarp * kThreads; pack < packs; pack += kWarp * kThreads)
      next = Larger{}(next, scan(pack, best - 1));
    next = warp_reduce(next, Larger{});
    if (threadIdx.x != owner) continue;
    mine = next;
    float own = value_of(best);
    if (p.normalizers) own = own - p.normalizers[2 * row] - p.normalizers[2 * row + 1];
    else if (p.normalize) own = own - overall - log_total;
    const float value = own + p.scores[row];
    p.candidates[row * per_row + place] =
        rank(value, row % p.beams * p.vocab_size + index_of(best));
  }
}

// Each candidate counts those above it, which is its place.
__global__ void __launch_bounds__(kThreads) merge_beams_kernel(BeamTopK p, int per_row) {
  const int count = p.beams * per_row;
  const Ranked* candidates = p.candidates + int64_t{blockIdx.x} * count;
  for (int own = threadIdx.x; own < count; own += kThreads) {
    const Ranked entry = candidates[own];
    int place = 0;
    for (int other = 0; other < count && place < p.k; ++other) place += candidates[other] > entry;
    if (place >= p.k) continue;
    p.values[int64_t{blockIdx.x} * p.k + place] = value_of(entry);
    p.indices[int64_t{blockIdx.x} * p.k + place] = index_of(entry);
  }
}

}  // namespace

void beam_topk(Queue queue, const BeamTopK& p) {
  if (int64_t{p.beams} * p.vocab_size > INT32_MAX)
    throw std::length_error("beams * vocab_size is over 2^31");
  const int per_row = p.k < p.vocab_size ? p.k : p.vocab_size;
  with_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    launch(queue,
           aligned(p.logits, p.stride) ? select_tokens_kernel<T, true>
                                       : select_tokens_kernel<T, false>,
           p.sequences * p.beams, kThreads, p, per_row);
  });
  launch(queue, merge_beams_kernel, p.sequences, kThreads, p, per_row);
}

}  // namespace fastformer
