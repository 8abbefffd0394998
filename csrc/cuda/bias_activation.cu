// dropout(activation(x + bias)) in one pass each way.
//
// A block covers 256 columns of a chunk of rows. Each thread keeps its eight columns throughout, so
// the bias is read once and its gradient is summed in registers. Backward can also write the
// forward result again, which spares the caller from keeping it for the next layer's weights.

#include "activations.cuh"
#include "dropout.cuh"
#include "elements.cuh"
#include "launch.cuh"

namespace fastformer {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kColumns = kWarp * kPack;

// Told how many blocks per SM are enough, ptxas does not spill to fit another.
template <typename T, Activation kKind, bool kAligned, bool kBackward>
constexpr int kBlocksPerSM =
    kBackward && (kKind == Activation::kRelu || (sizeof(T) == 4 && !kAligned)) ? 2 : 3;

template <typename T, Activation kKind, bool kAligned, bool kBackward>
__global__ void __launch_bounds__(kThreads, kBlocksPerSM<T, kKind, kAligned, kBackward>)
    bias_activation_kernel(BiasActivation p, BiasActivationGrads grads) {
  // Rows whose loads are issued together: 64 bytes in flight per thread.
  constexpr int kDepth = kAligned ? 8 / sizeof(T) / (kBackward ? 2 : 1) : 1;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int strips = (p.width - 1) / kColumns + 1;
  const int64_t chunk = blockIdx.x / strips;
  const int strip_start = blockIdx.x % strips * kColumns;
  const int column = strip_start + lane * kPack;
  const int count = p.width - column;
  float d_bias[kPack] = {};

  if (count > 0) {
    float bias[kPack] = {};
    if (p.bias && p.bias_dtype == p.dtype)
      load_floats<kAligned>(bias, static_cast<const T*>(p.bias) + column, count);
    else if (p.bias)
      load_floats<kAligned>(bias, static_cast<const float*>(p.bias) + column, count);
    const uint64_t seed = p.dropout.seed ? *p.dropout.seed : 0;
    // Counted from the chunk's top, the rows need no 64-bit comparisons.
    const int64_t top = chunk * p.height;
    const int end = min(int64_t{p.height}, p.rows - top);
    const T* x = static_cast<const T*>(p.x) + (top + warp) * p.x_stride + column;
    const T* dy = static_cast<const T*>(grads.dy) + (top + warp) * grads.dy_stride + column;
    const int64_t corner = top * p.width + column;

#pragma unroll 1
    for (int first = warp; first < end; first += kDepth * kWarps) {
      Pack<T> xs[kDepth], dys[kDepth];
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        xs[step] = load_pack<kAligned>(x, count);
        if constexpr (kBackward) dys[step] = load_pack<kAligned>(dy, count);
        // Past the end, reading the last row again is cheaper than a branch between the loads.
        if (first + (step + 1) * kWarps < end) {
          x += kWarps * p.x_stride;
          dy += kWarps * grads.dy_stride;
        }
      }
#pragma unroll
      for (int step = 0; step < kDepth; ++step) {
        const int row = first + step * kWarps;
        if (row >= end) break;
        float factors[kPack] = {1, 1, 1, 1, 1, 1, 1, 1}, y[kPack], dx[kPack];
        if (p.dropout.seed) dropout_factors(factors, p.dropout, seed, top + row, column);
#pragma unroll
        for (int i = 0; i < kPack; ++i) {
          const auto [value, slope] =
              activate<kKind, std::is_same_v<T, float>>(xs[step][i] + bias[i]);
          y[i] = value * factors[i];
          if constexpr (kBackward) {
            // Torch's ReLU selects, so an infinite gradient stops at a dead unit.
            const bool dead = kKind == Activation::kRelu && slope == 0.0f;
            dx[i] = dead ? 0.0f : dys[step][i] * factors[i] * slope;
            d_bias[i] += dx[i];
          }
        }
        const int64_t cell = corner + int64_t{row} * p.width;
        if (!kBackward || p.y) store_pack<kAligned>(static_cast<T*>(p.y) + cell, y, count);
        if constexpr (kBackward) store_pack<kAligned>(static_cast<T*>(grads.dx) + cell, dx, count);
      }
    }
  }

  if constexpr (kBackward) {
    if (!grads.partials) return;
    __shared__ Pack<float> sums[kWarps][kWarp];
    store_pack<true>(sums[warp][lane].at, d_bias, kPack);
    __syncthreads();
    static_assert(kThreads == kColumns, "each thread finishes one column");
    float total = 0.0f;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) total += sums[i][threadIdx.x / kPack].at[threadIdx.x % kPack];
    const int own = strip_start + threadIdx.x;
    if (own < p.width) grads.partials[chunk * p.width + own] = total;
  }
}

// Adds the chunks' sums in a fixed order, which atomics would not. A block covers 32 columns.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    sum_chunks_kernel(const float* partials, int64_t chunks, int width, T* out) {
  __shared__ float sums[kWarps][kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int column = blockIdx.x * kWarp + lane;
  float total = 0.0f;
  if (column < width) {
#pragma unroll 8
    for (int64_t chunk = warp; chunk < chunks; chunk += kWarps)
      total += partials[chunk * width + column];
  }
  sums[warp][lane] = total;
  __syncthreads();
  if (warp > 0 || column >= width) return;
  for (int i = 1; i < kWarps; ++i) total += sums[i][lane];
  out[column] = T(total);
}

template <typename T, bool kAligned, bool kBackward>
auto kernel_for(Activation kind) {
  using enum Activation;
  switch (kind) {
    case kRelu: return bias_activation_kernel<T, kRelu, kAligned, kBackward>;
    case kGelu: return bias_activation_kernel<T, kGelu, kAligned, kBackward>;
    case kGeluTanh: return bias_activation_kernel<T, kGeluTanh, kAligned, kBackward>;
    case kSilu: return bias_activation_kernel<T, kSilu, kAligned, kBackward>;
    case kQuickGelu: return bias_activation_kernel<T, kQuickGelu, kAligned, kBackward>;
  }
  throw std::invalid_argument("unknown activation");
}

template <bool kBackward>
void run(Queue queue, const BiasActivation& p, const BiasActivationGrads& grads) {
  const bool vectors = aligned(p.x, p.x_stride) && aligned(p.bias, 0) && aligned(p.y, p.width) &&
                       aligned(grads.dy, grads.dy_stride) && aligned(grads.dx, p.width);
  const int64_t blocks = ceil_div(p.rows, p.height) * ceil_div(p.width, kColumns);
  with_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = vectors ? kernel_for<T, true, kBackward>(p.activation)
                                : kernel_for<T, false, kBackward>(p.activation);
    launch(queue, kernel, blocks, kThreads, p, grads);
  });
}

}  // namespace

void bias_activation_forward(Queue queue, const BiasActivation& problem) {
  run<false>(queue, problem, {});
}

void bias_activation_backward(Queue queue, const BiasActivation& problem,
                              const BiasActivationGrads& grads) {
  run<true>(queue, problem, grads);
  if (!grads.d_bias) return;
  with_type(problem.bias_dtype, [&](auto element) {
    using T = decltype(element);
    launch(queue, sum_chunks_kernel<T>, ceil_div(problem.width, kWarp), kThreads, grads.partials,
           ceil_div(problem.rows, problem.height), problem.width, static_cast<T*>(grads.d_bias));
  });
}

}  // namespace fastformer
