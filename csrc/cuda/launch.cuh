// The only code that talks to the CUDA runtime.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "api.h"

namespace fastformer {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// The caller has made `queue.device` current for torch. This runtime is a separate, static copy,
// and on a new thread, such as autograd's, it has yet to bind that device's context.
template <typename... Params, typename... Args>
void launch(Queue queue, void (*kernel)(Params...), int64_t blocks, int threads, Args... args) {
  if (blocks > INT32_MAX) throw std::length_error("the tensor needs more than 2^31 blocks");
  check(cudaSetDevice(queue.device));
  kernel<<<static_cast<unsigned>(blocks), threads, 0, static_cast<cudaStream_t>(queue.stream)>>>(
      args...);
  check(cudaGetLastError());
}

template <typename Kernel>
void require_loadable(int device, Kernel kernel) {
  cudaFuncAttributes attributes;
  check(cudaSetDevice(device));
  check(cudaFuncGetAttributes(&attributes, kernel));
}

// The value of the lane whose number differs by the bits of `distance`. All 32 lanes must call it.
template <typename T>
__device__ __forceinline__ T exchange(T value, int distance) {
  return __shfl_xor_sync(0xFFFFFFFF, value, distance);
}

constexpr float kLog2E = 1.4426950408889634f;

// One hardware instruction each, where the maths library would add a range check.
__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace fastformer
