"""`accelerate`, `freeze` and `restore`, for torch.nn and for transformers."""

import warnings
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import nn

from ..compat import float32_modules, has_own_forward, onednn_takes, remove_load_hooks
from ..engine.frozen import ATTRIBUTE, FrozenWeights
from ..graphs import set_graphs, stacks_of, unwrapped
from . import huggingface, sentence_transformers, torch_nn
from .subclassing import original_of

Model = TypeVar("Model", bound=nn.Module)
# What `accelerate` may leave on a module. The last two are in older releases' pickles.
_SETTINGS = (
    "_skip_padding",
    "_padding_is_read",
    "_first_is_read",
    "_always_skips",
    "_ignores_padding",
    "_fused_loss",
    "_searches",
    "_labels",
    "_only_first",
)


class _Options(NamedTuple):
    skip_padding: bool | str
    fused_loss: bool


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _label(name: str, module: nn.Module) -> str:
    return f"{name} ({type(module).__name__})" if name else type(module).__name__


def _convert(name: str, module: Any, options: _Options, foreign: bool, left: list[str]) -> bool:
    """`foreign` is set inside a model of transformers, which is left whole unless it is covered."""
    module, refusal, (skip_padding, fused_loss) = unwrapped(module), None, options
    pretrained = huggingface.is_transformers_model(module)
    if pretrained and module.base_model is module:
        refusal = huggingface.convert_base(module, skip_padding)
        if refusal is None:
            if reason := huggingface.fallback_reason(module) or _replaced_forward(module):
                left.append(f"{_label(name, module)} is not fused throughout, since {reason}")
            return True
    inside, earlier = foreign or pretrained, len(left)
    converted = [
        _convert(f"{name}.{own}".lstrip("."), child, options, inside, left)
        for own, child in module.named_children()
    ]
    if refusal is not None and not any(converted):
        left[earlier:] = [f"{_label(name, module)} is left alone, since {refusal}"]
    if pretrained:
        if reason := huggingface.convert_head(module, skip_padding == "always", fused_loss):
            left.append(f"{_label(name, module)} is not fused throughout, since {reason}")
    elif any(converted):
        sentence_transformers.convert(module)
    if inside:
        return any(converted)
    converted.append(torch_nn.convert(module, bool(skip_padding)))
    if reason := torch_nn.fallback_reason(module):
        left.append(f"{_label(name, module)} is left alone, since {reason}")
    return any(converted)


def _replaced_forward(model: nn.Module) -> str | None:
    """As `device_map` and hub kernels leave it, with no code of the user's involved."""
    for name, module in model.named_modules():
        if has_own_forward(module) and not name.startswith(("embed", "conv", "pooler")):
            return f"the forward of {_label(name, module)} has been replaced"
    return None


def accelerate(
    model: Model,
    *,
    skip_padding: bool | Literal["always"] = False,
    graphs: bool = False,
    fused_loss: bool = False,
) -> Model:
    """Move a model onto the fused kernels, in place, and return it.

    Parameters, state-dict keys and hooks stay as they are, so optimizers and checkpoints made
    before or after work both ways. Warns of each part that it has to leave alone.

    Args:
        model: Any module that holds torch.nn's Transformer modules, or a model of transformers.
        skip_padding: Padded positions are not computed, and come out as zeros. With "always", that
            goes for those that a head of transformers would read too, and its loss ignores them.
        graphs: On a GPU, the stacks replay as CUDA graphs, as under `graphed`.
        fused_loss: Given labels in training mode, the masked-LM, pre-training and
            sequence-to-sequence heads of transformers score only those, and return no logits.

    Example:
        >>> model = fastformer.accelerate(torch.nn.Transformer(), skip_padding=True)
    """
    _check(model)
    if isinstance(skip_padding, str) and skip_padding != "always":
        raise ValueError(f"skip_padding must be False, True or 'always', got {skip_padding!r}")
    left: list[str] = []
    if not _convert("", model, _Options(skip_padding, fused_loss), False, left):
        left.insert(0, f"fastformer found nothing to accelerate in {type(model).__name__}")
    else:
        needs = (
            "it needs a TransformerEncoder, a TransformerDecoder or a whole model around the layers"
        )
        if skip_padding and not any(getattr(m, "_skip_padding", False) for m in model.modules()):
            left.append(f"skip_padding has no effect here: {needs}")
        if fused_loss and not any(getattr(m, "_fused_loss", False) for m in model.modules()):
            heads = "masked-LM, pre-training or sequence-to-sequence head, as they wrote it"
            left.append(f"fused_loss has no effect here: it needs transformers' {heads}")
        if graphs and not set_graphs(model, True):
            left.append(f"graphs has no effect here: {needs}")
    _warn(left)
    return model


