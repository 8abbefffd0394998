// Values for torch's own CUDA ops, whose kernels come without PTX.
//
// Each op first runs its real CUDA implementation, so its checks, allocations, copies and waits are
// the true ones. If that launched a kernel, the op's CPU implementation then runs on the same
// addresses, at once or as a node of the graph under capture.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/grad_mode.h>
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/accumulate.h>

#include "device.h"

namespace {

using c10::DispatchKey;
using c10::IValue;
using Stack = torch::jit::Stack;

// Below autograd, autocast and every mode, whoever is calling.
struct PlainCpu {
  c10::impl::ForceDispatchKeyGuard keys{c10::DispatchKeySet(DispatchKey::BackendSelect),
                                        c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                            c10::autocast_dispatch_keyset | c10::python_ks};
  at::NoGradGuard no_grad;
};

bool is_half(at::ScalarType type) { return type == at::kHalf || type == at::kBFloat16; }

template <typename F>
IValue map_tensors(const IValue& value, F f) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(f(value.toTensor())) : value;
  if (!value.isList()) return value;
  auto list = value.toList();
  c10::impl::GenericList mapped(list.elementType());
  for (const IValue& item : list.vec()) mapped.push_back(map_tensors(item, f));
  return mapped;
}

std::vector<at::Tensor> tensors_in(const IValue& value) {
  std::vector<at::Tensor> found;
  if (value.isTensor()) found.push_back(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef())
      if (item.isTensor()) found.push_back(item.toTensor());
  return found;
}

// It owns nothing, just as a graph's node keeps no tensor alive.
at::Tensor seen_from_cpu(const at::Tensor& t) {
  if (!t.is_cuda()) return t;
  if (!t.numel()) return at::empty(t.sizes(), t.scalar_type());
  auto view =
      at::from_blob(const_cast<void*>(t.const_data_ptr()), t.sizes(), t.strides(), t.scalar_type());
  view._set_neg(t.is_neg());
  return view;
}

bool written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// Where an op starts to draw. A captured op reads that from two cells on the device, which torch
// fills before each replay. So a replay draws what an eager call would, as it does on a GPU.
at::PhiloxCudaState random_start(at::Generator generator) {
  std::lock_guard guard(generator.mutex());
  return generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0);
}

uint64_t cpu_seed(const at::PhiloxCudaState& start) {
  uint64_t seed = start.captured_ ? *start.seed_.ptr : start.seed_.val;
  uint64_t offset =
      start.captured_ ? *start.offset_.ptr + start.offset_intragraph_ : start.offset_.val;
  return seed * 0x9E3779B97F4A7C15 + offset;
}

// Torch's attentions are tagged as random, and leave the generator alone without dropout.
bool may_draw(const c10::OperatorHandle& op, const Stack& arguments) {
  auto rate = op.schema().argumentIndexWithName("dropout_p");
  return !rate || arguments[*rate].toDouble() > 0;
}

Stack rms_norm_gradients(const Stack& arguments) {
  at::Tensor grad = arguments[0].toTensor(), x = arguments[1].toTensor();
  auto shape = arguments[2].toIntVector();
  int64_t width = c10::multiply_integers(shape);
  at::Tensor rstd = arguments[3].toTensor().reshape({-1, 1}),
             normed = x.reshape({-1, width}).mul(rstd);
  grad = grad.reshape({-1, width});
  at::Tensor scaled =
      tensors_in(arguments[4]).empty() ? grad : grad.mul(arguments[4].toTensor().flatten());
  at::Tensor along = normed.mul(scaled.mul(normed).mean(1, true));
  return {scaled.sub(along).mul(rstd), grad.mul(normed).sum(0)};
}

// A few ops exist for CUDA alone.
void call_cpu_kernel(c10::OperatorHandle op, Stack& stack) {
  const auto& [name, overload] = op.operator_name();
  if (name == "aten::_fused_rms_norm_backward") {
    stack = rms_norm_gradients(stack);
    return;
  }
  if (auto out_dtype = op.schema().argumentIndexWithName("out_dtype");
      out_dtype && overload.starts_with("dtype")) {
    stack.erase(stack.begin() + *out_dtype);
    op = c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(),
                                                        overload == "dtype" ? "" : "out");
  }
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &stack);
}

