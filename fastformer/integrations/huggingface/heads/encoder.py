"""The `forward` of a task head that tells its base model what it will read of its output."""

from functools import partial, wraps
from typing import Any

from torch import nn

from ....compat import DynamicModule as Module
from ....compat import has_hooks, is_unpatched
from ....engine.state import state_of
from .. import calls
from ..encoder import is_fused_encoder
from ..family import ENCODERS, Arguments, are_stock, family_of
from ..reads import IGNORE, READS, HeadReads
from . import ignoring_padding, masked_lm
from .state import fuses_loss, head_state, unpickle, warn_of_logits

LANGUAGE_HEADS = ("ForMaskedLM", "BertForPreTraining")
TOKEN_HEADS = (*LANGUAGE_HEADS, "ForTokenClassification")
ANSWER_HEAD = "ForQuestionAnswering"


def first_token_heads(cls: type) -> dict[str, str | None]:
    return ENCODERS[cls.__module__].first_token_heads if cls.__module__ in ENCODERS else {}


class _WithReads:
    """Stands for a head in its own `forward`, and adds the request to its call of the base model.

    That is for heads of the older style, which do not hand on the arguments that they don't know.
    """

    def __init__(self, head: Module, reads: HeadReads) -> None:
        self.stands_for = head
        setattr(self, head.base_model_prefix, partial(head.base_model, **{READS: reads}))

    def __getattr__(self, name: str) -> object:
        return getattr(self.stands_for, name)


def _classifier_reads(head: Module, original: type) -> HeadReads | None:
    reader = first_token_heads(original)[original.__name__]
    if has_hooks(head.base_model):
        return None
    if reader is not None and not are_stock(original.__module__, getattr(head, reader)):
        return None
    pooling = ENCODERS[original.__module__].pooling(head)
    return HeadReads(first_only=pooling == "first", masks_padding=pooling == "real")


def _forward(head: Module, original: type[nn.Module], arguments: Arguments) -> object:
    base, reads, name = head.base_model, None, original.__name__
    if name.endswith(ANSWER_HEAD):
        return ignoring_padding.answer(head, original, arguments)
    classifies = name in first_token_heads(original)
    if head_state(head).ignores_padding and not classifies:
        ignoring_padding.drop_labels(arguments, "attention_mask")
    if fuses_loss(head, arguments):
        if (reason := masked_lm.obstacle(head, original, arguments)) is None:
            return masked_lm.forward(head, original, arguments)
        warn_of_logits(head, reason)
    if is_fused_encoder(base) and classifies:
        reads = _classifier_reads(head, original)
    elif is_fused_encoder(base) and state_of(base).options.skip_padding:
        labels = arguments.get("labels")
        reads = None if labels is None else HeadReads(read=labels != IGNORE)
    if reads is None:
        return original.forward(head, **arguments)
    if ENCODERS[original.__module__].passes_kwargs:
        return original.forward(head, **arguments | {READS: reads})
    return original.forward(_WithReads(head, reads), **arguments)


def head_mixin(original: type[nn.Module]) -> type:
    names = calls.parameter_names(original.forward)
    # An old pickle may wrap a head that belongs to no family. That keeps its own forward.
    has_family = family_of(original) is not None

    @wraps(original.forward)
    def forward(self: Module, *args: object, **kwargs: Any) -> object:
        arguments = calls.by_name(names, args, kwargs)
        if has_family and arguments is not None and is_unpatched(original):
            return _forward(self, original, arguments)
        if arguments is not None and fuses_loss(self, arguments):
            warn_of_logits(self, "its forward is custom or has been patched")
        return original.forward(self, *args, **kwargs)

    members = {"forward": forward, "__setstate__": unpickle, "_stock_head": original}
    return type("ReadingHead", (), members)