def _warn(left: list[str]) -> None:
    if left:
        more = [f"{len(left) - 4} more: see fastformer.explain"] * (len(left) > 5)
        warnings.warn(". ".join(left[:4] + more if more else left), stacklevel=3)


def freeze(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Prepare a model for serving, in place, and return it.

    It is accelerated, skips padding, and is put in eval mode. Its first call lays out a copy of its
    layers' weights for their device, and on a GPU it replays as CUDA graphs. The original weights
    stay, so `restore` and saving are exact. Moving the model or loading weights renews the copy,
    but a write through `.data` may go unseen. Training raises an error.

    Args:
        model: What `accelerate` takes, or one of `fastformer.models`.
        dtype: Of the layers' matrix products. None keeps the weights' own. `torch.bfloat16` and
            `torch.float16` serve any device, and `torch.int8` the CPU. Outputs keep their dtype.

    Example:
        >>> model = fastformer.freeze(torch.nn.Transformer(), torch.int8)
    """
    _check(model)
    if dtype not in (None, torch.bfloat16, torch.float16, torch.int8):
        choices = "None, torch.bfloat16, torch.float16 or torch.int8"
        raise ValueError(f"dtype must be {choices}, got {dtype!r}")
    devices = {parameter.device.type for parameter in model.parameters()}
    if dtype is not None and (wrong := devices - {"cpu", "cpu" if dtype == torch.int8 else "cuda"}):
        raise ValueError(f"{dtype} is not for {min(wrong)}, where the model has weights")
    left: list[str] = []
    _convert("", model, _Options(skip_padding=True, fused_loss=False), False, left)
    if not (stacks := stacks_of(model)):
        left.insert(0, f"fastformer found no stack of layers to freeze in {type(model).__name__}")
    if dtype == torch.int8 and not onednn_takes(dtype):
        left.append("int8 needs torch's oneDNN on x86-64, so the weights keep their dtype")
    if dtype == torch.float16 and (kept := float32_modules(model)):
        left.append(f"{kept[0]} may overflow in float16, so prefer torch.bfloat16")
    _thaw(model)
    weights = FrozenWeights(dtype)
    for stack in stacks:
        vars(stack)[ATTRIBUTE] = weights
        # Torch does not count the changes to a tensor that was made in inference mode.
        stack.register_load_state_dict_post_hook(weights.forget)
    set_graphs(model, True)
    _warn(left)
    return model.eval()


def _thaw(model: nn.Module) -> None:
    for weights in {vars(stack).pop(ATTRIBUTE, None) for stack in model.modules()} - {None}:
        for module in model.modules():
            remove_load_hooks(module, weights)


def restore(model: Model) -> Model:
    """Undo `accelerate` and `freeze`, in place, and return the model.

    Every module has its stock class again, for tools that look modules up by exact class. The
    drop-ins of `fastformer.nn` become torch's own, however they were made.

    Args:
        model: Any module. It stays in the mode that it is in, which after `freeze` is eval.

    Example:
        >>> assert type(fastformer.restore(fastformer.accelerate(torch.nn.LayerNorm(8)))) is (
        ...     torch.nn.LayerNorm
        ... )
    """
    _check(model)
    _thaw(model)
    set_graphs(model, False)
    stock_classes = {fast: stock for stock, fast in torch_nn.DROP_INS.items()}
    for name, module in unwrapped(model).named_modules():
        kind = type(module)
        module.__class__ = original_of(kind) or stock_classes.get(kind, kind)
        for setting in _SETTINGS:
            vars(module).pop(setting, None)
        if any(original_of(base) or base in stock_classes for base in type(module).__mro__):
            reason = "its class was derived from ours, as FSDP and parametrisations do"
            warnings.warn(f"{_label(name, module)} is not restored, since {reason}", stacklevel=2)
    return model
