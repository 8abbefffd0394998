"""A head's own `forward` on a stand-in for its base model, and a classifier inside a graph."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ....compat import DynamicModule as Module
from ....compat import children
from ....engine.guard import Guard
from ....engine.state import state_of, view_graphs
from ..ends import capturable
from ..family import Arguments
from ..reads import Classifier
from .state import HEAD_ATTRIBUTE, head_state

# Any other argument may be one that the head itself acts on, as it does on `labels`.
_FOR_THE_BASE = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "return_dict"}


class _StandIn:
    """It has the attributes of a module, and calling it calls `call`."""

    def __init__(self, module: Module, call: Callable[..., object]) -> None:
        self.stands_for, self.call = module, call

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.call(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.stands_for, name)


class WithBase:
    """Stands for a head in its own `forward`, which then calls `base` for its base model."""

    def __init__(self, head: Module, base: Callable[..., object]) -> None:
        self.stands_for = head
        setattr(self, head.base_model_prefix, _StandIn(head.base_model, base))

    def __getattr__(self, name: str) -> object:
        return getattr(self.stands_for, name)


def _logits(
    head: Module, original: type[nn.Module], first: Tensor, pooled: Tensor | None = None
) -> Tensor:
    from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions as Output

    output = Output(last_hidden_state=first, pooler_output=pooled)
    return original.forward(WithBase(head, lambda *_, **__: output), return_dict=True).logits


def classifier_for_a_graph(
    head: Module, original: type[nn.Module], arguments: Arguments
) -> Classifier | None:
    """For a head that reads position 0 alone. None if it has to run by itself."""
    base, state = head.base_model, head_state(head)
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return None
    if state_of(base).graphs is None and view_graphs() is None:
        return None
    given = {name for name, value in arguments.items() if value is not None}
    if not (original.__name__.endswith("ForSequenceClassification") and given <= _FOR_THE_BASE):
        return None
    if not getattr(arguments.get("input_ids"), "is_cuda", False):
        return None
    found = state.classifier  # read once, since another thread may replace it
    if found is None or not found[0].holds(head):
        parts = [one for one in children(head).values() if one is not base and one is not None]
        guard = Guard(head, HEAD_ATTRIBUTE, without=base)
        found = state.classifier = guard, capturable(parts, original.__module__)
    if found[1] is None:
        return None
    return Classifier(partial(_logits, head, original), found[1], original)
