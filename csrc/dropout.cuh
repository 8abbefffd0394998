// A dropout mask that is a pure function of (seed, row, column), so backward regenerates it.
#pragma once

#include "elements.cuh"

namespace fastformer {

// What to multiply a pack by: `rescale` or zero. One draw of Philox 4x32 with 7 rounds gives the
// 16 random bits of all eight elements.
__device__ __forceinline__ void dropout_factors(float (&factors)[kPack], const Dropout& dropout,
                                                uint64_t seed, int64_t row, int column) {
  uint32_t key0 = seed, key1 = seed >> 32;
  uint32_t words[4] = {uint32_t(column), uint32_t(row), uint32_t(row >> 32), 0};
#pragma unroll
  for (int round = 0; round < 7; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * words[2];
    words[0] = uint32_t(second >> 32) ^ words[1] ^ key0;
    words[1] = uint32_t(second);
    words[2] = uint32_t(first >> 32) ^ words[3] ^ key1;
    words[3] = uint32_t(first);
    key0 += 0x9E3779B9;
    key1 += 0xBB67AE85;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    factors[i] = words[i / 2] << (i % 2 * 16) >= dropout.threshold << 16 ? dropout.rescale : 0.0f;
}

}  // namespace fastformer
