"""An encoder-decoder's head, which reads the masks once and scores no padding."""

import inspect
import math
import sys
from functools import cache, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat import ASSISTED_SEARCH, SEARCH_METHODS, has_hooks, is_unpatched
from ...engine import fusable
from ...engine.layout import up_to_the_last
from ...ops import routing
from ...ops.host import download, read_obstacle, upload
from ..subclassing import forward_owner, subclass
from . import generating
from .family import Seq2Seq, family_of
from .ignoring_padding import drop_labels
from .reads import IGNORE, READS, as_asked
from .seq2seq_stacks import Reads, passes_reads_on
from .word_loss import word_loss

# These may score the padding of their last stack.
_READERS = ("ForQuestionAnswering", "ForSequenceClassification", "ForTokenClassification")
_CACHE_ARGUMENTS = {"use_cache", *generating.CACHE_NAMES}
_LEFT_TO_STOCK = (*_CACHE_ARGUMENTS, "decoder_inputs_embeds")
_MASKS = ("attention_mask", "decoder_attention_mask")


def _read(head: Any, family: Seq2Seq, arguments: dict[str, Any], fused: bool) -> Reads:
    labels, base = arguments.get("labels"), head.base_model
    if not (fused or (base.encoder._skip_padding and base.decoder._skip_padding)):
        return Reads()
    names = _MASKS if family.masks_source else _MASKS[1:]
    masks = [m for m in map(arguments.get, names) if isinstance(m, Tensor) and m.dim() == 2]
    given = masks if labels is None else [*masks, labels]
    read = download(*given) if given and read_obstacle(given[0]) is None else given
    copies = tuple(zip(given, read))
    if labels is None or labels.dim() != 2:
        return Reads(copies)
    # A position with no label may still be a prompt, which later ones read.
    scored = read[-1] != IGNORE
    return Reads(copies, ~up_to_the_last(scored), scored)


def _can_score(head: Any, family: Seq2Seq, arguments: Any, reads: Reads) -> bool:
    """Whether the output layer and the loss can be ours unnoticed."""
    scored = reads.scored
    if not isinstance(scored, Tensor) or not scored.numel():
        return False
    for name in ("decoder_input_ids", "decoder_attention_mask"):
        if name in arguments and arguments[name].shape != scored.shape:
            return False
    if any(arguments.get(name, False) is not False for name in _LEFT_TO_STOCK):
        return False
    too_long = scored.shape[1] > vars(head).get("max_target_positions", math.inf)
    output_layer = fusable.linear(getattr(head, family.output_layer))
    return not too_long and not fusable.foreign_reason([output_layer])


def _sees_the_decoder(head: Any, arguments: Any, reads: Any) -> bool:
    """Whether its output has to come whole."""
    base = head.base_model
    if read_obstacle(reads.scored) or has_hooks(base.decoder) or base.decoder._padding_is_read:
        return True
    states = arguments.get("output_hidden_states", head.config.output_hidden_states)
    return bool(states) or (base is not head and has_hooks(base))


def _decode(head: Any, family: Seq2Seq, arguments: dict[str, Any], reads: Reads) -> Any:
    """What the output layer takes, and the other fields of the head's output."""
    arguments = arguments | {"return_dict": True, READS: reads}
    labels = arguments.pop("labels")
    if "decoder_input_ids" not in arguments:
        arguments["decoder_input_ids"] = family.shift(head, labels)
    if family.body is None:
        output = head.base_model(**arguments)
    else:
        body = getattr(sys.modules[head._stock_head.__module__], family.body)
        output = body.forward(head, **arguments)
    fields = dict(output)
    return family.before_output(head, fields.pop("last_hidden_state")), fields


def _with_fused_loss(head: Any, family: Seq2Seq, arguments: Any, reads: Any) -> dict[str, Any]:
    labels = reads.on_host(arguments["labels"])
    if chosen := not _sees_the_decoder(head, arguments, reads) and bool(reads.scored.any()):
        reads = reads._replace(positions=reads.scored.flatten().nonzero()[:, 0])
        labels = labels[reads.scored]
    hidden, fields = _decode(head, family, arguments, reads)
    output_layer = getattr(head, family.output_layer)
    loss = word_loss(hidden, output_layer, labels, chosen, family.logits_bias(head))
    return {"loss": loss, **fields}


