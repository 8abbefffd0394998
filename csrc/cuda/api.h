// What the extension offers. Everything is an address, a size or a handle, so that no torch header
// is needed and one build serves every torch version. The Python side checks and allocates.
#pragma once

#include <cstdint>
#include <string>

namespace fastformer {

enum class DType : int { kFloat32, kFloat16, kBFloat16 };
enum class Activation : int { kRelu, kGelu, kGeluTanh, kSilu, kQuickGelu };

struct Queue {
  int device;
  void* stream;
};

struct Dropout {
  const uint64_t* seed;   // on the device; null turns dropout off
  const int64_t* places;  // for each row, the row whose mask it takes; null for its own
  uint32_t threshold;     // an element is dropped if its 16 random bits are below this
  float rescale;
};

// y = dropout(activation(x + bias)), on a (rows, width) matrix.
struct BiasActivation {
  DType dtype;
  Activation activation;
  int64_t rows;
  int width;
  int height;  // the rows of one block
  const void* x;
  int64_t x_stride;
  const void* bias;  // may be null
  DType bias_dtype;  // `dtype` or float32
  Dropout dropout;
  void* y;  // contiguous; backward recomputes it unless it is null
};

struct BiasActivationGrads {
  const void* dy;
  int64_t dy_stride;
  void* dx;         // contiguous
  float* partials;  // scratch of (ceil(rows / height), width); null if d_bias is
  void* d_bias;
};

void bias_activation_forward(Queue queue, const BiasActivation& problem);
void bias_activation_backward(Queue queue, const BiasActivation& problem,
                              const BiasActivationGrads& grads);

// y = dropout(activation(a) * b). Everything is contiguous.
struct GatedActivation {
  DType dtype;
  Activation activation;
  int64_t rows;
  int width;
  const void* x;  // (rows, 2, width): a, and then b
  Dropout dropout;
  void* y;  // (rows, width); backward recomputes it unless it is null
};

void gated_activation_forward(Queue queue, const GatedActivation& problem);
void gated_activation_backward(Queue queue, const GatedActivation& problem, const void* dy,
                               void* dx);

// One new token per row. Everything is contiguous.
struct CachedAttention {
  DType dtype;
  int64_t rows;
  int positions, heads, dim;
  float scale;             // positive
  int reach;
  const float* distances;  // (heads, 2 * reach + 1): a bias by key less query, or null
  const void* qkv;         // (rows, 3, heads, dim)
  void* cache;             // (rows, positions, 2, heads, dim)
  const int32_t* origins;  // (rows, positions): the cache row of each earlier position; -1 hides
  const int64_t* step;     // on the device, so that one CUDA graph serves every step
  void* out;               // (rows, heads, dim)
};

void cached_attention(Queue queue, const CachedAttention& problem);

// The k best of scores + log_softmax(logits) over each sequence's beams. Everything is contiguous,
// but for gaps between the rows of the logits.
struct BeamTopK {
  DType dtype;
  int64_t sequences;
  int beams, vocab_size, k;
  bool normalize;                  // false if the logits are log-probabilities already
  int banned[2];                   // tokens that score -inf, or -1
  const void* logits;              // (sequences, beams, vocab_size)
  int64_t stride;                  // between its rows
  const float* scores;             // (sequences, beams)
  const float* normalizers;        // (rows, 2) to subtract in place of the softmax's, or null
  unsigned long long* candidates;  // scratch of (sequences, beams, k)
  float* values;                   // (sequences, k), best first
  int64_t* indices;                // beam * vocab_size + token
};

void beam_topk(Queue queue, const BeamTopK& problem);

// Why this build cannot run on a device, or nothing if it can.
std::string probe(int device);

}  // namespace fastformer
