"""Why a call of `generate` cannot use our step, and goes to the stock code."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from torch import nn

from .... import compat
from ....compat import DynamicModule as Module
from ....compat import children, has_hooks, is_unpatched
from ....engine import fusable
from ....engine.stack import Stack
from ....generation.cache import uncached_reason
from ....ops.host import read_obstacle
from .. import calls
from ..calls import CACHE_NAMES
from ..family import SEQ2SEQ, Arguments, are_stock
from ..seq2seq_stacks import is_fused_stack, stack_of
from .source import embeddings_of

if TYPE_CHECKING:
    from transformers import GenerationConfig

# Model arguments that the step handles, or that have served the encoder already.
_COVERED = {
    *("encoder_outputs", "attention_mask", "use_cache", "inputs_embeds", "labels", "streamer"),
    *("num_items_in_batch", *CACHE_NAMES),
}


def settings_obstacle(
    head: Module, config: "GenerationConfig", arguments: Arguments, served: Collection[str]
) -> str | None:
    """`served` names the further arguments that the step takes care of in this call."""
    if getattr(config, "return_token_timestamps", False) and "output_attentions" not in served:
        return "word times were asked for with stock's scores or weights, or from custom code"
    given = {name: x for name, x in arguments.items() if x is not None and x is not False}
    for stock in (
        head._stock_head,
        getattr(head.base_model.decoder, "_stock_model", head._stock_head),
    ):
        if reason := calls.uncovered_argument(stock, given, {*_COVERED, *served}):
            return reason
    if (config.output_attentions and "output_attentions" not in served) or (
        config.output_hidden_states
    ):
        return "attention weights or hidden states were asked for"
    cache = next((arguments[name] for name in CACHE_NAMES if name in arguments), None)
    if cache is None or not config.use_cache:
        return "use_cache is off"
    if config.cache_implementation or compat.is_users_cache(cache):
        return "a particular cache was asked for"
    if config.is_assistant or config.prefill_chunk_size:
        return "it assists another model, or takes its prompt in chunks"
    memory, mask = arguments["encoder_outputs"][0], arguments.get("attention_mask")
    if memory.device.type not in ("cpu", "cuda") or memory.dim() != 3 or not memory.numel():
        return "the encoder's output is empty, or on neither the CPU nor CUDA"
    return read_obstacle(memory) or (
        None if mask is None or mask.dim() == 2 else "attention_mask is not (batch, length)"
    )


def decoder_of(
    head: Module, config: "GenerationConfig", rows: int, arguments: Arguments
) -> Stack | str:
    """The decoder, if our step can stand in for a call of the whole model."""
    base, family = head.base_model, SEQ2SEQ[head._stock_head.__module__]
    decoder, module_name = base.decoder, head._stock_head.__module__
    if not is_fused_stack(decoder) or has_hooks(decoder):
        return "the decoder is custom or has hooks"
    if base is not head and not are_stock(module_name, base):
        return "the base model is custom or has hooks"
    if not is_unpatched(head._stock_head) or compat.is_watched(head):
        return "the model's forward is custom or has hooks"
    if any(module.training for module in decoder.modules()):
        return "the decoder is in training mode"
    for module in embeddings_of(decoder):
        plain = fusable.is_fusable(module, nn.Embedding, nn.Dropout, *fusable.LAYER_NORMS)
        if not (plain or are_stock(module_name, module)):
            return "an embedding is custom or has hooks"
    if reason := fusable.foreign_reason([fusable.linear(children(head)[family.output_layer])]):
        return reason
    if config.max_length - 1 > family.positions(decoder):
        return "max_length is beyond the table of positions"
    memory, mask = arguments["encoder_outputs"][0], arguments.get("attention_mask")
    if len(memory) != rows:
        return "there are not as many sources as prompts"
    if family.masks_source and mask is not None and mask.shape != memory.shape[:2]:
        return "attention_mask is not that of the encoder's output"
    if isinstance(stack := stack_of(decoder), str):
        return stack
    return stack.spec.padded_reason or uncached_reason(stack.bind(stack.variant, None)) or stack
