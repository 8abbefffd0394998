// Stands in for csrc/launch.cuh, so that the kernels run on the CPU: one thread per CUDA thread,
// and one block at a time, which lets shared memory be a static variable.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <barrier>
#include <cmath>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <thread>
#include <vector>

#include "api.h"

#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)

namespace fastformer {

struct Index {
  unsigned x;
};

struct Block {
  explicit Block(int threads) : all(threads), finished(threads), lanes(threads) {
    for (int warp = 0; warp < threads / 32; ++warp) warps.emplace_back(32);
  }
  std::barrier<> all, finished;
  std::deque<std::barrier<>> warps;
  std::vector<uint64_t> lanes;
};

inline thread_local Index threadIdx, blockIdx;
inline thread_local Block* this_block;

inline void __syncthreads() { this_block->all.arrive_and_wait(); }

template <typename T>
T exchange(T value, int distance) {
  auto& warp = this_block->warps[threadIdx.x / 32];
  std::memcpy(&this_block->lanes[threadIdx.x], &value, sizeof(T));
  warp.arrive_and_wait();
  std::memcpy(&value, &this_block->lanes[threadIdx.x ^ distance], sizeof(T));
  warp.arrive_and_wait();
  return value;
}

template <typename... Params, typename... Args>
void launch(Queue, void (*kernel)(Params...), int64_t blocks, int threads, Args... args) {
  if (blocks < 1 || threads > 1024) throw std::runtime_error("invalid launch configuration");
  Block block(threads);
  std::vector<std::jthread> pool;
  for (unsigned thread = 0; thread < unsigned(threads); ++thread)
    pool.emplace_back([&, thread] {
      this_block = &block;
      threadIdx.x = thread;
      for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
        kernel(args...);
        block.finished.arrive_and_wait();
      }
    });
}

template <typename Kernel>
void require_loadable(int, Kernel) {}

inline float fast_exp2(float x) { return std::exp2(x); }
inline float fast_reciprocal(float x) { return 1.0f / x; }

}  // namespace fastformer
