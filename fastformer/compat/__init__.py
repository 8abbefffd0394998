"""Every private name of torch, Triton and transformers that the package relies on.

Each has a canary in tests/test_compat.py, so that a release which changes one fails there by name.
"""

import inspect
import platform
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _global

_guards: Any = torch._C._dynamo.guards
_PLAIN = (nn.Linear, nn.LayerNorm, nn.modules.linear.NonDynamicallyQuantizableLinear)
_ABOVE_THE_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
for _key in ("AutogradFunctionality", "AutocastCUDA"):
    _ABOVE_THE_KERNELS = _ABOVE_THE_KERNELS.add(getattr(torch._C.DispatchKey, _key))
FSDP_HOOKS = ("torch.distributed.fsdp.",)
SEARCH_METHODS = ("_sample", "_beam_search")  # what `generate` of transformers ends in
ASSISTED_SEARCH = "_assisted_decoding"
_MASK_METHOD = "_create_attention_masks"
# These decide what the model is given at each step.
_INPUT_METHODS = (
    "_expand_inputs_for_generation", "prepare_inputs_for_generation", "_prefill",
    "_update_model_kwargs_for_generation",
)  # fmt: skip
_LOOP_METHODS = (
    "_has_unfinished_sequences", "_get_top_k_continuations", "_update_finished_beams",
    "_get_running_beams_for_next_iteration", "_check_early_stop_heuristic",
    "_beam_search_has_unfinished_sequences",
)  # fmt: skip
_unpatched: dict[object, bool] = {}
_Function = TypeVar("_Function", bound=Callable[..., object])


if TYPE_CHECKING:
    PoolHandle = torch.cuda._POOL_HANDLE

    class DynamicModule(nn.Module):
        """A module whose attributes a type checker cannot know, as those of transformers."""

        def __getattr__(self, name: str) -> Any: ...
        def __iter__(self) -> Iterator["DynamicModule"]: ...  # of a ModuleList

else:
    DynamicModule = nn.Module


def children(module: Any) -> dict[str, DynamicModule]:
    """By name. Reading one as an attribute takes ten times as long."""
    return module._modules


def weight_and_bias(module: Any) -> tuple[Any, Any]:
    """The two attributes, without `Module.__getattr__` where that cannot make a difference."""
    state = module.__dict__
    if type(module) in _PLAIN and "weight" not in state and "bias" not in state:
        own = module._parameters
        if "weight" in own and "bias" in own:
            return own["weight"], own["bias"]
    return module.weight, module.bias


def has_own_forward(module: Any) -> bool:
    """Whether a `forward` set on the instance computes something else than its class's."""
    if "forward" not in module.__dict__:
        return False
    forward = module.__dict__["forward"]
    if getattr(forward, "__self__", None) is not module:
        return True
    # Transformers gives an activation on a GPU a hub kernel of the same function, if it can.
    kernel = f"{getattr(module, 'kernel_layer_name', None)}.forward".lower()
    kind: Any = type(module)
    function = forward.__func__
    return function is not kind.forward and function.__qualname__.lower() != kernel


def has_hooks(module: Any, excused: tuple[str, ...] = ()) -> bool:
    """Whether a call runs anything but `forward`, and hooks from the packages `excused`."""
    state = module.__dict__
    if state["_forward_hooks"] or state["_forward_pre_hooks"]:
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            # Transformers leaves these behind. One acts only inside its own models' `forward`, and
            # the other, from gradient checkpointing, only where there are gradients.
            name = getattr(hook, "__name__", "")
            idle = name == "output_capturing_hook" or (
                name == "make_inputs_require_grads" and not torch.is_grad_enabled()
            )
            if not (idle or (getattr(hook, "__module__", None) or "").startswith(excused)):
                return True
    if state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return True
    if "forward" in state and has_own_forward(module):
        return True
    return bool(
        _global._global_forward_hooks
        or _global._global_forward_pre_hooks
        or _global._global_backward_hooks
        or _global._global_backward_pre_hooks
    )


def replica(module: Any, parameters: Mapping[int, Tensor]) -> nn.Module:
    """A module that shares all but the `parameters`, which replace those with these ids."""
    made = object.__new__(type(module))
    own = {name: parameters.get(id(value), value) for name, value in module._parameters.items()}
    inside = {
        name: None if child is None else replica(child, parameters)
        for name, child in module._modules.items()
    }
    vars(made).update(vars(module), _parameters=own, _modules=inside)
    return made


