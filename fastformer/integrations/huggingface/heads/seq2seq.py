"""An encoder-decoder's head, which reads the masks once and scores no padding."""

import math
import sys
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ....compat import ASSISTED_SEARCH, SEARCH_METHODS, has_hooks, is_unpatched
from ....compat import DynamicModule as Module
from ....engine import fusable
from ....engine.layout import up_to_the_last
from ....engine.state import state_of
from ....generation.idle import release_searches
from ....ops.host import download, read_obstacle, upload
from ...subclassing import forward_owner
from .. import calls, generate
from ..family import SEQ2SEQ, Arguments, Seq2Seq
from ..generate.whisper import whisper_methods
from ..reads import IGNORE, READS, Seq2SeqReads
from ..seq2seq_stacks import passes_reads_on
from .ignoring_padding import drop_labels
from .rescoring import call_altered_head, call_and_rescore
from .state import as_asked, fuses_loss, head_state, unpickle, warn_of_logits
from .vocabulary_loss import head_output, targets_of, vocabulary_loss

_CACHE_ARGUMENTS = {"use_cache", *calls.CACHE_NAMES}
_LEFT_TO_STOCK = (*_CACHE_ARGUMENTS, "decoder_inputs_embeds")
_MASKS = ("attention_mask", "decoder_attention_mask")


def _read(head: Module, family: Seq2Seq, arguments: Arguments, fused: bool) -> Seq2SeqReads:
    labels, stacks = arguments.get("labels"), (head.base_model.encoder, head.base_model.decoder)
    if not (fused or any(state_of(stack).options.skip_padding for stack in stacks)):
        return Seq2SeqReads()
    names = _MASKS if family.masks_source else _MASKS[1:]
    masks = [m for m in map(arguments.get, names) if isinstance(m, Tensor) and m.dim() == 2]
    given = masks if labels is None else [*masks, labels]
    read = download(*given) if given and read_obstacle(given[0]) is None else given
    copies = tuple(zip(given, read))
    if labels is None or labels.dim() != 2:
        return Seq2SeqReads(copies)
    # A position with no label may still be a prompt, which later ones read.
    scored = read[-1] != IGNORE
    return Seq2SeqReads(copies, ~up_to_the_last(scored), scored)


def _scoring_obstacle(
    head: Module, family: Seq2Seq, arguments: Arguments, scored: Tensor
) -> str | None:
    """Why someone would notice if the output layer and the loss were ours."""
    for name in ("decoder_input_ids", "decoder_attention_mask"):
        if name in arguments and arguments[name].shape != scored.shape:
            return f"{name} and the labels differ in shape"
    for name in _LEFT_TO_STOCK:
        if arguments.get(name, False) is not False:
            return f"{name} was given"
    if not (family.heeds_return_dict or head.config.return_dict):
        return "the config's return_dict=False leaves the base model's outputs without names"
    if not scored.numel() or scored.shape[1] > vars(head).get("max_target_positions", math.inf):
        return "the labels are empty or too long"
    return fusable.foreign_reason([fusable.linear(getattr(head, family.output_layer))])


def _sees_the_decoder(head: Module, arguments: Arguments, scored: Tensor) -> bool:
    """Whether its output has to come whole."""
    base = head.base_model
    if read_obstacle(scored) or has_hooks(base.decoder) or (base is not head and has_hooks(base)):
        return True
    states = calls.option(head, arguments, "output_hidden_states")
    return states is not False or state_of(base.decoder).options.padding_is_read


def _decode(
    head: Module, family: Seq2Seq, arguments: Arguments, reads: Seq2SeqReads
) -> tuple[Tensor, Arguments]:
    """What the output layer takes, and the other fields of the head's output."""
    arguments = arguments | {"return_dict": True, READS: reads}
    labels = arguments.pop("labels")
    if "decoder_input_ids" not in arguments:
        arguments["decoder_input_ids"] = family.shift(head, labels)
    if family.headless_class is None:
        output = head.base_model(**arguments)
    else:
        headless = getattr(sys.modules[head._stock_head.__module__], family.headless_class)
        output = headless.forward(head, **arguments)
    fields, scale = dict(output), family.output_scale(head)
    hidden = fields.pop("last_hidden_state")
    return hidden if scale == 1 else hidden * scale, fields


def _with_fused_loss(
    head: Module, family: Seq2Seq, arguments: Arguments, reads: Seq2SeqReads
) -> object:
    from transformers.modeling_outputs import Seq2SeqLMOutput

    labels, scored = reads.on_host(arguments["labels"]), reads.scored
    assert scored is not None
    targets = targets_of(head, labels, arguments)
    if not _sees_the_decoder(head, arguments, scored) and bool(scored.any()):
        positions = scored.flatten().nonzero()[:, 0]
        reads = reads._replace(positions=positions)
        targets = targets._replace(chosen=(positions, labels[scored]))
    hidden, fields = _decode(head, family, arguments, reads)
    bias = family.logits_bias(head)
    loss, tokens = vocabulary_loss(head, family.output_layer, hidden, targets, bias)
    return head_output(head, Seq2SeqLMOutput(loss=loss, **fields), tokens, arguments)


