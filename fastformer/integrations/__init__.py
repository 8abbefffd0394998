"""Converting the modules of torch.nn and of transformers in place, and converting them back."""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import nn

from ..compat import has_own_forward
from ..engine.state import ATTRIBUTE, thaw_stack
from ..graphs import unwrapped
from . import huggingface, registered, sentence_transformers, torch_nn
from .huggingface.heads.state import HEAD_ATTRIBUTE
from .subclassing import original_of

STATE_ATTRIBUTES = (ATTRIBUTE, HEAD_ATTRIBUTE)
_STOCK_OF_DROP_IN = {fast: stock for stock, fast in torch_nn.DROP_INS.items()}


class Asked(NamedTuple):
    skip_padding: bool | str
    fused_loss: bool


def _label(name: str, module: nn.Module) -> str:
    return f"{name} ({type(module).__name__})" if name else type(module).__name__


def _convert(name: str, module: nn.Module, options: Asked, foreign: bool, left: list[str]) -> bool:
    """`foreign` is set inside a model of transformers, which is left whole unless it is covered."""
    module, refusal, (skip_padding, fused_loss) = unwrapped(module), None, options
    pretrained = huggingface.is_transformers_model(module)
    if (family := registered.registration_of(module)) is not None:
        refusal = registered.convert(module, family, bool(skip_padding))
        if refusal is None:
            if isinstance(cause := registered.stack_of(module), str):
                left.append(f"{_label(name, module)} is not fused, since {cause}")
            return True
    elif huggingface.is_base_model(module):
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


def snapshot(model: nn.Module) -> Callable[[], None]:
    """Returns a function that gives every module its present class, attributes and hooks again."""
    modules = map(unwrapped, model.modules())
    before = [(module, type(module), dict(vars(module))) for module in modules]
    states = [own.get(name) for _, _, own in before for name in STATE_ATTRIBUTES]
    tables = [vars(module) for module, _, _ in before]
    tables += [vars(state) for state in states if state is not None]
    # Hooks are added to and removed from tables that stay the same objects.
    tables += [one for _, _, own in before for one in own.values() if type(one) is OrderedDict]
    contents = [dict(table) for table in tables]

    def put_back() -> None:
        for module, kind, _ in before:
            module.__class__ = kind
        for table, earlier in zip(tables, contents):
            for key in table.keys() - earlier.keys():
                del table[key]
            table.update(earlier)

    return put_back


@contextmanager
def whole_or_not_at_all(model: nn.Module) -> Iterator[None]:
    """If the block raises, every module is as it was before."""
    put_back = snapshot(model)
    try:
        yield
    except BaseException:
        put_back()
        raise


def convert(model: nn.Module, asked: Asked, left: list[str]) -> bool:
    """Whether anything was converted. `left` receives a sentence for each part that was not."""
    return _convert("", model, asked, False, left)


def stock_class(kind: type[nn.Module]) -> type[nn.Module]:
    """The class that ours stands in for. Any other class is its own."""
    return original_of(kind) or _STOCK_OF_DROP_IN.get(kind, kind)


def is_converted(module: nn.Module) -> bool:
    """Whether its class is one that stands in for a stock class, or is derived from such a one."""
    return any(stock_class(base) is not base for base in type(module).__mro__)


def convert_back(model: nn.Module) -> None:
    for name, module in unwrapped(model).named_modules():
        module.__class__ = stock_class(type(module))
        thaw_stack(module)
        for attribute in STATE_ATTRIBUTES:
            vars(module).pop(attribute, None)
        if is_converted(module):
            reason = "its class was derived from ours, as FSDP and parametrisations do"
            warnings.warn(f"{_label(name, module)} is not restored, since {reason}", stacklevel=3)
