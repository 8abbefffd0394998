// A dropout mask that is a pure function of (seed, row, column), so backward regenerates it.
#pragma once

#include "elements.cuh"

namespace fastformer {

// The (low, high) words of a product. From C++'s 64-bit one, ptxas makes a second instruction.
__device__ __forceinline__ uint2 multiply_wide(uint32_t a, uint32_t b) {
  uint2 product;
  asm("{ .reg .b64 wide; mul.wide.u32 wide, %2, %3; mov.b64 {%0, %1}, wide; }"
      : "=r"(product.x), "=r"(product.y)
      : "r"(a), "r"(b));
  return product;
}

// What to multiply a pack by: `rescale` or zero. One draw of Philox 4x32 with 7 rounds gives the
// 16 random bits of all eight elements. The seed is half of the counter, which leaves the round
// keys constant, so that they cost neither instructions nor registers.
__device__ __forceinline__ void dropout_factors(float (&factors)[kPack], const Dropout& dropout,
                                                uint64_t seed, int64_t row, int column) {
  if (dropout.places) row = dropout.places[row];
  uint32_t words[4] = {uint32_t(column), uint32_t(row), uint32_t(seed),
                       uint32_t((seed ^ row) >> 32)};
#pragma unroll
  for (int round = 0; round < 7; ++round) {
    const uint2 first = multiply_wide(words[0], 0xD2511F53);
    const uint2 second = multiply_wide(words[2], 0xCD9E8D57);
    // A constant adds nothing to the last round's output.
    const uint32_t turn = (round + 1) % 7, key0 = turn * 0x9E3779B9, key1 = turn * 0xBB67AE85;
    words[0] = second.y ^ words[1] ^ key0;
    words[1] = second.x;
    words[2] = first.y ^ words[3] ^ key1;
    words[3] = first.x;
  }
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    factors[i] = words[i / 2] << (i % 2 * 16) >= dropout.threshold << 16 ? dropout.rescale : 0.0f;
}

}  // namespace fastformer