def _with_logits(head: Any, family: Seq2Seq, arguments: Any, reads: Any) -> dict[str, Any] | None:
    """Score the real positions, and a row of zeros that stands for the rest, if there is any."""
    mask = arguments.get("decoder_attention_mask")
    kept = (~(reads.unlabelled if mask is None else reads.padding(mask)) | reads.scored).flatten()
    if kept.all() or not kept.any():
        return None
    positions = kept.nonzero()[:, 0]
    hidden, fields = _decode(head, family, arguments, reads._replace(positions=positions))
    logits = fusable.logits(getattr(head, family.output_layer), F.pad(hidden, (0, 0, 0, 1)))
    if (bias := family.logits_bias(head)) is not None:
        logits = logits + bias
    labels = F.pad(reads.on_host(arguments["labels"]).flatten()[positions], (0, 1), value=IGNORE)
    places = torch.where(kept, kept.cumsum(0) - 1, len(positions))
    labels, places = upload(torch.cat([labels, places]), logits.device).split(
        [len(labels), len(kept)]
    )
    everywhere = logits.index_select(0, places).unflatten(0, reads.scored.shape)
    return {"loss": F.cross_entropy(logits, labels), "logits": everywhere, **fields}


def _forward(head: Any, original: Any, family: Seq2Seq, arguments: dict[str, Any]) -> Any:
    from transformers.modeling_outputs import Seq2SeqLMOutput

    labelled = "labels" in arguments
    # As in BART, a loss comes without a cache, unless the call itself asks for one.
    if (labelled or head.training) and not arguments.keys() & _CACHE_ARGUMENTS:
        arguments["use_cache"] = False
    if labelled and head._ignores_padding and "decoder_attention_mask" in arguments:
        if not arguments.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
            arguments["decoder_input_ids"] = family.shift(head, arguments["labels"])
        drop_labels(arguments, "decoder_attention_mask")
    fused = labelled and head._fused_loss and head.training
    reads, fields = arguments.pop(READS, None) or _read(head, family, arguments, fused), None
    if not _can_score(head, family, arguments, reads):
        if fused:
            reason = (
                "a cache, embeddings or unusual labels were given, or the output layer is custom"
            )
            routing.note("loss", "transformers", reason)
    elif fused:
        fields = _with_fused_loss(head, family, arguments, reads)
    elif not _sees_the_decoder(head, arguments, reads):
        fields = _with_logits(head, family, arguments, reads)
    if fields is None:
        return original.forward(head, **arguments | {READS: reads})
    return as_asked(Seq2SeqLMOutput(**fields), head, arguments)


@cache
def head_mixin(original: Any) -> type:
    owner = forward_owner(original)
    family, names = family_of(owner), [*inspect.signature(owner.forward).parameters][1:]

    @wraps(owner.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (output := generating.continued(kwargs)) is not None:
            return output
        if not (is_unpatched(original) and passes_reads_on(self)):
            return original.forward(self, *args, **kwargs)
        given = dict(zip(names, args)) | kwargs
        arguments = {name: value for name, value in given.items() if value is not None}
        return _forward(self, original, family, arguments)

    def releasing(name: str) -> Any:
        """For the methods after which the memory is better used for something else."""

        @wraps(getattr(original, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = getattr(original, name)(self, *args, **kwargs)
            if name != "train" or self.training:
                generating.release(self)
            return result

        return method

    members: dict[str, Any] = {
        name: generating.search_method(original, name) for name in SEARCH_METHODS
    }
    members[ASSISTED_SEARCH] = generating.assisted_method(original)
    members |= {name: releasing(name) for name in ("train", "_apply")}
    # Settings, which `accelerate` may override on the instance. No call changes them.
    members |= {"_fused_loss": False, "_ignores_padding": False}
    return type("GeneratingHead", (), {"forward": forward, "_stock_head": owner, **members})


def convert_head(model: Any, ignores_padding: bool, fused_loss: bool) -> str | None:
    """For any model of such a family, after its stacks. Returns what is left alone, if any is."""
    cls, stacks = type(model), [m for m in model.modules() if hasattr(type(m), "_decodes")]
    owner = forward_owner(cls)
    family = family_of(owner)
    if not stacks:
        return None
    if isinstance(family, Seq2Seq) and owner.__name__ == family.head:
        if not hasattr(cls, "_stock_head"):
            model.__class__ = subclass(cls, head_mixin, cls)
        if ignores_padding:
            model._ignores_padding = True
        if fused_loss:
            model._fused_loss = True
    elif any(ancestor.__name__.endswith(_READERS) for ancestor in cls.__mro__):
        stacks[-1]._padding_is_read = not stacks[-1]._always_skips
    elif isinstance(family, Seq2Seq) and owner.__name__.endswith("ForCausalLM"):
        return "a decoder without an encoder runs its original forward"
    elif any(getattr(family_of(one), "head", None) == one.__name__ for one in cls.__mro__):
        return "it has its own forward, so its generate runs the stock code"
    return None
