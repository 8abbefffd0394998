"""`accelerate`, for torch.nn and for transformers."""

import warnings
from typing import TypeVar

from torch import nn

from . import huggingface, torch_nn

Model = TypeVar("Model", bound=nn.Module)


def _convert(module: nn.Module, skip_padding: bool, foreign: bool, refusals: list[str]) -> bool:
    """`foreign` is set inside a model of transformers, which is left whole unless it is covered."""
    pretrained = huggingface.is_transformers_model(module)
    if pretrained and module.base_model is module:
        reason = huggingface.convert_base(module, skip_padding)
        if reason is None:
            return True
        refusals.append(f"{type(module).__name__} is left alone, since {reason}")
    inside = foreign or pretrained
    converted = [_convert(child, skip_padding, inside, refusals) for child in module.children()]
    if pretrained:
        huggingface.convert_head(module)
    return (not inside and torch_nn.convert(module, skip_padding)) or any(converted)


def accelerate(model: Model, *, skip_padding: bool = False) -> Model:
    """Move a model onto the fused kernels, in place, and return it.

    Parameters, state-dict keys and hooks stay as they are, so optimizers and checkpoints made
    before or after work both ways. With `skip_padding`, padded positions are not computed and come
    out as zeros. Warns if the model holds nothing that can be accelerated.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    refusals: list[str] = []
    if not _convert(model, skip_padding, False, refusals):
        found = f"fastformer found nothing to accelerate in {type(model).__name__}"
        warnings.warn(". ".join([found, *refusals]), stacklevel=2)
    elif skip_padding and not any(getattr(m, "_skip_padding", False) for m in model.modules()):
        needs = "a TransformerEncoder, a TransformerDecoder or a BERT around the layers"
        warnings.warn(f"skip_padding has no effect here: it needs {needs}", stacklevel=2)
    return model
