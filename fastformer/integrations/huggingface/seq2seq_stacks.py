"""The `forward` of an encoder-decoder's two stacks, for any family."""

import inspect
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...compat import children, has_own_forward, is_unpatched
from ...engine import fusable
from ...engine.context import Memory, Request
from ...engine.layout import Batch, lay_out, padded
from ...engine.run import run_stack
from ...engine.spec import Attention, StackSpec
from ...ops import routing
from ...ops.host import upload
from .family import Seq2Seq, family_of
from .layers import describe_layers, model_obstacle
from .reads import READS

_UNDERSTOOD = {
    "input_ids", "input_features", "inputs_embeds", "attention_mask", "encoder_hidden_states",
    "encoder_attention_mask", "use_cache", "output_hidden_states", "output_attentions",
    "return_dict", "num_items_in_batch",
}  # fmt: skip


class Reads(NamedTuple):
    """What a head tells both stacks, having read its masks and labels with one wait."""

    copies: tuple[
        tuple[Tensor, Tensor], ...
    ] = ()  # masks and labels, each with its copy on the CPU
    unlabelled: Tensor | None = None  # the decoder's padding, if it is given no mask
    scored: Tensor | bool = False  # the decoder's positions that are read, even under its mask
    # On the CPU, the only positions of the flattened decoder that anyone sees. It gives their rows.
    positions: Tensor | None = None
    everything: bool = False  # whether all of the decoder's padding is read

    def on_host(self, tensor: Tensor) -> Tensor:
        return next((copy for given, copy in self.copies if given is tensor), tensor)

    def padding(self, mask: Tensor | None) -> Tensor | None:
        return None if mask is None else self.on_host(mask) == 0


def passes_reads_on(head: Any) -> bool:
    """Whether a keyword argument is sure to reach our two stacks, which take it out."""
    base = head.base_model
    if base is not head and (
        family_of(type(base)) is None or has_own_forward(base) or not is_unpatched(type(base))
    ):
        return False
    stacks = (base.encoder, base.decoder)
    return all(hasattr(type(one), "_decodes") and not has_own_forward(one) for one in stacks)


def describe(stack: Any, layer_drop: bool = False) -> StackSpec | str:
    """The stack as a spec, or the reason why its original `forward` has to run."""
    module_name, family = stack._stock_model.__module__, family_of(stack._stock_model)
    layers = model_obstacle(stack) or describe_layers(
        children(stack)[family.layers], family, module_name
    )
    if isinstance(layers, str):
        return layers
    if isinstance(bias := family.position_bias(stack), str):
        return bias
    for layer in layers:
        branches = [one.branch for one in layer.sublayers if type(one.branch) is Attention]
        if len(branches) != 1 + stack._decodes:
            return "a layer has another number of attentions than its stack"
        if bias is not None and (layer.call or branches[0].heads != bias.table.shape[1]):
            return "a layer is sharded, or has other heads than the position bias"
    rate = vars(stack).get("layerdrop", 0.0) if layer_drop and stack.training else 0.0
    if rate:  # drawn as stock does, from the CPU's generator
        layers = [layer for layer in layers if not torch.rand([]) < rate]
    spec, norm = fusable.stack(stack, layers), family.final_norm(stack)
    last = [norm, family.final_dropout and fusable.dropout(children(stack)[family.final_dropout])]
    reason = spec.padded_reason or fusable.foreign_reason(last)
    return StackSpec(stack, spec.layers, norm, reason, bias, bool(rate))


def _shape(arguments: dict[str, Any]) -> Any:
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if ids is None:
        return None if embeds is None else embeds.shape[:-1]
    return ids.shape if embeds is None else None


def _unreadable(arguments: dict[str, Any]) -> str | None:
    """Why the call's positions are not simply those of its ids and its mask."""
    if unknown := [name for name in arguments if name not in _UNDERSTOOD]:
        return f"the argument {unknown[0]} is not covered"
    if "input_features" in arguments:
        return None
    shape, mask = _shape(arguments), arguments.get("attention_mask")
    if shape is None:
        return "exactly one of input_ids and inputs_embeds is needed"
    if len(shape) != 2 or (mask is not None and getattr(mask, "shape", None) != shape):
        return "attention_mask is not (batch, length)"
    return None


def _uncovered(stack: Any, arguments: dict[str, Any]) -> str | None:
    def option(name: str, default: Any = False) -> Any:
        return arguments[name] if name in arguments else getattr(stack.config, name, default)

    if option("output_attentions"):
        return "the attention weights were asked for"
    states = option("output_hidden_states")
    if not isinstance(states, bool) or (states and option("tie_last_hidden_states", None) is False):
        return "other hidden states were asked for than those of every layer"
    if option("is_causal", None) is not None:
        return "its config sets is_causal"
    memory, mask = arguments.get("encoder_hidden_states"), arguments.get("encoder_attention_mask")
    if not stack._decodes:
        return "an encoder was asked for a cache" if arguments.get("use_cache") else None
    # Where the config alone asks for a cache, a training step goes without.
    if arguments.get("use_cache") or (option("use_cache") and not stack.training):
        return "a cache has to be returned: pass use_cache=False if none is needed"
    if memory is None:
        return "there is no encoder's output to attend to"
    if memory.dim() != 3 or len(memory) != _shape(arguments)[0]:
        return "encoder_hidden_states is not (batch, length, width)"
    if mask is not None and getattr(mask, "shape", None) != memory.shape[:2]:
        return "encoder_attention_mask is not (batch, length)"
    return None


