"""Task heads: which of them read the padding, and which can tell their stacks what they read."""

from torch import nn

from ....compat import DynamicModule as Module
from ....engine.state import set_options, state_of
from ...subclassing import forward_owner, original_of, subclass
from ..encoder import is_fused_decoder, is_fused_encoder
from ..family import ENCODERS, SEQ2SEQ
from ..seq2seq_stacks import is_fused_stack
from . import decoder, seq2seq
from .encoder import ANSWER_HEAD, LANGUAGE_HEADS, TOKEN_HEADS, first_token_heads, head_mixin
from .state import HEAD_ATTRIBUTE, head_state

# On an encoder-decoder, these may score the padding of their last stack.
_LAST_STACK_READERS = (ANSWER_HEAD, "ForSequenceClassification", "ForTokenClassification")


def has_fused_loss(module: nn.Module) -> bool:
    return HEAD_ATTRIBUTE in vars(module) and head_state(module).fused_loss


def set_loss_options(
    head: nn.Module, label_smoothing: float | None, predicts_tokens: bool | None
) -> None:
    """For a head that `has_fused_loss`. None keeps a setting as it is."""
    state = head_state(head)
    if predicts_tokens is not None:
        state.predicts_tokens = bool(predicts_tokens)
    if label_smoothing is not None:
        state.label_smoothing = float(label_smoothing)
    if state.predicts_tokens:
        from . import outputs  # noqa: F401 (a compiler could not trace its first import)


def _is_known(cls: type) -> bool:
    """Whether we know which padded positions this class of transformers reads."""
    name = cls.__name__
    if (family := ENCODERS.get(cls.__module__)) is not None and not family.is_decoder:
        named = name in (*family.first_token_heads, *family.masking_heads)
        return named or name.endswith((*TOKEN_HEADS, ANSWER_HEAD))
    if (seq2seq_family := SEQ2SEQ.get(cls.__module__)) is not None:
        return name == seq2seq_family.head or name.endswith(
            (*_LAST_STACK_READERS, "Model", "Wrapper")
        )
    return False


def _may_read_any_padding(cls: type) -> bool:
    """A head of transformers does unless it is known not to, and so may a subclass of it.

    A causal head, for one, predicts the first token of a left-padded row from its padding.
    """
    theirs = [one for one in cls.__mro__ if one.__module__.startswith("transformers.")]
    heads = [one for one in theirs if "forward" in vars(one) and original_of(one) is None]
    return not all(map(_is_known, heads))


def _note_what_is_read(model: Module, owner: type, is_qa_head: bool, scores_tokens: bool) -> None:
    """On an encoder. Several heads may share one, so no head takes back what another reads."""
    base = model.base_model
    always, pools_all = state_of(base).options.always_skips, False
    if owner.__name__ in first_token_heads(owner):
        pools_all = ENCODERS[owner.__module__].pooling(model) == "all"
    # The question-answering loss is a softmax over all positions.
    if pools_all or (is_qa_head and not always):
        set_options(base, padding_is_read=True)
    if not (scores_tokens or (is_qa_head and always)):
        set_options(base, first_is_read=True)


def convert_head(model: Module, ignores_padding: bool, fused_loss: bool) -> str | None:
    """For any model of transformers, after its stacks. Returns what is left alone, if anything."""
    stacks = [one for one in model.modules() if is_fused_encoder(one) or is_fused_stack(one)]
    cls, base, owner = type(model), model.base_model, forward_owner(type(model))
    if not stacks:
        return None
    decoders = [*filter(is_fused_decoder, stacks)]
    if base in decoders and decoder.convert(model, ignores_padding):
        return None
    for stack in decoders if model.can_generate() else ():
        set_options(stack, padding_is_read=True, cache_is_read=True)
    for stack in stacks if _may_read_any_padding(cls) else ():
        set_options(stack, padding_is_read=True)

    name, seq2seq_family = owner.__name__, SEQ2SEQ.get(owner.__module__)
    is_stock_head = seq2seq_family is not None or owner.__module__ in ENCODERS
    is_qa_head = any(ancestor.__name__.endswith(ANSWER_HEAD) for ancestor in cls.__mro__)
    scores_tokens = is_stock_head and name.endswith(TOKEN_HEADS)
    is_lm_head = seq2seq_family is not None and name == seq2seq_family.head
    passes_reads = ignores_padding and (scores_tokens or (is_stock_head and is_qa_head))
    if base is not model and is_fused_encoder(base):
        _note_what_is_read(model, owner, is_qa_head, scores_tokens)
        passes_reads = passes_reads or scores_tokens or name in first_token_heads(owner)
    elif any(ancestor.__name__.endswith(_LAST_STACK_READERS) for ancestor in cls.__mro__):
        last = state_of(stacks[-1]).options
        set_options(stacks[-1], padding_is_read=last.padding_is_read or not last.always_skips)

    if passes_reads or is_lm_head:
        if not hasattr(cls, "_stock_head"):
            mixin, of = (seq2seq.head_mixin, cls) if is_lm_head else (head_mixin, owner)
            model.__class__ = subclass(cls, mixin, of)
        state = head_state(model)
        state.ignores_padding |= ignores_padding
        state.fused_loss |= fused_loss and (is_lm_head or name.endswith(LANGUAGE_HEADS))
    elif ignores_padding and is_qa_head and not is_stock_head:
        return "it has its own forward, which must itself keep the padding out of its softmax"
    elif seq2seq_family is not None and name.endswith("ForCausalLM"):
        return "a decoder without an encoder runs its original forward"
    elif any(
        one.__name__ == getattr(SEQ2SEQ.get(one.__module__), "head", "") for one in cls.__mro__
    ):
        return "it has its own forward, so its generate runs the stock code"
    return None
