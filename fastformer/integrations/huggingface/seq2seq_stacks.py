"""The `forward` of an encoder-decoder's two stacks, for any family."""

from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from ...compat import DynamicModule as Module
from ...compat import children, has_own_forward, is_unpatched
from ...engine import fusable, old_pickles
from ...engine.context import Memory, Request
from ...engine.layout import Batch, padded
from ...engine.lower import Variant
from ...engine.packing import lay_out
from ...engine.run import run_stack
from ...engine.spec import StackSpec, attentions
from ...engine.stack import Stack, Stacks, prepare
from ...engine.state import state_of
from ...ops import routing
from ...ops.host import upload
from . import calls
from .calls import option
from .family import SEQ2SEQ, Arguments, Seq2Seq, family_of
from .layers import describe_layers, model_obstacle
from .reads import READS, Seq2SeqReads
from .transcription import transcription_with

# Among a decoder's warnings: the stock search has drawn one, so its steps need none of their own.
STOCK_SEARCH = "stock search"
_COVERED = {
    *("input_ids", "input_features", "inputs_embeds", "attention_mask"),
    *("encoder_hidden_states", "encoder_attention_mask", "use_cache", "num_items_in_batch"),
    *("output_hidden_states", "output_attentions", "return_dict"),
}


def _family(model: Module) -> Seq2Seq:
    return SEQ2SEQ[model._stock_model.__module__]


def is_fused_stack(module: object) -> bool:
    return hasattr(type(module), "_decodes")


def passes_reads_on(head: Module) -> bool:
    """Whether a keyword argument is sure to reach our two stacks, which take it out."""
    base = head.base_model
    if base is not head and (
        family_of(type(base)) is None or has_own_forward(base) or not is_unpatched(type(base))
    ):
        return False
    return all(
        is_fused_stack(one) and not has_own_forward(one) for one in (base.encoder, base.decoder)
    )


def _describe(model: Module) -> StackSpec | str:
    module_name, family = model._stock_model.__module__, _family(model)
    layers = describe_layers(children(model)[family.layers], family.describe_layer, module_name)
    if isinstance(layers, str):
        return layers
    if isinstance(bias := family.position_bias(model), str):
        return bias
    for layer in layers:
        if len(own := attentions(layer)) != 1 + model._decodes:
            return "a layer has another number of attentions than its stack"
        if bias is not None and (layer.called or own[0].heads != bias.table.read().shape[1]):
            return "a layer is sharded, or has other heads than the position bias"
    dropout = family.final_dropout and fusable.dropout(children(model)[family.final_dropout])
    return fusable.stack(layers, family.final_norm(model), dropout or 0.0, bias)


def stack_of(model: Module) -> Stack | str:
    """The model's stack, or the reason why every call goes to the original `forward`."""
    return model_obstacle(model) or prepare(model, _describe)


def _with_layer_drop(stack: Stack) -> Stack:
    rate = vars(stack.module).get("layerdrop", 0.0) if stack.module.training else 0.0
    if not rate:
        return stack
    # Drawn as stock does, from the CPU's generator.
    skipped = [index for index in range(len(stack.spec.layers)) if torch.rand([]) < rate]
    return stack._replace(variant=Variant(skipped=tuple(skipped)))


def _unreadable(model: Module, arguments: Arguments) -> str | None:
    """Why the call's positions are not simply those of its ids and its mask."""
    if reason := calls.uncovered_argument(model._stock_model, arguments, _COVERED):
        return reason
    if "input_features" in arguments:
        return None
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if (ids is None) == (embeds is None):
        return "exactly one of input_ids and inputs_embeds is needed"
    shape = arguments["input_ids"].shape if embeds is None else embeds.shape[:-1]
    mask, memory = arguments.get("attention_mask"), arguments.get("encoder_hidden_states")
    if len(shape) != 2 or (mask is not None and getattr(mask, "shape", None) != shape):
        return "attention_mask is not (batch, length)"
    if model._decodes and memory is not None and (memory.dim() != 3 or len(memory) != shape[0]):
        return "encoder_hidden_states is not (batch, length, width)"
    return None


def _uncovered(model: Module, arguments: Arguments) -> str | None:
    if option(model, arguments, "output_attentions"):
        return "the attention weights were asked for"
    states = option(model, arguments, "output_hidden_states")
    untied = option(model, arguments, "tie_last_hidden_states", None) is False
    if not isinstance(states, bool) or (states and untied):
        return "other hidden states were asked for than those of every layer"
    if option(model, arguments, "is_causal", None) is not None:
        return "its config sets is_causal"
    memory, mask = arguments.get("encoder_hidden_states"), arguments.get("encoder_attention_mask")
    if not model._decodes:
        return "an encoder was asked for a cache" if arguments.get("use_cache") else None
    # Where the config alone asks for a cache, a training step goes without.
    if arguments.get("use_cache") or (option(model, arguments, "use_cache") and not model.training):
        return calls.CACHE_BY_DEFAULT
    if memory is None:
        return "there is no encoder's output to attend to"
    if mask is not None and getattr(mask, "shape", None) != memory.shape[:2]:
        return "encoder_attention_mask is not (batch, length)"
    return None


