// Runs every kernel on heap buffers of exactly the size it may touch, for the sanitizers to watch.
// The Python tests check the values.
#include <cstdio>
#include <vector>

#include "api.h"

using namespace fastformer;

namespace {

int runs = 0;

struct Buffer : std::vector<char> {
  Buffer(int64_t count, DType dtype) : vector(count * (dtype == DType::kFloat32 ? 4 : 2)) {}
};

void exercise_bias_activation(DType dtype, Activation kind, int rows, int width, int stride) {
  const uint64_t seed = 7;
  const int64_t strided = int64_t(rows - 1) * stride + width;
  Buffer x(strided, dtype), dy(strided, dtype), y(rows * width, dtype), dx(rows * width, dtype);
  Buffer bias(width, dtype), d_bias(width, dtype);
  std::vector<float> partials(bias_activation_chunks(rows) * width);
  const BiasActivation problem{dtype, kind, rows, width, x.data(), stride, bias.data(), dtype,
                               {&seed, 6554, 1.1f}, y.data()};
  bias_activation_forward({}, problem);
  bias_activation_backward({}, problem, {dy.data(), stride, dx.data(), partials.data(), d_bias.data()});
  ++runs;
}

}  // namespace

int main() {
  for (DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    exercise_bias_activation(dtype, Activation::kGelu, 37, 264, 272);
    exercise_bias_activation(dtype, Activation::kRelu, 35, 19, 21);
  }
  std::printf("%d runs\n", runs);
}
