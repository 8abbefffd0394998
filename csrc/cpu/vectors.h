// The vector types of one instruction set, and the few operations that the compiler lacks for them.
//
// The build compiles kernels.cpp, and so this file, once for each instruction set. It defines
//   FASTFORMER_ISA           the set's name, which is also the namespace of its kernels
//   FASTFORMER_VECTOR_BYTES  16, 32 or 64
//   FASTFORMER_VNNI          1 if one instruction sums four products of bytes into 32 bits
// Each intrinsic has a portable twin with the same result. So without the set's -m flags its
// kernels still compile, and their logic can be tested on a CPU that lacks the set.
#pragma once

#include <cstring>
#include <limits>
#include <utility>

#include "kernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// An array of vectors stays in registers only if all that touches it is inlined and unrolled. The
// tests' build does without, because the sanitizers take long over so much code.
#ifdef FASTFORMER_TEST_BUILD
#define FASTFORMER_INLINE inline
#define FASTFORMER_UNROLL
#else
#define FASTFORMER_INLINE inline __attribute__((always_inline))
#ifdef __clang__
#define FASTFORMER_UNROLL _Pragma("clang loop unroll(full)")
#else
#define FASTFORMER_UNROLL _Pragma("GCC unroll 32")
#endif
#endif

namespace fastformer::FASTFORMER_ISA {

constexpr int kVectorBytes = FASTFORMER_VECTOR_BYTES;
constexpr int kLanes = kVectorBytes / 4;
constexpr bool kVnni = FASTFORMER_VNNI;
#ifdef __aarch64__
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = kVectorBytes == 64 ? 32 : 16;
#endif
constexpr Index kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(kVectorBytes)));

// These take scalars and vectors alike, and return `a` if either operand is NaN.
template <typename T>
FASTFORMER_INLINE T max(T a, T b) {
  return b > a ? b : a;
}
template <typename T>
FASTFORMER_INLINE T min(T a, T b) {
  return b < a ? b : a;
}

// GCC does not find this instruction when one operand is a constant.
#if defined(__AVX2__) && FASTFORMER_VECTOR_BYTES == 32
FASTFORMER_INLINE Floats max(Floats a, Floats b) { return _mm256_max_ps(b, a); }
#endif

FASTFORMER_INLINE Floats broadcast(float x) { return x - Floats{}; }  // x + 0 would not fold away
FASTFORMER_INLINE Words broadcast(uint32_t x) { return x + Words{}; }
FASTFORMER_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffffu); }
FASTFORMER_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Adding this to a float of less than 2^22 rounds it, and leaves the integer in the low bits.
constexpr float kRounder = 0x1.8p23f;

// Memory. Nothing need be aligned, and nothing past `count` lanes is touched.

FASTFORMER_INLINE Floats load(const float* from) {
  Floats x;
  std::memcpy(&x, from, sizeof x);
  return x;
}
FASTFORMER_INLINE void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }

[[gnu::noinline]] inline Floats load_part(const float* from, Index count) {
  Floats x{};
  std::memcpy(&x, from, count * sizeof(float));
  return x;
}
[[gnu::noinline]] inline void store_part(float* to, Floats x, Index count) {
  std::memcpy(to, &x, count * sizeof(float));
}

FASTFORMER_INLINE Floats load(const float* from, Index count) {
  return count == kLanes ? load(from) : load_part(from, count);
}
FASTFORMER_INLINE void store(float* to, Floats x, Index count) {
  count == kLanes ? store(to, x) : store_part(to, x, count);
}

// Calls `body(offset, count)` for each vector of a row. Only the last call can have a count below
// kLanes, so the loop itself compiles without a check.
template <typename Body>
[[gnu::flatten]] FASTFORMER_INLINE void for_each_vector(Index size, Body body) {
  Index offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) body(offset, kLanes);
  if (offset < size) body(offset, size - offset);
}

// The address is an integer because it may lie past the end of an array, where it does no harm.
FASTFORMER_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

// Across lanes.

template <int... kLane>
FASTFORMER_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}
FASTFORMER_INLINE Ints lane_numbers() {
  return lane_numbers(std::make_integer_sequence<int, kLanes>{});
}

template <int kBit, typename Vector, int... kLane>
FASTFORMER_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (kLane ^ kBit)...);
#else
  return __builtin_shuffle(x, Ints{(kLane ^ kBit)...});
