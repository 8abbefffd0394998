// Element types, and moving eight of them at a time between memory and float registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstring>
#include <type_traits>

#include "launch.cuh"

namespace fastformer {

constexpr int kWarp = 32;
constexpr int kPack = 8;

template <typename T>
struct alignas(16) Pack {
  T at[kPack];

  // The library's conversion takes two instructions for the upper bfloat16 of a word.
  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      uint32_t word;
      memcpy(&word, &at[i & ~1], sizeof(word));
      return __uint_as_float(i % 2 ? word & 0xFFFF0000 : word << 16);
    } else {
      return float(at[i]);
    }
  }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <typename Body>
void with_type(DType dtype, Body body) {
  switch (dtype) {
    case DType::kFloat32: return body(float{});
    case DType::kFloat16: return body(__half{});
    case DType::kBFloat16: return body(__nv_bfloat16{});
  }
  throw std::invalid_argument("unknown element type");
}

// For half types the hardware's, whose error is far below their rounding.
template <typename T>
__device__ __forceinline__ float exponential(float x) {
  return std::is_same_v<T, float> ? expf(x) : fast_exp2(x * kLog2E);
}

inline bool aligned(const void* address, int64_t stride) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0 && stride % kPack == 0;
}

// With kAligned, 16-byte accesses to all eight elements. Otherwise the first `count`, one by one.
template <bool kAligned, typename T>
__device__ __forceinline__ Pack<T> load_pack(const T* source, int count) {
  Pack<T> pack;
  if constexpr (kAligned) {
    uint4 words[sizeof(pack) / 16];
#pragma unroll
    for (unsigned i = 0; i < sizeof(pack) / 16; ++i)
      words[i] = reinterpret_cast<const uint4*>(source)[i];
    memcpy(static_cast<void*>(&pack), words, sizeof(pack));
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) pack.at[i] = i < count ? source[i] : T(0.0f);
  }
  return pack;
}

template <bool kAligned, typename T>
__device__ __forceinline__ void load_floats(float (&values)[kPack], const T* source, int count) {
  const Pack<T> pack = load_pack<kAligned>(source, count);
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = pack[i];
}

template <bool kAligned, typename T>
__device__ __forceinline__ void store_pack(T* target, const float (&values)[kPack], int count) {
  Pack<T> pack;
#pragma unroll
  for (int i = 0; i < kPack; ++i) pack.at[i] = T(values[i]);
  if constexpr (kAligned) {
    uint4 words[sizeof(pack) / 16];
    memcpy(words, &pack, sizeof(pack));
#pragma unroll
    for (unsigned i = 0; i < sizeof(pack) / 16; ++i) reinterpret_cast<uint4*>(target)[i] = words[i];
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      if (i < count) target[i] = pack.at[i];
  }
}

}  // namespace fastformer
