"""An encoder-decoder's head, which reads the masks once and scores no padding."""

import inspect
import math
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from ..._compat import ASSISTED_SEARCH, SEARCH_METHODS, has_hooks, has_own_forward, is_unpatched
from ...engine import fusable
from ...engine.layout import up_to_the_last
from ...ops.host import download, read_obstacle, upload
from ..subclassing import forward_owner, subclass
from . import generating
from .family import Seq2Seq, family_of
from .heads import READS
from .seq2seq_stacks import Reads

# These may score the padding of their last stack.
_READERS = ("ForQuestionAnswering", "ForSequenceClassification", "ForTokenClassification")
_CACHE_ARGUMENTS = {"use_cache", *generating.CACHE_NAMES}
_MASKS = ("attention_mask", "decoder_attention_mask")


def _passes_reads_on(head: Any) -> bool:
    """Whether a keyword argument is sure to reach our two stacks, which take it out."""
    base = head.base_model
    if base is not head and (
        family_of(type(base)) is None or has_own_forward(base) or not is_unpatched(type(base))
    ):
        return False
    stacks = (base.encoder, base.decoder)
    return all(hasattr(type(one), "_decodes") and not has_own_forward(one) for one in stacks)


def _read(head: Any, family: Seq2Seq, arguments: dict[str, Any]) -> Reads:
    labels, base = arguments.get("labels"), head.base_model
    if not (base.encoder._skip_padding and base.decoder._skip_padding):
        return Reads()
    names = _MASKS if family.masks_source else _MASKS[1:]
    masks = [m for m in map(arguments.get, names) if isinstance(m, Tensor) and m.dim() == 2]
    given = masks if labels is None else [*masks, labels]
    read = download(*given) if given and read_obstacle(given[0]) is None else given
    copies = tuple(zip(masks, read))
    if labels is None or labels.dim() != 2:
        return Reads(copies)
    # A position with no label may still be a prompt, which later ones read.
    scored = read[-1] != -100
    return Reads(copies, ~up_to_the_last(scored), scored)


def _positions_to_score(head: Any, family: Seq2Seq, arguments: Any, reads: Reads) -> Tensor | None:
    """(batch, length) on the CPU, if the output layer can be spared the padding unnoticed."""
    scored, base, mask = reads.scored, head.base_model, arguments.get("decoder_attention_mask")
    if not isinstance(scored, Tensor) or read_obstacle(scored) or base.decoder._padding_is_read:
        return None
    ids = arguments.get("decoder_input_ids")
    if any(x is not None and x.shape != scored.shape for x in (ids, mask)):
        return None
    if "decoder_inputs_embeds" in arguments or scored.shape[1] > vars(head).get(
        "max_target_positions", math.inf
    ):
        return None
    if arguments.get("output_hidden_states", head.config.output_hidden_states):
        return None
    if has_hooks(base.decoder) or (base is not head and has_hooks(base)):
        return None
    if fusable.foreign_reason([fusable.linear(getattr(head, family.output_layer))]):
        return None
    padding: Any = reads.unlabelled if mask is None else reads.padding(mask)
    kept = ~padding | scored
    return None if kept.all() else kept


def _narrowed(head: Any, family: Seq2Seq, arguments: Any, reads: Reads, kept: Tensor) -> Any:
    """Run the stock `forward` on the kept positions, and on one other that stands for the rest."""
    labels, flat = arguments["labels"], kept.flatten()
    rows = torch.cat([flat.nonzero()[:, 0], (~flat).nonzero()[:1, 0]])
    places = torch.where(flat, flat.cumsum(0) - 1, len(rows) - 1)
    device = next(head.base_model.decoder.parameters()).device
    rows, places = upload(torch.cat([rows, places]), device).split([len(rows), len(places)])
    if "decoder_input_ids" not in arguments:
        arguments["decoder_input_ids"] = family.shift(head, labels)
    changes = {
        "labels": upload(labels, device).flatten()[rows, None],
        READS: reads._replace(rows=rows),
    }
    output = head._stock_head.forward(head, **arguments | changes | {"return_dict": True})
    output.logits = output.logits[:, 0].index_select(0, places).unflatten(0, kept.shape)
    return output if arguments.get("return_dict", head.config.return_dict) else output.to_tuple()


@cache
def head_mixin(original: Any) -> type:
    owner = forward_owner(original)
    family, names = family_of(owner), [*inspect.signature(owner.forward).parameters][1:]

    @wraps(owner.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (output := generating.continued(kwargs)) is not None:
            return output
        if not (is_unpatched(original) and _passes_reads_on(self)):
            return original.forward(self, *args, **kwargs)
        given = dict(zip(names, args)) | kwargs
        arguments = {name: value for name, value in given.items() if value is not None}
        # As in BART, a loss comes without a cache, unless the call itself asks for one.
        if ("labels" in arguments or self.training) and not arguments.keys() & _CACHE_ARGUMENTS:
            arguments["use_cache"] = False
        reads = _read(self, family, arguments)
        if (kept := _positions_to_score(self, family, arguments, reads)) is not None:
            return _narrowed(self, family, arguments, reads, kept)
        return original.forward(self, **arguments | {READS: reads})

    def releasing(name: str) -> Any:
        """For the methods after which the memory is better used for something else."""

        @wraps(getattr(original, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = getattr(original, name)(self, *args, **kwargs)
            if name != "train" or self.training:
                generating.release(self)
            return result

        return method

    members = {name: generating.search_method(original, name) for name in SEARCH_METHODS}
    members[ASSISTED_SEARCH] = generating.assisted_method(original)
    members |= {name: releasing(name) for name in ("train", "_apply")}
    return type("GeneratingHead", (), {"forward": forward, "_stock_head": owner, **members})


def convert_head(model: Any) -> str | None:
    """For any model of such a family, after its stacks. Returns what is left alone, if any is."""
    cls, stacks = type(model), [m for m in model.modules() if hasattr(type(m), "_decodes")]
    owner = forward_owner(cls)
    family = family_of(owner)
    if not stacks or hasattr(cls, "_stock_head"):
        return None
    if isinstance(family, Seq2Seq) and owner.__name__ == family.head:
        model.__class__ = subclass(cls, head_mixin, cls)
    elif any(ancestor.__name__.endswith(_READERS) for ancestor in cls.__mro__):
        stacks[-1]._padding_is_read = True
    elif isinstance(family, Seq2Seq) and owner.__name__.endswith("ForCausalLM"):
        return "a decoder without an encoder runs its original forward"
    elif any(getattr(family_of(one), "head", None) == one.__name__ for one in cls.__mro__):
        return "it has its own forward, so its generate runs the stock code"
    return None
