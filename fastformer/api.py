"""`accelerate`, `freeze` and `restore`."""

import warnings
from typing import Literal, TypeVar

import torch
from torch import nn

from . import native
from .compat import float32_modules, has_been_reported, onednn_obstacle, onednn_takes
from .engine.stack import stacks_of
from .engine.state import freeze_stack, own_state, state_of
from .freeing import free_originals, refuse_if_freed
from .graphs import give_graphs
from .integrations import Asked, convert, convert_back, huggingface, whole_or_not_at_all
from .models import BertModel, EncoderDecoder
from .ops.arguments import check_rate

Model = TypeVar("Model", bound=nn.Module)
_NEEDS_A_STACK = (
    "it needs a TransformerEncoder, a TransformerDecoder or a whole model around the layers"
)
_A_LANGUAGE_HEAD = (
    "transformers' masked-LM or sequence-to-sequence head or BertForPreTraining, as they wrote it"
)
_ENGINE_GAINS = (
    "It serves short inputs on the CPU about twice as fast, and its int8 is more accurate. "
    "To get it, install GCC or Clang, and then fastformer again"
)
_said: set[str] = set()  # what a process needs to hear only once


def _check(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def _skips_padding(module: nn.Module) -> bool:
    return isinstance(module, BertModel | EncoderDecoder) or state_of(module).options.skip_padding


def accelerate(
    model: Model,
    *,
    skip_padding: bool | Literal["always"] = False,
    graphs: bool = False,
    fused_loss: bool = False,
    label_smoothing: float | None = None,
    predicted_tokens: bool | None = None,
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
        label_smoothing: With `fused_loss`, the loss is smoothed as under Trainer's
            `label_smoothing_factor`, in eval mode too. None keeps the present setting.
        predicted_tokens: With `fused_loss`, a call with labels returns the likeliest token at each
            labelled position in place of the logits, in eval mode too. None keeps the setting.

    Example:
        >>> model = fastformer.accelerate(torch.nn.Transformer(), skip_padding=True)
    """
    _check(model)
    if isinstance(skip_padding, str) and skip_padding != "always":
        raise ValueError(f"skip_padding must be False, True or 'always', got {skip_padding!r}")
    check_rate(label_smoothing or 0.0, "label_smoothing")
    left: list[str] = []
    with whole_or_not_at_all(model):
        converted = convert(model, Asked(skip_padding, fused_loss), left)
        heads = [*filter(huggingface.has_fused_loss, model.modules())]
        if (label_smoothing or predicted_tokens) and not heads:
            missing = _A_LANGUAGE_HEAD if fused_loss else "fused_loss=True"
            raise ValueError(f"label_smoothing and predicted_tokens need {missing}")
        for head in heads:
            huggingface.set_loss_options(head, label_smoothing, predicted_tokens)
        for stack in stacks_of(model) if converted and graphs else ():
            give_graphs(stack)
    if not converted:
        left.insert(0, f"fastformer found nothing to accelerate in {type(model).__name__}")
    else:
        if skip_padding and not any(map(_skips_padding, model.modules())):
            left.append(f"skip_padding has no effect here: {_NEEDS_A_STACK}")
        if fused_loss and not heads:
            left.append(f"fused_loss has no effect here: it needs {_A_LANGUAGE_HEAD}")
        if graphs and not stacks_of(model):
            left.append(f"graphs has no effect here: {_NEEDS_A_STACK}")
    _warn(left)
    return model


def _warn(left: list[str]) -> None:
    if left := [message for message in left if not has_been_reported(message)]:
        more = [f"{len(left) - 4} more: see fastformer.explain"] * (len(left) > 5)
        warnings.warn(". ".join(left[:4] + more if more else left), stacklevel=3)


def _without_the_native_engine(dtype: torch.dtype | None) -> list[str]:
    if (reason := native.load_error()) is None:
        return []
    left = [] if reason in _said else [f"{reason}. {_ENGINE_GAINS}"]
    _said.add(reason)
    if dtype == torch.int8 and not (onednn_takes(dtype) or onednn_obstacle(dtype)):
        left.append("int8 needs that engine or torch's oneDNN, so the weights keep their dtype")
    return left


def freeze(
    model: Model, dtype: torch.dtype | None = None, keep_weights: bool = True, graphs: bool = True
) -> Model:
    """Prepare a model for serving, in place, and return it.

    It is accelerated, skips padding, and is put in eval mode. Its first call lays out a copy of its
    layers' weights for their device, and on a GPU it replays as CUDA graphs. The original weights
    stay, so `restore` and saving are exact. Moving the model or updating its weights renews the
    copy. Training raises an error.

    Args:
        model: What `accelerate` takes, or one of `fastformer.models`.
        dtype: Of the layers' matmuls. None keeps the weights' own. `torch.bfloat16` and
            `torch.float16` serve any device, and `torch.int8` the CPU. Outputs keep their dtype.
        keep_weights: On the CPU, False packs the layers' weights at once and frees the originals.
            Restoring, saving, copying and moving the model then raise an error.
        graphs: False never captures a CUDA graph, not for a search either.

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
    if not keep_weights and (wrong := devices - {"cpu"}):
        raise ValueError(
            f"keep_weights=False is for the CPU, and there are weights on {min(wrong)}"
        )
    if native.load_error() is None:
        native.start()
    refuse_if_freed(model, "freezing this model again")
    left: list[str] = []
    with whole_or_not_at_all(model):
        convert(model, Asked(skip_padding=True, fused_loss=False), left)
        for stack in (stacks := stacks_of(model)):
            freeze_stack(stack, dtype)
            own_state(stack).graphs = None
            if graphs:
                give_graphs(stack)
        model.eval()
    if not stacks:
        left.insert(0, f"fastformer found no stack of layers to freeze in {type(model).__name__}")
    elif "cpu" in devices and dtype in (None, torch.int8):
        left += _without_the_native_engine(dtype)
    if dtype == torch.float16 and (kept := float32_modules(model)):
        left.append(f"{kept[0]} may overflow in float16, so prefer torch.bfloat16")
    if not keep_weights:
        free_originals(model, left)
    _warn(left)
    return model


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
    refuse_if_freed(model, "restoring this model")
    convert_back(model)
    return model
