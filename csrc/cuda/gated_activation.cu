// dropout(activation(a) * b), where a row of the input holds a and then b, in one pass each way.
//
// The matmul that makes the input has added any bias, so nothing is summed over rows, and a thread
// needs only its own eight columns. Backward can also write the forward result again, which spares
// the caller from keeping it for the next layer's weights.

#include "activations.cuh"
#include "dropout.cuh"
#include "elements.cuh"
#include "launch.cuh"

namespace fastformer {
namespace {

constexpr int kWarps = 8;
constexpr int kLanes = kWarp / 2;
constexpr int kColumns = kLanes * kPack;
constexpr int kRows = kWarps * kWarp / kLanes;

template <Activation kKind, typename T>
__device__ __forceinline__ void activate_pack(Activated (&results)[kPack], const Pack<T>& a) {
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    results[i] = activate<kKind, std::is_same_v<T, float>>(a[i]);
}

// Half a warp covers 128 columns of one row, which divides the usual widths. The activation is
// chosen once for all eight elements, which costs less than a kernel for each would cost the build.
template <typename T, bool kAligned, bool kBackward>
__global__ void __launch_bounds__(kWarps * kWarp)
    gated_activation_kernel(GatedActivation p, const T* dy, T* dx) {
  const int strips = (p.width - 1) / kColumns + 1;
  const int64_t row = int64_t{blockIdx.x / strips} * kRows + threadIdx.x / kLanes;
  const int column = blockIdx.x % strips * kColumns + threadIdx.x % kLanes * kPack;
  const int count = p.width - column;
  if (row >= p.rows || count <= 0) return;
  const int64_t cell = row * p.width + column, first = cell + row * p.width;
  const T* x = static_cast<const T*>(p.x) + first;
  const Pack<T> a = load_pack<kAligned>(x, count), b = load_pack<kAligned>(x + p.width, count);
  Pack<T> incoming;
  if constexpr (kBackward) incoming = load_pack<kAligned>(dy + cell, count);

  float factors[kPack] = {1, 1, 1, 1, 1, 1, 1, 1}, y[kPack], da[kPack], db[kPack];
  if (p.dropout.seed) dropout_factors(factors, p.dropout, *p.dropout.seed, row, column);
  Activated results[kPack];
  switch (p.activation) {
    case Activation::kRelu: activate_pack<Activation::kRelu>(results, a); break;
    case Activation::kGelu: activate_pack<Activation::kGelu>(results, a); break;
    case Activation::kGeluTanh: activate_pack<Activation::kGeluTanh>(results, a); break;
    case Activation::kQuickGelu: activate_pack<Activation::kQuickGelu>(results, a); break;
    default: activate_pack<Activation::kSilu>(results, a);
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    y[i] = results[i].value * b[i] * factors[i];
    if constexpr (kBackward) {
      const float kept = incoming[i] * factors[i];
      // Torch's ReLU selects, so an infinite gradient stops at a dead unit.
      const bool dead = p.activation == Activation::kRelu && results[i].slope == 0.0f;
      da[i] = dead ? 0.0f : kept * b[i] * results[i].slope;
      db[i] = kept * results[i].value;
    }
  }
  if (!kBackward || p.y) store_pack<kAligned>(static_cast<T*>(p.y) + cell, y, count);
  if constexpr (kBackward) {
    store_pack<kAligned>(dx + first, da, count);
    store_pack<kAligned>(dx + first + p.width, db, count);
  }
}

template <bool kBackward>
void run(Queue queue, const GatedActivation& p, const void* dy, void* dx) {
  const bool vectors = aligned(p.x, p.width) && aligned(p.y, 0) && aligned(dy, 0) && aligned(dx, 0);
  with_type(p.dtype, [&](auto element) {
    using T = decltype(element);
    const auto kernel = vectors ? gated_activation_kernel<T, true, kBackward>
                                : gated_activation_kernel<T, false, kBackward>;
    launch(queue, kernel, ceil_div(p.rows, kRows) * ceil_div(p.width, kColumns), kWarps * kWarp, p,
           static_cast<const T*>(dy), static_cast<T*>(dx));
  });
}

}  // namespace

void gated_activation_forward(Queue queue, const GatedActivation& problem) {
  run<false>(queue, problem, nullptr, nullptr);
}

void gated_activation_backward(Queue queue, const GatedActivation& problem, const void* dy,
                               void* dx) {
  run<true>(queue, problem, dy, dx);
}

}  // namespace fastformer
