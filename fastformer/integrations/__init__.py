"""`accelerate`, for torch.nn and for transformers."""

import warnings
from typing import TypeVar

from torch import nn

from . import torch_nn

Model = TypeVar("Model", bound=nn.Module)


def _convert(module: nn.Module, skip_padding: bool) -> bool:
    converted = [_convert(child, skip_padding) for child in module.children()]
    return torch_nn.convert(module, skip_padding) or any(converted)


def accelerate(model: Model, *, skip_padding: bool = False) -> Model:
    """Move a model onto the fused kernels, in place, and return it.

    Parameters, state-dict keys and hooks stay as they are, so optimizers and checkpoints made
    before or after work both ways. With `skip_padding`, padded positions are not computed and come
    out as zeros. Warns if the model holds nothing that can be accelerated.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if not _convert(model, skip_padding):
        warnings.warn(
            f"fastformer found nothing to accelerate in {type(model).__name__}", stacklevel=2
        )
    return model
