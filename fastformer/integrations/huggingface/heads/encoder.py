"""The `forward` of a task head that tells its base model what it will read of its output."""

from functools import partial, wraps
from typing import Any

from torch import Tensor, nn

from ....compat import DynamicModule as Module
from ....compat import has_hooks, is_unpatched
from ....engine.adapters import unwrapped
from ....engine.state import state_of
from .. import calls
from ..encoder import is_fused_encoder
from ..family import ENCODERS, Arguments, are_stock, family_of
from ..reads import IGNORE, READS, HeadReads
from . import ignoring_padding, masked_lm
from .classifier import WithBase, classifier_for_a_graph
from .rescoring import call_altered_head, call_and_rescore
from .state import as_asked, fuses_loss, head_state, unpickle, warn_of_logits

LANGUAGE_HEADS = ("ForMaskedLM", "BertForPreTraining")
TOKEN_HEADS = (*LANGUAGE_HEADS, "ForTokenClassification")
ANSWER_HEAD = "ForQuestionAnswering"


def first_token_heads(cls: type) -> dict[str, str | None]:
    return ENCODERS[cls.__module__].first_token_heads if cls.__module__ in ENCODERS else {}


def _classifier_reads(
    head: Module, original: type[nn.Module], arguments: Arguments
) -> HeadReads | None:
    reader = first_token_heads(original)[original.__name__]
    if has_hooks(head.base_model):
        return None
    if reader is not None and not are_stock(original.__module__, unwrapped(getattr(head, reader))):
        return None
    pooling = ENCODERS[original.__module__].pooling(head)
    if pooling != "first":
        return HeadReads(masks_padding=pooling == "real")
    return HeadReads(first_only=True, classifier=classifier_for_a_graph(head, original, arguments))


def _classify(
    head: Module, original: type[nn.Module], arguments: Arguments, reads: HeadReads
) -> object:
    """The base model's graph gives the logits, if it can hold the classifier in this call."""
    from transformers.modeling_outputs import SequenceClassifierOutput

    output = head.base_model(**arguments | {READS: reads, "return_dict": True})
    if isinstance(output, Tensor):
        return as_asked(SequenceClassifierOutput(logits=output), head, arguments)
    return original.forward(WithBase(head, lambda *_, **__: output), **arguments)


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
        reads = _classifier_reads(head, original, arguments)
    elif is_fused_encoder(base) and state_of(base).options.skip_padding:
        labels = arguments.get("labels")
        reads = None if labels is None else HeadReads(read=labels != IGNORE)
    if reads is not None and reads.classifier is not None:
        return _classify(head, original, calls.without_nones(arguments), reads)
    return call_and_rescore(
        head, original, partial(_stock_forward, head, original, reads), arguments
    )


def _stock_forward(
    head: Module, original: type[nn.Module], reads: HeadReads | None, arguments: Arguments
) -> Any:
    if reads is None:
        return original.forward(head, **arguments)
    if ENCODERS[original.__module__].passes_kwargs:
        return original.forward(head, **arguments | {READS: reads})
    # Heads of the older style do not hand on the arguments that they don't know.
    base = partial(head.base_model, **{READS: reads})
    return original.forward(WithBase(head, base), **arguments)


def head_mixin(original: type[nn.Module]) -> type:
    names = calls.parameter_names(original.forward)
    # An old pickle may wrap a head that belongs to no family. That keeps its own forward.
    has_family = family_of(original) is not None

    @wraps(original.forward)
    def forward(self: Module, *args: object, **kwargs: Any) -> object:
        arguments = calls.by_name(names, args, kwargs)
        if has_family and arguments is not None and is_unpatched(original):
            return calls.with_retry(self, lambda: _forward(self, original, {**arguments}))
        if arguments is None:
            return original.forward(self, *args, **kwargs)
        return call_altered_head(self, original, args, kwargs, arguments)

    members = {"forward": forward, "__setstate__": unpickle, "_stock_head": original}
    return type("ReadingHead", (), members)