def is_replica(module: Any) -> bool:
    """One of DataParallel's copies, which last for one call."""
    return getattr(module, "__dict__", {}).get("_is_replica", False)


def overrides_blocks(layer: nn.Module, base: type) -> bool:
    """Whether a layer replaces one of the steps of torch's `forward`, as subclasses often do."""
    kind, own = type(layer), layer.__dict__
    for name in ("_sa_block", "_mha_block", "_ff_block"):
        if name in own or getattr(kind, name, None) is not getattr(base, name, None):
            return True
        if hasattr(base, name) and not is_unpatched(base, name):
            return True
    return False


def checkpoint_function(layer: Any) -> Callable[..., Tensor] | None:
    """What a layer of transformers checkpoints its calls with, if it does."""
    if getattr(layer, "gradient_checkpointing", False) and layer.training:
        return layer._gradient_checkpointing_func
    return None


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def _comes_from(function: Any, libraries: set[str]) -> bool:
    """Whether it, and all that it wraps, was written there. `__module__` is copied by wrappers."""
    while function is not None:
        home = getattr(function, "__globals__", {}).get("__name__", "")
        function = getattr(function, "__wrapped__", None)
        # Transformers puts a wrapper of the hub's package on some of its own classes.
        from_the_hub = home.startswith("kernels.") and home.endswith(".layer") and function
        if not (from_the_hub or home.partition(".")[0] in libraries):
            return False
    return True


@constant_when_compiled
def is_unpatched(kind: Any, method: str = "forward") -> bool:
    """Whether the class's method, and all that wraps it, is still its own library's."""
    function = getattr(kind, method)
    if function not in _unpatched:
        owner = next(cls for cls in kind.__mro__ if method in vars(cls))
        libraries = {owner.__module__.partition(".")[0], "torch", "fastformer"}
        _unpatched[function] = _comes_from(function, libraries)
    return _unpatched[function]


def foreign_attention(config: Any) -> str | None:
    """The name of the attention function that a model of transformers uses, unless it is theirs."""
    return _foreign_attention(config._attn_implementation)


@constant_when_compiled
def _foreign_attention(name: str | None) -> str | None:
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    if name not in functions:  # then it is the model's own eager function
        return None
    home = getattr(functions[name], "__globals__", {}).get("__name__", "")
    return None if home.startswith("transformers.") else name


def _is_transformers(model: Any, kind: type, name: str) -> bool:
    """Whether a method is still the one that transformers wrote."""
    owner = next((cls for cls in kind.__mro__ if name in vars(cls)), object)
    if not (owner.__module__.startswith("transformers.") and is_unpatched(kind, name)):
        return False
    if (own := vars(model).get(name)) is None:
        return True
    # PEFT wraps one during `generate`, to no effect under LoRA, and then leaves it on the instance.
    wrapper: Any = getattr(own, "__self__", None)
    if type(wrapper).__module__.startswith("peft.") and not hasattr(wrapper, "prompt_encoder"):
        own = getattr(wrapper, f"base_model_{name}", None)
    return getattr(own, "__func__", None) is vars(owner)[name] and own.__self__ is model


@constant_when_compiled
def is_own_function(module_name: str, name: str) -> bool:
    """Whether a Python module of transformers still has its own function of this name."""
    function = getattr(sys.modules[module_name], name)
    if isinstance(function, nn.Module):  # as the hub's package makes it, if that is installed
        return type(function).__module__ == module_name
    return _comes_from(function, {"transformers"})


def uses_eager_attention(config: Any) -> bool:
    return config._attn_implementation in (None, "eager")


def uses_flash_attention(config: Any) -> bool:
    return "flash" in (config._attn_implementation or "")


def parts_packed_sequences(base_class: type) -> bool:
    """Whether the model keeps apart what `position_ids` mark as sequences, if it has no mask."""
    method = getattr(base_class, _MASK_METHOD, None)
    return method is not None and "position_ids" in inspect.signature(method).parameters