def _with_logits(
    head: Module, family: Seq2Seq, arguments: Arguments, reads: Seq2SeqReads
) -> Arguments | None:
    """Score the real positions, and a row of zeros that stands for the rest, if there is any."""
    padding, scored = reads.padding(arguments.get("decoder_attention_mask")), reads.scored
    assert scored is not None and reads.unlabelled is not None
    skips = state_of(head.base_model.decoder).options.skips
    if not skips or _sees_the_decoder(head, arguments, scored):
        return None
    kept = (~(reads.unlabelled if padding is None else padding) | scored).flatten()
    if kept.all() or not kept.any():
        return None
    positions = kept.nonzero()[:, 0]
    hidden, fields = _decode(head, family, arguments, reads._replace(positions=positions))
    logits = fusable.logits(getattr(head, family.output_layer), F.pad(hidden, (0, 0, 0, 1)))
    if (bias := family.logits_bias(head)) is not None:
        logits = logits + bias
    labels = F.pad(reads.on_host(arguments["labels"]).flatten()[positions], (0, 1), value=IGNORE)
    row_of_position = torch.where(kept, kept.cumsum(0) - 1, len(positions))
    both = upload(torch.cat([labels, row_of_position]), logits.device)
    labels, row_of_position = both.split([len(labels), len(kept)])
    everywhere = logits.index_select(0, row_of_position).unflatten(0, scored.shape)
    return {"loss": F.cross_entropy(logits, labels), "logits": everywhere, **fields}


def _forward(
    head: Module, original: type[nn.Module], family: Seq2Seq, arguments: Arguments
) -> object:
    from transformers.modeling_outputs import Seq2SeqLMOutput

    labelled = "labels" in arguments
    # As in BART, a loss comes without a cache, unless the call itself asks for one.
    if (labelled or head.training) and not arguments.keys() & _CACHE_ARGUMENTS:
        arguments["use_cache"] = False
    if labelled and head_state(head).ignores_padding and "decoder_attention_mask" in arguments:
        if not arguments.keys() & {"decoder_input_ids", "decoder_inputs_embeds"}:
            arguments["decoder_input_ids"] = family.shift(head, arguments["labels"])
        drop_labels(arguments, "decoder_attention_mask")
    fused = fuses_loss(head, arguments)
    reads = arguments.pop(READS, None) or _read(head, family, arguments, fused)
    obstacle: str | None = "the labels are not (batch, length)"
    if reads.scored is not None:
        obstacle = _scoring_obstacle(head, family, arguments, reads.scored)
    if fused and obstacle is None:
        return _with_fused_loss(head, family, arguments, reads)
    if fused and obstacle is not None:
        warn_of_logits(head, obstacle)

    def with_logits(given: Arguments) -> Any:
        fields = _with_logits(head, family, given, reads) if obstacle is None else None
        if fields is None:
            return original.forward(head, **given | {READS: reads})
        return as_asked(Seq2SeqLMOutput(**fields), head, given)

    return call_and_rescore(head, original, with_logits, arguments)


def head_mixin(original: type[nn.Module]) -> type:
    owner = forward_owner(original)
    family, names = SEQ2SEQ[owner.__module__], calls.parameter_names(owner.forward)

    @wraps(owner.forward)
    def forward(self: Module, *args: object, **kwargs: Any) -> object:
        if (output := generate.continued(kwargs)) is not None:
            return output
        generate.note_if_bypassed(self, kwargs)
        arguments = calls.by_name(names, args, kwargs)
        if arguments is not None and is_unpatched(original) and passes_reads_on(self):
            return _forward(self, original, family, calls.without_nones(arguments))
        if arguments is None:
            return original.forward(self, *args, **kwargs)
        return call_altered_head(self, original, args, kwargs, arguments)

    @wraps(original.train)
    def train(self: Module, *args: Any, **kwargs: Any) -> object:
        original.train(self, *args, **kwargs)
        if self.training:  # which has a better use for the searches' memory
            release_searches(self)
        return self

    members = {"forward": forward, "__setstate__": unpickle, "_stock_head": owner}
    members |= {name: generate.search_method(original, name) for name in SEARCH_METHODS}
    members["train"] = train
    members[ASSISTED_SEARCH] = generate.assisted_method(original)
    if family.transcribes:
        members |= whisper_methods(original)
    return type("GeneratingHead", (), members)
