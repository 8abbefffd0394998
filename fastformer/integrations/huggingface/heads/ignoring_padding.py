"""The heads of transformers under `skip_padding="always"`, where no padding counts."""

import torch
from torch import Tensor, nn

from ....compat import DynamicModule as Module
from ....engine.layout import up_to_the_last
from ..family import Arguments, Seq2Seq, family_of
from ..reads import IGNORE, READS, Seq2SeqReads
from ..seq2seq_stacks import passes_reads_on
from .state import as_asked

_POSITIONS = ("start_positions", "end_positions")


def _padding(mask: object, like: Tensor) -> Tensor | None:
    if isinstance(mask, Tensor) and mask.shape == like.shape:
        return mask.to(like.device) == 0
    return None


def drop_labels(arguments: Arguments, mask_name: str) -> None:
    """Take the labels off the padding."""
    labels = arguments.get("labels")
    if labels is not None and (padding := _padding(arguments.get(mask_name), labels)) is not None:
        arguments["labels"] = labels.masked_fill(padding, IGNORE)


def _off_the_padding(positions: Tensor, padding: Tensor) -> Tensor:
    """Their loss passes over a position beyond the end."""
    positions, length = positions.to(padding.device).reshape(-1, 1), padding.shape[1]
    return positions.masked_fill(padding.gather(1, positions.clamp(0, length - 1)), length)[:, 0]


def _answer_mask(head: Module, original: type[nn.Module], arguments: Arguments) -> Tensor | None:
    """That of the positions which get logits."""
    mask = arguments.get("attention_mask")
    if not isinstance(family_of(original), Seq2Seq):
        return mask
    if arguments.get("decoder_attention_mask") is not None:
        return arguments["decoder_attention_mask"]
    if any(arguments.get(f"decoder_{name}") is not None for name in ("input_ids", "inputs_embeds")):
        return None
    # The decoder is then given the source, and being causal it can do without the end of it.
    if isinstance(mask, Tensor) and mask.dim() == 2 and passes_reads_on(head):
        arguments[READS] = Seq2SeqReads(unlabelled=~up_to_the_last(mask != 0), scored=mask != 0)
    return mask


def answer(head: Module, original: type[nn.Module], arguments: Arguments) -> object:
    """A question-answering head's `forward`, with the dtype's minimum at padded positions."""
    from transformers.loss.loss_utils import ForQuestionAnsweringLoss

    if (mask := _answer_mask(head, original, arguments)) is None:
        return original.forward(head, **arguments)
    # The positions stay, since some heads go by them. The loss that they bring is replaced.
    output = original.forward(head, **arguments | {"return_dict": True})
    if (padding := _padding(mask, output.start_logits)) is not None:
        least = torch.finfo(output.start_logits.dtype).min
        logits = [x.masked_fill(padding, least) for x in (output.start_logits, output.end_logits)]
        output.start_logits, output.end_logits = logits
        if output.loss is not None:
            positions = [_off_the_padding(arguments[name], padding) for name in _POSITIONS]
            # A decoder's head is written in a module that all such families share.
            family = family_of(original) or family_of(type(head))
            if getattr(family, "uses_loss_function", False):
                count = arguments.get("num_items_in_batch")
                output.loss = head.loss_function(*logits, *positions, num_items_in_batch=count)
            else:
                output.loss = ForQuestionAnsweringLoss(*logits, *positions)
    return as_asked(output, head, arguments)
