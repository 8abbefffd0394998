// Python passes integers. This file gives them their types and nothing more.
#include <pybind11/pybind11.h>

#include "api.h"

namespace {

using namespace fastformer;
using Address = uintptr_t;
using DeviceAndStream = std::pair<int, Address>;

template <typename T = void>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Queue queue_of(DeviceAndStream pair) { return {pair.first, at(pair.second)}; }

// Forward and backward begin with the same arguments, and backward adds `Grads`.
template <typename... Grads>
void bias_activation(DeviceAndStream queue, int dtype, int activation, int64_t rows, int width,
                     int height, Address x, int64_t x_stride, Address bias, int bias_dtype,
                     Address seed, Address places, uint32_t threshold, float rescale, Address y,
                     Grads... grads) {
  const Dropout dropout{at<uint64_t>(seed), at<int64_t>(places), threshold, rescale};
  const BiasActivation problem{DType(dtype), Activation(activation), rows, width, height, at(x),
                               x_stride, at(bias), DType(bias_dtype), dropout, at(y)};
  if constexpr (sizeof...(grads) == 0) {
    bias_activation_forward(queue_of(queue), problem);
  } else {
    const auto [dy, dy_stride, dx, partials, d_bias] = std::tuple(grads...);
    bias_activation_backward(queue_of(queue), problem,
                             {at(dy), dy_stride, at(dx), at<float>(partials), at(d_bias)});
  }
}

template <typename... Grads>
void gated_activation(DeviceAndStream queue, int dtype, int activation, int64_t rows, int width,
                      Address x, Address seed, Address places, uint32_t threshold, float rescale,
                      Address y, Grads... grads) {
  const Dropout dropout{at<uint64_t>(seed), at<int64_t>(places), threshold, rescale};
  const GatedActivation problem{DType(dtype), Activation(activation), rows, width, at(x), dropout,
                                at(y)};
  if constexpr (sizeof...(grads) == 0) {
    gated_activation_forward(queue_of(queue), problem);
  } else {
    gated_activation_backward(queue_of(queue), problem, at(grads)...);
  }
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  module.def("probe", probe);
  module.def("bias_activation_forward", bias_activation<>);
  module.def("bias_activation_backward",
             bias_activation<Address, int64_t, Address, Address, Address>);
  module.def("gated_activation_forward", gated_activation<>);
  module.def("gated_activation_backward", gated_activation<Address, Address>);
  module.def("cached_attention", [](DeviceAndStream queue, int dtype, int64_t rows, int positions,
                                    int heads, int dim, float scale, int reach, Address distances,
                                    Address qkv, Address cache, Address origins, Address step,
                                    Address out) {
    cached_attention(queue_of(queue),
                     {DType(dtype), rows, positions, heads, dim, scale, reach, at<float>(distances),
                      at(qkv), at(cache), at<int32_t>(origins), at<int64_t>(step), at(out)});
  });
  module.def("beam_topk", [](DeviceAndStream queue, int dtype, int64_t sequences, int beams,
                             int vocab_size, int k, bool normalize, int banned0, int banned1,
                             int64_t stride, Address logits, Address scores, Address normalizers,
                             Address candidates, Address values, Address indices) {
    beam_topk(queue_of(queue),
              {DType(dtype), sequences, beams, vocab_size, k, normalize, {banned0, banned1},
               at(logits), stride, at<float>(scores), at<float>(normalizers),
               at<unsigned long long>(candidates), at<float>(values), at<int64_t>(indices)});
  });
}
