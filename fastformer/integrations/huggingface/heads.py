"""Task heads, which tell their base model what they will read of its output."""

import inspect
from functools import cache, wraps
from typing import Any

from ...compat import has_hooks, is_unpatched
from ..subclassing import forward_owner, subclass
from . import ignoring_padding, masked_lm
from .family import Family, are_stock, family_of
from .reads import IGNORE, READS, HeadReads, as_asked

_WORD_HEADS = ("ForMaskedLM", "BertForPreTraining")
_TOKEN_HEADS = (*_WORD_HEADS, "ForTokenClassification")
_ANSWER_HEAD = "ForQuestionAnswering"


def _is_fused_encoder(module: Any) -> bool:
    return hasattr(type(module), "_first_is_read")


def _first_token_heads(cls: type) -> dict[str, str | None]:
    return family.first_token_heads if isinstance(family := family_of(cls), Family) else {}


def call_with_reads(original: Any, head: Any, arguments: dict[str, Any], reads: HeadReads) -> Any:
    if family_of(original).passes_kwargs:
        return original.forward(head, **arguments | {READS: reads})
    # Such a head does hand on `return_dict`, and asks of it only whether it is true.
    return as_asked(original.forward(head, **arguments | {"return_dict": reads}), head, arguments)


def _classifier_reads(head: Any, original: Any) -> HeadReads | None:
    reader = _first_token_heads(original)[original.__name__]
    if has_hooks(head.base_model):
        return None
    if reader is not None and not are_stock(original.__module__, getattr(head, reader)):
        return None
    pooling = family_of(original).pooling(head)
    return HeadReads(first_only=pooling == "first", masks_padding=pooling == "real")


@cache
def head_mixin(original: Any) -> type:
    stock, name = original.forward, original.__name__
    names = [*inspect.signature(stock).parameters][1:]
    known = family_of(original) is not None  # an old pickle may bring a class of the user's
    classifies, answers = name in _first_token_heads(original), name.endswith(_ANSWER_HEAD)

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args))
        # Python itself names an argument that is spare or given twice.
        fits = len(given) == len(args) and not given.keys() & kwargs.keys()
        if not (known and fits and is_unpatched(original)):
            return original.forward(self, *args, **kwargs)
        arguments, base, reads = given | kwargs, self.base_model, None
        if answers:
            return ignoring_padding.answer(self, original, arguments)
        if self._ignores_padding and not classifies:
            ignoring_padding.drop_labels(arguments, "attention_mask")
        if not _is_fused_encoder(base):
            return original.forward(self, **arguments)
        if classifies:
            reads = _classifier_reads(self, original)
        elif (labels := arguments.get("labels")) is not None:
            fuses = self._fused_loss and self.training
            if fuses and (output := masked_lm.forward(self, original, arguments)) is not None:
                return output
            reads = HeadReads(read=labels != IGNORE) if base._skip_padding else None
        if reads is None:
            return original.forward(self, **arguments)
        return call_with_reads(original, self, arguments, reads)

    # Settings, which `accelerate` may override on the instance. No call changes them.
    settings = {"_fused_loss": False, "_ignores_padding": False}
    return type("ReadingHead", (), {"forward": forward, "_tells_reads": True, **settings})


def _note_what_is_read(model: Any, owner: type, answers: bool, scores_tokens: bool) -> None:
    """On an encoder. Several heads may share one, so no head takes back what another reads."""
    base = model.base_model
    pools_all = owner.__name__ in _first_token_heads(owner) and (
        family_of(owner).pooling(model) == "all"
    )
    # The question-answering loss is a softmax over all positions.
    if pools_all or (answers and not base._always_skips):
        base._padding_is_read = True
    if not (scores_tokens or (answers and base._always_skips)):
        base._first_is_read = True


def convert_head(model: Any, ignores_padding: bool, fused_loss: bool) -> str | None:
    """For any model with converted stacks. Returns what is left alone, if anything is."""
    base, cls = model.base_model, type(model)
    owner = forward_owner(cls)
    theirs, name = family_of(owner) is not None, owner.__name__
    answers = any(ancestor.__name__.endswith(_ANSWER_HEAD) for ancestor in cls.__mro__)
    scores_tokens = theirs and name.endswith(_TOKEN_HEADS)
    tells = ignores_padding and (scores_tokens or (theirs and answers))
    if base is not model and _is_fused_encoder(base):
        _note_what_is_read(model, owner, answers, scores_tokens)
        tells = tells or scores_tokens or name in _first_token_heads(owner)
    elif not any(hasattr(type(module), "_decodes") for module in model.modules()):
        return None
    if tells and not hasattr(cls, "_tells_reads"):
        model.__class__ = subclass(cls, head_mixin, owner)
    if tells and ignores_padding:
        model._ignores_padding = True
    if tells and fused_loss and name.endswith(_WORD_HEADS):
        model._fused_loss = True
    if ignores_padding and answers and not theirs:
        return "it has its own forward, which must itself keep the padding out of its softmax"
    return None