#endif
}
// Exchanges each lane with the one whose number differs in `kBit`.
template <int kBit, typename Vector>
FASTFORMER_INLINE Vector swap_lanes(Vector x) {
  return swap_lanes<kBit>(x, std::make_integer_sequence<int, kLanes>{});
}

template <int kBit, int... kLane>
FASTFORMER_INLINE Floats blend(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kLane & kBit ? kLanes + kLane : kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{(kLane & kBit ? kLanes + kLane : kLane)...});
#endif
}
// The lanes of `b` whose number has `kBit`, and elsewhere those of `a`.
template <int kBit>
FASTFORMER_INLINE Floats blend(Floats a, Floats b) {
  return blend<kBit>(a, b, std::make_integer_sequence<int, kLanes>{});
}

template <int kBit = kLanes / 2>
FASTFORMER_INLINE float sum_of_lanes(Floats x) {
  if constexpr (kBit == 0)
    return x[0];
  else
    return sum_of_lanes<kBit / 2>(x + swap_lanes<kBit>(x));
}

template <int kBit = kLanes / 2, typename Vector>
FASTFORMER_INLINE Vector max_in_every_lane(Vector x) {
  if constexpr (kBit == 0)
    return x;
  else
    return max_in_every_lane<kBit / 2>(max(x, swap_lanes<kBit>(x)));
}

// Lane i of the result is the sum of the lanes of x[i]. Overwrites `x`.
template <int kBit = kLanes / 2>
FASTFORMER_INLINE Floats sum_of_each(Floats (&x)[kLanes]) {
  if constexpr (kBit == 0) {
    return x[0];
  } else {
    FASTFORMER_UNROLL
    for (int i = 0; i < kBit; ++i)
      x[i] = blend<kBit>(x[i], x[i + kBit]) + swap_lanes<kBit>(blend<kBit>(x[i + kBit], x[i]));
    return sum_of_each<kBit / 2>(x);
  }
}

// Each round exchanges the off-diagonal quarters of every square of side 2 * kBit.
template <int kBit = kLanes / 2>
FASTFORMER_INLINE void transpose(Floats (&x)[kLanes]) {
  if constexpr (kBit > 0) {
    FASTFORMER_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kBit) continue;
      const Floats moving = swap_lanes<kBit>(blend<kBit>(x[i | kBit], x[i]));
      x[i] = blend<kBit>(x[i], moving);
      x[i | kBit] = blend<kBit>(moving, x[i | kBit]);
    }
    transpose<kBit / 2>(x);
  }
}

// Products of unsigned bytes, in `inputs`, with signed bytes, in `weights`.

// The sum of each two neighbouring products. The caller must keep it within 16 bits.
FASTFORMER_INLINE UnsignedShorts dot_pairs(Words inputs, Words weights) {
#if defined(__AVX512BW__) && FASTFORMER_VECTOR_BYTES == 64
  return UnsignedShorts(_mm512_maddubs_epi16(__m512i(inputs), __m512i(weights)));
#elif defined(__AVX2__) && FASTFORMER_VECTOR_BYTES == 32
  return UnsignedShorts(_mm256_maddubs_epi16(__m256i(inputs), __m256i(weights)));
#else
  const auto x = UnsignedShorts(inputs), w = UnsignedShorts(weights);
  return (x & 255) * UnsignedShorts(Shorts(w << 8) >> 8) +
         (x >> 8) * UnsignedShorts(Shorts(w) >> 8);
#endif
}

// The sum of each two neighbouring lanes, read as signed.
FASTFORMER_INLINE Ints widen_pairs(UnsignedShorts x) {
#if defined(__AVX512BW__) && FASTFORMER_VECTOR_BYTES == 64
  return Ints(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1)));
#elif defined(__AVX2__) && FASTFORMER_VECTOR_BYTES == 32
  return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
#else
  return (Ints(Words(x) << 16) >> 16) + (Ints(x) >> 16);
#endif
}

// `sums` plus the sum of each four neighbouring products.
FASTFORMER_INLINE Ints add_dot_quads(Ints sums, Words inputs, Words weights) {
#if defined(__AVX512VNNI__) && FASTFORMER_VECTOR_BYTES == 64
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(inputs), __m512i(weights)));
#elif defined(__AVXVNNI__) && FASTFORMER_VECTOR_BYTES == 32
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(inputs), __m256i(weights)));
#else
  for (int shift = 0; shift < 32; shift += 8)
    sums += Ints(inputs >> shift & 255) * (Ints(weights << (24 - shift)) >> 24);
  return sums;
#endif
}

}  // namespace fastformer::FASTFORMER_ISA
