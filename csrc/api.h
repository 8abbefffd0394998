// What the extension offers. Everything is an address, a size or a handle, so that no torch header
// is needed and one build serves every torch version. The Python side checks and allocates.
#pragma once

#include <cstdint>
#include <string>

namespace fastformer {

enum class DType : int { kFloat32, kFloat16, kBFloat16 };
enum class Activation : int { kRelu, kGelu, kGeluTanh, kSilu };

struct Queue {
  int device;
  void* stream;
};

struct Dropout {
  const uint64_t* seed;  // on the device; null turns dropout off
  uint32_t threshold;    // an element is dropped if its 16 random bits are below this
  float rescale;
};

// y = dropout(activation(x + bias)), on a (rows, width) matrix.
struct BiasActivation {
  DType dtype;
  Activation activation;
  int64_t rows;
  int width;
  const void* x;
  int64_t x_stride;
  const void* bias;  // may be null
  DType bias_dtype;
  Dropout dropout;
  void* y;  // contiguous; backward recomputes it unless it is null
};

struct BiasActivationGrads {
  const void* dy;
  int64_t dy_stride;
  void* dx;         // contiguous
  float* partials;  // scratch of (bias_activation_chunks(rows), width); null if d_bias is
  void* d_bias;
};

int64_t bias_activation_chunks(int64_t rows);
void bias_activation_forward(Queue queue, const BiasActivation& problem);
void bias_activation_backward(Queue queue, const BiasActivation& problem,
                              const BiasActivationGrads& grads);

// Why this build cannot run on a device, or nothing if it can.
std::string probe(int device);

}  // namespace fastformer
