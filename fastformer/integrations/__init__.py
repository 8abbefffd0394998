"""Converting the modules of torch.nn and of transformers in place, and converting them back."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn

from ..compat import has_own_forward
from ..engine.state import ATTRIBUTE, thaw_stack
from ..graphs import unwrapped
from . import huggingface, sentence_transformers, torch_nn
from .huggingface.heads.state import HEAD_ATTRIBUTE
from .subclassing import original_of

_ATTRIBUTES = (ATTRIBUTE, HEAD_ATTRIBUTE)


class Asked(NamedTuple):
    skip_padding: bool | str
    fused_loss: bool


def _label(name: str, module: nn.Module) -> str:
    return f"{name} ({type(module).__name__})" if name else type(module).__name__


def _convert(name: str, module: nn.Module, options: Asked, foreign: bool, left: list[str]) -> bool:
    """`foreign` is set inside a model of transformers, which is left whole unless it is covered."""
    module, refusal, (skip_padding, fused_loss) = unwrapped(module), None, options
    pretrained = huggingface.is_transformers_model(module)
    if huggingface.is_base_model(module):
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
    if huggingface.is_transformers_model(module):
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


@contextmanager
def whole_or_not_at_all(model: nn.Module) -> Iterator[None]:
    """If the block raises, every module is as it was before."""
    modules = map(unwrapped, model.modules())
    before = [(module, type(module), dict(vars(module))) for module in modules]
    states = [own.get(name) for _, _, own in before for name in _ATTRIBUTES]
    tables = [vars(module) for module, _, _ in before]
    tables += [vars(state) for state in states if state is not None]
    # Hooks are added to and removed from tables that stay the same objects.
    tables += [one for _, _, own in before for one in own.values() if type(one) is OrderedDict]
    contents = [dict(table) for table in tables]
    try:
        yield
    except BaseException:
        for module, kind, _ in before:
            module.__class__ = kind
        for table, earlier in zip(tables, contents):
            for key in table.keys() - earlier.keys():
                del table[key]
            table.update(earlier)
        raise


def convert(model: nn.Module, asked: Asked, left: list[str]) -> bool:
    """Whether anything was converted. `left` receives a sentence for each part that was not."""
    return _convert("", model, asked, False, left)


def convert_back(model: nn.Module) -> None:
    stock_classes = {fast: stock for stock, fast in torch_nn.DROP_INS.items()}
    for name, module in unwrapped(model).named_modules():
        kind = type(module)
        module.__class__ = original_of(kind) or stock_classes.get(kind, kind)
        thaw_stack(module)
        for attribute in _ATTRIBUTES:
            vars(module).pop(attribute, None)
        if any(original_of(base) or base in stock_classes for base in type(module).__mro__):
            reason = "its class was derived from ours, as FSDP and parametrisations do"
            warnings.warn(f"{_label(name, module)} is not restored, since {reason}", stacklevel=3)