def _skips(stack: Any, reads: Reads) -> bool:
    if stack._decodes and (reads.everything or reads.positions is not None):
        return not reads.everything
    return stack._skip_padding and not stack._padding_is_read


def _batch(stack: Any, x: Tensor, arguments: dict[str, Any], reads: Reads) -> Batch:
    padding = (
        None if "input_features" in arguments else reads.padding(arguments.get("attention_mask"))
    )
    read: Tensor | bool = not _skips(stack, reads)
    if stack._decodes and not read and getattr(reads.scored, "shape", None) == x.shape[:2]:
        padding, read = reads.unlabelled if padding is None else padding, reads.scored
    return Batch(x.shape[0], x.shape[1], padding=padding, causal=stack._decodes, read=read)


def _run(
    stack: Any, family: Seq2Seq, spec: StackSpec, arguments: dict[str, Any], reads: Reads
) -> dict[str, Any]:
    """The fields of the output."""
    ids = arguments.get("input_ids", arguments.get("input_features"))
    x, source = family.embed(stack, ids, arguments.get("inputs_embeds")), None
    batches = [_batch(stack, x, arguments, reads)._replace(spaced=spec.position_bias is not None)]
    if stack._decodes:
        source, mask = arguments["encoder_hidden_states"], arguments.get("encoder_attention_mask")
        batches.append(Batch(len(source), source.shape[1], padding=reads.padding(mask)))
    own, *others = lay_out(spec, x, batches, _skips(stack, reads))
    memory = None if source is None else Memory(others[0].pack(source), others[0])
    wanted = arguments.get("output_hidden_states", stack.config.output_hidden_states)
    states: list[Tensor] | None = [] if wanted else None
    positions = reads.positions if stack._decodes else None
    if positions is None or spec.padded_reason:
        last = own.output(run_stack(spec, own.pack(x), own, Request(states=states), memory))
    else:
        x, rows = own.pack(x), own.rows_of(positions)
        everything = x.dim() == 2 and len(rows) == len(x)
        last = run_stack(
            spec, x, own, Request(None if everything else upload(rows, x.device)), memory
        )
    if family.final_dropout is not None:
        last = children(stack)[family.final_dropout](last)
    return {"last_hidden_state": last, "hidden_states": states and (*states[:-1], last)}


@cache
def stack_mixin(original: Any) -> type:
    from transformers import modeling_outputs as outputs

    stock, family = original.forward, family_of(original)
    names = [*inspect.signature(stock).parameters][1:]

    @wraps(stock)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        reads = kwargs.pop(READS, None) or Reads()
        given = dict(zip(names, args)) | kwargs
        arguments = {name: value for name, value in given.items() if value is not None}
        if reason := _unreadable(arguments):
            routing.note("model", "transformers", reason)
            if reads.positions is None:
                return original.forward(self, *args, **kwargs)
        spec = reason or _uncovered(self, arguments) or describe(self, layer_drop=True)
        if isinstance(spec, str):
            output = original.forward(self, *args, **kwargs | {"return_dict": True})
            if reason is None:
                routing.note("model", "transformers", spec)
                if self._skip_padding:  # for the zeros that it promises
                    x = output.last_hidden_state
                    output.last_hidden_state = padded(
                        _batch(self, x, arguments, reads), x.device
                    ).output(x)
        elif self._decodes:
            output = outputs.BaseModelOutputWithPastAndCrossAttentions(
                **_run(self, family, spec, arguments, reads)
            )
        else:
            output = outputs.BaseModelOutput(**_run(self, family, spec, arguments, reads))
        x = output.last_hidden_state
        if self._decodes and reads.positions is not None and x.dim() == 3:  # it computed them all
            output.last_hidden_state = x.flatten(0, 1)[upload(reads.positions, x.device)]
        return (
            output if arguments.get("return_dict", self.config.return_dict) else output.to_tuple()
        )

    def decodes(self: Any) -> bool:
        return vars(self).get("is_decoder", original.__name__.endswith("Decoder"))

    # Settings, which `accelerate` may override on the instance. No call changes them.
    settings = dict.fromkeys(("_skip_padding", "_always_skips", "_padding_is_read"), False)
    facts = {"_stock_model": original, "_decodes": property(decodes)}
    return type("FusedStack", (), {"forward": forward, **facts, **settings})