// Half precision is computed in float32 and rounded once, as the CUDA kernels do.
Stack run_on_cpu(const c10::OperatorHandle& op, const Stack& arguments,
                 std::optional<uint64_t> seed) {
  PlainCpu plain;
  const auto& schema = op.schema().arguments();
  bool widen = op.schema().name() != "aten::copy_";
  Stack stack;
  for (size_t i = 0; i < schema.size(); ++i) {
    IValue value = map_tensors(arguments[i], [&](const at::Tensor& t) {
      if (schema[i].name() == "index" && t.scalar_type() == at::kInt) return t.to(at::kLong);
      return widen && is_half(t.scalar_type()) ? t.to(at::kFloat) : t;
    });
    bool names_dtype = schema[i].real_type()->str().starts_with("ScalarType");
    if (value.isDevice()) value = c10::Device(c10::kCPU);
    if (value.isGenerator()) value = IValue();
    if (schema[i].name() == "half_to_float") value = false;
    if (names_dtype && value.isInt() && is_half(value.toScalarType())) value = at::kFloat;
    stack.push_back(value);
  }
  Stack given = stack;
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  at::Tensor state = seed ? generator.get_state() : at::Tensor();
  if (seed) generator.set_current_seed(*seed ^ *seed >> 32);
  call_cpu_kernel(op, stack);
  if (seed) generator.set_state(state);
  for (size_t i = 0; i < schema.size(); ++i) {
    if (!written(schema[i])) continue;
    auto targets = tensors_in(arguments[i]), results = tensors_in(given[i]);
    for (size_t j = 0; j < targets.size(); ++j)
      if (targets[j].defined() && !targets[j].is_same(results[j])) targets[j].copy_(results[j]);
  }
  return stack;
}

void store(const c10::OperatorHandle& op, const Stack& outputs, const Stack& results) {
  PlainCpu plain;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (op.schema().returns()[i].alias_info()) continue;
    auto targets = tensors_in(outputs[i]), values = tensors_in(results[i]);
    for (size_t j = 0; j < targets.size(); ++j)
      if (targets[j].defined() && values[j].defined() && targets[j].numel() == values[j].numel())
        targets[j].copy_(values[j].reshape(targets[j].sizes()));
      else if (targets[j].defined() && targets[j].numel() > 1 && values[j].defined() &&
               values[j].numel())
        throw ptx::Unsupported(op.schema().name() + " has other shapes on the CPU");
  }
}

uint64_t matrix_flops(const std::string& name, const Stack& arguments) {
  bool added = name.starts_with("aten::addmm") || name.starts_with("aten::baddbmm") ||
               name == "aten::_addmm_activation";
  if (!added && name != "aten::mm" && name != "aten::bmm") return 0;
  return 2 * arguments[added].toTensor().numel() * arguments[added + 1].toTensor().size(-1);
}

// Torch 2.11 compiles `prod` at run time, and its `isin` reads a sort's result if there are many
// elements to test for. They count as waits here, which only the second is on a GPU.
bool is_beyond_us(const std::string& name, const Stack& arguments) {
  if (name == "aten::prod") return true;
  return name == "aten::isin" && arguments[1].isTensor() && arguments[1].toTensor().numel() >= 10;
}