def changes_masks(model: Any, stock_class: type) -> bool:
    stock = getattr(stock_class, _MASK_METHOD, None)
    if stock is None:
        return False
    replaced = _MASK_METHOD in vars(model) or getattr(type(model), _MASK_METHOD) is not stock
    return replaced or not is_unpatched(stock_class, _MASK_METHOD)


def trainer_call(method: str) -> Mapping[str, Any] | None:
    """The variables of a method of transformers' `Trainer`, if this thread is inside it."""
    if "transformers.trainer" in sys.modules and not torch.compiler.is_compiling():
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            home = frame.f_globals.get("__name__")
            if frame.f_code.co_name == method and home == "transformers.trainer":
                return frame.f_locals
    return None


class _NoLabel(str):
    def __contains__(self, part: Any) -> bool:
        return part != "label" and super().__contains__(part)


def optional_label(name: str) -> Callable[[_Function], _Function]:
    """`Trainer` evaluates no loss unless it has each argument with "label" in its name.

    This hides one from that search alone. It stays in the signature, which chooses the columns.
    """

    def decorate(forward: _Function) -> _Function:
        signature = inspect.signature(forward)
        parameters = {**signature.parameters}
        parameters[name] = parameters[name].replace(name=_NoLabel(name))
        forward.__signature__ = signature.replace(parameters=[*parameters.values()])  # type: ignore[attr-defined]
        return forward

    return decorate


def changes_search(model: Any, stock_class: type) -> bool:
    """Whether `generate` may treat its inputs, its beams or its cache in another way than usual."""
    names = (*SEARCH_METHODS, *_INPUT_METHODS)
    usual = all(_is_transformers(model, stock_class, name) for name in names)
    return not usual or hasattr(model, "_reorder_cache")


def changes_loop(model: Any) -> bool:
    return not all(_is_transformers(model, type(model), name) for name in _LOOP_METHODS)


def is_watched(model: Any) -> bool:
    """As `has_hooks`, but for the autocast that accelerate's `prepare` puts around `forward`."""
    state = vars(model)
    if "forward" not in state or "_original_forward" not in state:
        return has_hooks(model)
    function = state["forward"].__func__ if hasattr(state["forward"], "__func__") else None
    while function is not None and function is not type(model).forward:
        home = getattr(function, "__globals__", {}).get("__name__", type(function).__module__)
        function = function.__wrapped__ if home.startswith(("accelerate.", "torch.amp")) else None
    return function is None or bool(state["_forward_hooks"] or state["_forward_pre_hooks"])


def special_ids(generation_config: Any) -> tuple[int, Tensor | None]:
    """The padding's id and those of EOS, as `generate` has settled them."""
    pad = generation_config._pad_token_tensor
    return -1 if pad is None else int(pad), generation_config._eos_token_tensor


def is_users_cache(cache: Any) -> bool:
    return getattr(cache, "_is_user_defined", False) or cache.get_seq_length() > 0


def _buckets(module: Any, user: str, function: str) -> Callable[..., Tensor] | None:
    """The function from distances to buckets, unless the bias may come about in another way."""
    kind, own = type(module), vars(module)
    for name in (user, function):
        if name in own or not is_unpatched(kind, name):
            return None
    return getattr(kind, function)


def t5_buckets(attention: Any) -> Callable[..., Tensor] | None:
    return _buckets(attention, "compute_bias", "_relative_position_bucket")


def mpnet_buckets(encoder: Any) -> Callable[..., Tensor] | None:
    return _buckets(encoder, "compute_position_bias", "relative_position_bucket")


def t5_shift(head: Any, labels: Tensor) -> Tensor:
    return head._shift_right(labels)


def is_tracer_tensor(tensor: Tensor) -> bool:
    """A fake or functional tensor, which stands for an ordinary one."""
    return type(tensor).__module__.startswith("torch._subclasses")


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def may_be_recomputed() -> bool:
    """As in either kind of activation checkpointing, the first time or the second.

    The reentrant kind runs inside an autograd Function, which alone turns forward mode off, and
    then inside the backward pass. The other kind hooks the saved tensors, as `save_on_cpu` does.
    """
    in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    hooked = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    return in_function or hooked or torch._C._current_graph_task_id() != -1


