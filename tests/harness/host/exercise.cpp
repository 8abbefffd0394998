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

void exercise_cached_attention(DType dtype, int dim) {
  const int rows = 3, positions = 6, heads = 2;
  Buffer qkv(rows * 3 * heads * dim, dtype), out(rows * heads * dim, dtype);
  Buffer cache(rows * positions * 2 * heads * dim, dtype);
  const std::vector<int32_t> origins(rows * positions, rows - 1);
  const int64_t step = positions - 1;
  cached_attention({}, {dtype, rows, positions, heads, dim, qkv.data(), cache.data(), origins.data(),
                        &step, out.data()});
  ++runs;
}

void exercise_beam_topk(DType dtype, int words) {
  const int beams = 2, k = 3;
  Buffer logits(beams * words, dtype);
  std::vector<float> scores(beams), values(k);
  std::vector<unsigned long long> candidates(beams * k);
  std::vector<int64_t> indices(k);
  beam_topk({}, {dtype, 1, beams, words, k, {0, -1}, logits.data(), scores.data(), candidates.data(),
                 values.data(), indices.data()});
  ++runs;
}

}  // namespace

int main() {
  for (DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    exercise_bias_activation(dtype, Activation::kGelu, 37, 264, 272);
    exercise_bias_activation(dtype, Activation::kRelu, 35, 19, 21);
  }
  exercise_cached_attention(DType::kBFloat16, 40);
  exercise_cached_attention(DType::kFloat32, 13);
  exercise_beam_topk(DType::kBFloat16, 2056);
  exercise_beam_topk(DType::kFloat32, 11);
  std::printf("%d runs\n", runs);
}
