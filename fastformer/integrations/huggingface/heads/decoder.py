"""The heads of a decoder-only model, which tell it what they read and whether they need a cache."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....compat import DynamicModule as Module
from ....compat import has_hooks, is_unpatched
from ....engine.state import set_options, state_of
from ...subclassing import forward_owner, subclass
from .. import calls
from ..encoder import is_fused_encoder
from ..family import Arguments, sees_only_rows
from ..reads import IGNORE, READS, HeadReads, one_in_each_row
from . import ignoring_padding
from .encoder import ANSWER_HEAD
from .state import head_state

# Takes the head, the call, whose labels it may change, and the call's (batch, length) mask.
_FindReads = Callable[[Module, Arguments, Tensor], HeadReads]


def _fits(x: object, mask: Tensor) -> bool:
    return isinstance(x, Tensor) and x.shape == mask.shape


def _classifier_reads(head: Module, arguments: Arguments, mask: Tensor) -> HeadReads:
    """It reads the last id that is not `pad_token_id`, whatever the mask says."""
    ids, pad = arguments.get("input_ids"), head.config.get_text_config().pad_token_id
    batch, length = mask.shape
    if ids is None or pad is None or not _fits(ids, mask):
        last = torch.full((batch,), length - 1, device=mask.device)
    else:
        last = (torch.arange(length, device=ids.device) * (ids != pad)).argmax(1)
    unseen = sees_only_rows(head.score, type(head).__module__)
    return HeadReads(read=one_in_each_row(last, length), masks_padding=unseen)


def _token_classifier_reads(head: Module, arguments: Arguments, mask: Tensor) -> HeadReads:
    if head_state(head).ignores_padding:
        ignoring_padding.drop_labels(arguments, "attention_mask")
    labels = arguments.get("labels")
    return HeadReads(read=None if labels is None else labels != IGNORE)


def _language_model_reads(head: Module, arguments: Arguments, mask: Tensor) -> HeadReads:
    """Each position predicts the next one's label, so a row's first may be read from padding."""
    labels, kept = arguments.get("labels"), arguments.get("logits_to_keep", 0)
    read = torch.zeros_like(mask, dtype=torch.bool)
    if not isinstance(kept, int) or kept:
        kept = slice(-kept, None) if isinstance(kept, int) else kept
        read[:, kept.to(mask.device) if isinstance(kept, Tensor) else kept] = True
        return HeadReads(read=read, masks_padding=True)
    if labels is None:
        read[:, -1] = True  # for a reranker or a search
        if not head_state(head).ignores_padding:
            read[:, :-1] = mask[:, 1:] != 0  # for a loss that the caller computes
        return HeadReads(read=read)
    given = arguments.get("shift_labels")
    targets = F.pad(labels[..., 1:], (0, 1), value=IGNORE) if given is None else given
    if targets.numel() != mask.numel():
        return HeadReads(read=~read)
    targets = targets.reshape(mask.shape).to(mask.device)
    if head_state(head).ignores_padding:
        arguments["shift_labels"] = targets.masked_fill(mask == 0, IGNORE)
        return HeadReads()
    return HeadReads(read=targets != arguments.get("ignore_index", IGNORE))


_READERS: dict[str, _FindReads] = {
    "ForSequenceClassification": _classifier_reads,
    "ForTokenClassification": _token_classifier_reads,
    "ForCausalLM": _language_model_reads,
    ANSWER_HEAD: lambda head, arguments, mask: HeadReads(),  # `convert` has settled it
}


def _kind_of(owner: type, base: Module) -> str | None:
    """Its key in `_READERS`, if it is one of transformers' heads for this family."""
    if owner.__module__ not in (base._stock_model.__module__, "transformers.modeling_layers"):
        return None
    return next((kind for kind in _READERS if owner.__name__.endswith(kind)), None)


def _wants_cache(kind: str, arguments: Arguments) -> bool | None:
    """As `HeadReads.wants_cache`. The other two heads would not return it."""
    if "labels" in arguments or kind not in ("ForCausalLM", "ForSequenceClassification"):
        return False
    return True if kind == "ForCausalLM" else None


def _forward(head: Module, original: type[nn.Module], kind: str, arguments: Arguments) -> object:
    mask, reads = arguments.get("attention_mask"), HeadReads()
    # On a cache, the mask is longer than the input.
    is_step = calls.gives_a_cache(arguments)
    if isinstance(mask, Tensor) and mask.dim() == 2 and mask.numel() and not is_step:
        reads = _READERS[kind](head, arguments, mask)
    if has_hooks(head.base_model) or not is_unpatched(original):  # which may see any position
        reads = HeadReads(read=reads.read)
    arguments[READS] = reads._replace(wants_cache=_wants_cache(kind, arguments))
    if kind == ANSWER_HEAD and head_state(head).ignores_padding:
        return ignoring_padding.answer(head, original, arguments)
    return original.forward(head, **arguments)


def head_mixin(original: type[nn.Module]) -> type:
    """Pickles name this function, so it has to keep its name and its module."""
    names = calls.parameter_names(original.forward)
    kind = next(kind for kind in _READERS if original.__name__.endswith(kind))

    @wraps(original.forward)
    def forward(self: Module, *args: object, **kwargs: Any) -> object:
        arguments = calls.by_name(names, args, kwargs)
        if arguments is None or not is_fused_encoder(self.base_model):
            return original.forward(self, *args, **kwargs)
        return _forward(self, original, kind, calls.without_nones(arguments))

    return type("ReadingHead", (), {"forward": forward, "_stock_head": original})


def convert(head: Module, ignores_padding: bool) -> bool:
    """For a model whose base is a converted decoder. Returns whether it is a head that we know."""
    cls, base = type(head), head.base_model
    owner = getattr(cls, "_stock_head", None) or forward_owner(cls)
    kind = _kind_of(owner, base)
    if kind is None:
        return False
    # The question-answering loss is a softmax over all positions.
    if kind == ANSWER_HEAD and not state_of(base).options.always_skips:
        set_options(base, padding_is_read=True)
    if not hasattr(cls, "_stock_head"):
        head.__class__ = subclass(cls, head_mixin, owner)
    head_state(head).ignores_padding |= ignores_padding
    return True
