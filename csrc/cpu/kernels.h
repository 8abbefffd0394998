// What the kernels take, and the table through which an instruction set's kernels are called.
//
// A kernel runs on one thread, allocates nothing and checks nothing. All vectors are float32.
#pragma once

#include <cstddef>
#include <cstdint>

namespace fastformer {

using Index = std::ptrdiff_t;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
  Index begin, end;

  Index size() const { return end - begin; }
  // One of `parts` consecutive ranges whose sizes differ by at most 1.
  Range part(Index index, Index parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
};

// A row-major array whose rows lie `stride` elements apart.
template <typename T>
struct Rows {
  T* data = nullptr;
  Index stride = 0;

  T* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const { return {(*this)[row] + column, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

enum class Activation { none, relu, gelu, gelu_tanh, silu, quick_gelu };

// A matrix is stored, and shared among threads, in strips of this many columns.
constexpr Index kStripColumns = 64;
// The most rows that go through a strip at once.
constexpr Index kBlockRows = 96;
// In int8, this many input channels are rotated together and share a scale.
constexpr Index kGroupChannels = 128;

// The weight and bias of a Linear, packed for one instruction set. packing.h has the layout.
struct Matrix {
  Index outputs;  // of a gated matrix, half of the weight's rows
  Index inputs;
  bool int8;
  bool gated;  // the second half of the weight's rows is the gate for the first
  std::byte* data = nullptr;
  Index strip_bytes = 0;

  Index outputs_per_strip() const { return gated ? kStripColumns / 2 : kStripColumns; }
  Index strips() const { return ceil_div(outputs, outputs_per_strip()); }
  Index groups() const { return ceil_div(inputs, kGroupChannels); }
  float* bias(Index strip) const { return reinterpret_cast<float*>(data + strip * strip_bytes); }
};

// A Linear as torch holds it.
struct Linear {
  Rows<const float> weight;
  const float* bias;  // or null
};

// One row's share of a group of channels, as an int8 matmul reads it.
struct InputGroup {
  uint32_t codes[kGroupChannels / 4];  // four unsigned bytes each
  float scale;
};

// out = activation(x @ weight.T + bias), times the gate if the matrix has one.
struct Matmul {
  const Matrix* matrix;
  Activation activation;
  Rows<const float> x;
  Rows<InputGroup> quantized;  // [group][row]: what an int8 matrix reads in place of `x`
  Rows<float> out;
};

struct Activate {
  Activation activation;
  Index width;
  Rows<const float> x;
  Rows<const float> gate;  // or null
  Rows<float> out;
};

enum class Norm { none, layer, rms };

// total = residual + x * scale, and normed = norm(total) * (offset + weight) + bias.
struct AddNorm {
  Norm norm;
  float eps, offset;
  Index width;
  Rows<const float> x;
  Rows<const float> residual;          // or null
  const float *scale, *weight, *bias;  // or null
  Rows<float> total;
  Rows<float> normed;  // may be `total` itself
};

// Each head is divided by its root mean square, and multiplied by offset + weight.
struct HeadNorms {
  Index query_heads;            // the others are the keys'
  const float *queries, *keys;  // the two weights; or null, for no norm
  float eps, offset;
};

struct Rotate {
  Index heads;  // of the queries and keys together, which begin each row of `x`
  Index head_dim;
  HeadNorms norms;
  Rows<const float> table;  // half a head's cosines, and then its sines
  Rows<float> x;
};

// Adds `bias` to the logits, and computes the best of each row again from the original weight.
struct FinishLogits {
  const Matrix* matrix;
  const float* bias;         // or null
  Index candidates;          // 1 to kMostCandidates
  Rows<const float> weight;  // or null, which leaves the best as they are
  Rows<const float> x;
  Rows<float> logits;
};

constexpr Index kMostCandidates = 256;

struct Heads {
  Index queries, keys, dim;

  Index per_key() const { return queries / keys; }
};

// What is done to the scores between the matmul and the softmax.
struct Scoring {
  float scale;
  Index behind, ahead;          // how far before and after its query a key may lie
  Rows<const float> distances;  // [head][reach + key - query] is added, unless it is null
  Index reach;
};

// DeBERTa's attention, as fastformer/reference/disentangled.py has it. Each row of a table holds
// all heads for one bucket of distances.
struct Disentangled {
  bool is_on = false;
  Rows<const float> queries, keys;   // or null, which leaves that term out
  const int32_t* buckets = nullptr;  // [reach + key - query]
  Index reach = 0;
};

// Attention within one sequence. Each row holds all heads.
struct Attention {
  Heads heads;
  Scoring scoring;
  Index key_count;
  const uint8_t* padding;  // nonzero hides a key; or null
  Rows<const float> q, k, v;
  Rows<float> out;
  Disentangled disentangled = {};
};

// Where a decoding step finds its keys and values. All of its queries stand at position `step`.
struct CacheLookup {
  const int32_t* origins;  // whose past holds each earlier position; or null for the memory's keys
  Index owner;             // whose past holds position `step`
  Index positions, step;

  Index row_of(Index key) const {
    return origins ? (key < step ? origins[key] : owner) * positions + key : key;
  }
};

struct Shortlist;  // in shortlist.h

// Scratch sizes are in floats, and scratch memory is aligned to 64 bytes.
struct Kernels {
  Index (*strip_bytes)(const Matrix&);
  void (*pack)(const Matrix&, const Linear&, Index strip);
  void (*quantize)(const Matmul&, Range rows);
  void (*matmul)(const Matmul&, Range rows, Range strips);
  void (*activate)(const Activate&, Range rows);
  void (*add_norm)(const AddNorm&, Range rows);
  void (*rotate)(const Rotate&, Range rows);
  void (*finish_logits)(const FinishLogits&, Range rows);
  Index (*attention_scratch)(Index head_dim, Index queries, Index keys, bool disentangled);
  void (*attend)(const Attention&, Index key_head, Range queries, float* scratch);
  Index (*cached_attention_scratch)(Heads, Index queries, Index keys);
  void (*attend_cached)(const Attention&, CacheLookup, Range key_heads, Index queries,
                        float* scratch);
  void (*shortlist)(const Shortlist&, Index row, float* scratch);
};

}  // namespace fastformer