class WithValues : public c10::OperatorKernel {
 public:
  explicit WithValues(const c10::OperatorHandle& op)
      : original(op.getComputedKernelForDispatchKey(DispatchKey::CUDA)),
        name(op.schema().name()),
        random(op.hasTag(at::Tag::nondeterministic_seeded)),
        reads_values(name == "aten::equal" ||
                     (op.hasTag(at::Tag::dynamic_output_shape) && name != "aten::index")) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const auto& schema = op.schema().arguments();
    Stack arguments(stack->end() - schema.size(), stack->end());
    c10::DeviceIndex device = sim::current_device;
    for (const IValue& argument : arguments) {
      if (argument.isDevice() && argument.toDevice().has_index())
        device = argument.toDevice().index();
      for (auto& t : tensors_in(argument))
        if (t.defined() && t.is_cuda()) device = t.get_device();
    }
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device).stream();
    if (reads_values || is_beyond_us(name, arguments))
      return on_cpu_alone(op, arguments, stack, device, stream);

    sim::Op* outer = sim::current_op;
    sim::Op self{&name, outer, outer && (outer->muted || outer->opaque_launches)};
    bool capturing = sim::capture_status(stream);
    std::vector<std::pair<at::Tensor, at::Tensor>> before;
    std::optional<at::PhiloxCudaState> start;
    if (random && may_draw(op, arguments)) {
      at::Generator generator = at::globalContext().defaultGenerator({c10::kCUDA, device});
      for (const IValue& argument : arguments)
        if (argument.isGenerator()) generator = argument.toGenerator();
      start = random_start(generator);
    }
    if (!capturing && !self.muted && sim::settings().values) {
      PlainCpu plain;
      for (size_t i = 0; i < schema.size(); ++i)
        if (written(schema[i]) && !schema[i].is_out())
          for (auto& t : tensors_in(arguments[i]))
            if (t.defined() && t.is_cuda() && t.is_non_overlapping_and_dense())
              before.emplace_back(seen_from_cpu(t), seen_from_cpu(t).clone());
    }
    size_t mark = sim::captured(stream);
    {
      sim::current_op = &self;
      auto restore = c10::make_scope_exit([&] { sim::current_op = outer; });
      original.callBoxed(op, keys, stack);
    }
    if (self.muted || !self.opaque_launches) return;

    Stack outputs(stack->end() - op.schema().returns().size(), stack->end());
    uint64_t bytes = 0;
    bool floating = false;
    for (size_t i = 0; i < arguments.size() + outputs.size(); ++i) {
      bool output = i >= arguments.size();
      if (output && op.schema().returns()[i - arguments.size()].alias_info()) continue;
      for (auto& t : tensors_in(output ? outputs[i - arguments.size()] : arguments[i])) {
        if (!t.defined() || !t.is_cuda()) continue;
        bytes += std::min<uint64_t>(t.nbytes(), t.storage().nbytes());
        floating |= t.is_floating_point() && (output || written(schema[i]));
      }
    }
    if (!capturing && !outer) sim::trace("op", name, bytes, matrix_flops(name, arguments));
    if (!sim::settings().values && (floating || bytes > 16 << 20)) return;

    sim::DeviceTime timer;
    PlainCpu plain;
    for (auto& [tensor, saved] : before) tensor.copy_(saved);
    sim::uncapture(stream, mark);
    std::vector<const void*> addresses;
    auto view = [&](const at::Tensor& t) {
      if (t.is_cuda() && t.numel()) addresses.push_back(t.const_data_ptr());
      if (t.is_cuda() || !capturing || t.dim()) return seen_from_cpu(t);
      auto frozen = t.clone();  // a kernel takes a CPU scalar by value
      frozen.unsafeGetTensorImpl()->set_wrapped_number(
          t.unsafeGetTensorImpl()->is_wrapped_number());
      return frozen;
    };
    for (IValue& value : arguments) value = map_tensors(value, view);
    for (IValue& value : outputs) value = map_tensors(value, view);
    auto error = sim::submit(stream, [=, name = name] {
      for (const void* address : addresses)
        if (sim::owner_of(address) < 0)
          throw ptx::Fault("a graph's " + name + " uses freed memory");
      auto drawn = start ? std::optional(cpu_seed(*start)) : std::nullopt;
      try {
        store(op, outputs, run_on_cpu(op, arguments, drawn));
      } catch (const c10::NotImplementedError& error) {
        throw ptx::Unsupported(name + " has no CPU implementation for this case");
      } catch (const c10::Error& error) {
        throw ptx::Fault(name + ": " + error.what_without_backtrace());
      }
    });
    if (error) cudaGetLastError();
    TORCH_CHECK(!error, "CUDA error: ", sim::describe(error));
  }

 private:
  // The CUDA implementation would read a result that no kernel has written.
  void on_cpu_alone(const c10::OperatorHandle& op, const Stack& arguments, Stack* stack,
                    c10::DeviceIndex device, cudaStream_t stream) {
    auto error = sim::wait(name.c_str(), stream);
    if (error) cudaGetLastError();
    TORCH_CHECK(!error, "CUDA error: ", sim::describe(error));
    sim::trace("launch", name);
    sim::DeviceTime timer;
    PlainCpu plain;
    const auto& schema = op.schema().arguments();
    Stack on_cpu;
    std::vector<at::Tensor> outs;
    for (size_t i = 0; i < schema.size(); ++i) {
      if (schema[i].is_out()) outs.push_back(arguments[i].toTensor());
      on_cpu.push_back(schema[i].is_out() ? at::empty({0}, outs.back().scalar_type())
                                          : map_tensors(arguments[i], seen_from_cpu));
    }
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), &on_cpu);
    stack->resize(stack->size() - schema.size());
    for (size_t i = 0; i < on_cpu.size(); ++i)
      stack->push_back(map_tensors(on_cpu[i], [&](const at::Tensor& t) {
        auto result = outs.empty() ? at::empty(t.sizes(), t.options().device(c10::kCUDA, device))
                                   : outs[i].resize_(t.sizes());
        seen_from_cpu(result).copy_(t);
        return result;
      }));
  }

  c10::SafeKernelFunction original;
  std::string name;
  bool random, reads_values;
};

struct Silence : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

bool computes(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  if (name == "aten::copy_") return true;
  for (const auto& result : op.schema().returns())
    if (result.alias_info() && !result.alias_info()->isWrite()) return false;
  for (const char* start :
       {"aten::empty", "aten::set_", "aten::resize_", "aten::record_stream", "aten::is_"})
    if (name.starts_with(start)) return false;
  return name.starts_with("aten::") && op.hasKernelForDispatchKey(DispatchKey::CUDA);
}

const bool installed = [] {
  Silence silence;
  c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    auto op = dispatcher.findSchema(name);
    if (!op || !computes(*op)) continue;
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<WithValues>(*op));
    // Never released: the registration lasts as long as its handle.
    new auto(dispatcher.registerImpl(name, DispatchKey::CUDA, kernel, std::nullopt, nullptr,
                                     "simulated GPU"));
  }
  // These have no CPU implementation to borrow values from.
  at::globalContext().setUserEnabledCuDNN(false);
  at::globalContext().setSDPUseCuDNN(false);
  at::globalContext().setSDPUseFlash(!sim::settings().values);
  at::globalContext().setSDPUseMemEfficient(!sim::settings().values);
  return true;
}();

}  // namespace
