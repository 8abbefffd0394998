"""A model's outline: the modules that its config builds, with shapes and ties but no values.

A checkpoint holds only a config and weights. So a file is compared with the outline before memory
is spent on it, and a model is compared with it before it is saved.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..compat import children, overrides_blocks
from ..ops.routing import is_ordinary

Model = TypeVar("Model", bound=nn.Module)

# Attributes that change no result, or that repeat a size which the weights themselves give.
_PASSED_OVER = frozenset(
    {
        "training",
        "config",
        "inplace",
        "sparse",
        "in_features",
        "out_features",
        "num_embeddings",
        "embedding_dim",
        "num_layers",
        "enable_nested_tensor",
        "use_nested_tensor",
        "mask_check",
        "activation_relu_or_gelu",
    }
)


class _Uninitialised(TorchFunctionMode):
    """On the meta device, torch takes seconds to import what it fills a tensor with."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


def outline(build: Callable[[], Model]) -> Model:
    with torch.device("meta"), _Uninitialised():
        return build()


def identity(tensor: Tensor) -> Hashable:
    """Equal for tied tensors, also for two Parameters on the same memory."""
    if tensor.is_meta or not is_ordinary(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def are_tied(first: Tensor, second: Tensor) -> bool:
    return identity(first) == identity(second)


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names that each tensor of the state dict goes by."""
    groups: dict[Hashable, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        groups.setdefault(identity(tensor), []).append(name)
    return [*groups.values()]


def _computes_like(module: nn.Module, expected: nn.Module) -> bool:
    kind = type(expected)
    if type(module) is not nn.Module and type(module) in kind.__mro__:  # a drop-in's stock class
        return not overrides_blocks(module, kind)
    same_forward = isinstance(module, kind) and type(module).forward is kind.forward
    return same_forward and not overrides_blocks(module, kind)


def _module_differences(module: nn.Module, expected: nn.Module, prefix: str) -> Iterator[str]:
    for name, value in vars(expected).items():
        if name.startswith("_") or name in _PASSED_OVER or isinstance(value, Tensor):
            continue
        if (found := getattr(module, name, None)) != value:
            yield f"{prefix}{name} is {found!r}, and would come back as {value!r}"
    own, wanted = children(module), children(expected)
    if isinstance(expected, nn.Sequential | nn.ModuleList) and len(own) != len(wanted):
        yield f"{prefix[:-1]} has {len(own)} modules, and would come back with {len(wanted)}"
    for name, part in wanted.items():
        found = own.get(name)
        if part is None or (_is_idle(part) and type(found) is nn.Identity):
            continue
        if found is not None and _computes_like(found, part):
            yield from _module_differences(found, part, f"{prefix}{name}.")
        else:
            now = "missing" if found is None else f"a {type(found).__name__}"
            yield f"{prefix}{name} is {now}, and would come back as a plain {type(part).__name__}"


def _is_idle(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.p == 0


def _weight_differences(model: nn.Module, expected: nn.Module) -> Iterator[str]:
    own: Mapping[str, object] = model.state_dict(keep_vars=True)
    wanted = expected.state_dict(keep_vars=True)
    # A constant that is saved although it need not be has its place too.
    places = dict(expected.named_buffers(remove_duplicate=False)) | wanted
    for name, tensor in own.items():
        if name not in places:
            yield f"{name} would have no place to come back to"
        elif not isinstance(tensor, Tensor) or tensor.is_meta or not is_ordinary(tensor):
            yield f"{name} is not a plain tensor that holds its values"
        elif tensor.shape != places[name].shape:
            shapes = tuple(tensor.shape), tuple(places[name].shape)
            yield f"{name} has shape {shapes[0]}, but the other sizes ask for {shapes[1]}"
        elif places[name].is_floating_point() and not tensor.is_floating_point():
            yield f"{name} holds {tensor.dtype}, not floating-point numbers"
    for name in wanted:
        if name not in own:
            yield f"{name} is missing"
    for first, *others in tied_names(model):
        for name in others:
            if name in wanted and wanted[name] is not wanted.get(first):
                yield f"{name} is tied to {first}, and would come back untied"


def refusal(reason: str) -> ValueError:
    return ValueError(
        f"save_pretrained cannot describe this model, and wrote nothing: {reason}. "
        "Save its state_dict() instead"
    )


def check_comes_back(model: nn.Module, expected: nn.Module) -> None:
    """Raise unless `expected`, once filled with `model`'s weights, would be the same model."""
    for differences in (
        _module_differences(model, expected, ""),
        _weight_differences(model, expected),
    ):
        if reason := next(differences, None):
            raise refusal(reason)