def empty_matrix(rows: int, width: int, dtype: torch.dtype) -> Tensor:
    """On the current GPU, as Inductor allocates: in a third of the time that `new_empty` takes."""
    return _guards._empty_strided_cuda((rows, width), (width, 1), dtype)


def empty_vector(size: int, dtype: torch.dtype) -> Tensor:
    return _guards._empty_strided_cuda((size,), (1,), dtype)


def below_autograd() -> Any:
    """A block in which ops skip autograd, autocast and the tracking of views, and cost less."""
    return torch._C._ExcludeDispatchKeyGuard(_ABOVE_THE_KERNELS)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """On a GPU, as one multi-tensor kernel."""
    torch._foreach_copy_(targets, sources)


@contextmanager
def allocating_from(pool: Any, release: bool = False) -> Iterator[None]:
    """This thread's memory comes from a graph pool. Without `release`, that lives for good."""
    device = torch.cuda.current_device()
    torch._C._cuda_beginAllocateCurrentThreadToPool(device, pool)
    try:
        yield
    finally:
        stop_allocating_from(pool)
        if release:
            torch._C._cuda_releasePool(device, pool)


def stop_allocating_from(pool: Any) -> None:
    torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def float32_modules(model: Any) -> list[str]:
    """The names of those that transformers never loads in float16, such as T5's `wo`."""
    return [
        name for one in model.modules() for name in vars(one).get("_keep_in_fp32_modules") or ()
    ]


def version_of(tensor: Tensor) -> int:
    """It counts changes in place, but for those through `.data` or of an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def remove_load_hooks(module: Any, owner: object) -> None:
    """Those that are methods of `owner`. Their handles would not survive a copy of the model."""
    hooks = module._load_state_dict_post_hooks
    for key in [key for key, hook in hooks.items() if getattr(hook, "__self__", None) is owner]:
        del hooks[key]


def onednn_takes(dtype: torch.dtype) -> bool:
    """Whether torch's oneDNN has fast products of that dtype here. Only x86-64 is tested."""
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return dtype != torch.float16 or bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def onednn_pack(weight: Tensor) -> Tensor:
    """In the layout for some dozens of rows, which serves any number well. One row's does not."""
    if weight.dtype == torch.int8:
        return torch.ops.onednn.qlinear_prepack(weight, [64, weight.shape[1]])
    return torch.ops.mkldnn._reorder_linear_weight(weight, 64)


def onednn_linear(x: Tensor, packed: Tensor, bias: Any, function: str, variant: str) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, function, [], variant)


def onednn_int8_linear(x: Tensor, packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """Into float32. `x` is uint8: with int8, oneDNN may take a loop 1,000 times as slow."""
    product = torch.ops.onednn.qlinear_pointwise.default
    return product(x, 1.0, 0, packed, scales, zeros, None, 1.0, 0, torch.float32, "none", [], "")


def spin_gpu(seconds: float) -> None:
    """For at least that long, on a GPU of up to 3 GHz."""
    torch.cuda._sleep(int(seconds * 3e9))


def current_stream(device: int) -> int:
    """Its handle, without the cost of a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device)


def triton_launcher(compiled: Any, device: int) -> Callable[[tuple[int, int], Any], None]:
    """What launches a compiled kernel, given a grid and all the kernel's arguments."""
    from triton import knobs

    function, metadata = compiled.function, compiled.packed_metadata

    def launch(grid: tuple[int, int], args: Any) -> None:
        hook = knobs.runtime.launch_enter_hook
        if getattr(hook, "calls", hook):  # a profiler is listening
            compiled[(*grid, 1)](*args)
        else:
            stream = current_stream(device)
            compiled.run(*grid, 1, stream, function, metadata, None, None, None, *args)

    return launch


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own table, so a parameter that is replaced later shows in it."""
    return module._parameters


def tensor_tables(module: nn.Module) -> tuple[Mapping[str, Tensor | None], ...]:
    """Those of its own parameters, and of its own buffers."""
    return module._parameters, module._buffers


def global_hooks() -> list[Mapping[int, object]]:
    """The tables of the hooks that torch runs around every module."""
    return [
        _global._global_forward_hooks,
        _global._global_forward_pre_hooks,
        _global._global_backward_hooks,
        _global._global_backward_pre_hooks,
    ]