def _skips(model: Module, reads: Seq2SeqReads) -> bool:
    if model._decodes and (reads.everything or reads.positions is not None):
        return not reads.everything
    return state_of(model).options.skips


def _batch(model: Module, x: Tensor, arguments: Arguments, reads: Seq2SeqReads) -> Batch:
    mask = None if "input_features" in arguments else arguments.get("attention_mask")
    padding, skips = reads.padding(mask), _skips(model, reads)
    read: Tensor | bool = not skips
    if model._decodes and skips and reads.scored is not None and reads.scored.shape == x.shape[:2]:
        padding, read = reads.unlabelled if padding is None else padding, reads.scored
    unasked = skips and not state_of(model).options.skips
    return Batch(
        len(x), x.shape[1], padding=padding, causal=model._decodes, read=read, unasked=unasked
    )


def _run(
    model: Module, stack: Stack, arguments: Arguments, reads: Seq2SeqReads
) -> dict[str, object]:
    """The fields of the output."""
    options = stack.state.options
    ids = arguments.get("input_ids", arguments.get("input_features"))
    x, source = _family(model).embed(model, ids, arguments.get("inputs_embeds")), None
    batches, stack = [_batch(model, x, arguments, reads)], _with_layer_drop(stack)
    if options.skip_padding and options.padding_is_read and batches[0].padding is not None:
        calls.note_read_padding(stack)
    if model._decodes:
        source, mask = arguments["encoder_hidden_states"], arguments.get("encoder_attention_mask")
        batches.append(Batch(len(source), source.shape[1], padding=reads.padding(mask)))
    own, *others = lay_out(stack, x, batches, _skips(model, reads))
    x, memory = own.pack(x), None if source is None else Memory(others[0].pack(source), others[0])
    if model._decodes and reads.positions is not None:
        rows = own.rows_of(reads.positions)
        everything = x.dim() == 2 and len(rows) == len(x)
        request = Request(None if everything else upload(rows, x.device))
        return {"last_hidden_state": run_stack(stack, x, own, request, memory)}
    states: list[Tensor] | None = [] if option(model, arguments, "output_hidden_states") else None
    last = own.output(run_stack(stack, x, own, Request(states=states), memory))
    return {"last_hidden_state": last, "hidden_states": states and (*states[:-1], last)}


def _fall_back(model: Module, given: Arguments, reads: Seq2SeqReads, reason: str) -> Any:
    arguments = calls.without_nones(given)
    mask = None if "input_features" in arguments else arguments.get("attention_mask")
    if calls.gives_a_cache(arguments) and STOCK_SEARCH in state_of(model).warned:
        routing.note("model", "transformers", reason, model)
    else:
        calls.note_fallback(model, reason, has_padding=mask is not None)
    output = model._stock_model.forward(model, **given | {"return_dict": True})
    x = output.last_hidden_state
    fits = mask is None or (isinstance(mask, Tensor) and mask.shape == x.shape[:2])
    # A step on a cache is part of a search, which reads the last position even if it is padding.
    if fits and state_of(model).options.skip_padding and not calls.gives_a_cache(arguments):
        calls.zero_padding(output, padded(_batch(model, x, arguments, reads), x.device))
    if model._decodes and reads.positions is not None:
        output.last_hidden_state = x.flatten(0, 1)[upload(reads.positions, x.device)]
    return output


def stack_mixin(original: type[nn.Module]) -> type:
    from transformers import modeling_outputs

    names = calls.parameter_names(original.forward)
    encoder_output = getattr(modeling_outputs, SEQ2SEQ[original.__module__].encoder_output)
    decoder_output = modeling_outputs.BaseModelOutputWithPastAndCrossAttentions

    @wraps(original.forward)
    def forward(self: Module, *args: object, **kwargs: Any) -> object:
        reads = kwargs.pop(READS, None) or Seq2SeqReads()
        if (given := calls.by_name(names, args, kwargs)) is None:
            return original.forward(self, *args, **kwargs)
        transcription = transcription_with(self) if "input_features" in given else None
        if transcription is not None and transcription.is_lean:
            given = given | {"output_attentions": False}  # word times read the decoder's alone
        arguments = calls.without_nones(given)
        stack = _unreadable(self, arguments) or _uncovered(self, arguments) or stack_of(self)
        if isinstance(stack, str):
            output = _fall_back(self, given, reads, stack)
        else:
            run = partial(_run, self, stack, reads=reads)
            if transcription is not None and not option(self, arguments, "output_hidden_states"):
                run = partial(transcription.encoded.through, run)
            output_class = decoder_output if self._decodes else encoder_output
            output = output_class(**calls.with_retry(self, partial(run, arguments)))
        return output if option(self, arguments, "return_dict", True) else output.to_tuple()

    def decodes(self: Module) -> bool:
        return vars(self).get("is_decoder", original.__name__.endswith("Decoder"))

    def set_state(self: Module, state: dict[str, object]) -> None:
        original.__setstate__(self, state)
        old_pickles.upgrade(self)

    def stacks(self: Module) -> Stacks:
        return {self: lambda: stack_of(self)}

    members = {"forward": forward, "__setstate__": set_state, "_stacks": stacks}
    return type(
        "FusedStack", (), {**members, "_stock_model": original, "_decodes": property(decodes)}
    )
